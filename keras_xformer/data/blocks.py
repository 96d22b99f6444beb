"""A run of a table's rows, held by column, so that a check takes a whole column in one call."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

Row = tuple[int, list[Any]]  # A line number, and its cells.

JOINER = "\0"  # No text file holds it.

_SAMPLE = 64  # Cells that show whether a column's values repeat.


class _Coded(NamedTuple):
    """A column of a few strings, such as labels: each of them once, and a byte for each row."""

    values: bytes
    codes: bytes


# Other plain strings are joined and encoded, which is quick to store and to search. Cells of other
# types stay a list.
Cells = _Coded | bytes | list[Any]


class Block(NamedTuple):
    """Rows that have equally many cells.

    Attributes:
        numbers: The rows' line numbers.
        places: Where the rows are in the `columns`, if some of those were left out.
    """

    numbers: Sequence[int]
    columns: list[Cells]
    places: list[int] | None = None

    @property
    def width(self) -> int:
        return len(self.columns)

    def is_plain(self, index: int) -> bool:
        """Whether a column is known to hold only plain strings: no list, and no sheet's number."""
        return index >= self.width or not isinstance(self.columns[index], list)

    def column(self, index: int) -> list[Any]:
        """Its cells. Past the rows' end they are empty."""
        if index >= self.width:
            return [""] * len(self.numbers)
        cells = self.columns[index]
        if isinstance(cells, _Coded):
            cells = _picked(_strings(cells.values), cells.codes)
        elif isinstance(cells, bytes):
            cells = _strings(cells)
        return cells if self.places is None else _picked(cells, self.places)

    def mapped(self, index: int, convert: Callable[[Any], Any]) -> Iterable[Any]:
        """The same, converted."""
        if coded := self._coded(index):
            return _picked([*map(convert, _strings(coded.values))], coded.codes)
        return map(convert, self.column(index))

    def _coded(self, index: int) -> _Coded | None:
        """The column, if it is coded and each of its values is in some row."""
        cells = self.columns[index] if index < self.width and self.places is None else None
        return cells if isinstance(cells, _Coded) else None

    def rows(self, indices: Iterable[int] | None = None) -> Iterator[Row]:
        """With these of the columns, or all."""
        columns = map(self.column, range(self.width) if indices is None else indices)
        return zip(self.numbers, map(list, zip(*columns, strict=True)), strict=True)

    def may_hold(self, pattern: re.Pattern[str], index: int) -> bool:
        """False only if the pattern is in no cell of a column. A `JOINER` stands around each."""
        cells = self.columns[index]
        cells = cells.values if isinstance(cells, _Coded) else cells
        text = _text(cells) if isinstance(cells, bytes) else JOINER.join(map(str, cells))
        return bool(pattern.search(f"{JOINER}{text}{JOINER}"))

    def shortest_first(self) -> list[int]:
        """The columns' indices, from the quickest to search."""
        return sorted(range(self.width), key=lambda index: len(self.columns[index]))

    def only(self, flags: Iterable[object]) -> Self:
        """The rows whose flag is true."""
        flags = list(flags)
        places = itertools.compress(self.places or itertools.count(), flags)
        return self._replace(numbers=[*itertools.compress(self.numbers, flags)], places=[*places])


def packed(strings: Sequence[str]) -> Cells:
    """A column of plain strings, none of which holds a `JOINER`."""
    if len(set(strings[:_SAMPLE])) < 0.9 * _SAMPLE:
        codes = defaultdict[str, int](itertools.count().__next__)
        places = _picked(codes, strings)
        if len(codes) <= 256:
            return _Coded(_joined(codes), bytes(places))
    return _joined(strings)


def as_cells(column: Sequence[Any]) -> Cells:
    """Any column, which is packed if it can be."""
    is_plain = {*map(type, column)} == {str} and JOINER not in "".join(column)
    return packed(column) if is_plain else list(column)


def as_blocks(rows: Iterable[Row]) -> Iterator[Block]:
    """Rows that are in memory, with a block for each run of one width."""
    for _, run in itertools.groupby(rows, key=lambda row: len(row[1])):
        numbers, cells = zip(*run, strict=True)
        yield Block(numbers, [*map(as_cells, zip(*cells, strict=True))])


def _picked(items: Any, keys: Sequence[Any]) -> list[Any]:
    """`itemgetter` is several times as fast as a loop, but gives no tuple for a single key."""
    return [*operator.itemgetter(*keys)(items)] if keys[1:2] else [items[key] for key in keys]


def _joined(strings: Iterable[str]) -> bytes:
    return JOINER.join(strings).encode(errors="surrogatepass")


def _text(joined: bytes) -> str:
    return joined.decode(errors="surrogatepass")


def _strings(joined: bytes) -> list[str]:
    return _text(joined).split(JOINER)
