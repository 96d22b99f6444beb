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
from keras_xformer.data.rows import Row, are_quoted, is_json_lines
from keras_xformer.data.spans import OUTSIDE, Span, checked_spans, chunks
from keras_xformer.data.tables import read_table, texts_of

_LAYOUT = ("text sentence", "entities spans labels label")
_TAG = re.compile(r"[OoBI]|[BIESLUbieslu][-_]\S+")
_PHRASE_TAG = re.compile(r"[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR)")
_TOKEN_NAMES = ("token", "tokens", "word", "words", "form", "text")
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
        columns: For CoNLL, the token's and the tag's column, by name or by number from 1. By
            default those that a header names, or else the first that is not a running number and
            the one with the most entity tags. For JSON Lines, the two keys.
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
    lines = _with_tabs(read_lines(path, encoding))
    top, header = _find_header(lines)
    rows = [(number, _cells(line), line) for number, line in enumerate(lines, 1) if number > top]
    plain = [cells for _, cells, _ in rows if _is_plain(cells)]
    token, tag = _named_columns(header, columns, path) or _usual_columns(plain, path)
    widths, tabbed = set(map(len, plain)), sum("\t" in line for line in lines) > len(plain) / 2
    counter = next((i for i, name in enumerate(header) if name.startswith("sent")), None)

    sentences: list[list[Row]] = [[]]
    current = ""  # In the column that numbers the sentences, which may be filled only at a start.
    for number, cells, line in rows:
        tagged = len(cells) > max(token, tag) and _TAG.fullmatch(cells[tag])
        if not cells or cells[0].startswith("-DOCSTART-"):
            sentences.append([])
        elif cells[0].startswith("#") and not (
            token == 0 and len(cells) in widths and ("\t" in line if tabbed else tagged)
        ):
            continue  # A comment: it is not laid out as the tokens are.
        elif tagged:
            if counter is not None and "".join(cells[counter:][:1]) not in ("", current):
                current = cells[counter]
                sentences.append([])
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

    cells = [cell for line in lines for cell in line.split("\t") if cell]
    marked = [cell for cell in cells if '"' in cell]
    with contextlib.suppress(csv.Error):
        if marked and any("\t" in line for line in lines) and are_quoted(cells, marked):
            return parsed(lines, "\t")
        for separator in () if has_tags(lines) else ";,":
            if has_tags(parsed(lines[:_SAMPLE_LINES], separator)):
                return parsed(lines, separator)
    return lines


def _find_header(lines: list[str]) -> tuple[int, list[str]]:
    """The number and the names of the last line above any tag that names the tokens' column."""
    found: tuple[int, list[str]] = (0, [])
    for number, line in enumerate(lines[:_SAMPLE_LINES], 1):
        if line.startswith("#"):
            continue
        if any(map(_TAG.fullmatch, cells := _cells(line))):
            break
        if len(cells) > 1 and {*_TOKEN_NAMES} & {*(names := [cell.lower() for cell in cells])}:
            found = (number, names)
    return found


def _named_columns(
    header: list[str], columns: Sequence[str] | None, path: object
) -> tuple[int, int] | None:
    """Those of the token and the tag, if the caller or the header says which."""
    if columns is None:
        token, tag = (
            [header.index(x) for x in y if x in header] for y in (_TOKEN_NAMES, _TAG_NAMES)
        )
        return (token[0], tag[0]) if token and tag else None
    names = [str(column).strip().lower() for column in columns]
    places = [header.index(x) if x in header else int(x) - 1 if x.isdigit() else -1 for x in names]
    if len(places) != 2 or min(places) < 0:
        raise ValueError(
            f"`columns` must be two numbers from 1, or two names in the header of {path}, but is "
            f"{columns!r}."
        )
    return places[0], places[1]


def _usual_columns(rows: list[list[str]], path: object) -> tuple[int, int]:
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
