"""Which row of a table is its header, and which columns it names."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator

from keras_xformer.data.blocks import Row
from keras_xformer.data.columns import CODE, as_number
from keras_xformer.data.rows import Rows

Names = list[list[list[str]]]  # For each header that is looked for, each column's names.

_MAX_TITLE_ROWS, _MIN_SENTENCES, _LONGEST_WORD = 3, 4, 30
_NAME = re.compile(r"\s*([^\s.!?]{1,30}(\s+|$)){0,3}")
_FIGURE = re.compile(f"{CODE.pattern}|(?i:true|false)")

# Names of columns that a list of words could also hold as a pair.
_MAY_BE_EXAMPLES = frozenset(
    "text input original question output translation reference answer first second es it".split()
)


def plain_name(title: object) -> str:
    """As names are compared: `Source Text` is `source_text`."""
    return re.sub(r"[\s-]+", "_", str(title).strip().lower())


def find_header(
    rows: Iterable[Row],
    headers: Names,
    other_header: Callable[[list[str]], list[int]] | None,
) -> tuple[int | None, list[int]]:
    """The header's index in `rows`, and the indices of the wanted columns."""
    wide = 0  # Rows so far with several cells, which may be a title's or already examples.
    for index, (number, cells) in enumerate(rows):
        titles = [str(cell).strip().lower() for cell in cells]
        may_be_header = not (wide and _MAY_BE_EXAMPLES.issuperset(titles))
        has_keys = number == 0
        may_be_nested = has_keys and not other_header  # Only names that the caller gave.
        for header in headers:
            hits = [_columns_named(titles, names, may_be_nested) for names in header]
            if all(hits) and may_be_header:
                return index, [hit[0] for hit in hits]
        numbers = titles[1:] if titles[:1] == [""] else titles  # As pandas writes, after its index.
        if numbers == [*map(str, range(max(len(numbers), 2)))] and not wide:
            return index, list(range(len(titles) - len(numbers), len(titles)))
        if may_be_header and other_header and (found := other_header(titles)):
            return index, found
        if has_keys or (wide := wide + (sum(map(bool, titles)) > 1)) > _MAX_TITLE_ROWS:
            break
    return None, []


def _columns_named(titles: list[str], names: list[str], may_be_nested: bool) -> list[int]:
    """The one with the most usual name first. A nested key counts if no other ends alike."""
    found = [titles.index(name) for name in names if name in titles]
    if not found:
        plain = [*map(plain_name, titles)]
        found = [plain.index(name) for name in names if name in plain]
    if found or not may_be_nested:
        return found
    nested = [i for i, title in enumerate(titles) if any(_matches(title, x) for x in names)]
    return nested if len(nested) == 1 else []


def begins_with_names(rows: Rows, width: int, is_likely: bool) -> bool:
    """Whether the first row has a name in each cell, and one is unlike all that stands below it.

    It `is_likely` to if one of the names is known.
    """
    first = next(iter(rows))[1]
    rest = rows.unlike(first)  # Joined files repeat it.
    if len(first) < width or not all(map(_may_be_name, first)):
        return False

    def below(index: int) -> Iterator[str]:
        return map(str.strip, rest.column(index))

    if not any(rest):
        return False
    if any(_is_figure_column(first[i], below(i)) for i in range(width)):
        return True
    if is_likely and any(all(len(x) > len(first[i]) for x in below(i) if x) for i in range(width)):
        return any(
            " " in cell or len(cell) > _LONGEST_WORD for i in range(width) for cell in below(i)
        )
    # Single words above sentences could also be a short example, whose class would come again.
    are_words = all(len(cell.split()) == 1 for cell in first) and any(
        itertools.islice(rest, _MIN_SENTENCES - 1, None)
    )
    return (
        are_words
        and any(all(len(cell.split()) > 2 for cell in below(i)) for i in range(width))
        and not any(first[i].strip() in below(i) for i in range(width))
    )


def _may_be_name(cell: str) -> bool:
    is_figure = cell.strip()[:1].isdigit() or not math.isnan(as_number(cell))
    return bool(_NAME.fullmatch(cell)) and not is_figure


def _is_figure_column(name: str, cells: Iterable[str]) -> bool:
    return not _FIGURE.fullmatch(name) and all(map(_FIGURE.fullmatch, cells))


def names_other_columns(rows: Rows, headers: Names) -> bool:
    """Whether the first row holds nothing but names of columns, though not the ones needed."""
    return all(is_known(cell, headers) for cell in next(iter(rows))[1])


def is_known(title: str, headers: Names) -> bool:
    """Whether any of the headers has this name."""
    return any(
        _matches(plain_name(title), plain_name(x))
        for header in headers
        for names in header
        for x in names
    )


def _matches(title: str, name: str) -> bool:
    """A nested key also goes by its last part."""
    return title == name or title.endswith(f".{name}")
