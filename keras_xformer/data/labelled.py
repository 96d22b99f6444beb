"""Texts with their classes."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.columns import as_number, choose_texts_and_label, profile
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import open_source
from keras_xformer.data.layouts import LABEL
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.literals import as_value
from keras_xformer.data.parts import as_part
from keras_xformer.data.rows import Tallied
from keras_xformer.data.spellings import usual_spellings
from keras_xformer.data.table_finding import find_table
from keras_xformer.data.tables import Table, Wanted

TEXT = "text sentence utterance query review tweet message content comment question comment_text"
FIRST = "text1 text_a sentence1 sentence_a premise question1 first anchor query question"
SECOND = "text2 text_b sentence2 sentence_b hypothesis question2 second positive answer sentence"
SCORE = "score similarity similarity_score relatedness relatedness_score label is_duplicate rating"

# From so many rows on, a class for nearly every row cannot be meant.
_MIN_ROWS, _MIN_NAMED_ROWS, _NEARLY_ALL = 10, 1000, 0.9

# The share from which -1 is too common to be a stray mark, in a large file and in a small one.
_COMMON, _COMMON_IF_FEW, _FEW = 0.05, 0.3, 10

_MISSING = ("nan", "inf", "null", "<na>")
_SHEET_ERROR = re.compile(r"#(N/A|NV|(REF|VALUE|DIV/0|NUM|NULL)!|NAME\?)")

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


class LabelledTexts(NamedTuple):
    """Texts, or pairs of them, and for each a label or, if multi-label, a list of labels."""

    texts: list[Any]
    labels: list[Any]


@shows_progress("Reading")
def read_classes(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    multi_label: bool = False,
    sheet: str | None = None,
    split: str | None = None,
) -> LabelledTexts:
    """Read a table, in any of our formats, with a text, or two, and a label.

    Args:
        path: The file.
        columns: The text's column or columns and then the label's, by name or by number from 1.
        encoding: As for `read_lines`.
        multi_label: Whether a cell lists its labels, set apart by commas, semicolons or bars. A
            list in brackets is always read as several labels, and one of zeros and ones in every
            row as a vector.
        sheet: The name of a workbook's sheet. By default, the one that holds such examples.
        split: Of a file with a column of splits, the one to read, or `"all"`. By default `train`.
    """
    found = stream_classes(as_part(path, sheet, split), columns, encoding, multi_label)
    return LabelledTexts(*map(list, found))


def stream_classes(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None,
    encoding: str | None,
    multi_label: bool = False,
    wanted: Wanted = _CLASSES,
) -> tuple[Iterable[Any], Iterable[Any]]:
    """`read_classes`, with each column read again on every pass."""
    table = find_table(path, wanted, columns, open_source(InputFile(path, encoding)))
    if not table.titles and _has_unknown_header(table):
        table.take_header()
    table.settle()
    table.check_shown(-1)
    table.explain(wanted)
    names, cells = table.class_names, table.all_rows.tally(table.chosen[-1])
    if names or _marks_unlabelled(table, cells, is_asked=bool(columns)):
        cells = _leave_out_unlabelled(table, cells)
    is_vector = not names and is_vectors(as_list(cell) for _, cell, _ in cells)
    has_lists = any(isinstance(as_list(cell), list) for _, cell, _ in cells)
    splits_cells = multi_label and not has_lists  # Beside lists, a plain cell is one label.
    multi_label = multi_label or has_lists

    def spelled(cell: Any) -> list[str]:
        """A cell's labels. An error has no subject."""
        given = cell = as_list(cell)
        if is_vector:
            given = [index for index, value in enumerate(cell) if value]
        elif isinstance(cell, str):
            given = re.split("[,;|]", cell) if splits_cells else [cell]
        if isinstance(given, dict) or any(isinstance(x, list | dict) for x in given):
            raise ValueError(f"has {cell!r:.60} where a label or labels must be.")
        found = [label for x in given if (label := _class_name(x, names))]
        if not (found or multi_label):
            raise ValueError("has no label.")
        if error := next(filter(_SHEET_ERROR.fullmatch, found), None):
            raise ValueError(f"has a spreadsheet's error, {error}, as its label.")
        return found

    counts = Counter[str]()
    for number, cell, count in cells:
        try:
            for label in spelled(cell):
                counts[label] += count
        except ValueError as error:
            raise table.fault(number, str(error)) from None
    missing = {label for label in counts if label.lower() in _MISSING}
    if missing and len(missing) < len(counts) and all(map(_is_numeric, counts.keys() - missing)):
        number, label = next((n, x) for n, cell, _ in cells for x in spelled(cell) if x in missing)
        raise table.fault(number, f"has no label, but {label!r} among numbers.")
    usual = usual_spellings(counts, path)

    def named(cell: Any) -> Any:
        found = spelled(cell)
        found = [*dict.fromkeys(usual.get(x, x) for x in found)] if usual else found
        return found if multi_label else found[0]

    if is_vector:
        explain("Its labels are vectors: a class is named after its place in them, from 0.", True)
    if not (multi_label or columns):
        _check_variety(table, counts)
    labels = table.all_rows.mapped(table.chosen[-1], named)
    # No two rows may share a list, which the caller could change.
    return table.texts_or_pairs(), Stream(lambda: map(list, labels)) if multi_label else labels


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


def _marks_unlabelled(table: Table, cells: Stream[Tallied], is_asked: bool) -> bool:
    """Whether -1 means no label, as `datasets` writes it under `label`, and is no class."""
    if table.title(table.chosen[-1]) not in ("label", "labels"):
        return False
    rows, counts = 0, Counter[float]()
    for _, cell, count in cells:
        rows += count
        if _is_numeric(label := str(cell)):
            counts[as_number(label)] += count
    marked = counts.pop(-1, 0)
    if not marked or any(number < 0 for number in counts):
        return False
    if counts.total() + marked < rows or not counts or max(counts) > 1:
        return True
    # Beside 0 and 1, it may also be a negative sentiment.
    if 0 not in counts:
        return False
    is_rare = marked < _COMMON * rows
    if not table.source.records:
        if is_asked or not is_rare:
            return False
    elif is_rare:
        return True
    elif is_asked:
        return False
    elif marked == 1 or (marked < _FEW and marked < _COMMON_IF_FEW * rows):
        return True
    raise ValueError(
        f"{table.path} has the label -1 in {marked:,} of {rows:,} examples, which may be a class "
        "or mean none. If it is a class, name the text's column and the label's in `columns`. If "
        "not, delete those examples."
    )


def _is_numeric(label: str) -> bool:
    return math.isfinite(as_number(label))


def _leave_out_unlabelled(table: Table, cells: Stream[Tallied]) -> Stream[Tallied]:
    """Of the table's rows, and of the tally of their labels."""

    def is_label(cell: Any) -> bool:
        return as_number(cell) != -1

    labelled = Stream(lambda: (tallied for tallied in cells if is_label(tallied[1])))
    if not any(labelled):
        raise ValueError(f"{table.path} has no labels: each is -1.")
    if count := sum(count for _, cell, count in cells if not is_label(cell)):
        _log.warning(
            f"Examples of {table.path} left out for the label -1, which means none: {count:,}."
        )
        table.all_rows = table.all_rows.where(table.chosen[-1], is_label)
    return labelled


def _class_name(value: Any, names: list[str] | None) -> str:
    """Hugging Face's `datasets` stores a class as its index, and none as -1."""
    text = str(value).strip()
    if names and re.fullmatch(r"-?\d+", text):
        return names[int(text)] if 0 <= int(text) < len(names) else ""
    return text


def as_list(cell: Any) -> Any:
    """A list as it is written into a cell, or spaCy's scores by label. All else stays as it is."""
    value = as_value(cell)
    if not isinstance(value, dict):
        return value
    if value.keys() == {"choices"}:  # As Label Studio writes several.
        return value["choices"]
    if not any(math.isnan(as_number(x or 0)) for x in value.values()):
        return [name for name, score in value.items() if as_number(score) >= 0.5]
    return value


def _check_variety(table: Table, counts: Counter[str]) -> None:
    rows = counts.total()
    are_sentences = sum(len(label.split()) for label in counts) > 3 * len(counts)
    least = _MIN_NAMED_ROWS if table.is_named and not are_sentences else _MIN_ROWS
    if rows >= least and len(counts) > _NEARLY_ALL * rows:
        others = [i for i in range(len(next(iter(table.all_rows))[1])) if i != table.chosen[-1]]
        columns = profile(table.all_rows, others)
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

    def are_names(cells: list[str]) -> bool:
        return all(re.fullmatch(r"\w+([ -]\w+){0,2}( ?\(.*\))?", cell.strip()) for cell in cells)

    rows = table.all_rows.wider_than(max(table.chosen))
    if not (first := next((next(x.rows(table.chosen))[1] for x in rows.blocks), None)):
        return False
    rest = rows.unlike(first, table.chosen)  # Joined files repeat it.
    if first[-1] in rest.column(table.chosen[-1]):  # As a rule, it comes within a few rows.
        return False
    labels = Counter(rest.column(table.chosen[-1]))
    if not 1 < len(labels) < labels.total():
        return False
    below = (cells for block in rest.blocks for _, cells in block.rows(table.chosen))
    if first[-1].strip().lower() in f"{LABEL} {SCORE}".split():
        return True
    if (
        are_names(first)
        and 1 in labels.values()
        and 2 * sum(map(are_names, below)) > labels.total()
    ):
        raise ValueError(
            f"{table.path} starts with {first!r:.100}, which may be a header or an example. If it "
            "is a header, give those names in `columns`. If not, put `text,label` above it."
        )
    return are_names(first)
