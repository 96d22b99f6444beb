"""The columns that a task needs, from a file in any format, and an account of the choice."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_xformer.data.columns import CODE, Choice, Column, as_number, profile
from keras_xformer.data.delimited import Row
from keras_xformer.data.formats import Source, open_source
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.records import as_rows, with_layout

# For each column, the names that a header may give it, separated by spaces. The first is the usual.
Header = Sequence[str]

_MAX_TITLE_ROWS, _MIN_SENTENCES = 3, 4
_NAME = re.compile(r"\s*([^\s.!?]{1,30}(\s+|$)){0,3}")
_FIGURE = re.compile(f"{CODE.pattern}|(?i:true|false)")

# Names of columns that a list of words could also hold as a pair.
_MAY_BE_EXAMPLES = frozenset(
    "text input original question output translation reference answer first second es it".split()
)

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
    """

    kind: str
    roles: Sequence[Sequence[str]]
    headers: Sequence[Header]
    choose: Callable[[list[Column]], Choice] | None = None
    other_header: Callable[[list[str]], list[int]] = lambda cells: []


@dataclasses.dataclass
class Table:
    """The rows below any header. They are read from the file on each pass.

    Attributes:
        titles: The header, if one was found.
        chosen: The indices of the wanted columns.
        is_named: Whether the caller or the header named them.
    """

    path: object
    source: Source
    all_rows: Stream[Row]
    titles: list[str]
    chosen: list[int]
    is_named: bool = True

    @property
    def rows(self) -> Stream[Row]:
        """The wanted cells of each row."""
        return Stream(lambda: ((n, [cells[i] for i in self.chosen]) for n, cells in self.all_rows))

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

        def read() -> Iterator[str]:
            for number, cells in self.all_rows:
                if not isinstance(cell := cells[self.chosen[place]], str):
                    raise ValueError(
                        f"{self.at(number)} has a list or an object where text must be."
                    )
                yield cell

        return Stream(read)

    def texts_or_pairs(self) -> Stream[Any]:
        """The wanted columns before the last."""
        if len(self.chosen) == 2:
            return self.texts(0)
        return Stream(lambda: zip(self.texts(0), self.texts(1), strict=True))

    def unused(self) -> list[int]:
        """The other columns of a table with a header."""
        return [index for index in range(len(self.titles)) if index not in self.chosen]

    def take_header(self, quietly: bool = False) -> None:
        """Take the first row for a header of unknown names, and say so."""
        number, self.titles = next(iter(self.all_rows))
        self.all_rows = _after(self.all_rows, 1)
        if not quietly:
            _log.warning(f"Line {number} of {self.path} is taken for a header: {self.titles}.")

    def _is_part(self, index: int) -> bool:
        """Whether a column is read after all: through a key inside it, or by a known layout."""
        title = "".join(self.titles[index : index + 1])
        inside = any(self.titles[i].startswith(f"{title}.") for i in self.chosen if self.titles)
        return inside or bool(re.fullmatch(self.source.absorbed, title))

    def explain(self, wanted: Wanted) -> None:
        """Say which column is what."""
        (roles,) = (roles for roles in wanted.roles if len(roles) == len(self.chosen))
        parts = [
            f"the {role} from {self.name(i)}" for role, i in zip(roles, self.chosen, strict=True)
        ]
        width = max(len(self.titles), len(next(iter(self.all_rows))[1]))
        names = [
            self.name(i) for i in range(width) if i not in self.chosen and not self._is_part(i)
        ]
        unused = (
            f" Not used: {', '.join(names[:8])}{', ...' if names[8:] else ''}." if names else ""
        )
        is_guess = not self.is_named and (width > 2 or self.chosen != list(range(width)))
        explain(f"Read {self.path} as {self.source.format}: {', '.join(parts)}.{unused}", is_guess)


def read_table(
    path: str | os.PathLike[str],
    wanted: Wanted,
    columns: Sequence[str] | None,
    encoding: str | None,
    source: Source | None = None,
    quietly: bool = False,
) -> Table:
    """Find the wanted columns. `columns` is the caller's choice, by name or by number from 1.

    A reader that only tries whether the file is of its kind reads it `quietly`.
    """
    sizes = [len(roles) for roles in wanted.roles]
    if columns is not None and (isinstance(columns, str) or len(columns) not in sizes):
        raise ValueError(f"`columns` must name {_either(sizes)} columns, but is {columns!r}.")
    names = [str(column).strip().lower() for column in columns or ()]
    source = source or open_source(InputFile(path, encoding))
    source, usual = with_layout(source, wanted.kind, path, names)
    rows = source.rows or as_rows(source, names, path)
    if usual and not names and len(names := usual(next(iter(rows))[1]) or []) not in (0, *sizes):
        raise ValueError(
            f"{path} has {', '.join(names)}. Say which {_either(sizes)} to read in `columns`."
        )
    is_numbered = bool(names) and all(name.isdigit() for name in names)
    has_names = bool(names) and not is_numbered
    headers = (
        [[[x] for x in names]] if has_names else [[*map(str.split, x)] for x in wanted.headers]
    )

    place, found = _find_header(rows, headers, None if has_names else wanted.other_header)
    if place is None and source.records and is_numbered:
        place = 0
    if place is not None:
        titles = [*map(str, next(iter(_after(rows, place)))[1])]
        table, width = Table(path, source, _after(rows, place + 1), titles, found), len(titles)
        table.is_named = all(_is_known(titles[i], headers) for i in found)
    elif has_names or source.records or (not names and _names_other_columns(rows, headers)):
        raise ValueError(
            f"{path} has no columns named {' and '.join(x[0] for x in headers[-1])}. It starts "
            f"with {next(iter(rows))[1]!r:.200}. Say which to read in `columns`."
        )
    else:
        width = _usual_width(rows, sizes[0])
        table = Table(path, source, rows, [], list(range(width)), is_named=False)
        if _begins_with_names(rows, width):
            table.take_header(quietly)
    if not any(table.all_rows):
        raise ValueError(f"{path} has a header but no rows.")

    if is_numbered:
        table.chosen, table.is_named = [int(name) - 1 for name in names], True
        if not all(0 <= index < width for index in table.chosen):
            raise ValueError(f"{path} has columns 1 to {width}, not {', '.join(names)}.")
    elif not table.is_named:
        table.chosen = _chosen_by_content(table, wanted, width)
    for number, cells in table.all_rows:
        if len(cells) <= max(table.chosen) or "".join(cells[width:]).strip():
            hint = " A title needs a header below it." if number == 1 else ""
            raise ValueError(f"{table.at(number)} has {len(cells)} columns, not {width}.{hint}")
    if source.records and not names:
        _check_one_spelling(table, [names for header in headers for names in header])
    return table


def _either(sizes: list[int]) -> str:
    return " or ".join(map(str, sizes))


def _chosen_by_content(table: Table, wanted: Wanted, width: int) -> list[int]:
    sizes, first = [len(roles) for roles in wanted.roles], next(iter(table.all_rows))[1]
    if sizes == [len(table.chosen)]:
        return table.chosen
    advice = ""
    if wanted.choose and len(table.chosen) >= sizes[0]:
        choice = wanted.choose(profile((cells for _, cells in table.all_rows), table.chosen))
        chosen = [column.index for column in choice.columns]
        if len(chosen) in sizes and choice.is_sure:
            return chosen
        if len(chosen) in sizes:
            advice = f", as in {','.join(str(index + 1) for index in chosen)}"
    orders = ", or ".join(" and ".join(roles) for roles in wanted.roles)
    raise ValueError(
        f"{table.path} has {width} columns. Say which {_either(sizes)} to read in "
        f"`columns`{advice}: {orders}. Its first row is {first!r:.150}."
    )


def _usual_width(rows: Stream[Row], least: int) -> int:
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while width > least and not any("".join(cells[width - 1 : width]) for _, cells in rows):
        width -= 1  # Spreadsheets save empty columns on the right.
    return width


def _begins_with_names(rows: Stream[Row], width: int) -> bool:
    """Whether the first row has a name in each cell, and one is unlike all that stands below it."""
    first, rest = next(iter(rows))[1], _after(rows, 1)
    if len(first) < width or not all(map(_may_be_name, first)):
        return False

    def below(index: int) -> Iterator[str]:
        return ("".join(cells[index : index + 1]).strip() for _, cells in rest)

    if not any(rest):
        return False
    if any(_is_figure_column(first[i], below(i)) for i in range(width)):
        return True
    # Single words above sentences could also be a short example, whose class would come again.
    are_words = all(len(cell.split()) == 1 for cell in first) and any(
        _after(rest, _MIN_SENTENCES - 1)
    )
    return (
        are_words
        and any(all(len(cell.split()) > 2 for cell in below(i)) for i in range(width))
        and not any(first[i].strip() in below(i) for i in range(width))
    )


def _may_be_name(cell: str) -> bool:
    is_figure = cell.strip()[:1].isdigit() or not math.isnan(as_number(cell))
    return bool(_NAME.fullmatch(cell)) and not is_figure


def _is_figure_column(name: str, cells: Iterable[str]) -> bool:
    return not _FIGURE.fullmatch(name) and all(map(_FIGURE.fullmatch, cells))


def _names_other_columns(rows: Stream[Row], headers: list[list[list[str]]]) -> bool:
    """Whether the first row holds nothing but names of columns, though not the ones needed."""
    return all(_is_known(cell, headers) for cell in next(iter(rows))[1])


def _is_known(title: str, headers: list[list[list[str]]]) -> bool:
    return any(
        _matches(title.strip().lower(), x) for header in headers for names in header for x in names
    )


def _matches(title: str, name: str) -> bool:
    """A nested key also goes by its last part."""
    return title == name or title.endswith(f".{name}")


def _after(rows: Stream[Row], count: int) -> Stream[Row]:
    return Stream(lambda: itertools.islice(rows, count, None))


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


def _find_header(
    rows: Iterable[Row],
    headers: list[list[list[str]]],
    other_header: Callable[[list[str]], list[int]] | None,
) -> tuple[int | None, list[int]]:
    """The header's index in `rows`, and the indices of the wanted columns."""
    wide = 0  # Rows so far with several cells, which may be a title's or already examples.
    for index, (number, cells) in enumerate(rows):
        titles = [str(cell).strip().lower() for cell in cells]
        may_be_header = not (wide and _MAY_BE_EXAMPLES.issuperset(titles))
        has_keys = number == 0
        may_be_nested = has_keys and not other_header  # Only names that the caller gave.
        for header in headers:
            hits = [_columns_named(titles, names, may_be_nested) for names in header]
            if all(hits) and may_be_header:
                return index, [hit[0] for hit in hits]
        numbers = titles[1:] if titles[:1] == [""] else titles  # As pandas writes, after its index.
        if numbers == [*map(str, range(max(len(numbers), 2)))] and not wide:
            return index, list(range(len(titles) - len(numbers), len(titles)))
        if may_be_header and other_header and (found := other_header(titles)):
            return index, found
        if has_keys or (wide := wide + (sum(map(bool, titles)) > 1)) > _MAX_TITLE_ROWS:
            break
    return None, []


def _columns_named(titles: list[str], names: list[str], may_be_nested: bool) -> list[int]:
    """The one with the most usual name first. A nested key counts if no other ends alike."""
    found = [titles.index(name) for name in names if name in titles]
    if found or not may_be_nested:
        return found
    nested = [i for i, title in enumerate(titles) if any(_matches(title, x) for x in names)]
    return nested if len(nested) == 1 else []
