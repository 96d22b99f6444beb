"""A table's rows, which can also be gone through by column, or by a column's distinct cells."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from keras_xformer.data.blocks import Block, Row, as_blocks
from keras_xformer.data.cells import Coded
from keras_xformer.data.lines import Item, Stream, in_runs
from keras_xformer.data.spooling import Spooled
from keras_xformer.lazy_numpy import np

# A cell, with the number of the first row that has it and how many do.
Tallied = tuple[int, Any, int]

_MAX_REMEMBERED = 10_000  # Distinct cells, so that memory stays bounded.


class Rows(Stream[Row]):
    """Each pass calls `read` for the blocks. Going row by row is the slowest way through them."""

    def __init__(self, read: Callable[[], Iterable[Block]]) -> None:
        self.blocks = blocks = Stream(lambda: (block for block in read() if len(block.numbers)))
        super().__init__(lambda: itertools.chain.from_iterable(map(Block.rows, blocks)))

    @classmethod
    def spooled(cls, read: Callable[[], Iterable[list[Block]]]) -> "Rows":
        """The rows of a file that is parsed only once, into a few blocks at a time."""
        parts = Spooled(read)
        return cls(lambda: itertools.chain.from_iterable(parts))

    @classmethod
    def held(cls, rows: Iterable[Row]) -> "Rows":
        """Those of a sheet, which is in memory."""
        return cls(lambda: itertools.chain.from_iterable(map(as_blocks, in_runs(rows, 256))))

    def by_block(self, items: Callable[[Block], Iterable[Item]]) -> Stream[Item]:
        """The items of one block after those of another."""
        return Stream(lambda: itertools.chain.from_iterable(map(items, self.blocks)))

    def widths(self) -> Counter[int]:
        """How many rows have each number of cells."""
        counts = Counter[int]()
        for block in self.blocks:
            counts.update(block.widths())
        return counts

    def after(self, count: int) -> "Rows":
        """The rows without the first few."""
        return self.without({number for number, _ in itertools.islice(self, count)})

    def without(self, numbers: set[int]) -> "Rows":
        """The rows that have other numbers."""
        last = max(numbers, default=-1)

        def kept(block: Block) -> Block:
            is_left_out = block.numbers[0] <= last and np.isin(block.numbers, list(numbers))
            return block.only(~is_left_out) if np.any(is_left_out) else block

        return Rows(lambda: map(kept, self.blocks)) if numbers else self

    def where(self, index: int, test: Callable[[Any], bool]) -> "Rows":
        """The rows whose cell in a column passes the test."""
        flags = _for_each_cell(index, test)
        return Rows(lambda: (block.only(flags(block)) for block in self.blocks))

    def wider_than(self, width: int) -> "Rows":
        """The rows that have more cells."""

        def kept(block: Block) -> Block:
            if min(block.widths()) > width:
                return block
            return block.only(len(cells) > width for _, cells in block.rows())

        return Rows(lambda: map(kept, self.blocks))

    def unlike(self, cells: list[str], indices: Sequence[int] | None = None) -> "Rows":
        """The rows that do not have just these cells, in all their columns or in some."""

        def kept(block: Block) -> Block:
            if cells[0] not in block.column(indices[0] if indices else 0):
                return block
            return block.only(others != cells for _, others in block.rows(indices))

        return Rows(lambda: map(kept, self.blocks))

    def column(self, index: int) -> Stream[Any]:
        """Its cells. That of a row which ends before it is empty."""
        return self.by_block(lambda block: block.column(index))

    def mapped(self, index: int, convert: Callable[[Any], Item]) -> Stream[Item]:
        """A column's cells, converted. Equal cells may share one result."""
        return self.by_block(_for_each_cell(index, convert))

    def tally(self, index: int) -> Stream[Tallied]:
        """A column's distinct cells, in the order in which they first come.

        If there are very many, one may come again, with the count of its further rows.
        """
        parts = Spooled(lambda: _tallies(self.blocks, index)).filled()
        return Stream(lambda: itertools.chain.from_iterable(parts))


def _for_each_cell(index: int, convert: Callable[[Any], Item]) -> Callable[[Block], Iterable[Item]]:
    cached = functools.lru_cache(_MAX_REMEMBERED)(convert)
    return lambda block: block.mapped(index, cached if block.is_plain(index) else convert)


def _tallies(blocks: Iterable[Block], index: int) -> Iterator[list[Tallied]]:
    counts, firsts = Counter[Hashable](), dict[Hashable, tuple[int, Any]]()

    def keys(block: Block) -> Iterable[Hashable]:
        return block.column(index) if block.is_plain(index) else map(_key, block.column(index))

    def tallied() -> list[Tallied]:
        return [(number, cell, counts[key]) for key, (number, cell) in firsts.items()]

    for block in blocks:
        if isinstance(held := block.cells(index), Coded):
            for value, count in zip(held.values, held.counts(), strict=True):
                counts[value] += count
        else:
            counts.update(keys(block))
        if len(counts) > len(firsts):
            rows = zip(block.numbers.tolist(), block.column(index), strict=True)
            for key, first in zip(keys(block), rows, strict=True):
                firsts.setdefault(key, first)
                if len(firsts) == len(counts):
                    break
        if len(counts) > _MAX_REMEMBERED:
            yield tallied()
            counts.clear()
            firsts.clear()
    yield tallied()


def _key(cell: Any) -> Hashable:
    """A list has no hash, and a sheet's cells may show one text for different numbers."""
    return cell if type(cell) is str else (repr(cell), getattr(cell, "number", ""))
