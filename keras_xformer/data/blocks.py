"""A run of a table's rows, held by column, so that a check takes a whole column in one call."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from keras_xformer.data.cells import JOINER, Cells, Coded, Spans, as_cells
from keras_xformer.data.literals import as_value
from keras_xformer.lazy_numpy import Array, np

Row = tuple[int, list[Any]]  # A line number, and its cells.

MANY_COLUMNS = 300  # With more, arrays for each would cost more time than they save.

_MAX_SWELLING = 8
_LIST_STARTS = ("[", "{", "ar")  # The last is that of NumPy's `array([`.


class Block(NamedTuple):
    """Up to some thousand rows.

    Attributes:
        numbers: The rows' line numbers.
        ragged: Each row's number of cells, if those differ. The `columns` pad the shorter rows.
    """

    numbers: Array
    columns: list[Cells]
    ragged: Array | None = None

    @property
    def width(self) -> int:
        return len(self.columns)

    def widths(self) -> Counter[int]:
        """How many rows have each number of cells."""
        if self.ragged is None:
            return Counter({self.width: len(self.numbers)})
        return Counter(self.ragged.tolist())

    def cells(self, index: int) -> Cells:
        """A column as it is held. Past the rows' end its cells are empty."""
        if index < self.width:
            return self.columns[index]
        return Coded([""], np.zeros(len(self.numbers), np.uint8))

    def is_plain(self, index: int) -> bool:
        """Whether a column is known to hold only plain strings: no list, and no sheet's number."""
        return not isinstance(self.cells(index), list)

    def are_texts(self, index: int) -> bool:
        """Whether a column is known to hold plain strings, none of them blank or a written list."""
        if isinstance(cells := self.cells(index), Spans):
            unsure = cells.take(~cells.begin_solidly(_LIST_STARTS)).tolist()
        elif isinstance(cells, Coded):
            unsure = cells.values
        else:
            return False
        return all(text.strip() and as_value(text) is text for text in unsure)

    def column(self, index: int) -> list[Any]:
        """Its cells."""
        cells = self.cells(index)
        return cells if isinstance(cells, list) else cells.tolist()

    def mapped(self, index: int, convert: Callable[[Any], Any]) -> Iterable[Any]:
        """The same, converted."""
        if isinstance(cells := self.cells(index), Coded):
            return cells.spread(map(convert, cells.values))
        return map(convert, self.column(index))

    def rows(self, indices: Iterable[int] | None = None) -> Iterator[Row]:
        """With these of the columns, or all."""
        columns = map(self.column, range(self.width) if indices is None else indices)
        rows: Iterable[list[Any]] = map(list, zip(*columns, strict=True))
        if self.ragged is not None and indices is None:
            rows = (cells[:width] for cells, width in zip(rows, self.ragged, strict=True))
        return zip(self.numbers.tolist(), rows, strict=True)

    def may_match(self, pattern: re.Pattern[str], may_begin: Callable[[str], bool]) -> bool:
        """Whether each column may have a cell that the pattern finds between two `JOINER`s.

        Most cells are ruled out by `may_begin`, which is asked about their first characters.
        """
        for cells in sorted(self.columns, key=_clearing_order):
            if isinstance(cells, Spans):
                texts = cells.take(cells.beginning(may_begin)).tolist()
            else:
                texts = cells.values if isinstance(cells, Coded) else [*map(str, cells)]
            if not pattern.search(JOINER.join(["", *texts, ""])):
                return False
        return True

    def only(self, flags: Array | Iterable[object]) -> Self:
        """The rows whose flag is true."""
        kept = np.flatnonzero(flags if isinstance(flags, np.ndarray) else np.fromiter(flags, bool))
        columns: list[Cells] = [
            [cells[place] for place in kept] if isinstance(cells, list) else cells.take(kept)
            for cells in self.columns
        ]
        ragged = None if self.ragged is None else self.ragged[kept]
        return type(self)(self.numbers[kept], columns, ragged)


def _clearing_order(cells: Cells) -> int:
    """Labels are the quickest to search. Of the others, long texts are the likeliest to differ."""
    if isinstance(cells, Spans):
        return int(cells.starts[-1] - cells.ends[-1])
    return -sys.maxsize if isinstance(cells, Coded) else 0


def would_swell(width: int, rows: int, cells: int) -> bool:
    """Whether a block of rows with so many cells in all would be nearly all padding."""
    return width * rows > _MAX_SWELLING * cells


def as_blocks(rows: Sequence[Row]) -> list[Block]:
    """Rows that are in memory, as one block, unless a few very wide ones would swell that."""
    if not rows:
        return []
    numbers, cells = zip(*rows, strict=True)
    widths = [*map(len, cells)]
    if would_swell(max(widths), len(rows), sum(widths)):
        return as_blocks(rows[: len(rows) // 2]) + as_blocks(rows[len(rows) // 2 :])
    held = as_cells if max(widths) <= MANY_COLUMNS else list
    columns: list[Cells] = [*map(held, itertools.zip_longest(*cells, fillvalue=""))]
    ragged = np.array(widths) if min(widths) < len(columns) else None
    return [Block(np.array(numbers), columns, ragged)]
