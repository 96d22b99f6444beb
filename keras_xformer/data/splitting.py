"""From a delimited file's bytes to blocks of cells, with NumPy.

The rules are those of the `csv` module with `strict`, and the tests hold the two equal. That module
alone takes ten times as long as pandas. pyarrow's reader lets broken quoting pass, tells no line
numbers, and cannot skip spaces.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from keras_xformer.data.blocks import MANY_COLUMNS, Block, as_blocks, would_swell
from keras_xformer.data.cells import MAX_LABEL_BYTES, SKIPPED, Spans, coded_if_repeated
from keras_xformer.data.lines import InputFile
from keras_xformer.data.streams import MAX_LINE_CHARACTERS, count_characters
from keras_xformer.lazy_numpy import Array, np

_LF, _CR, _QUOTE, _SPACE = b'\n\r" '
# Blocks begin small, since the first rows are read often, and show that a separator is wrong.
_FIRST_BYTES, _MAX_BYTES, _GROWTH = 2**11, 2**19, 16
# Splitting takes about 100 bytes for each mark. Each block has a cost for each column.
_MARKS_IN_BLOCK, _MIN_ROWS = 24_000, 500
_SPACES = re.compile(b" *")


class BrokenQuoting(Exception):
    """Its argument is the first line of the row with a stray or unclosed quotation mark."""


class Dialect(NamedTuple):
    """How a file is split.

    Attributes:
        is_quoted: Whether a cell in quotation marks may hold separators and line breaks.
            Otherwise such a mark is text like any other.
        skips_spaces: Whether spaces before a cell are left out.
    """

    separator: str
    is_quoted: bool = True
    skips_spaces: bool = False


class _Rows(NamedTuple):
    """The whole and sound rows with which a text begins."""

    cells: Spans  # Row after row.
    widths: Array
    lines: Array  # Before each row, and before the rest.
    size: int  # Their bytes.
    marks: int  # Those of the whole text.
    is_rest_broken: bool


def split(file: InputFile, dialect: Dialect) -> Iterator[list[Block]]:
    """The rows that hold anything."""
    line, size, rest = 1, _FIRST_BYTES, b""
    parts = _with_short_start(file.byte_blocks(keep_ends=dialect.is_quoted))
    # An unfinished row is split again with what follows. Doubling it keeps that linear.
    while more := _at_least(max(size, len(rest)), parts):
        end = b"" if more[-1].endswith((b"\n", b"\r")) else b"\n"
        text = bytearray().join([b"\n", rest, *more, end, bytes(MAX_LABEL_BYTES)])
        rows = _rows(text, dialect)
        blocks = _blocks(rows, line)
        if line == 1 and blocks and _names_separator(text, dialect):
            blocks[0] = blocks[0].only(blocks[0].numbers > 1)
        yield blocks
        line += int(rows.lines[-1])
        scale = max(_MARKS_IN_BLOCK / rows.marks, _MIN_ROWS / len(rows.lines))
        size = min(int(len(text) * scale), _GROWTH * size, _MAX_BYTES)
        rest = bytes(text[rows.size : -MAX_LABEL_BYTES])
        if rows.is_rest_broken:
            break
    if rest:
        raise BrokenQuoting(line)


def _with_short_start(parts: Iterator[bytes]) -> Iterator[bytes]:
    first = next(parts, b"")
    cut = first.find(b"\n", _FIRST_BYTES) + 1
    return itertools.chain(filter(None, [first[:cut], first[cut:]]), parts)


def _at_least(size: int, parts: Iterator[bytes]) -> list[bytes]:
    taken = []
    for part in parts:
        taken.append(part)
        if (size := size - len(part)) < 0:
            break
    return taken


def _names_separator(text: bytearray, dialect: Dialect) -> bool:
    """Whether it begins with the line that tells Excel the separator."""
    hint = f'(?i)\n *("?)sep={dialect.separator}\\1 *[\r\n]'
    return dialect.is_quoted and bool(re.match(hint.encode(), text))


def _rows(text: bytearray, dialect: Dialect) -> _Rows:
    """Works on the text's *marks*: its separators, line breaks and quotation marks.

    It begins with a line break, so that each cell lies between two marks.
    """
    data = np.frombuffer(text, np.uint8)
    # A spreadsheet may end its rows in CR, and the lines within a cell in LF.
    has_returns, has_quotes = (dialect.is_quoted and x in text for x in (_CR, _QUOTE))
    is_mark = data == _LF
    if has_returns:
        is_return = data == _CR
        is_mark[1:] &= ~is_return[:-1]
        is_mark |= is_return
    if has_quotes:
        is_mark |= data == _QUOTE
    is_mark |= data == ord(dialect.separator)
    marks = np.flatnonzero(is_mark)
    kinds, nexts = data.take(marks), marks + 1
    if has_returns:
        nexts += (kinds == _CR) & (data.take(nexts) == _LF)
    is_break = (kinds == _LF) | (kinds == _CR) if has_returns else kinds == _LF
    breaks, faults = np.flatnonzero(is_break), list[int]()
    starts = _past_spaces(data, nexts) if dialect.skips_spaces else nexts
    if has_quotes:
        is_edge, doubles, faults = _quoting(data, marks, kinds, starts)
        lines = np.flatnonzero(is_edge[breaks])
        edges = np.flatnonzero(is_edge)
        row_ends, starts, ends = np.flatnonzero(is_break[edges]), starts[edges], marks[edges[1:]]
        is_quoted = data.take(starts) == _QUOTE
        starts, ends = starts + is_quoted, ends - is_quoted[:-1]
    else:
        row_ends, lines, ends = breaks, np.arange(len(breaks)), marks[1:]
    sizes = nexts[breaks[lines]]  # Where each row begins, and the rest.
    count = int(np.searchsorted(sizes, min(faults, default=len(data)), "right"))
    if has_quotes:
        data[doubles[doubles < sizes[count - 1]]] = SKIPPED
    last = row_ends[count - 1]
    cells = Spans(data, starts[:last], ends[:last])
    widths = np.diff(row_ends[:count])
    return _Rows(cells, widths, lines[:count], sizes[count - 1], len(marks), bool(faults))


def _past_spaces(data: Array, places: Array) -> Array:
    """From each place, the first that holds no space."""
    solid: Array = places + (data.take(places) == _SPACE)
    more = np.flatnonzero(data.take(solid) == _SPACE)  # One space is usual, and several are rare.
    solid[more] = [match.end() for x in solid[more] if (match := _SPACES.match(data.data, x))]
    return solid


def _quoting(
    data: Array, marks: Array, kinds: Array, starts: Array
) -> tuple[Array, Array, list[int]]:
    """Which marks end a cell, where a quotation mark is only another's double, and any faults.

    Quotation marks are taken in runs. An even run changes nothing. An odd one closes a quoted
    cell, or else opens one if a cell begins with it, or else is text, as in `5" disk`.
    """
    is_edge = kinds != _QUOTE
    quotes = np.flatnonzero(~is_edge)
    places = marks[quotes]
    firsts = np.flatnonzero(np.diff(places, prepend=-1) > 1)  # Of each run, among the quotes.
    sizes, runs, places = np.diff(firsts, append=len(quotes)), quotes[firsts], places[firsts]
    is_odd, is_first = (sizes & 1) == 1, is_edge[runs - 1] & (starts[runs - 1] == places)
    # After an odd run that begins no cell, none is open. From there, the odd ones take turns.
    turns = np.cumsum(is_odd)
    turns -= np.maximum.accumulate(turns * (is_odd & ~is_first))
    is_open = np.append(False, (turns & 1) == 1)  # Before each run, and after the last.
    is_edge &= ~is_open.repeat(np.diff(runs, prepend=0, append=len(marks)))

    opens = is_first & ~is_open[:-1]
    is_in_cell = opens | is_open[:-1]
    closes = is_in_cell & ~is_open[1:]
    following = runs + sizes  # A closed cell must end at once, with the next mark.
    faults = places[closes & (marks[following] != places + sizes)][:1].tolist()
    if len(data) > MAX_LINE_CHARACTERS:
        ends = [*(places + sizes - 1)[closes], len(data) - MAX_LABEL_BYTES]
        faults += [
            a for a, b in zip(places[opens], ends, strict=False) if _is_long(data[a + 1 : b])
        ]

    # Within a cell they come in pairs, each of which stands for one.
    several = np.flatnonzero(is_in_cell & (sizes > 1))
    pairs = (sizes[several] - opens[several]) // 2
    offsets = places[several] + opens[several] - 2 * (np.cumsum(pairs) - pairs)
    return is_edge, offsets.repeat(pairs) + 2 * np.arange(pairs.sum()), faults


def _is_long(cell: Array) -> bool:
    return len(cell) > MAX_LINE_CHARACTERS < count_characters(cell.tobytes())


def _blocks(rows: _Rows, line: int) -> list[Block]:
    """Without the rows that are blank."""
    firsts = np.cumsum(rows.widths) - rows.widths
    kept = _filled(rows.cells, firsts, rows.widths)
    numbers, firsts, widths = line + rows.lines[:-1][kept], firsts[kept], rows.widths[kept]
    if not len(numbers):
        return []
    width = int(widths.max())
    if width <= MANY_COLUMNS and not would_swell(width, len(widths), widths.sum()):
        ragged = widths if widths.min() < width else None

        def column(index: int) -> Spans:
            if ragged is None:
                return rows.cells.take(firsts + index)
            data, starts, ends = rows.cells.take(firsts + np.minimum(index, ragged - 1))
            return Spans(data, np.where(index < ragged, starts, ends), ends)

        return [Block(numbers, [coded_if_repeated(column(i)) for i in range(width)], ragged)]
    cells = rows.cells.tolist()
    spans = zip(numbers.tolist(), firsts.tolist(), widths.tolist(), strict=True)
    return as_blocks([(number, cells[first : first + size]) for number, first, size in spans])


def _filled(cells: Spans, firsts: Array, widths: Array) -> Array:
    """Whether each row holds more than white space. As a rule, two bytes of a cell show that."""
    is_filled = cells.take(firsts).begin_solidly()
    unsure = np.flatnonzero(~is_filled)
    is_filled[unsure] = cells.take(firsts[unsure] + widths[unsure] - 1).begin_solidly()
    if not is_filled.all():
        unsure = np.flatnonzero(np.repeat(~is_filled, widths) & (cells.ends > cells.starts))
        filled = unsure[[bool(cell.strip()) for cell in cells.take(unsure).tolist()]]
        is_filled[np.searchsorted(firsts, filled, "right") - 1] = True
    return is_filled
