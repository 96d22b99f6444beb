"""From a delimited file's text to blocks of cells.

The text is split a block at a time, by the methods of `str`. The `csv` module goes character by
character, and alone takes four times as long as pandas. pyarrow's reader lets broken quoting pass,
and tells no line numbers. The tests hold these rules equal to those of `csv`, with `strict`.
"""

import array
import re
from collections.abc import Iterator, Sequence

from keras_xformer.data.blocks import JOINER, Block, as_blocks, packed
from keras_xformer.data.lines import InputFile
from keras_xformer.data.streams import MAX_LINE_CHARACTERS

# No text file holds these. In *marked* text a `JOINER` ends each cell, and a row ends with one
# more cell, which is `_END`.
_END, _QUOTED = "\1", "\2"
_ROW_END = f"{JOINER}{_END}{JOINER}"


class BrokenQuoting(Exception):
    """Its argument is the first line of the row with a stray or unclosed quotation mark."""


def split_plainly(file: InputFile, separator: str) -> Iterator[list[Block]]:
    """The rows that hold anything, where a quotation mark is text like any other."""
    line = 1
    for text in file.blocks():
        marked = _marked(text if text.endswith("\n") else f"{text}\n", separator, ["\n"])
        numbers = range(line, line := line + marked.count(_END))
        yield _blocks(marked, numbers)


def split_quoted(file: InputFile, separator: str, skip_spaces: bool) -> Iterator[list[Block]]:
    """The same, where a cell in quotation marks may hold separators and line breaks."""
    line, rest, texts = 1, "", file.blocks(keep_ends=True)
    while text := _at_least(len(rest), texts):
        text = rest + text + ("" if text.endswith(("\n", "\r")) else "\n")
        parts = _around_quoted(text, separator, skip_spaces)
        rest, is_broken = "", False
        if faulty := _faulty_cell(parts, separator, len(text)):
            is_broken = bool(parts[faulty + 1]) or len(parts[faulty]) > MAX_LINE_CHARACTERS
            parts, rest = _cut_row(parts[: faulty + 1])
        marked, has_breaks = _unquoted(parts, separator, skip_spaces)
        numbers, next_line = _line_numbers(marked, line, has_breaks)
        if line == 1 and (hint := re.match(f"(?i)sep=({JOINER}|{separator}){_ROW_END}", marked)):
            marked, numbers = marked[hint.end() :], numbers[1:]
        yield _blocks(marked, numbers)
        line = next_line
        if is_broken:
            break
    if rest:
        raise BrokenQuoting(line)


def _at_least(size: int, texts: Iterator[str]) -> str:
    """An unfinished row is split again with what follows. Doubling it keeps that linear."""
    taken = []
    for text in texts:
        taken.append(text)
        if (size := size - len(text)) < 0:
            break
    return "".join(taken)


def _around_quoted(text: str, separator: str, skip_spaces: bool) -> list[str]:
    """In turns, other text and what a quoted cell holds. The last cell may be unclosed."""
    if '"' not in text:
        return [text]
    inner, cell = rf"[^{separator}\r\n]", '([^"]*(?:""[^"]*)*)"?'
    # A pattern that begins with the mark itself is found several times as fast.
    parts = re.split(f'"(?<!{inner}"){cell}', text)
    if skip_spaces and '"' in (others := _QUOTED.join(parts[::2])) and ' "' in others:
        return re.split(f'(?<!{inner}) *"{cell}', text)
    return parts


def _faulty_cell(parts: list[str], separator: str, size: int) -> int | None:
    """The index of the first quoted cell that is too long, or after which its cell does not end."""
    others = _QUOTED.join(parts[::2])
    found = re.search(rf"{_QUOTED}(?![{separator}\r\n])", others)
    faulty = [2 * others.count(_QUOTED, 0, found.end()) - 1] if found else []
    if size > MAX_LINE_CHARACTERS:
        faulty += [i for i in range(1, len(parts), 2) if len(parts[i]) > MAX_LINE_CHARACTERS]
    return min(faulty, default=None)


def _cut_row(parts: list[str]) -> tuple[list[str], str]:
    """The parts before the last row, and that row's text, which ends within a quoted cell."""
    at = len(parts) - 2
    while not (start := max(map(parts[at].rfind, "\r\n")) + 1) and at:
        at -= 2
    return [*parts[:at], parts[at][:start]], '"'.join(parts[at:])[start:]


def _unquoted(parts: list[str], separator: str, skip_spaces: bool) -> tuple[str, bool]:
    """The marked text, and whether any cell holds a line break."""
    # A spreadsheet may end its rows in CR, and the lines within a cell in LF.
    marked = _marked(_QUOTED.join(parts[::2]), separator, ["\r\n", "\r", "\n"])
    if skip_spaces:
        marked = re.sub(f"{JOINER} +", JOINER, marked.lstrip(" "))
    if not parts[1:]:
        return marked, False
    quoted, pieces = _QUOTED.join(parts[1::2]), parts.copy()
    pieces[::2] = marked.split(_QUOTED)
    if '"' in quoted:
        pieces[1::2] = quoted.replace('""', '"').split(_QUOTED)
    return "".join(pieces), "\n" in quoted or "\r" in quoted


def _marked(text: str, separator: str, line_ends: Sequence[str]) -> str:
    text = text.replace(separator, JOINER)
    for end in line_ends:
        text = text.replace(end, _ROW_END) if end[0] in text else text
    return text


def _line_numbers(marked: str, line: int, has_breaks: bool) -> tuple[Sequence[int], int]:
    """The line on which each row begins, and the one after the last row."""
    if not has_breaks:
        return range(line, line := line + marked.count(_END)), line
    numbers = array.array("q", [line])
    if "\r" in marked:
        marked = marked.replace("\r\n", "\n").replace("\r", "\n")
    for piece in marked.split("\n"):
        numbers.extend(range(line + 1, line := line + 1 + piece.count(_END)))
    return numbers[:-1], numbers[-1]


def _blocks(marked: str, numbers: Sequence[int]) -> list[Block]:
    """Without the rows that are blank."""
    if not numbers:
        return []
    cells = marked.split(JOINER)
    cells.pop()
    step = cells.index(_END) + 1
    if cells[step - 1 :: step] == [_END] * len(numbers):
        columns = [cells[index::step] for index in range(step - 1)]
        if any(all(map(str.strip, column)) for column in columns):
            return [Block(numbers, [*map(packed, columns)])]
    rows = zip(numbers, (row.split(JOINER) for row in marked.split(_ROW_END)), strict=False)
    return as_blocks([row for row in rows if "".join(row[1]).strip()])
