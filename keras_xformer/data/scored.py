"""Pairs of texts with their similarity, and any column of numbers."""

import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.columns import as_number, choose_texts_and_number, profile
from keras_xformer.data.formats import Source
from keras_xformer.data.labelled import FIRST, SCORE, SECOND
from keras_xformer.data.lines import Stream
from keras_xformer.data.parts import as_part
from keras_xformer.data.rows import Tallied
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Table, Wanted

_NONE = ("-1", "-1.0")  # As `datasets` writes the labels of a test set.
_ADVICE = "Write the numbers with a decimal point, and with nothing between the thousands."
_COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")

_SCORED_PAIRS = Wanted(
    "scored pairs",
    [("first text", "second text"), ("first text", "second text", "score")],
    [(FIRST, SECOND, SCORE), (FIRST, SECOND)],
    functools.partial(choose_texts_and_number, texts=range(2, 3), is_optional=True),
)


class ScoredPairs(NamedTuple):
    """Pairs of texts, and their scores if the file has any."""

    first: list[str]
    second: list[str]
    scores: list[float] | None


@shows_progress("Reading")
def read_scored_pairs(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> ScoredPairs:
    """Read a table, in any of our formats, with two texts and, optionally, a score.

    The arguments are those of `read_classes`. A score may have a decimal comma, or be a truth.
    """
    first, second, scores = stream_scored_pairs(as_part(path, sheet, split), columns, encoding)
    return ScoredPairs(list(first), list(second), None if scores is None else list(scores))


def stream_scored_pairs(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None,
    encoding: str | None,
    source: Source | None = None,
) -> tuple[Iterable[str], Iterable[str], Iterable[float] | None]:
    """`read_scored_pairs`, with each column read again on every pass."""
    table = read_table(path, _SCORED_PAIRS, columns, encoding, source)
    if len(table.chosen) == 2 and not columns:
        for column in profile(table.all_rows, table.unused()):
            title = table.titles[column.index].strip().lower()
            is_id = column.is_id or title.endswith("id") or not table.is_named
            if (column.is_numeric and not is_id) or "label" in title:
                raise ValueError(
                    f"{path} has values under {title!r}, which may be scores. Name the two texts' "
                    "columns, and that one if they are, in `columns`."
                )
    if (names := table.class_names) and not columns:
        raise ValueError(
            f"{path} has classes under {table.name(table.chosen[-1])}: {names!r:.100}. If their "
            "order is one of similarity, name the two texts' columns and that one in `columns`."
        )
    scores = numbers(table) if len(table.chosen) == 3 else None
    table.explain(_SCORED_PAIRS)
    return table.texts(0), table.texts(1), scores


def numbers(table: Table) -> Stream[float]:
    """The last of the wanted columns, checked to hold a number in every row."""
    index = table.chosen[-1]
    cells = table.all_rows.tally(index)
    for number, cell, _ in cells:
        if not math.isfinite(as_number(cell)):
            if fault := getattr(cell, "fault", ""):
                raise table.fault(number, f"has in {table.name(index)} {fault}.")
            advice = f" {_ADVICE}" if re.search(r"\d[.,'\s]\d{3}", str(cell)) else ""
            raise ValueError(
                f"{table.at(number)} has the score {cell!r:.60}, not a number, in "
                f"{table.name(index)}.{advice}"
            )
    if table.title(index) == "label" and all(cell in _NONE for _, cell, _ in cells):
        raise ValueError(f"{table.path} has no labels: each is -1.")
    for number, cell in _doubtful(table, cells):
        sign = "comma" if "," in cell else "point"
        raise table.fault(
            number, f"has {cell!r}, whose {sign} may mark thousands or decimals. {_ADVICE}"
        )
    return table.all_rows.mapped(index, as_number)


def _doubtful(table: Table, tally: Stream[Tallied]) -> Iterator[tuple[int, str]]:
    """Each such as 1,200 or 1.200, unless the column's other numbers show it to be a decimal."""
    cells = Stream(lambda: ((n, x.strip()) for n, x, _ in tally if not hasattr(x, "number")))
    commas = Stream(lambda: ((n, cell) for n, cell in cells if "," in cell))
    points = Stream(lambda: ((n, cell) for n, cell in cells if "." in cell))
    if any(points) or all(_COMMA_THOUSANDS.fullmatch(cell) for _, cell in commas):
        yield from ((n, cell) for n, cell in commas if _COMMA_THOUSANDS.fullmatch(cell))
    if table.source.records or not all(_POINT_THOUSANDS.fullmatch(cell) for _, cell in points):
        return
    if any(commas):
        yield from points
    elif any(re.fullmatch(r"[-+]?\d{3}", cell) for _, cell in cells):
        # What writes 950 with no decimals would write 1.2, and not 1.200.
        yield from ((n, cell) for n, cell in points if cell.endswith("0"))
