"""Texts with their entities, from CoNLL files and from records."""

import contextlib
import csv
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.delimited import Row, are_quoted
from keras_xformer.data.formats import Source, open_structured
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.spans import OUTSIDE, TAG, Span, checked_spans, chunks
from keras_xformer.data.tables import Table, Wanted, explain, read_table

Example = tuple[str, list[Span]]

_ENTITIES = Wanted(
    "entities", [("text", "entities")], [("text sentence data", "entities spans labels label")]
)
_BARE_TAG = re.compile(r"[^\W\d_][\w.-]*")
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
    """Read a CoNLL file, or records like `{"text": ..., "entities": [[start, end, label]]}`.

    Args:
        path: Records in any of our formats, or a token on each line, with tabs or spaces between
            columns and a blank line between sentences.
        columns: For CoNLL, the token's and the tag's column, by name or by number from 1. By
            default those that a header names, or else the first that is not a running number and
            the one with the most entity tags. For records, the two keys.
        encoding: As for `read_lines`.
    """
    texts, entities, tokenized = stream_entities(path, columns, encoding)
    return TaggedTexts(list(texts), list(entities), tokenized)


def stream_entities(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[str], Iterable[list[Span]], bool]:
    """`read_entities`, with the file read again on every pass."""
    file = InputFile(path, encoding)
    source = open_structured(file)
    if source and source.records:
        table = read_table(path, _ENTITIES, columns, encoding, source)
        table.explain(_ENTITIES)
        tokenized = isinstance(next(iter(table.rows))[1][0], list)
        examples = Stream(lambda: (_from_tokens if tokenized else _from_spans)(table))
    else:
        examples, tokenized = (
            _read_conll(_sheet_lines(source) if source else file, path, columns),
            True,
        )
    texts = Stream(lambda: (text for text, _ in examples))
    return texts, Stream(lambda: (spans for _, spans in examples)), tokenized


def _from_spans(table: Table) -> Iterator[Example]:
    for text, (number, (_, spans)) in zip(table.texts(0), table.rows, strict=True):
        yield (
            text,
            checked_spans(
                text,
                [spans] if isinstance(spans, dict) else spans,
                functools.partial(table.fault, number),
            ),
        )


def _from_tokens(table: Table) -> Iterator[Example]:
    names = table.source.class_names.get(table.titles[table.chosen[1]], [])
    for number, (tokens, tags) in table.rows:
        if not (isinstance(tokens, list) and isinstance(tags, list) and len(tokens) == len(tags)):
            raise ValueError(f"{table.at(number)} needs a list of tokens, and a tag for each.")
        tags = [
            names[tag] if isinstance(tag, int) and 0 <= tag < len(names) else tag for tag in tags
        ]
        if wrong := [
            x
            for x in tags
            if not (isinstance(x, str) and (TAG.fullmatch(x) or _BARE_TAG.fullmatch(x)))
        ]:
            raise ValueError(
                f"{table.at(number)} has the tag {wrong[0]!r:.40}, and the file does not say "
                "what that stands for. Write tags such as O and B-PER, or save it as Parquet."
            )
        yield _example(tokens, tags)


def _example(tokens: Iterable[Any], tags: Sequence[str]) -> Example:
    words = [_visible(str(token)) for token in tokens]
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    return " ".join(words), [Span(starts[a], starts[b] - 1, label) for a, b, label in chunks(tags)]


def _sheet_lines(source: Source) -> Stream[str]:
    """A spreadsheet's rows as CoNLL lines, with its empty rows as blank lines."""

    def lines() -> Iterator[str]:
        last = 0
        for number, cells in source.rows or ():
            yield from [""] * (number - last - 1)
            yield "\t".join(cells)
            last = number

    return Stream(lines)


def _read_conll(
    given: Iterable[str], path: object, columns: Sequence[str] | None
) -> Stream[Example]:
    lines = _with_tabs(given)
    top, header = _find_header(lines)
    rows = Stream(lambda: ((n, _cells(line), line) for n, line in enumerate(lines, 1) if n > top))
    plain = Stream(lambda: (cells for _, cells, _ in rows if _is_plain(cells)))
    token, tag = _named_columns(header, columns, path) or _usual_columns(plain, path)
    widths = Counter(map(len, plain))
    tabbed = sum("\t" in line for line in lines) > widths.total() / 2
    counter = next((i for i, name in enumerate(header) if name.startswith("sent")), None)
    bare = _bare_tags(plain, tag)
    explain(
        f"Read {path} as CoNLL: the token from column {token + 1}, the tag from column {tag + 1}."
    )

    def marked() -> Iterator[Row | None]:
        """The tokens' rows, with None between sentences."""
        current = (
            ""  # In the column that numbers the sentences, which may be filled only at a start.
        )
        for number, cells, line in rows:
            tagged = len(cells) > max(token, tag) and (
                TAG.fullmatch(cells[tag]) or cells[tag] in bare
            )
            if not cells or cells[0].startswith("-DOCSTART-"):
                yield None
            elif cells[0].startswith("#") and not (
                token == 0 and len(cells) in widths and ("\t" in line if tabbed else tagged)
            ):
                continue  # A comment: it is not laid out as the tokens are.
            elif tagged:
                if counter is not None and "".join(cells[counter:][:1]) not in ("", current):
                    current = cells[counter]
                    yield None
                yield number, cells
            else:
                raise ValueError(
                    f"{path}, line {number}, has no tag such as O or B-PER in column {tag + 1}."
                )

    def examples() -> Iterator[Example]:
        for is_sentence, group in itertools.groupby(marked(), bool):
            if is_sentence:
                sentence = [row[1] for row in group if row]
                yield _example([x[token] for x in sentence], [x[tag] for x in sentence])

    return Stream(examples)


def _bare_tags(rows: Iterable[list[str]], column: int) -> set[str]:
    """Tags with no prefix, such as LOC, in a column that has O and no tag with one."""
    values = {cell for cells in rows for cell in cells[column : column + 1]}
    others = values - {OUTSIDE}
    is_bare = OUTSIDE in values and not any(map(TAG.fullmatch, others))
    return {value for value in others if is_bare and _BARE_TAG.fullmatch(value)}


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return [cell for cell in line.split(" ") if cell]


def _is_plain(cells: list[str]) -> bool:
    """Whether the line is surely a token's."""
    return bool(cells) and not cells[0].startswith(("#", "-DOCSTART-"))


def _with_tabs(lines: Iterable[str]) -> Iterable[str]:
    """A spreadsheet's rows, which have quotes, or commas or semicolons, as plain CoNLL lines."""

    def has_tags(lines: Iterable[str]) -> bool:
        sample = itertools.islice(lines, _SAMPLE_LINES)
        rows = [cells for cells in map(_cells, sample) if _is_plain(cells)]
        return 2 * sum(any(map(TAG.fullmatch, cells)) for cells in rows) > len(rows)

    def parsed(separator: str) -> Stream[str]:
        return Stream(
            lambda: ("\t".join(next(csv.reader([x], delimiter=separator), [])) for x in lines)
        )

    cells = Stream(lambda: (cell for line in lines for cell in line.split("\t") if cell))
    marked = Stream(lambda: (cell for cell in cells if '"' in cell))
    with contextlib.suppress(csv.Error):
        if any(marked) and any("\t" in line for line in lines) and are_quoted(cells, marked):
            candidates = [parsed("\t")]
        else:
            candidates = [] if has_tags(lines) else [x for x in map(parsed, ";,") if has_tags(x)]
        if candidates and sum(1 for _ in candidates[0]):  # Every line must parse.
            return candidates[0]
    return lines


def _find_header(lines: Iterable[str]) -> tuple[int, list[str]]:
    """The number and the names of the last line above any tag that names the tokens' column."""
    found: tuple[int, list[str]] = (0, [])
    for number, line in enumerate(itertools.islice(lines, _SAMPLE_LINES), 1):
        if line.startswith("#"):
            continue
        if any(map(TAG.fullmatch, cells := _cells(line))):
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


def _usual_columns(rows: Iterable[list[str]], path: object) -> tuple[int, int]:
    count = numbered = 0
    tags, marked, phrases = Counter[int](), Counter[int](), set()
    for row in rows:
        count, numbered = count + 1, numbered + (row[0].isdigit() or not row[0])
        for index, cell in enumerate(row[1:], 1):
            tags[index] += bool(TAG.fullmatch(cell))
            marked[index] += cell.upper() != OUTSIDE
            if _PHRASE_TAG.fullmatch(cell):
                phrases.add(index)
    candidates = [index for index, found in tags.items() if 2 * found >= count]
    if not candidates and (last := max(tags, default=0)) and _bare_tags(rows, last):
        candidates = [last]  # Few of a short file's bare tags may be O.
    if not candidates:
        raise ValueError(f"{path} has no column of tags such as O and B-PER.")
    # Other columns of tags hold phrases, as in CoNLL-2003, or the few nested entities.
    tag = max(candidates, key=lambda index: (index not in phrases, marked[index], index))
    return int(2 * numbered > count and tag > 1), tag


def _visible(token: str) -> str:
    """A token keeps its place and its label even if it is empty, or holds only spaces."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\u2581\ufeff]", "\ufffd", token) or "\ufffd"
