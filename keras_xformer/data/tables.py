"""The columns that a task needs, from a file in any format, and an account of the choice."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_xformer.data.columns import Choice, Column, profile
from keras_xformer.data.delimited import Row
from keras_xformer.data.extra_rows import example_rows
from keras_xformer.data.formats import Source, one_sheet, open_source
from keras_xformer.data.headers import (
    Names,
    after,
    begins_with_names,
    find_header,
    is_known,
    names_other_columns,
)
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.parts import (
    SPLIT_TITLE,
    Part,
    as_part,
    count_splits,
    kept_splits,
    split_of,
    use_of,
)
from keras_xformer.data.records import as_rows, with_layout

# For each column, the names that a header may give it, separated by spaces. The first is the usual.
Header = Sequence[str]

_log = logging.getLogger(__name__)
_explaining = ContextVar("explaining", default=False)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Inside, a reader says how it read each file. Outside, only if it chose by the content."""
    token = _explaining.set(True)
    try:
        yield
    finally:
        _explaining.reset(token)


def explain(account: str, always: bool = False) -> None:
    """Give an account of how a file was read."""
    if always or _explaining.get():
        _log.info(account)


class Wanted(NamedTuple):
    """What a reader asks of a table.

    Attributes:
        kind: The kind of example, for the known layouts.
        roles: What the columns are, for each number of them that will do.
        headers: The headers that name them, the preferred one first.
        choose: Chooses them by their content, where no header names them.
        other_header: The columns of a further header, given in lower case, or none.
        is_title: Whether a name suggests a header by itself, whatever stands beside it.
    """

    kind: str
    roles: Sequence[Sequence[str]]
    headers: Sequence[Header]
    choose: Callable[[list[Column]], Choice] | None = None
    other_header: Callable[[list[str]], list[int]] = lambda cells: []
    is_title: Callable[[str], bool] = lambda title: False


@dataclasses.dataclass
class Table:
    """The rows below any header. They are read from the file on each pass.

    Attributes:
        titles: The header, if one was found.
        chosen: The indices of the wanted columns.
        width: The number of all columns.
        is_named: Whether the caller or the header named them.
        has_layout: Whether a known layout did.
        guessed_header: The number of the row that was taken for a header of unknown names.
        split_column: The index of the column by which rows were left out.
    """

    path: Part
    source: Source
    all_rows: Stream[Row]
    titles: list[str]
    chosen: list[int]
    width: int
    is_named: bool = True
    has_layout: bool = False
    guessed_header: int | None = None
    split_column: int | None = None

    @property
    def rows(self) -> Stream[Row]:
        """The wanted cells of each row."""
        return Stream(lambda: ((n, [cells[i] for i in self.chosen]) for n, cells in self.all_rows))

    @property
    def class_names(self) -> list[str] | None:
        """Those that the file stores for the last of the wanted columns."""
        return self.source.class_names.get(self.title(self.chosen[-1]))

    def title(self, index: int) -> str:
        """A column's title in lower case, which is empty if it has none."""
        return "".join(self.titles[index : index + 1]).strip().lower()

    def at(self, number: int) -> str:
        """How a message about a row begins."""
        return f"{self.path}, {self.source.unit} {number},"

    def fault(self, number: int, problem: str) -> ValueError:
        """The error about a row."""
        return ValueError(f"{self.at(number)} {problem}")

    def name(self, index: int) -> str:
        """That of a column of the file."""
        title = "".join(self.titles[index : index + 1]).strip()
        return repr(title) if title else f"column {index + 1}"

    def texts(self, place: int) -> Stream[str]:
        """One of the wanted columns, which must hold text."""
        self.check_shown(place)

        def read() -> Iterator[str]:
            for number, cells in self.all_rows:
                if not isinstance(cell := cells[self.chosen[place]], str):
                    raise ValueError(
                        f"{self.at(number)} has a list or an object where text must be."
                    )
                yield cell

        return Stream(read)

    def check_shown(self, place: int) -> None:
        """Refuse a sheet's cell in one of the wanted columns whose text is not known."""
        if self.source.is_sheet:
            for number, cells in self.rows:
                if fault := getattr(cells[place], "fault", ""):
                    raise self.fault(number, f"has in {self.name(self.chosen[place])} {fault}.")

    def texts_or_pairs(self) -> Stream[Any]:
        """The wanted columns before the last."""
        if len(self.chosen) == 2:
            return self.texts(0)
        return Stream(lambda: zip(self.texts(0), self.texts(1), strict=True))

    def unused(self) -> list[int]:
        """The other columns of a table with a header."""
        return [index for index in range(len(self.titles)) if index not in self.chosen]

    def take_header(self) -> None:
        """Take the first row for a header of unknown names."""
        self.guessed_header, self.titles = next(iter(self.all_rows))
        self.all_rows = example_rows(after(self.all_rows, 1), [self.titles], self.path)

    def settle(self) -> None:
        """Once the columns are chosen: keep the right split's rows, and check their widths."""
        self._keep_split()
        for number, cells in self.all_rows:
            if len(cells) <= max(self.chosen) or "".join(cells[self.width :]).strip():
                found = f"has {len(cells)} columns, not {self.width}: {cells!r:.100}."
                raise self.fault(number, found + self._width_advice(number, len(cells)))

    def _width_advice(self, number: int, width: int) -> str:
        if number == 1:
            return " A title needs a header below it."
        if self.source.is_sheet:
            return ""
        cause = "the separator" if width > self.width else "a line break"
        return f" A cell that holds {cause} needs quotation marks around it."

    def _keep_split(self) -> None:
        rows, first = self.all_rows, next(iter(self.all_rows))[1]
        others = [i for i in range(min(self.width, len(first))) if i not in self.chosen]
        titled = [i for i in others if SPLIT_TITLE.fullmatch(self.title(i))]

        def split(cells: list[Any]) -> str:
            return split_of(cells[index], title) if index < len(cells) else ""

        counts = None
        for index in [*titled, *(i for i in others if use_of(str(first[i])))]:
            title = self.title(index)
            if counts := count_splits(title, (split(cells) for _, cells in rows)):
                break
        if kept := kept_splits(self.path, counts):
            self.all_rows = Stream(lambda: (row for row in rows if split(row[1]) in kept))
            self.split_column = index

    def is_part(self, index: int) -> bool:
        """Whether a column is read after all: for its splits, a key in it, or a known layout."""
        title = "".join(self.titles[index : index + 1])
        inside = any(self.titles[i].startswith(f"{title}.") for i in self.chosen if self.titles)
        return (
            inside or index == self.split_column or bool(re.fullmatch(self.source.absorbed, title))
        )

    def explain(self, wanted: Wanted) -> None:
        """Say which column is what."""
        (roles,) = (roles for roles in wanted.roles if len(roles) == len(self.chosen))
        parts = [
            f"the {role} from {self.name(i)}" for role, i in zip(roles, self.chosen, strict=True)
        ]
        width = max(len(self.titles), len(next(iter(self.all_rows))[1]))
        names = [self.name(i) for i in range(width) if i not in self.chosen and not self.is_part(i)]
        unused = (
            f" Not used: {', '.join(names[:8])}{', ...' if names[8:] else ''}." if names else ""
        )
        is_guess = not self.is_named and (width > 2 or self.chosen != list(range(width)))
        if self.guessed_header:
            unit = self.source.unit.capitalize()
            is_guess, unused = True, f"{unused} {unit} {self.guessed_header} is taken for a header."
        explain(f"Read {self.path} as {self.source.format}: {', '.join(parts)}.{unused}", is_guess)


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


def _header_in(rows: Stream[Row], wanted: Wanted, names: list[str]) -> tuple[int | None, list[int]]:
    has_names = bool(names) and not _are_numbers(names)
    return find_header(rows, _headers(wanted, names), None if has_names else wanted.other_header)


def _sheet_for(wanted: Wanted, names: list[str], source: Source, part: Part) -> Source:
    def has_header(sheet: Source) -> bool:
        rows = sheet.rows or Stream(list)
        place, _ = _header_in(rows, wanted, names)
        return place is not None and any(after(rows, place + 1))

    def is_readable(sheet: Source) -> bool:
        with contextlib.suppress(ValueError):
            return bool(find_table(part, wanted, names or None, sheet))
        return False

    what = " and ".join(f"the {role}" for role in wanted.roles[0])
    return one_sheet(source, part, what, has_header, is_readable)


def _below_header(
    part: Part, source: Source, rows: Stream[Row], wanted: Wanted, names: list[str]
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
        below, titles = after(rows, place + 1), above[-1]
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
        choice = wanted.choose(profile((cells for _, cells in table.all_rows), table.chosen))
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


def _usual_width(rows: Stream[Row], least: int) -> int:
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while width > least and not any("".join(cells[width - 1 : width]) for _, cells in rows):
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
