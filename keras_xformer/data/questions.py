"""Questions, the contexts that answer them, and the answers."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.blocks import Block
from keras_xformer.data.columns import as_number
from keras_xformer.data.formats import open_source
from keras_xformer.data.lines import InputFile
from keras_xformer.data.literals import as_value
from keras_xformer.data.parts import as_part
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Wanted

_QUESTION, _CONTEXT = "question query", "context passage paragraph document text"
_ANSWER = "answers answer answer_text"
_QUESTIONS = Wanted(
    "questions",
    [("question", "context", "answer"), ("question", "context", "answer", "answer's start")],
    [(_QUESTION, _CONTEXT, _ANSWER, "answer_start start"), (_QUESTION, _CONTEXT, _ANSWER)],
)


class TrueAnswer(NamedTuple):
    """A text that answers a question, and where it starts in the context, if that is known."""

    text: str
    start: int | None = None


class Questions(NamedTuple):
    """Each question has a context and a list of answers, which is empty if the context has none."""

    questions: list[str]
    contexts: list[str]
    answers: list[list[TrueAnswer]]


@shows_progress("Reading")
def read_questions(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> Questions:
    """Read SQuAD's JSON, or a table in any of our formats with a question, a context and answers.

    The arguments are those of `read_classes`. A fourth column may hold the answer's start.
    """
    found = stream_questions(as_part(path, sheet, split), columns, encoding)
    return Questions(*map(list, found))  # type: ignore[arg-type]


def stream_questions(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[str], Iterable[str], Iterable[list[TrueAnswer]]]:
    """`read_questions`, with each column read again on every pass."""
    source = open_source(InputFile(path, encoding), keep_spaces=True)
    table = read_table(path, _QUESTIONS, columns, encoding, source)
    table.check_shown(2)
    table.explain(_QUESTIONS)

    def answers(block: Block) -> Iterable[list[TrueAnswer]]:
        if len(table.chosen) == 3 and block.are_texts(table.chosen[2]):
            return [[answer] for answer in block.mapped(table.chosen[2], TrueAnswer)]
        return by_row(block)

    def by_row(block: Block) -> Iterator[list[TrueAnswer]]:
        rows = zip(table.texts_in(block, 1), block.rows(table.chosen[2:]), strict=True)
        for context, (number, (cell, *start)) in rows:
            if isinstance(cell, str) and cell not in context:
                cell = as_value(cell)
            if start and isinstance(cell, list) and isinstance(places := as_value(start[0]), list):
                cell = {"text": cell, "answer_start": places}
            if start and isinstance(cell, str) and (place := as_number(start[0])).is_integer():
                cell = {"text": cell, "answer_start": int(place)}
            try:
                yield as_answers(cell, context)
            except ValueError as error:
                raise table.fault(number, str(error)) from None

    return table.texts(0), table.texts(1), table.all_rows.by_block(answers)


def as_answers(given: Any, context: str) -> list[TrueAnswer]:
    """One question's, from any form that they are written in. An error has no subject."""
    if given is None or (isinstance(given, float) and given != given):  # pandas' missing value.
        return []
    if isinstance(given, str):
        return [TrueAnswer(given)] if given.strip() else []
    if isinstance(getattr(given, "text", None), str):
        given = {"text": given.text, "start": getattr(given, "start", None)}
    if isinstance(given, Mapping) and "text" in given:
        texts, starts = given["text"], given.get("answer_start", given.get("start"))
        if isinstance(texts, str):
            texts, starts = [texts], [starts]
        starts = [None] * len(texts) if starts is None else starts
        found = [TrueAnswer(*pair) for pair in zip(texts, starts, strict=False)]
        is_whole = len(found) == len(texts)
        if is_whole and all(
            isinstance(a, str) and isinstance(b, Integral | None) for a, b in found
        ):
            return [answer for answer in found if answer.text.strip()]
    elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        parts = list(given)
        if not (len(parts) == 2 and all(isinstance(x, Integral) for x in parts)):
            return [answer for part in parts for answer in as_answers(part, context)]
        if 0 <= parts[0] < parts[1] <= len(context):
            return [TrueAnswer(context[parts[0] : parts[1]], int(parts[0]))]
    raise ValueError(
        f"has the answer {given!r:.60}. That must be a text, a (start, end) inside the context, "
        "SQuAD's text and answer_start, or a list of such."
    )
