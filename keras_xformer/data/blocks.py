"""A run of a table's rows, held by column, so that a check takes a whole column in one call."""

import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

Row = tuple[int, list[Any]]  # A line number, and its cells.

JOINER = "\0"  # No text file holds it.

_MAX_SWELLING = 8
_SAMPLE = 64  # Cells that show whether a column's values repeat.


class _Coded(NamedTuple):
    """A column of a few strings, such as labels: each of them once, and a byte for each row."""

    values: bytes
    codes: bytes


# Other plain strings are joined and encoded, which is quick to store and to search. Cells of other
# types stay a list.
Cells = _Coded | bytes | list[Any]


class Block(NamedTuple):
    """Some hundred rows.

    Attributes:
        numbers: The rows' line numbers.
        ragged: Each row's number of cells, if those differ. The `columns` pad the shorter rows.
        places: Where the rows are in the `columns`, if some of those were left out.
    """

    numbers: Sequence[int]
    columns: list[Cells]
    ragged: Sequence[int] | None = None
    places: list[int] | None = None

    @property
    def width(self) -> int:
        return len(self.columns)

    def widths(self) -> Counter[int]:
        """How many rows have each number of cells."""
        return Counter(self.ragged or {self.width: len(self.numbers)})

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
        rows: Iterable[list[Any]] = map(list, zip(*columns, strict=True))
        if self.ragged and indices is None:
            rows = (cells[:width] for cells, width in zip(rows, self.ragged, strict=True))
        return zip(self.numbers, rows, strict=True)

    def may_match(self, pattern: re.Pattern[str]) -> bool:
        """Whether each column may have it. The pattern finds a cell between two `JOINER`s."""
        searched = (x.values if isinstance(x, _Coded) else x for x in self.columns)
        texts = (
            _text(cells) if isinstance(cells, bytes) else JOINER.join(map(str, cells))
            for cells in sorted(searched, key=len)
        )
        return all(pattern.search(f"{JOINER}{text}{JOINER}") for text in texts)

    def only(self, flags: Iterable[object]) -> Self:
        """The rows whose flag is true."""
        kept = [*itertools.compress(itertools.count(), flags)]
        numbers, ragged = _picked(self.numbers, kept), self.ragged and _picked(self.ragged, kept)
        places = kept if self.places is None else _picked(self.places, kept)
        return self._replace(numbers=numbers, ragged=ragged, places=places)


def packed(strings: Sequence[str]) -> Cells:
    """A column of plain strings, none of which holds a `JOINER`."""
    if len(set(sample := strings[:_SAMPLE])) < 0.9 * len(sample):
        codes = defaultdict[str, int](itertools.count().__next__)
        places = _picked(codes, strings)
        if len(codes) <= 256:
            return _Coded(_joined(codes), bytes(places))
    return _joined(strings)


def as_cells(column: Sequence[Any]) -> Cells:
    """Any column, which is packed if it can be."""
    is_plain = {*map(type, column)} == {str} and JOINER not in "".join(column)
    return packed(column) if is_plain else list(column)


def as_blocks(rows: Sequence[Row]) -> list[Block]:
    """Rows that are in memory, as one block, unless a few very wide ones would swell that."""
    if not rows:
        return []
    numbers, cells = zip(*rows, strict=True)
    widths = [*map(len, cells)]
    if max(widths) * len(rows) > _MAX_SWELLING * sum(widths):
        return as_blocks(rows[: len(rows) // 2]) + as_blocks(rows[len(rows) // 2 :])
    columns = [*map(as_cells, itertools.zip_longest(*cells, fillvalue=""))]
    return [Block(numbers, columns, widths if min(widths) < len(columns) else None)]


def _picked(items: Any, keys: Sequence[Any]) -> list[Any]:
    """`itemgetter` is several times as fast as a loop, but gives no tuple for a single key."""
    return [*operator.itemgetter(*keys)(items)] if keys[1:2] else [items[key] for key in keys]


def _joined(strings: Iterable[str]) -> bytes:
    return JOINER.join(strings).encode(errors="surrogatepass")


def _text(joined: bytes) -> str:
    return joined.decode(errors="surrogatepass")


def _strings(joined: bytes) -> list[str]:
    return _text(joined).split(JOINER)
