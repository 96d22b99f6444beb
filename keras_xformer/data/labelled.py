"""Texts with their classes, and pairs of texts with their similarity."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_xformer.data.tables import Table, read_table

_LABEL = "label labels category categories class intent tags topic sentiment target gold_label"
_TEXT = "text sentence utterance query review message content comment question"
_FIRST = "text1 text_a sentence1 sentence_a premise question1 first anchor query question source"
_SECOND = (
    "text2 text_b text_pair sentence2 sentence_b hypothesis question2 second positive answer "
    "passage"
)
_SCORE = "score similarity relatedness label"


class LabelledTexts(NamedTuple):
    """Texts, or pairs of them, and for each a label or, if multi-label, a list of labels."""

    texts: list[Any]
    labels: list[Any]


class ScoredPairs(NamedTuple):
    """Pairs of texts, and their scores if the file has any."""

    first: list[str]
    second: list[str]
    scores: list[float] | None


def read_classes(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    multi_label: bool = False,
) -> LabelledTexts:
    """Read CSV, TSV or JSON Lines with a text, or two, and a label.

    Args:
        path: The file.
        columns: The text's column or columns and then the label's, by name or by number from 1.
        encoding: As for `read_lines`.
        multi_label: Whether a cell lists its labels, set apart by commas, semicolons or bars. A
            JSON list is always read as several labels.
    """
    layouts = [(_FIRST, _SECOND, _LABEL), (_TEXT, _SECOND, _LABEL), (_TEXT, _LABEL)]
    table = read_table(path, layouts, columns, encoding)
    if table.guessed:
        table = _guess_label_column(table)
    size = len(table.rows[0][1])
    parts = [table.texts(index, path) for index in range(size - 1)]
    multi_label = multi_label or any(isinstance(cells[-1], list) for _, cells in table.rows)
    labels: list[Any] = []
    for number, (*_, cell) in table.rows:
        if multi_label:
            names = cell if isinstance(cell, list) else re.split("[,;|]", cell)
            labels.append([str(name).strip() for name in names if str(name).strip()])
        elif cell.strip():
            labels.append(cell.strip())
        else:
            raise ValueError(f"{path}, line {number}, has no label.")
    return LabelledTexts(parts[0] if size == 2 else list(zip(*parts, strict=True)), labels)


def _guess_label_column(table: Table) -> Table:
    """Labels repeat and texts do not, which also gives away a header with unknown names."""
    rows = table.rows
    distinct = [len({cells[i] for _, cells in rows}) for i in range(len(rows[0][1]))]
    if distinct[0] < min(distinct[1:]):
        rows = [(number, [*cells[1:], cells[0]]) for number, cells in rows]
    counts = Counter(cells[-1] for _, cells in rows)
    lone = [label for label, count in counts.items() if count == 1]
    is_header = lone == [rows[0][1][-1]] and len(counts) > 2 and " " not in rows[0][1][0].strip()
    return Table(rows[is_header:], guessed=True)


def read_scored_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> ScoredPairs:
    """Read CSV, TSV or JSON Lines with two texts and, optionally, a score.

    The arguments are those of `read_classes`. A score may have a decimal comma.
    """
    table = read_table(path, [(_FIRST, _SECOND, _SCORE), (_FIRST, _SECOND)], columns, encoding)
    if len(table.rows[0][1]) == 2:
        return ScoredPairs(table.texts(0, path), table.texts(1, path), None)
    scores = [_number(cells[2]) for _, cells in table.rows]
    if table.guessed and len(scores) > 1 and math.isnan(scores[0]) and table.rows[0][1][2].strip():
        table, scores = Table(table.rows[1:], True), scores[1:]  # A header with unknown names.
    for score, (number, cells) in zip(scores, table.rows, strict=True):
        if not math.isfinite(score):
            raise ValueError(f"{path}, line {number}, has the score {cells[2]!r}, not a number.")
    return ScoredPairs(table.texts(0, path), table.texts(1, path), scores)


def _number(cell: Any) -> float:
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return math.nan
