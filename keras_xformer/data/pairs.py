"""Sentence pairs, from two aligned files or from one table."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_xformer.data.lines import read_lines, read_text, split_lines

_SOURCE_NAMES = frozenset({"source", "src", "input", "text", "original"})
_TARGET_NAMES = frozenset({"target", "tgt", "trg", "output", "translation", "reference"})

# A header of two languages names the source and then the target.
_LANGUAGES = frozenset(
    "ar arabic cs czech da danish de deu deutsch el en eng english es español fi finnish fr fra "
    "français french ger german greek hi hindi hu hungarian it ita italian ja japanese ko korean "
    "nl dutch pl polish pt por portuguese ro romanian ru rus russian spa spanish sv swedish tr "
    "turkish uk ukrainian vi vietnamese zh chinese".split()
)

Row = tuple[int, list[str]]  # A line number, and the cells that start there.


class Pairs(NamedTuple):
    """Sources and their targets. Pairs that are blank on a side are still among them."""

    sources: list[str]
    targets: list[str]


def read_parallel(
    source: str | os.PathLike[str], target: str | os.PathLike[str], encoding: str | None = None
) -> Pairs:
    """Read two files in which line n of one translates line n of the other."""
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    shared = min(len(sources), len(targets))
    if any(line.strip() for line in sources[shared:] + targets[shared:]):
        raise ValueError(
            f"{source} has {len(sources)} lines, but {target} has {len(targets)}. "
            "Each line needs its translation on the same line of the other file."
        )
    return Pairs(sources[:shared], targets[:shared])


def read_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> Pairs:
    """Read JSON Lines, or a table separated by tabs, semicolons or commas.

    Args:
        path: The file.
        columns: The source's and the target's column, as header names or as numbers from 1. Not
            needed for two columns with no header, or for columns named `source` and `target`.
        encoding: As for `read_lines`.
    """
    if columns is not None and (isinstance(columns, str) or len(columns) != 2):
        raise ValueError(f"Name two columns, the source's and the target's, not {columns!r}.")
    text = read_text(path, encoding)
    if Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = _json_rows(text, path)
    else:
        rows = _table_rows(text, path)
    (source, target), rows = _find_columns(rows, columns, path)
    if not rows:
        raise ValueError(f"{path} has a header but no pairs.")
    return Pairs([cells[source] for _, cells in rows], [cells[target] for _, cells in rows])


def _json_rows(text: str, path: object) -> list[Row]:
    """The objects as a table, with their keys as its header."""
    records = []
    for number, line in enumerate(split_lines(text), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, line {number}, is not a JSON object on one line.")
        records.append((number, {key.lower(): value for key, value in record.items()}))
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [
        (number, ["" if record.get(key) is None else str(record[key]) for key in keys])
        for number, record in records
    ]
    return [(0, keys), *rows]


def _table_rows(text: str, path: object) -> list[Row]:
    """The rows that hold anything, under the separator that splits most of them alike."""

    def evenness(rows: list[Row]) -> float:
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    rows = _tab_rows(text)
    if evenness(rows) < 0.5:  # Sentences hold commas and semicolons, but no tabs.
        rows = max((_quoted_rows(text, separator) for separator in ";,"), key=evenness)
    if not evenness(rows):
        raise ValueError(
            f"{path} is not a table: no two columns are set apart by tabs, semicolons or commas, "
            "or a quotation mark is left open."
        )
    return rows


def _tab_rows(text: str) -> list[Row]:
    """Corpora keep quotation marks as text. Spreadsheets quote all cells, or those that need it."""
    lines = enumerate(split_lines(text), 1)
    plain = [(number, line.split("\t")) for number, line in lines if line.strip()]
    cells = [cell for _, row in plain for cell in row if cell]
    marked = [cell for cell in cells if '"' in cell]
    needed = len(marked) == len(cells) or all(re.search('[",;]', cell[1:-1]) for cell in marked)
    if marked and needed and all(re.fullmatch('"([^"]|"")*"', cell) for cell in marked):
        return _quoted_rows(text, "\t")
    return plain


def _quoted_rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    try:
        return [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error:
        return []


def _find_columns(
    rows: list[Row], columns: Sequence[str] | None, path: object
) -> tuple[tuple[int, int], list[Row]]:
    """The indices of the source and the target, and the rows below any header."""
    names = [str(column).strip().lower() for column in columns or ()]
    numbered = bool(names) and all(name.isdigit() for name in names)
    wanted = (
        [{name} for name in names] if names and not numbered else [_SOURCE_NAMES, _TARGET_NAMES]
    )
    found: list[int] = []
    for skipped, (_, cells) in enumerate(rows[:10]):  # A title may stand above the header.
        if any(sum(bool(cell.strip()) for cell in above) > 1 for _, above in rows[:skipped]):
            continue
        header = [cell.strip().lower() for cell in cells]
        hits = [[i for i, cell in enumerate(header) if cell in choices] for choices in wanted]
        if (numbered or not names) and len(header) == len(_LANGUAGES.intersection(header)) == 2:
            hits = [[0], [1]]
        if all(len(hit) == 1 for hit in hits):
            found, width, rows = [hit[0] for hit in hits], len(header), rows[skipped + 1 :]
            break
    else:
        if (names and not numbered) or rows[0][0] == 0:
            raise ValueError(
                f"{path} has no columns named {' and '.join(names or ('source', 'target'))}. "
                f"It starts with {rows[0][1]!r:.100}. Name the two columns to read."
            )
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    if numbered:
        found = [int(name) - 1 for name in names]
        if not all(0 <= index < width for index in found):
            raise ValueError(f"{path} has columns 1 to {width}, not {' and '.join(names)}.")
    elif not found:
        if any(cell.strip() for _, cells in rows for cell in cells[2:width]):
            raise ValueError(f"{path} has {width} columns. Name the two columns to read.")
        found = [0, 1]
    for number, cells in rows:
        if len(cells) <= max(found) or any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"{path}, line {number}, has {len(cells)} columns, not {width}.")
    return (found[0], found[1]), rows
