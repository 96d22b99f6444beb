"""Texts with their entities, from CoNLL files and from JSON Lines."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from keras_xformer.data.lines import read_lines
from keras_xformer.data.spans import OUTSIDE, Span, checked_spans, chunks
from keras_xformer.data.tables import Row, is_json_lines, read_table

_LAYOUT = ("text sentence", "entities spans labels label")
_TAG = re.compile(r"[Oo]|[BIESLUbieslu][-_]\S+")
_TOKEN_NAMES = frozenset({"token", "tokens", "word", "words", "form"})


class TaggedTexts(NamedTuple):
    """Texts and their entities. `tokenized` if each text is tokens joined by spaces."""

    texts: list[str]
    entities: list[list[Span]]
    tokenized: bool


def read_entities(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> TaggedTexts:
    """Read a CoNLL file, or JSON Lines like `{"text": ..., "entities": [[start, end, label]]}`.

    Args:
        path: JSON Lines if the name ends in `.jsonl`. Otherwise a token on each line, with tabs or
            spaces between columns and a blank line between sentences.
        columns: For CoNLL, the numbers from 1 of the token's and the tag's column. By default the
            first that is not a running number, and the last that holds tags. For JSON Lines, the
            two keys.
        encoding: As for `read_lines`.
    """
    if not is_json_lines(path):
        return _read_conll(path, columns, encoding)
    table = read_table(path, [_LAYOUT], columns, encoding)
    texts = table.texts(0, path)
    entities = [checked_spans(text, row, f"{path}, line {n},") for n, (text, row) in table.rows]
    return TaggedTexts(texts, entities, tokenized=False)


def _read_conll(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> TaggedTexts:
    lines = read_lines(path, encoding)
    rows = [(number, _cells(line)) for number, line in enumerate(lines, 1)]
    token, tag = _choose_columns([cells for _, cells in rows if _is_plain(cells)], columns, path)

    sentences: list[list[Row]] = [[]]
    for number, cells in rows:
        tagged = len(cells) > max(token, tag) and _TAG.fullmatch(cells[tag])
        if not cells or cells[0].startswith("-DOCSTART-"):
            sentences.append([])
        elif tagged and not (cells[0].startswith("#") and (token > 0 or cells[1] == "=")):
            sentences[-1].append((number, cells))
        elif not (cells[0].startswith("#") or (number == 1 and _is_header(cells))):
            raise ValueError(
                f"{path}, line {number}, has no tag such as O or B-PER in column {tag + 1}."
            )

    texts, entities = [], []
    for sentence in filter(None, sentences):
        tokens = [_visible(cells[token]) for _, cells in sentence]
        starts = [0, *itertools.accumulate(len(word) + 1 for word in tokens)]
        found = chunks([cells[tag] for _, cells in sentence])
        texts.append(" ".join(tokens))
        entities.append([Span(starts[a], starts[b] - 1, label) for a, b, label in found])
    return TaggedTexts(texts, entities, tokenized=True)


def _cells(line: str) -> list[str]:
    if not line.strip(" \t"):
        return []
    if "\t" in line:
        return [cell.strip(" ") for cell in line.rstrip("\t ").split("\t")]
    return [cell for cell in line.split(" ") if cell]


def _is_plain(cells: list[str]) -> bool:
    """Whether the line is surely a token's."""
    return bool(cells) and not cells[0].startswith(("#", "-DOCSTART-"))


def _is_header(cells: list[str]) -> bool:
    return any(cell.lower() in _TOKEN_NAMES for cell in cells)


def _choose_columns(
    rows: list[list[str]], columns: Sequence[str] | None, path: object
) -> tuple[int, int]:
    if columns is not None:
        numbers = [str(column).strip() for column in columns]
        if len(numbers) != 2 or not all(number.isdigit() and int(number) for number in numbers):
            raise ValueError(f"`columns` must be two numbers from 1 for CoNLL, but is {columns!r}.")
        return int(numbers[0]) - 1, int(numbers[1]) - 1
    tags = Counter(i for row in rows for i, cell in enumerate(row) if i and _TAG.fullmatch(cell))
    candidates = [i for i, count in tags.items() if 2 * count >= len(rows)]
    if not candidates:
        raise ValueError(f"{path} has no column of tags such as O and B-PER.")
    # A column of nothing but O may be a second level of annotation.
    used = [i for i in candidates if any(row[i:] and row[i] != OUTSIDE for row in rows)]
    tag = max(used or candidates)
    numbered = 2 * sum(row[0].isdigit() for row in rows) > len(rows)
    return int(numbered and tag > 1), tag


def _visible(token: str) -> str:
    """A token keeps its place and its label even if it is empty, or holds only spaces."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\u2581\ufeff]", "\ufffd", token) or "\ufffd"
