"""Texts with their classes, and pairs of texts with their similarity."""

import ast
import contextlib
import logging
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_xformer.data.rows import Row
from keras_xformer.data.tables import read_table, texts_of

_log = logging.getLogger(__name__)

_LABEL = "label labels category categories class intent tags topic sentiment target gold_label"
TEXT = "text sentence utterance query review tweet message content comment question"
FIRST = "text1 text_a sentence1 sentence_a premise question1 first anchor query question"
SECOND = "text2 text_b sentence2 sentence_b hypothesis question2 second positive answer sentence"
SCORE = "score similarity similarity_score relatedness relatedness_score label"

_CLASS_LAYOUTS = [
    ("text", "text_pair text2 text_b", _LABEL),
    ("text", _LABEL),
    (FIRST, SECOND, _LABEL),
    (TEXT, _LABEL),
]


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
    table = read_table(path, _CLASS_LAYOUTS, columns, encoding, _ends_in_label_name)
    rows = list(table.rows)
    if not table.has_header:
        rows = _without_header(rows if columns else _with_label_last(rows), path)
    size = len(rows[0][1])
    parts = [list(texts_of(rows, index, path)) for index in range(size - 1)]
    cells = [_as_list(row[-1]) for _, row in rows]
    multi_label = multi_label or any(isinstance(cell, list) for cell in cells)
    labels: list[Any] = []
    for (number, _), cell in zip(rows, cells, strict=True):
        if multi_label:
            names = cell if isinstance(cell, list) else re.split("[,;|]", cell)
            labels.append([str(name).strip() for name in names if str(name).strip()])
        elif cell.strip():
            labels.append(cell.strip())
        else:
            raise ValueError(f"{path}, line {number}, has no label.")
    return LabelledTexts(parts[0] if size == 2 else list(zip(*parts, strict=True)), labels)


def _ends_in_label_name(cells: list[str]) -> list[int]:
    is_header = len(cells) > 1 and cells[-1] in ("label", "labels", "category", "class")
    return list(range(len(cells))) if is_header else []


def _as_list(cell: Any) -> Any:
    """A list as JSON or pandas writes it into a cell. Anything else is left as it is."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(cell), list):
                return value
    return cell


def _with_label_last(rows: list[Row]) -> list[Row]:
    """The first column holds the labels if it both repeats more and is shorter than the last."""
    first, last = ([cells[i] for _, cells in rows] for i in (0, -1))
    if len(set(first)) < len(set(last)) and len("".join(first)) <= len("".join(last)):
        return [(n, [*cells[1:], cells[0]]) for n, cells in rows]
    return rows


def _without_header(rows: list[Row], path: object) -> list[Row]:
    """A header of unknown names: a name in each cell, and a class that never comes again."""
    (_, first), *rest = rows
    labels = [cells[-1] for _, cells in rest]
    classes_repeat = 1 < len(set(labels)) < len(labels)
    named = _are_names(first) or first[-1].strip().lower() in _LABEL.split()
    return (
        _below_guess(rows, path) if named and classes_repeat and first[-1] not in labels else rows
    )


def _below_guess(rows: list[Row], path: object) -> list[Row]:
    _log.warning(f"Line {rows[0][0]} of {path} is taken for a header: {rows[0][1]}.")
    return rows[1:]


def _are_names(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\w+([ -]\w+){0,2}( ?\(.*\))?", cell.strip()) for cell in cells)


def read_scored_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> ScoredPairs:
    """Read CSV, TSV or JSON Lines with two texts and, optionally, a score.

    The arguments are those of `read_classes`. A score may have a decimal comma.
    """
    table = read_table(path, [(FIRST, SECOND, SCORE), (FIRST, SECOND)], columns, encoding)
    rows = list(table.rows)
    if len(rows[0][1]) == 2:
        for name, cells in table.unused.items():
            if not (columns or name.endswith("id") or any(math.isnan(as_number(x)) for x in cells)):
                raise ValueError(
                    f"{path} has numbers under {name!r}, which may be scores. Name the two texts' "
                    "columns, and that one if they are, in `columns`."
                )
        return ScoredPairs([*texts_of(rows, 0, path)], [*texts_of(rows, 1, path)], None)
    rows, scores = scored_rows(rows, table.has_header, path)
    return ScoredPairs([*texts_of(rows, 0, path)], [*texts_of(rows, 1, path)], scores)


def scored_rows(rows: list[Row], has_header: bool, path: object) -> tuple[list[Row], list[float]]:
    """The rows below any header of unknown names, and the number that each ends in."""
    scores = [as_number(cells[-1]) for _, cells in rows]
    if not has_header and rows[1:] and math.isnan(scores[0]) and _are_names(rows[0][1]):
        rows, scores = _below_guess(rows, path), scores[1:]
    for score, (number, cells) in zip(scores, rows, strict=True):
        if not math.isfinite(score):
            raise ValueError(f"{path}, line {number}, has the score {cells[-1]!r}, not a number.")
    return rows, scores


def as_number(cell: Any) -> float:
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return math.nan
