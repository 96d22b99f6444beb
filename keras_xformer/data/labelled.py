"""Texts with their classes, and pairs of texts with their similarity."""

import ast
import functools
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.columns import (
    as_number,
    choose_texts_and_label,
    choose_texts_and_number,
    profile,
)
from keras_xformer.data.formats import Source
from keras_xformer.data.layouts import LABEL
from keras_xformer.data.lines import Stream
from keras_xformer.data.tables import Table, Wanted, explain, read_table

TEXT = "text sentence utterance query review tweet message content comment question comment_text"
FIRST = "text1 text_a sentence1 sentence_a premise question1 first anchor query question"
SECOND = "text2 text_b sentence2 sentence_b hypothesis question2 second positive answer sentence"
SCORE = "score similarity similarity_score relatedness relatedness_score label is_duplicate rating"

# From so many rows on, a class for nearly every row cannot be meant.
_MIN_ROWS, _MIN_NAMED_ROWS, _NEARLY_ALL = 10, 1000, 0.9

# An item of a list as JSON, Python or NumPy prints it. NumPy puts no commas between them.
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?|(?i:true|false)"""
_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})(?:[,\s]+|(?=\])))*\]")

_log = logging.getLogger(__name__)


def _ends_in_label_name(cells: list[str]) -> list[int]:
    is_header = len(cells) > 1 and cells[-1] in ("label", "labels", "category", "class")
    return list(range(len(cells))) if is_header else []


_CLASSES = Wanted(
    "classes",
    [("text", "label"), ("first text", "second text", "label")],
    [
        ("text", "text_pair text2 text_b", LABEL),
        ("text", LABEL),
        (FIRST, SECOND, LABEL),
        (TEXT, LABEL),
    ],
    choose_texts_and_label,
    _ends_in_label_name,
)
_SCORED_PAIRS = Wanted(
    "scored pairs",
    [("first text", "second text"), ("first text", "second text", "score")],
    [(FIRST, SECOND, SCORE), (FIRST, SECOND)],
    functools.partial(choose_texts_and_number, texts=range(2, 3), is_optional=True),
)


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
    """Read a table, in any of our formats, with a text, or two, and a label.

    Args:
        path: The file.
        columns: The text's column or columns and then the label's, by name or by number from 1.
        encoding: As for `read_lines`.
        multi_label: Whether a cell lists its labels, set apart by commas, semicolons or bars. A
            list in brackets is always read as several labels, and one of zeros and ones in every
            row as a vector.
    """
    return LabelledTexts(*map(list, stream_classes(path, columns, encoding, multi_label)))


def stream_classes(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None,
    encoding: str | None,
    multi_label: bool = False,
) -> tuple[Iterable[Any], Iterable[Any]]:
    """`read_classes`, with each column read again on every pass."""
    table = read_table(path, _CLASSES, columns, encoding)
    if not table.titles and _has_unknown_header(table):
        table.take_header()
    table.explain(_CLASSES)
    if names := _class_names(table):
        _leave_out_unlabelled(table)
    cells = Stream(lambda: ((number, as_list(row[-1])) for number, row in table.rows))
    is_vector = not names and is_vectors(cell for _, cell in cells)
    has_lists = any(isinstance(cell, list) for _, cell in cells)
    splits_cells = multi_label and not has_lists  # Beside lists, a plain cell is one label.
    multi_label = multi_label or has_lists

    def labels() -> Iterator[Any]:
        for number, cell in cells:
            given: Iterable[Any]
            if is_vector:
                given = [index for index, value in enumerate(cell) if value]
            elif isinstance(cell, str):
                given = re.split("[,;|]", cell) if splits_cells else [cell]
            else:
                given = cell
            if isinstance(given, dict) or any(isinstance(x, list | dict) for x in given):
                raise table.fault(number, f"has {cell!r:.60} where a label or labels must be.")
            found = [label for x in given if (label := _class_name(x, names))]
            if not (found or multi_label):
                raise ValueError(f"{table.at(number)} has no label.")
            yield found if multi_label else found[0]

    if is_vector:
        explain("Its labels are vectors: a class is named after its place in them, from 0.", True)
    if not (multi_label or columns):
        _check_variety(table, Counter(labels()))
    return table.texts_or_pairs(), Stream(labels)


def is_vectors(labels: Iterable[Any]) -> bool:
    """Whether all are equally long lists of zeros and ones, and so cannot be lists of classes."""
    lengths = set()
    for label in labels:
        if isinstance(label, str | set) or not isinstance(label, Iterable):
            return False
        if any(isinstance(value, str) or value not in (0, 1) for value in label):
            return False
        lengths.add(len(list(label)))
    return len(lengths) == 1 and lengths.pop() > 1


def _class_names(table: Table) -> list[str] | None:
    """Those that the file stores for the last of the wanted columns."""
    return table.source.class_names.get("".join(table.titles[table.chosen[-1] :][:1]))


def _leave_out_unlabelled(table: Table) -> None:
    rows, label = table.all_rows, table.chosen[-1]
    labelled = Stream(lambda: (row for row in rows if row[1][label] != "-1"))
    if not any(labelled):
        raise ValueError(f"{table.path} has no labels: each is -1.")
    if count := sum(cells[label] == "-1" for _, cells in rows):
        _log.warning(f"Examples of {table.path} left out for the label -1, or none: {count:,}.")
        table.all_rows = labelled


def _class_name(value: Any, names: list[str] | None) -> str:
    """Hugging Face's `datasets` stores a class as its index, and none as -1."""
    text = str(value).strip()
    if names and re.fullmatch(r"-?\d+", text):
        return names[int(text)] if 0 <= int(text) < len(names) else ""
    return text


def as_list(cell: Any) -> Any:
    """A list as it is written into a cell, or spaCy's scores by label. All else stays as it is."""
    if isinstance(cell, dict) and cell.keys() == {"choices"}:  # As Label Studio writes several.
        return cell["choices"]
    if isinstance(cell, dict) and not any(math.isnan(as_number(x or 0)) for x in cell.values()):
        return [name for name, score in cell.items() if as_number(score) >= 0.5]
    if not (isinstance(cell, str) and _LIST.fullmatch(cell.strip())):
        return cell
    return [*map(_item, re.findall(_ITEM, cell))]


def _item(text: str) -> Any:
    if text[0] in "'\"":
        try:
            return ast.literal_eval(text)
        except SyntaxError:  # Its backslash is no escape.
            return text[1:-1]
    return int(text) if text.lstrip("-").isdecimal() else as_number(text)


def _check_variety(table: Table, counts: Counter[str]) -> None:
    rows = counts.total()
    are_sentences = sum(len(label.split()) for label in counts) > 3 * len(counts)
    least = _MIN_NAMED_ROWS if table.is_named and not are_sentences else _MIN_ROWS
    if rows >= least and len(counts) > _NEARLY_ALL * rows:
        others = [i for i in range(len(next(iter(table.all_rows))[1])) if i != table.chosen[-1]]
        columns = profile((cells for _, cells in table.all_rows), others)
        label = min(columns, key=lambda column: len(column.values) or math.inf).index
        text = next(index for index in table.chosen if index != label)
        if len(columns[others.index(label)].values) > _NEARLY_ALL * rows:
            text, label = table.chosen[0], table.chosen[-1]
        raise ValueError(
            f"{table.path} would have {len(counts):,} classes in {rows:,} rows, with the label "
            f"from {table.name(table.chosen[-1])}. Name the text's column and then the label's in "
            f"`columns`, as in {text + 1},{label + 1}."
        )


def _has_unknown_header(table: Table) -> bool:
    """A name in each cell of the first row, and a class that never comes again."""
    rows = iter(table.rows)
    first, labels = next(rows)[1], Counter(cells[-1] for _, cells in rows)
    are_names = all(re.fullmatch(r"\w+([ -]\w+){0,2}( ?\(.*\))?", cell.strip()) for cell in first)
    is_named = are_names or first[-1].strip().lower() in LABEL.split()
    return is_named and 1 < len(labels) < labels.total() and first[-1] not in labels


def read_scored_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> ScoredPairs:
    """Read a table, in any of our formats, with two texts and, optionally, a score.

    The arguments are those of `read_classes`. A score may have a decimal comma, or be a truth.
    """
    first, second, scores = stream_scored_pairs(path, columns, encoding)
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
        for column in profile((cells for _, cells in table.all_rows), table.unused()):
            title = table.titles[column.index].strip().lower()
            is_id = column.is_id or title.endswith("id") or not table.is_named
            if (column.is_numeric and not is_id) or "label" in title:
                raise ValueError(
                    f"{path} has values under {title!r}, which may be scores. Name the two texts' "
                    "columns, and that one if they are, in `columns`."
                )
    if (names := _class_names(table)) and not columns:
        raise ValueError(
            f"{path} has classes under {table.name(table.chosen[-1])}: {names!r:.100}. If their "
            "order is one of similarity, name the two texts' columns and that one in `columns`."
        )
    scores = numbers(table) if len(table.chosen) == 3 else None
    table.explain(_SCORED_PAIRS)
    return table.texts(0), table.texts(1), scores


def numbers(table: Table) -> Stream[float]:
    """The last of the wanted columns, checked to hold a number in every row."""
    for number, cells in table.rows:
        if not math.isfinite(as_number(cells[-1])):
            raise ValueError(
                f"{table.at(number)} has the score {cells[-1]!r:.60}, not a number, in "
                f"{table.name(table.chosen[-1])}."
            )
    return Stream(lambda: (as_number(cells[-1]) for _, cells in table.rows))
