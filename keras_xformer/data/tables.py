"""The columns that a task needs, from JSON Lines or from a table however it was saved."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.lines import Stream, TextFile
from keras_xformer.data.rows import Row, is_json_lines, json_rows, table_rows

# For each column, the names that a header may give it, separated by spaces. The first is the usual.
Layout = Sequence[str]

_MAX_TITLE_ROWS, _SAMPLE_ROWS = 3, 1000

# Names of columns that a list of words could also hold as a pair.
_MAY_BE_EXAMPLES = frozenset(
    "text input original question output translation reference answer first second es it".split()
)


class Table(NamedTuple):
    """The wanted cells of each row. They are read from the file on each pass.

    Attributes:
        rows: The rows below any header.
        has_header: Whether a header was recognised. If not, the first row may still be one.
        unused: The other columns of a table with a header, by name, running numbers apart.
    """

    rows: Iterable[Row]
    has_header: bool
    unused: dict[str, Iterable[Any]]


def texts_of(rows: Iterable[Row], index: int, path: object) -> Iterator[str]:
    """A column that must hold text."""
    for number, cells in rows:
        if not isinstance(cells[index], str):
            raise ValueError(f"{path}, line {number}, has a list or an object where text must be.")
        yield cells[index]


def read_table(
    path: str | os.PathLike[str],
    layouts: Sequence[Layout],
    columns: Sequence[str] | None,
    encoding: str | None,
    other_header: Callable[[list[str]], list[int]] = lambda cells: [],
) -> Table:
    """Read the columns of the first layout that the file has.

    Args:
        path: JSON Lines, or a table separated by tabs, semicolons or commas.
        layouts: The alternatives. A file with no header must have as many columns as one of them.
        columns: The caller's own choice, as header names or as numbers from 1.
        encoding: As for `read_lines`.
        other_header: The columns of a header, in lower case, that names no layout, or none.
    """
    sizes = sorted({len(layout) for layout in layouts})
    how_many = " or ".join(map(str, sizes))
    if columns is not None and (isinstance(columns, str) or len(columns) not in sizes):
        raise ValueError(f"`columns` must name {how_many} columns, but is {columns!r}.")
    rows = (json_rows if is_json_lines(path) else table_rows)(TextFile(path, encoding))

    names = [str(column).strip().lower() for column in columns or ()]
    numbered = bool(names) and all(name.isdigit() for name in names)
    named = bool(names) and not numbered
    wanted = [[[name] for name in names]] if named else [[*map(str.split, x)] for x in layouts]
    header, found = _find_header(rows, wanted, (lambda cells: []) if named else other_header)
    titles: list[Any] = []
    if header is not None:
        titles, rows = next(iter(_after(rows, header)))[1], _after(rows, header + 1)
        width = len(titles)
    elif named or is_json_lines(path) or (not numbered and _is_other_header(rows, wanted)):
        usual = " and ".join(choices[0] for choices in wanted[-1])
        raise ValueError(
            f"{path} has no columns named {usual}. It starts with {next(iter(rows))[1]!r:.100}. "
            "Say which to read in `columns`."
        )
    else:
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        while width > sizes[0] and not any("".join(cells[width - 1 : width]) for _, cells in rows):
            width -= 1  # Spreadsheets save empty columns on the right.
        found = list(range(width))
    counters = {i for i in range(width) if _is_counter(_after(rows, header is None), i)}
    unnamed = not (names or (titles and _is_known(titles[found[0]], wanted)))
    if len(found) == width > sizes[0] and unnamed and not _has_words(rows, header, found[0]):
        found = found[1:]  # Running numbers, ids or dates.
    if numbered:
        found = [int(name) - 1 for name in names]
        if not all(0 <= index < width for index in found):
            raise ValueError(f"{path} has columns 1 to {width}, not {', '.join(names)}.")
    elif len(found) not in sizes:
        raise ValueError(f"{path} has {width} columns. Say which {how_many} to read in `columns`.")

    if not any(rows):
        raise ValueError(f"{path} has a header but no rows.")
    for number, cells in rows:
        if len(cells) <= max(found) or "".join(cells[width:]).strip():
            hint = " A title needs a header below it." if header is None and number == 1 else ""
            raise ValueError(f"{path}, line {number}, has {len(cells)} columns, not {width}.{hint}")
    chosen = Stream(lambda: ((number, [cells[i] for i in found]) for number, cells in rows))
    unused = {
        str(title).strip().lower(): _column(rows, i)
        for i, title in enumerate(titles)
        if i not in found and i not in counters
    }
    if is_json_lines(path) and not names:
        _check_one_spelling(titles, rows, found, [x for layout in wanted for x in layout], path)
    return Table(chosen, header is not None, unused)


def _is_other_header(rows: Stream[Row], wanted: list[list[list[str]]]) -> bool:
    """Whether the first row holds nothing but names of columns, though not the ones needed."""
    return all(_is_known(cell, wanted) for cell in next(iter(rows))[1])


def _is_known(title: str, wanted: list[list[list[str]]]) -> bool:
    return any(title.strip().lower() in names for layout in wanted for names in layout)


def _after(rows: Stream[Row], count: int) -> Stream[Row]:
    return Stream(lambda: itertools.islice(rows, count, None))


def _column(rows: Stream[Row], index: int) -> Iterable[Any]:
    return Stream(lambda: (cells[index] if index < len(cells) else "" for _, cells in rows))


def _check_one_spelling(
    keys: list[str], rows: Stream[Row], found: list[int], synonyms: list[list[str]], path: object
) -> None:
    """An object may lack a wanted key, but must not have its value under another name."""
    for index in found:
        names = {name for group in synonyms if keys[index] in group for name in group}
        others = [i for i, key in enumerate(keys) if key in names and i not in found]
        for other, (number, cells) in ((other, row) for other in others for row in rows):
            if cells[index] == "" != cells[other]:
                raise ValueError(
                    f"{path}, line {number}, has {keys[other]!r} where others have {keys[index]!r}."
                )


def _has_words(rows: Stream[Row], header: int | None, index: int) -> bool:
    """Whether any cell of the column, below what may be a header, holds a letter."""
    cells = [*itertools.islice(_column(_after(rows, header is None), index), _SAMPLE_ROWS)]
    return not cells or any(character.isalpha() for cell in cells for character in str(cell))


def _is_counter(rows: Stream[Row], index: int) -> bool:
    """Whether the column holds whole numbers that rise from row to row."""
    last, count = -1, 0
    for cell in _column(rows, index):
        digits = str(cell).strip()
        if not (digits.isdecimal() and len(digits) < 20 and int(digits) > last):
            return False
        last, count = int(digits), count + 1
    return count > 1


def _find_header(
    rows: Stream[Row],
    wanted: list[list[list[str]]],
    other_header: Callable[[list[str]], list[int]],
) -> tuple[int | None, list[int]]:
    """The header's index in `rows`, and the indices of the wanted columns."""
    wide = 0  # Rows so far with several cells, which may be a title's or already examples.
    for index, (_, cells) in enumerate(rows):
        header = [str(cell).strip().lower() for cell in cells]
        may_be_header = not (wide and _MAY_BE_EXAMPLES.issuperset(header))
        for layout in wanted:
            # Of several columns that fit, the one with the more usual name is taken.
            hits = [[header.index(name) for name in names if name in header] for names in layout]
            if all(hits) and may_be_header:
                return index, [hit[0] for hit in hits]
        if header == [*map(str, range(max(len(header), 2)))] and not wide:  # As pandas writes.
            return index, list(range(len(header)))
        if may_be_header and (found := other_header(header)):
            return index, found
        if (wide := wide + (sum(map(bool, header)) > 1)) > _MAX_TITLE_ROWS:
            break
    return None, []
