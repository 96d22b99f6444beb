"""The columns that a task needs, from JSON Lines or from a table however it was saved."""

import csv
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_xformer.data.lines import read_text, split_lines

Row = tuple[int, list[Any]]  # A line number, and its cells.

# For each column, the names that a header may give it, separated by spaces. The first is the usual.
Layout = Sequence[str]


class Table(NamedTuple):
    """The wanted cells of each row.

    Attributes:
        rows: The rows below any header.
        has_header: Whether a header was recognised. If not, the first row may still be one.
        unused: The other columns of a table with a header, by name, running numbers apart.
    """

    rows: list[Row]
    has_header: bool
    unused: dict[str, list[Any]]

    def texts(self, index: int, path: object) -> list[str]:
        """A column that must hold text."""
        for number, cells in self.rows:
            if not isinstance(cells[index], str):
                raise ValueError(f"{path}, line {number}, has a list where text must be.")
        return [cells[index] for _, cells in self.rows]


def is_json_lines(path: str | os.PathLike[str]) -> bool:
    """Whether the name says JSON Lines."""
    return Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_table(
    path: str | os.PathLike[str],
    layouts: Sequence[Layout],
    columns: Sequence[str] | None,
    encoding: str | None,
    is_header: Callable[[list[str]], bool] = lambda cells: False,
) -> Table:
    """Read the columns of the first layout that the file has.

    Args:
        path: JSON Lines, or a table separated by tabs, semicolons or commas.
        layouts: The alternatives. A file with no header must have as many columns as one of them.
        columns: The caller's own choice, as header names or as numbers from 1.
        encoding: As for `read_lines`.
        is_header: Recognises, in lower case, a header that names no layout but has one's order.
    """
    sizes = sorted({len(layout) for layout in layouts})
    how_many = " or ".join(map(str, sizes))
    if columns is not None and (isinstance(columns, str) or len(columns) not in sizes):
        raise ValueError(f"`columns` must name {how_many} columns, but is {columns!r}.")
    text = read_text(path, encoding)
    rows = _json_rows(text, path) if is_json_lines(path) else _table_rows(text, path)

    names = [str(column).strip().lower() for column in columns or ()]
    numbered = bool(names) and all(name.isdigit() for name in names)
    named = bool(names) and not numbered
    wanted = [[[name] for name in names]] if named else [[*map(str.split, x)] for x in layouts]
    header, found = _find_header(rows, wanted, (lambda cells: False) if named else is_header)
    titles: list[Any] = []
    if header is not None:
        titles, rows = rows[header][1], rows[header + 1 :]
        width = len(titles)
    elif named or is_json_lines(path):
        usual = " and ".join(choices[0] for choices in wanted[-1])
        raise ValueError(
            f"{path} has no columns named {usual}. It starts with {rows[0][1]!r:.100}. "
            "Say which to read in `columns`."
        )
    else:
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        while width > sizes[0] and not any("".join(cells[width - 1 : width]) for _, cells in rows):
            width -= 1  # Spreadsheets save empty columns on the right.
        found = list(range(width))
    counters = {i for i in range(width) if _is_counter(rows[header is None :], i)}
    if len(found) == width > sizes[0] and found[0] in counters and not names:
        found = found[1:]
    if numbered:
        found = [int(name) - 1 for name in names]
        if not all(0 <= index < width for index in found):
            raise ValueError(f"{path} has columns 1 to {width}, not {', '.join(names)}.")
    elif len(found) not in sizes:
        raise ValueError(f"{path} has {width} columns. Say which {how_many} to read in `columns`.")

    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    for number, cells in rows:
        if len(cells) <= max(found) or "".join(cells[width:]).strip():
            raise ValueError(f"{path}, line {number}, has {len(cells)} columns, not {width}.")
    chosen = [(number, [cells[index] for index in found]) for number, cells in rows]
    unused = {
        str(title).strip().lower(): [cells[i] for _, cells in rows if i < len(cells)]
        for i, title in enumerate(titles)
        if i not in found and i not in counters
    }
    if is_json_lines(path) and not names:
        _check_one_spelling(titles, rows, found, [x for layout in wanted for x in layout], path)
    return Table(chosen, header is not None, unused)


def _check_one_spelling(
    keys: list[str], rows: list[Row], found: list[int], synonyms: list[list[str]], path: object
) -> None:
    """An object may lack a wanted key, but must not have its value under another name."""
    for index in found:
        names = {name for group in synonyms if keys[index] in group for name in group}
        others = [i for i, key in enumerate(keys) if key in names and i not in found]
        for (number, cells), other in itertools.product(rows, others):
            if cells[index] == "" != cells[other]:
                raise ValueError(
                    f"{path}, line {number}, has {keys[other]!r} where others have {keys[index]!r}."
                )


def _is_counter(rows: list[Row], index: int) -> bool:
    """Whether the column holds whole numbers that rise from row to row."""
    cells = [str(row[index]).strip() if index < len(row) else "" for _, row in rows]
    if len(cells) < 2 or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(a) < int(b) for a, b in itertools.pairwise(cells))


def _find_header(
    rows: list[Row], wanted: list[list[list[str]]], is_header: Callable[[list[str]], bool]
) -> tuple[int | None, list[int]]:
    """The header's index in `rows`, and the indices of the wanted columns."""
    for index, (_, cells) in enumerate(rows):
        header = [str(cell).strip().lower() for cell in cells]
        for layout in wanted:
            # Of several columns that fit, the one with the more usual name is taken.
            hits = [[header.index(name) for name in names if name in header] for names in layout]
            if all(hits):
                return index, [hit[0] for hit in hits]
        if is_header(header):
            return index, list(range(len(header)))
        if sum(map(bool, header)) > 1:
            break  # Only a title may stand above the header, and this row is none.
    return None, []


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
    return [(0, keys), *((n, [_cell(record.get(key)) for key in keys]) for n, record in records)]


def _cell(value: Any) -> Any:
    """Lists stay lists, and all else becomes text as it would be in a table."""
    return value if isinstance(value, list) else "" if value is None else str(value)


def _table_rows(text: str, path: object) -> list[Row]:
    """The rows that hold anything, under the separator that splits most of them alike."""
    rows = _tab_rows(text)
    if _evenness(rows) == 1:  # Sentences hold commas and semicolons, but hardly tabs.
        return rows
    parses = [_quoted_rows(text, separator) for separator in ";,"]
    others = max((parse for parse, _ in parses), key=_evenness)
    if _evenness(rows) >= 0.5 and _evenness(rows) >= _evenness(others):
        return rows
    if _evenness(others) >= 0.5:
        return others
    if broken := max(line for _, line in parses):
        raise ValueError(f"{path}, line {broken}, has a stray or unclosed quotation mark.")
    if not _evenness(others):
        raise ValueError(f"{path} is not a table: it has no tabs, semicolons or commas.")
    return others


def _evenness(rows: list[Row]) -> float:
    """The share of rows that have the usual number of cells, if that is more than one."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) / max(len(rows), 1)


def _tab_rows(text: str) -> list[Row]:
    """Corpora keep quotation marks as text. Spreadsheets quote all cells, or those that need it."""
    lines = enumerate(split_lines(text), 1)
    plain = [(number, line.split("\t")) for number, line in lines if line.strip()]
    cells = [cell for _, row in plain for cell in row if cell]
    marked = [cell for cell in cells if '"' in cell]
    needed = len(marked) == len(cells) or all(re.search('[",;]', cell[1:-1]) for cell in marked)
    well_quoted = needed and all(re.fullmatch('"([^"]|"")*"', cell) for cell in marked)
    quoted = _quoted_rows(text, "\t")[0] if marked else []
    return quoted if quoted and (well_quoted or _evenness(quoted) > _evenness(plain)) else plain


def _quoted_rows(text: str, separator: str) -> tuple[list[Row], int]:
    """The rows and 0, or no rows and the first line of the row whose quoting is broken."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return [], line
    return rows, 0
