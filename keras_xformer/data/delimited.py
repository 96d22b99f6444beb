"""The rows of a table whose cells are set apart by tabs, semicolons or commas."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.streams import MAX_LINE_CHARACTERS

Row = tuple[int, list[Any]]  # A line number, and its cells.


class _Parse(NamedTuple):
    rows: Stream[Row]
    evenness: float  # The share of rows that have the usual number of cells, if more than one.
    broken: int = 0  # The first line of a row whose quoting is broken.


class _BrokenQuoting(Exception):
    pass


def table_rows(file: InputFile, keep_spaces: bool = False) -> Stream[Row]:
    """The rows that hold anything, under the separator that splits most of them alike.

    Spaces before a cell are skipped. Where offsets count them, `keep_spaces` skips them only if
    every row has one after a separator.
    """
    tabs = _tab_parse(file)
    if tabs.evenness == 1:  # Sentences hold commas and semicolons, but hardly tabs.
        return tabs.rows
    parses = [_quoted_parse(file, separator) for separator in ";,"]
    other = max(parses, key=lambda parse: parse.evenness)
    if tabs.evenness >= max(0.5, other.evenness):
        return tabs.rows
    if other.evenness < 0.5 and (broken := max(parse.broken for parse in parses)):
        raise ValueError(f"{file.path}, line {broken}, has a stray or unclosed quotation mark.")
    if not other.evenness:
        raise ValueError(f"{file.path} is not a table: it has no tabs, semicolons or commas.")
    if parses[0].evenness == parses[1].evenness == 1 and not _has_decimal_commas(parses[0].rows):
        raise ValueError(f"Both commas and semicolons split {file.path} evenly. Give it a header.")
    if keep_spaces:
        exact = _quoted_parse(file, ";,"[parses.index(other)], skip_spaces=False)
        is_spaced = (
            any(x.startswith(" ") for x in cells[1:]) for _, cells in exact.rows if cells[1:]
        )
        if exact.evenness >= other.evenness and not all(is_spaced):
            return exact.rows
    return other.rows


def one_column(file: InputFile) -> Stream[Row] | None:
    """The rows of a CSV file whose first line, like all its rows, is one cell. Otherwise None."""
    commas = _quoted_parse(file, ",")
    has_others = re.search("[;\t]", next((line for line in file if line.strip()), ""))
    return None if commas.evenness or commas.broken or has_others else commas.rows


def _has_decimal_commas(rows: Stream[Row]) -> bool:
    return any(re.fullmatch(r"\s*-?\d+,\d+\s*", cell) for _, cells in rows for cell in cells)


def _measured(rows: Stream[Row]) -> _Parse:
    try:
        widths = Counter(len(cells) for _, cells in rows)
    except _BrokenQuoting as error:
        return _Parse(rows, 0, error.args[0])
    usual = max((count for width, count in widths.items() if width > 1), default=0)
    return _Parse(rows, usual / max(widths.total(), 1))


def _tab_parse(file: InputFile) -> _Parse:
    """Corpora keep quotation marks as text. Spreadsheets quote all cells, or those that need it."""
    plain = _measured(
        Stream(lambda: ((n, line.split("\t")) for n, line in enumerate(file, 1) if line.strip()))
    )
    cells = Stream(lambda: (cell for _, row in plain.rows for cell in row if cell))
    marked = Stream(lambda: (cell for cell in cells if '"' in cell))
    if not any('"' in text for text in file.blocks()):
        return plain
    quoted = _quoted_parse(file, "\t")
    if quoted.broken or not (quoted.evenness > plain.evenness or are_quoted(cells, marked)):
        return plain
    return quoted


def are_quoted(cells: Iterable[str], marked: Iterable[str]) -> bool:
    """Whether the `marked` of the cells, which hold quotation marks, are a spreadsheet's."""
    if not all(x[0] == x[1:][-1:] == '"' and '"' not in x[1:-1].replace('""', "") for x in marked):
        return False
    return all('"' in x for x in cells) or all(re.search('[",;]', x[1:-1]) for x in marked)


def _quoted_parse(file: InputFile, separator: str, skip_spaces: bool = True) -> _Parse:
    def rows() -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        # A spreadsheet may end its rows in CR, and the lines within a cell in LF.
        lines = (
            line for text in file.blocks(keep_ends=True) for line in io.StringIO(text, newline="")
        )
        spaced, line = skip_spaces and separator != "\t", 1
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                is_hint = line == 1 and separator.join(cells).lower() == f"sep={separator}"
                if "".join(cells).strip() and not is_hint:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error:
            raise _BrokenQuoting(line) from None

    return _measured(Stream(rows))
