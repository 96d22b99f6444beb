"""Queries, each with a text that answers it and with hard negatives, which only seem to."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.blocks import Block
from keras_xformer.data.columns import Choice, Column, choose_texts_and_number, profile
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import Source, open_source
from keras_xformer.data.labelled import FIRST, SCORE, SECOND, TEXT, as_list
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.parts import as_part
from keras_xformer.data.scored import numbers, stream_scored_pairs
from keras_xformer.data.table_finding import find_table, read_table
from keras_xformer.data.tables import Table, Wanted

_POSITIVE = f"positive pos positives {SECOND} passage document"
_NEGATIVE = "negative neg negatives hard_negative hard_negatives negative_1 negative1"
_FURTHER_NEGATIVE = re.compile(r"negative_?\d+")
_MANY_CLASSES = 10_000


def _three_texts(columns: list[Column]) -> Choice:
    texts = [column for column in columns if column.is_text]
    return Choice(texts[:3], len(texts) == len(columns) == 3)


_TRIPLETS = Wanted(
    "triplets",
    [("query", "positive", "negative")],
    [(f"query {FIRST}", _POSITIVE, _NEGATIVE)],
    _three_texts,
)
_LABEL = f"label relevance relevant {SCORE}"
_RELEVANCE = Wanted(
    "relevance",
    [("text", "label"), ("query", "document", "label")],
    [(f"query {FIRST} text", f"{_POSITIVE} text_pair", _LABEL), (TEXT, _LABEL)],
    functools.partial(choose_texts_and_number, texts=range(1, 3), is_optional=False),
)


class Triplets(NamedTuple):
    """For each query, a text that matches it and a list of texts that do not."""

    queries: list[str]
    positives: list[str]
    negatives: list[list[str]]


@shows_progress("Reading")
def read_triplets(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> Triplets:
    """Read a table, in any of our formats, with a query, a positive and a negative.

    The arguments are those of `read_classes`. A cell may list several negatives, and so may columns
    named `negative_1`, `negative_2` and so on. A list of positives gives a row for each.
    """
    table = read_table(as_part(path, sheet, split), _TRIPLETS, columns, encoding)
    found = Triplets([], [], [])
    for part in _triplets(table, columns):
        found.queries.extend(part.queries)
        found.positives.extend(part.positives)
        found.negatives.extend(part.negatives)
    return found


def stream_triplets(
    path: str | os.PathLike[str], columns: Sequence[str] | None, source: Source
) -> tuple[Iterable[str], Iterable[str], Iterable[list[str]]] | None:
    """Those columns, read again on every pass, or None if the file holds no triplets.

    Without the usual names, the third column must be text that hardly repeats, and so no label.
    """
    try:
        table = find_table(path, _TRIPLETS, columns, source)
    except ValueError:
        return None
    if source.sheets and not table.is_named:  # It may only be a sheet of notes.
        return None
    if columns or not table.is_named:
        texts = profile(table.all_rows, table.chosen)
        repeats = 2 * len(texts[2].values) <= min(texts[2].filled, _MANY_CLASSES)
        if not all(x.is_text for x in texts) or not texts[2].phrases or repeats:
            return None
    table.settle()
    triplets = _triplets(table, columns)

    def column(place: int) -> Stream[Any]:
        return Stream(lambda: (cell for part in triplets for cell in part[place]))

    return column(0), column(1), column(2)


def stream_pairs_or_triplets(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Any, ...]:
    """First texts, second texts and any scores, and then any negatives."""
    source = open_source(InputFile(path, encoding))
    if found := stream_triplets(path, columns, source):
        return *found[:2], None, found[2]
    return stream_scored_pairs(path, columns, encoding, source)


def stream_relevance(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[Any], Iterable[float]]:
    """Texts or pairs, each with a number from 0 to 1. A positive has 1, and a negative 0."""
    source = open_source(InputFile(path, encoding))
    if found := stream_triplets(path, columns, source):
        queries, positives, negatives = found

        def rows() -> Iterator[tuple[tuple[str, str], float]]:
            previous = None
            for query, positive, others in zip(queries, positives, negatives, strict=True):
                yield (query, positive), 1.0
                if (query, others) != previous:  # Rows from one list of positives repeat them.
                    yield from (((query, text), 0.0) for text in others)
                previous = query, others

        return Stream(lambda: (x for x, _ in rows())), Stream(lambda: (x for _, x in rows()))
    table = read_table(path, _RELEVANCE, columns, encoding, source)
    gains = numbers(table)
    for (number, _), gain in zip(table.rows, gains, strict=True):
        if not 0 <= gain <= 1:
            raise table.fault(number, f"has the label {gain:g}. A reranker's go from 0 to 1.")
    table.explain(_RELEVANCE)
    return table.texts_or_pairs(), gains


def _triplets(table: Table, asked: Sequence[str] | None) -> Stream[Triplets]:
    """Those of each block."""
    titles = [title.strip().lower() for title in table.titles]
    further = [i for i in table.unused() if not asked and _FURTHER_NEGATIVE.fullmatch(titles[i])]
    if further:
        table.source = table.source._replace(absorbed=f"(?i:{_FURTHER_NEGATIVE.pattern})")
    for place in (1, 2, 0):
        table.check_shown(place)
    table.explain(_TRIPLETS)
    if further:
        explain(f"More negatives come from {', '.join(map(table.name, further))}.")

    def texts(number: int, cell: Any) -> list[str]:
        found = as_list(cell)
        if isinstance(found, str):
            return [found] if found.strip() else []
        if not (isinstance(found, list) and all(isinstance(text, str) for text in found)):
            raise table.fault(number, f"has {cell!r:.60} where a text or a list of texts must be.")
        return [text for text in found if text.strip()]

    def read(block: Block) -> Triplets:
        queries, indices = table.texts_in(block, 0), [*table.chosen[1:], *further]
        if all(block.are_texts(index) for index in indices):
            positives, *negatives = map(block.column, indices)
            return Triplets([*queries], positives, [*map(list, zip(*negatives, strict=True))])
        found = Triplets([], [], [])
        for query, (number, (positive, *given)) in zip(queries, block.rows(indices), strict=True):
            others = [text for cell in given for text in texts(number, cell)]
            for text in texts(number, positive) or [""]:
                found.queries.append(query)
                found.positives.append(text)
                found.negatives.append(others)
        return found

    return Stream(lambda: map(read, table.all_rows.blocks))
