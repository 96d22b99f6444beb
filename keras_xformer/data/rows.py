"""A file's rows of cells, whatever sets them apart. Nothing here holds more than a row."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_xformer.data.lines import Stream, TextFile
from keras_xformer.data.streams import MAX_LINE_CHARACTERS

Row = tuple[int, list[Any]]  # A line number, and its cells.


def is_json_lines(path: str | os.PathLike[str]) -> bool:
    """Whether the name says JSON Lines."""
    return Path(path).name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not blank. A line of no JSON gives None."""
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None


def not_an_object(file: TextFile, number: int) -> ValueError:
    """The error for that line."""
    return ValueError(
        f"{file.path}, line {number}, is not a JSON object on one line. The file must be JSON "
        "Lines, with no array around the objects and no commas between them."
    )


def json_rows(file: TextFile) -> Stream[Row]:
    """The objects as a table, with their keys as its header."""

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in json_values(file):
            if not isinstance(record, dict):
                raise not_an_object(file, number)
            yield number, {key.lower(): value for key, value in record.items()}

    def rows() -> Iterator[Row]:
        yield 0, keys
        for number, record in records():
            yield number, [_cell(record.get(key)) for key in keys]

    keys = list(dict.fromkeys(key for _, record in records() for key in record))
    return Stream(rows)


def _cell(value: Any) -> Any:
    """Lists stay lists, and so are no text, like objects. All else is as it would be in a table."""
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else "" if value is None else str(value)


class _Parse(NamedTuple):
    rows: Stream[Row]
    evenness: float  # The share of rows that have the usual number of cells, if more than one.
    broken: int = 0  # The first line of a row whose quoting is broken.


class _BrokenQuoting(Exception):
    pass


def table_rows(file: TextFile) -> Stream[Row]:
    """The rows that hold anything, under the separator that splits most of them alike."""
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
    return other.rows


def _has_decimal_commas(rows: Stream[Row]) -> bool:
    return any(re.fullmatch(r"\s*-?\d+,\d+\s*", cell) for _, cells in rows for cell in cells)


def _measured(rows: Stream[Row]) -> _Parse:
    try:
        widths = Counter(len(cells) for _, cells in rows)
    except _BrokenQuoting as error:
        return _Parse(rows, 0, error.args[0])
    usual = max((count for width, count in widths.items() if width > 1), default=0)
    return _Parse(rows, usual / max(widths.total(), 1))


def _tab_parse(file: TextFile) -> _Parse:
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


def _quoted_parse(file: TextFile, separator: str) -> _Parse:
    def rows() -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        # A spreadsheet may end its rows in CR, and the lines within a cell in LF.
        lines = (line for text in file.blocks() for line in io.StringIO(text, newline=""))
        spaced, line = separator != "\t", 1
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
