"""Texts with their entities, from CoNLL files and from JSON Lines."""

import contextlib
import csv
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
_TOKEN_NAMES = ("token", "tokens", "word", "words", "form")
_TAG_NAMES = ("ner", "ner_tag", "ner_tags", "entity", "label", "labels", "tag", "tags")
_SAMPLE_LINES = 200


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
        columns: For CoNLL, the numbers from 1 of the token's and the tag's column. By default those
            that a header names, or else the first that is not a running number and the one with the
            most entity tags. For JSON Lines, the two keys.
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
    lines = _below_header(_with_tabs(read_lines(path, encoding)), reorder=columns is None)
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
        else:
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


def _with_tabs(lines: list[str]) -> list[str]:
    """A spreadsheet's rows, which have quotes, or commas or semicolons, as plain CoNLL lines."""

    def has_tags(lines: list[str]) -> bool:
        rows = [cells for cells in map(_cells, lines[:_SAMPLE_LINES]) if _is_plain(cells)]
        return 2 * sum(any(map(_TAG.fullmatch, cells)) for cells in rows) > len(rows)

    def parsed(lines: list[str], separator: str) -> list[str]:
        rows = (next(csv.reader([line], delimiter=separator), []) for line in lines)
        return [*map("\t".join, rows)]

    with contextlib.suppress(csv.Error):
        for separator in () if has_tags(lines) else "\t;,":
            if has_tags(parsed(lines[:_SAMPLE_LINES], separator)):
                return parsed(lines, separator)
    return lines


def _below_header(lines: list[str], reorder: bool) -> list[str]:
    """With any header and its title blanked, and with the token and the tag that it names first."""
    for index, line in enumerate(lines[:_SAMPLE_LINES]):
        if any(map(_TAG.fullmatch, _cells(line)[1:])) or line.startswith("#"):
            break
        names = [cell.lower() for cell in _cells(line)]
        if len(names) > 1 and {*_TOKEN_NAMES} & {*names}:
            body = lines[index + 1 :]
            return [""] * (index + 1) + (_reordered(body, names) if reorder else body)
    return lines


def _reordered(lines: list[str], names: list[str]) -> list[str]:
    token, tag = (
        [names.index(x) for x in wanted if x in names] for wanted in (_TOKEN_NAMES, _TAG_NAMES)
    )
    if not tag:
        return lines
    places = (token[0], tag[0])
    return [
        "\t".join(cells[i] for i in places) if len(cells := _cells(line)) > max(places) else line
        for line in lines
    ]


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
