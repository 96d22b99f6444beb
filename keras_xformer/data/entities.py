"""Texts with their entities, from CoNLL files and from JSON Lines."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from keras_xformer.data.lines import read_lines
from keras_xformer.data.rows import Row, is_json_lines
from keras_xformer.data.spans import OUTSIDE, Span, checked_spans, chunks
from keras_xformer.data.tables import read_table, texts_of

_LAYOUT = ("text sentence", "entities spans labels label")
_TAG = re.compile(r"[OoBI]|[BIESLUbieslu][-_]\S+")
_PHRASE_TAG = re.compile(r"[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR)")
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
            first that is not a running number, and the one with the most entity tags. For JSON
            Lines, the two keys.
        encoding: As for `read_lines`.
    """
    if not is_json_lines(path):
        return _read_conll(path, columns, encoding)
    table = read_table(path, [_LAYOUT], columns, encoding)
    texts = list(texts_of(table.rows, 0, path))
    entities = [checked_spans(text, row, f"{path}, line {n},") for n, (text, row) in table.rows]
    return TaggedTexts(texts, entities, tokenized=False)


def _read_conll(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> TaggedTexts:
    lines = read_lines(path, encoding)
    rows = [(number, _cells(line)) for number, line in enumerate(lines, 1)]
    plain = [cells for _, cells in rows if _is_plain(cells)]
    token, tag = _choose_columns(plain, columns, path)
    widths, tabbed = set(map(len, plain)), sum("\t" in line for line in lines) > len(plain) / 2

    sentences: list[list[Row]] = [[]]
    for (number, cells), line in zip(rows, lines, strict=True):
        tagged = len(cells) > max(token, tag) and _TAG.fullmatch(cells[tag])
        if not cells or cells[0].startswith("-DOCSTART-"):
            sentences.append([])
        elif cells[0].startswith("#") and not (
            token == 0 and len(cells) in widths and ("\t" in line if tabbed else tagged)
        ):
            continue  # A comment: it is not laid out as the tokens are.
        elif tagged:
            sentences[-1].append((number, cells))
        elif not (number == 1 and _is_header(cells)):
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
    line = line.rstrip(" \t")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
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

    def merit(index: int) -> tuple[bool, int, int]:
        """Other columns of tags hold phrases, as in CoNLL-2003, or the few nested entities."""
        marked = [row[index] for row in rows if row[index:] and row[index].upper() != OUTSIDE]
        return not any(map(_PHRASE_TAG.fullmatch, marked)), len(marked), index

    tag = max(candidates, key=merit)
    numbered = 2 * sum(row[0].isdigit() for row in rows) > len(rows)
    return int(numbered and tag > 1), tag


def _visible(token: str) -> str:
    """A token keeps its place and its label even if it is empty, or holds only spaces."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\u2581\ufeff]", "\ufffd", token) or "\ufffd"
