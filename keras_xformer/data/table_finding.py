"""Finding the columns that a task needs, in a file of any format."""

import contextlib
import itertools
import os
from collections.abc import Sequence

from keras_xformer.data.columns import profile
from keras_xformer.data.extra_rows import example_rows
from keras_xformer.data.formats import Source, one_sheet, open_source
from keras_xformer.data.headers import (
    Names,
    begins_with_names,
    find_header,
    is_known,
    names_other_columns,
)
from keras_xformer.data.lines import InputFile
from keras_xformer.data.parts import Part, as_part
from keras_xformer.data.records import as_rows, with_layout
from keras_xformer.data.rows import Rows
from keras_xformer.data.tables import Table, Wanted


def read_table(
    path: str | os.PathLike[str],
    wanted: Wanted,
    columns: Sequence[str] | None,
    encoding: str | None,
    source: Source | None = None,
) -> Table:
    """The wanted columns. `columns` is the caller's choice, by name or by number from 1."""
    table = find_table(path, wanted, columns, source or open_source(InputFile(path, encoding)))
    table.settle()
    return table


def find_table(
    path: str | os.PathLike[str], wanted: Wanted, columns: Sequence[str] | None, source: Source
) -> Table:
    """The same, for a reader that may yet change the choice, and then calls `settle`."""
    sizes, part = [len(roles) for roles in wanted.roles], as_part(path)
    if columns is not None and (isinstance(columns, str) or len(columns) not in sizes):
        raise ValueError(f"`columns` must name {_either(sizes)} columns, but is {columns!r}.")
    names = [str(column).strip().lower() for column in columns or ()]
    source, usual = with_layout(_sheet_for(wanted, names, source, part), wanted.kind, part, names)
    rows = source.rows or as_rows(source, names, part)
    if usual and not names and len(names := usual(next(iter(rows))[1]) or []) not in (0, *sizes):
        raise ValueError(
            f"{path} has {', '.join(names)}. Say which {_either(sizes)} to read in `columns`."
        )
    table = _below_header(part, source, rows, wanted, names)
    table.has_layout = usual is not None
    if not any(table.all_rows):
        raise ValueError(f"{path} has a header but no rows.")

    if _are_numbers(names):
        table.chosen, table.is_named = [int(name) - 1 for name in names], True
        if not all(0 <= index < table.width for index in table.chosen):
            raise ValueError(f"{path} has columns 1 to {table.width}, not {', '.join(names)}.")
    elif not table.is_named:
        table.chosen = _chosen_by_content(table, wanted)
    if source.records and not names:
        _check_one_spelling(table, [x for header in _headers(wanted, names) for x in header])
    return table


def _are_numbers(names: list[str]) -> bool:
    return bool(names) and all(name.isdigit() for name in names)


def _headers(wanted: Wanted, names: list[str]) -> Names:
    if names and not _are_numbers(names):
        return [[[name] for name in names]]
    return [[*map(str.split, header)] for header in wanted.headers]


def _header_in(rows: Rows, wanted: Wanted, names: list[str]) -> tuple[int | None, list[int]]:
    has_names = bool(names) and not _are_numbers(names)
    return find_header(rows, _headers(wanted, names), None if has_names else wanted.other_header)


def _sheet_for(wanted: Wanted, names: list[str], source: Source, part: Part) -> Source:
    def has_header(sheet: Source) -> bool:
        rows = sheet.rows or Rows(list)
        place, _ = _header_in(rows, wanted, names)
        return place is not None and any(rows.after(place + 1))

    def is_readable(sheet: Source) -> bool:
        with contextlib.suppress(ValueError):
            return bool(find_table(part, wanted, names or None, sheet))
        return False

    what = " and ".join(f"the {role}" for role in wanted.roles[0])
    return one_sheet(source, part, what, has_header, is_readable)


def _below_header(
    part: Part, source: Source, rows: Rows, wanted: Wanted, names: list[str]
) -> Table:
    """With the columns that a header names, or else with all."""
    headers, first = _headers(wanted, names), next(iter(rows))[1]
    place, found = _header_in(rows, wanted, names)
    has_names, has_title = bool(names) and not _are_numbers(names), any(map(wanted.is_title, first))
    is_named = place is not None
    if place is None and source.records and not has_names and (names or has_title):
        place, found = 0, [index for index, key in enumerate(first) if "." not in key]
    if place is not None:
        above = [[*map(str, cells)] for _, cells in itertools.islice(rows, place + 1)]
        below, titles = rows.after(place + 1), above[-1]
        below = below if source.records else example_rows(below, above, part)
        is_named = is_named and all(is_known(titles[i], headers) for i in found)
        return Table(part, source, below, titles, found, len(titles), is_named)
    are_known = names_other_columns(rows, headers)
    if has_names or source.records or (are_known and not (names or has_title)):
        raise ValueError(
            f"{part} has no columns named {' and '.join(x[0] for x in headers[-1])}. It starts "
            f"with {first!r:.200}. Say which to read in `columns`."
        )
    width = _usual_width(rows, len(wanted.roles[0]))
    table = Table(part, source, rows, [], list(range(width)), width, is_named=False)
    if (are_known and has_title) or begins_with_names(rows, width, has_title):
        table.take_header()
    else:
        table.all_rows = example_rows(rows, [], part)
    return table


def _either(sizes: list[int]) -> str:
    return " or ".join(map(str, sizes))


def _chosen_by_content(table: Table, wanted: Wanted) -> list[int]:
    sizes, first = [len(roles) for roles in wanted.roles], next(iter(table.all_rows))[1]
    if sizes == [len(table.chosen)] and (table.chosen[1:] or not wanted.choose):
        return table.chosen
    advice = ""
    if wanted.choose and len(table.chosen) >= sizes[0]:
        choice = wanted.choose(profile(table.all_rows, table.chosen))
        chosen = [column.index for column in choice.columns]
        if len(chosen) in sizes and choice.is_sure:
            return chosen
        if len(chosen) in sizes:
            advice = f", as in {','.join(str(index + 1) for index in chosen)}"
    first = table.titles or first
    orders = ", or ".join(" and ".join(roles) for roles in wanted.roles)
    raise ValueError(
        f"{table.path} has {table.width} columns. Say which {_either(sizes)} to read in "
        f"`columns`{advice}: {orders}. Its first row is {first!r:.150}."
    )


def _usual_width(rows: Rows, least: int) -> int:
    width = rows.widths().most_common(1)[0][0]
    while width > least and not any(rows.column(width - 1)):
        width -= 1  # Spreadsheets save empty columns on the right.
    return width


def _check_one_spelling(table: Table, synonyms: list[list[str]]) -> None:
    """An object may lack a wanted key, but must not have its value under another name."""
    keys = table.titles
    for index in table.chosen:
        names = {name for group in synonyms if keys[index] in group for name in group}
        others = [i for i in table.unused() if keys[i] in names]
        for other, (number, cells) in ((other, row) for other in others for row in table.all_rows):
            if cells[index] == "" != cells[other]:
                raise ValueError(
                    f"{table.at(number)} has {keys[other]!r} where others have {keys[index]!r}."
                )
