"""The rows of a table whose cells are set apart by tabs, semicolons or commas."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from keras_xformer.data.blocks import Block
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.rows import Rows
from keras_xformer.data.splitting import BrokenQuoting, Dialect, split


class _Parse:
    """One way to split a file. It is read only as far as a question about it needs."""

    def __init__(self, file: InputFile, dialect: Dialect) -> None:
        self.rows = Rows.spooled(lambda: split(file, dialect))

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether all rows have the same number of cells, and more than one."""
        with contextlib.suppress(BrokenQuoting):
            widths = (width for block in self.rows.blocks for width in block.widths())
            return (first := next(widths, 0)) > 1 and all(width == first for width in widths)
        return False

    @property
    def evenness(self) -> float:
        """The share of rows that have the usual number of cells, if more than one."""
        return self._measures[0]

    @property
    def broken(self) -> int:
        """The first line of a row whose quoting is broken, or 0."""
        return self._measures[1]

    @functools.cached_property
    def _measures(self) -> tuple[float, int]:
        try:
            widths = self.rows.widths()
        except BrokenQuoting as error:
            return 0, error.args[0]
        return _usual_share(widths), 0

    @property
    def trimmed_evenness(self) -> float:
        """`evenness` without the blank cells that end a row. It is far slower to find."""
        if not self.evenness:
            return 0
        filled = ([i for i, x in enumerate(cells, 1) if x.strip()] for _, cells in self.rows)
        return _usual_share(Counter(max(places, default=0) for places in filled))


def _usual_share(widths: Counter[int]) -> float:
    usual = max((count for width, count in widths.items() if width > 1), default=0)
    return usual / max(widths.total(), 1)


def table_rows(file: InputFile, keep_spaces: bool = False) -> Rows:
    """The rows that hold anything, under the separator that splits most of them alike.

    Spaces before a cell are skipped. Where offsets count them, `keep_spaces` skips them only if
    every row has one after a separator.
    """
    plain, quoted = _Parse(file, Dialect("\t", is_quoted=False)), _Parse(file, Dialect("\t"))
    tabs = functools.cache(lambda: quoted if _are_tabs_quoted(file, plain, quoted) else plain)
    # Sentences hold commas and semicolons, but hardly tabs.
    if (plain.is_even or quoted.is_even) and tabs().is_even:
        return tabs().rows
    semicolons, commas = parses = [_Parse(file, Dialect(x, skips_spaces=True)) for x in ";,"]
    if semicolons.is_even and commas.is_even and not _has_decimal_commas(semicolons.rows):
        raise ValueError(f"Both commas and semicolons split {file.path} evenly. Give it a header.")
    if not (other := next((parse for parse in parses if parse.is_even), None)):
        other = max(parses, key=lambda parse: parse.evenness)
        if tabs().evenness >= max(0.5, other.evenness):
            return tabs().rows
        # Sound quoting looks broken under the wrong separator.
        broken = max(parse.broken for parse in parses)
        if broken and other.evenness < 0.5 and other.trimmed_evenness < 0.5:
            raise ValueError(f"{file.path}, line {broken}, has a stray or unclosed quotation mark.")
        if not other.evenness:
            raise ValueError(f"{file.path} is not a table: it has no tabs, semicolons or commas.")
    if keep_spaces:
        exact = _Parse(file, Dialect(";,"[parses.index(other)]))
        is_spaced = (
            any(x.startswith(" ") for x in cells[1:]) for _, cells in exact.rows if cells[1:]
        )
        if exact.evenness >= other.evenness and not all(is_spaced):
            return exact.rows
    return other.rows


def one_column(file: InputFile) -> Rows | None:
    """The rows of a CSV file whose first line, like all its rows, is one cell. Otherwise None."""
    commas = _Parse(file, Dialect(",", skips_spaces=True))
    has_others = re.search("[;\t]", next((line for line in file if line.strip()), ""))
    return None if has_others or commas.evenness or commas.broken else commas.rows


def _has_decimal_commas(rows: Rows) -> bool:
    return any(re.fullmatch(r"\s*-?\d+,\d+\s*", cell) for _, cells in rows for cell in cells)


def _are_tabs_quoted(file: InputFile, plain: _Parse, quoted: _Parse) -> bool:
    """Corpora keep quotation marks as text. Spreadsheets quote all cells, or those that need it."""

    def filled(block: Block) -> Iterator[str]:
        return filter(None, itertools.chain.from_iterable(map(block.column, range(block.width))))

    if not any(b'"' in block for block in file.byte_blocks()):
        return False
    if not plain.is_even and quoted.evenness > plain.evenness:
        return True
    cells = plain.rows.by_block(filled)
    marked = Stream(lambda: (cell for cell in cells if '"' in cell))
    return are_quoted(cells, marked) and not quoted.broken


def are_quoted(cells: Iterable[str], marked: Iterable[str]) -> bool:
    """Whether the `marked` of the cells, which hold quotation marks, are a spreadsheet's."""
    if not all(x[0] == x[1:][-1:] == '"' and '"' not in x[1:-1].replace('""', "") for x in marked):
        return False
    return all('"' in x for x in cells) or all(re.search('[",;]', x[1:-1]) for x in marked)
