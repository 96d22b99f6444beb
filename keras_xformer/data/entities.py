"""Texts with their entities, from CoNLL files, from records and from tables with lists in cells."""

import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.conll import TOKEN_NAMES, Example, has_tags, read_conll, sheet_lines
from keras_xformer.data.formats import Record, Source, one_sheet, open_source, open_structured
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.literals import as_value
from keras_xformer.data.parts import as_part
from keras_xformer.data.records import below_header, objects
from keras_xformer.data.spans import (
    BARE_TAG,
    OUTSIDE,
    PHRASE_TAG,
    TAG,
    Span,
    checked_spans,
    joined_tokens,
)
from keras_xformer.data.spellings import usual_spellings
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Table, Wanted

_TEXT_KEYS, _SPAN_KEYS = "text sentence data", "entities spans labels label"
_TAG_KEYS = ("ner_tags", "ner", "tags", "labels", "label")
_ENTITIES = Wanted("entities", [("text", "entities")], [(_TEXT_KEYS, _SPAN_KEYS)])
_LIST_START = re.compile(r"""\[\s*(\]|[\[({'"]\S|array\()""")
_SAMPLE_RECORDS, _TITLE_ROWS = 1000, 3


class TaggedTexts(NamedTuple):
    """Texts and their entities. `tokenized` if each text is tokens joined by spaces."""

    texts: list[str]
    entities: list[list[Span]]
    tokenized: bool


@shows_progress("Reading")
def read_entities(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> TaggedTexts:
    """Read a CoNLL file, or records like `{"text": ..., "entities": [[start, end, label]]}`.

    Args:
        path: Records in any of our formats, or a token on each line, with tabs or spaces between
            columns and a blank line between sentences.
        columns: For CoNLL, the token's and the tag's column, by name or by number from 1. By
            default those that a header names, or else the first that is not a running number and
            the one with the most entity tags. For records, the two keys.
        encoding: As for `read_lines`.
        sheet: As for `read_classes`.
        split: As for `read_classes`.
    """
    texts, entities, tokenized = stream_entities(as_part(path, sheet, split), columns, encoding)
    return TaggedTexts(list(texts), list(entities), tokenized)


def stream_entities(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[str], Iterable[list[Span]], bool]:
    """`read_entities`, with the file read again on every pass."""
    file = InputFile(path, encoding)
    if source := open_structured(file):
        source = one_sheet(source, file.part, "entities", _holds_entities)
    if records := (source if source and source.records else _with_lists(file, source)):
        keys = columns or _keys_by_structure(records, path)
        table = read_table(path, _ENTITIES, keys, encoding, records)
        table.explain(_ENTITIES)
        tokenized = isinstance(next(iter(table.rows))[1][0], list)
        examples = Stream(lambda: (_from_tokens if tokenized else _from_spans)(table))
    else:
        examples, tokenized = read_conll(file, source, columns), True
    texts = Stream(lambda: (text for text, _ in examples))
    usual = usual_spellings(Counter(span.label for _, row in examples for span in row), path)

    def entities() -> Iterator[list[Span]]:
        for _, spans in examples:
            yield [Span(start, end, usual.get(label, label)) for start, end, label in spans]

    return texts, Stream(entities), tokenized


def _holds_entities(sheet: Source) -> bool:
    return has_tags(sheet_lines(sheet)) or bool(_list_columns(sheet)[1])


def _with_lists(file: InputFile, sheet: Source | None) -> Source | None:
    """As records, a table that has a text in each row, and so lists in its cells."""
    source = sheet
    if not source and _LIST_START.search(next(file.blocks())):
        with contextlib.suppress(ValueError):  # A CoNLL file need not be a table.
            source = open_source(file, keep_spaces=True)
    top, indices = _list_columns(source) if source else (0, [])
    if not (source and (rows := source.rows) and indices):
        return None
    if top:
        given = below_header(rows, top - 1, file.path)
        titles = next(itertools.islice(rows, top - 1, None))[1]
        keys = [titles[index].strip().lower() for index in indices]
    else:
        given = Stream(lambda: ((n, {str(i): x for i, x in enumerate(y, 1)}) for n, y in rows))
        keys = [str(index + 1) for index in indices]
    records = Stream(lambda: ((n, x | {k: as_value(x.get(k)) for k in keys}) for n, x in given))
    return source._replace(records=records, rows=None)


def _list_columns(source: Source) -> tuple[int, list[int]]:
    """The number of rows down to any header, and the columns that mostly hold lists below it."""
    rows = [cells for _, cells in itertools.islice(source.rows or (), _SAMPLE_RECORDS)]
    lists = [{i for i, x in enumerate(cells) if isinstance(as_value(x), list)} for cells in rows]
    first = next((index for index, found in enumerate(lists) if found), len(rows))
    # Examples without entities may come first, with an empty cell.
    top = 0
    for index, cells in enumerate(rows[: min(first, _TITLE_ROWS + 1)] if rows[first:] else []):
        if all("".join(cells[i : i + 1]).strip() for i in lists[first]):
            top = index + 1

    def is_mostly_lists(index: int) -> bool:
        filled = sum(bool("".join(cells[index : index + 1]).strip()) for cells in rows[top:])
        return 2 * sum(index in found for found in lists) > filled

    return top, [index for index in sorted(set().union(*lists)) if is_mostly_lists(index)]


def _keys_by_structure(source: Source, path: object) -> list[str] | None:
    """Those of the words and their tags, or of a text and its spans. None leaves it to names."""
    sample = [record for _, record in itertools.islice(objects(source, path), _SAMPLE_RECORDS)]
    lists = {key: _items(sample, key, source) for record in sample for key in record}
    flat = {key: x for key, x in lists.items() if x and all(isinstance(y, str | int) for y in x)}
    spans = [key for key, x in lists.items() if x and all(isinstance(y, list | dict) for y in x)]
    has_spans = {"entities", "spans"} & (lists.keys() - flat.keys()) or {*spans} & {*_TAG_KEYS}
    if not has_spans:  # Beside spans, tags are such as parts of speech.
        tags = _tags_key(flat, path)
        if tags and (words := _words_key(flat, tags, sample)):
            return [words, tags]
    if lists.keys() & {*_SPAN_KEYS.split()} and lists.keys() & {*_TEXT_KEYS.split()}:
        return None
    texts = [key for key in lists if all(isinstance(record.get(key), str) for record in sample)]
    texts = [key for key in texts if key in _TEXT_KEYS.split()] or texts
    is_studio = "annotations" in lists and isinstance(sample[0].get("data"), dict)
    return texts + spans if len(texts) == len(spans) == 1 and not is_studio else None


def _items(sample: list[Record], key: str, source: Source) -> list[Any]:
    """Those of all lists under the key, with the names that the file has for integers."""
    lists = (record[key] for record in sample if isinstance(record.get(key), list))
    return _named([item for items in lists for item in items], source.class_names.get(key, []))


def _named(tags: list[Any], names: list[str]) -> list[Any]:
    named = (names[x] if isinstance(x, int) and 0 <= x < len(names) else x for x in tags)
    return [tag.strip() if isinstance(tag, str) else tag for tag in named]


def _tags_key(lists: dict[str, list[Any]], path: object) -> str | None:
    """The one whose items look like tags. Among several, or none, a usual name decides."""

    def share(key: str, pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.fullmatch(str(x))) for x in lists[key]) / len(lists[key])

    keys = [key for key in lists if key not in TOKEN_NAMES]
    usual = [key for key in _TAG_KEYS if key in keys]
    tagged = [x for x in keys if share(x, TAG) > 0.5 and not share(x, PHRASE_TAG)]
    bare = [x for x in keys if OUTSIDE in lists[x] and share(x, BARE_TAG) == 1]
    if usual and (usual[0] in tagged or usual[0].startswith("ner")):
        return usual[0]
    if tagged[1:]:
        raise ValueError(
            f"{path} has tags under {' and '.join(map(repr, tagged))}. Name the words' key and "
            "one of those in `columns`."
        )
    numbers = [key for key in keys if all(isinstance(x, int) for x in lists[key])]
    return next(iter(tagged + usual + bare + numbers), None)


def _words_key(lists: dict[str, list[Any]], tags: str, sample: list[Record]) -> str | None:
    """A usual name, or else the most varied of the lists that are as long as the tags."""

    def is_aligned(key: str) -> bool:
        pairs = [(record.get(key) or [], record.get(tags) or []) for record in sample]
        sized = ((a, b) for a, b in pairs if isinstance(a, list) and isinstance(b, Sized))
        return 2 * sum(len(a) == len(b) for a, b in sized) > len(pairs)

    keys = [x for x in lists if x != tags and any(isinstance(item, str) for item in lists[x])]
    if usual := [key for key in TOKEN_NAMES if key in keys]:
        return usual[0]
    return max(filter(is_aligned, keys), key=lambda key: len(set(lists[key])), default=None)


def _from_spans(table: Table) -> Iterator[Example]:
    for text, (number, (_, spans)) in zip(table.texts(0), table.rows, strict=True):
        fault = functools.partial(table.fault, number)
        if isinstance(spans := as_value(spans), str) and spans.strip():
            raise fault(f"has {spans!r:.60} where a list of entities must be.")
        spans = [spans] if isinstance(spans, dict) else spans
        yield text, checked_spans(text, spans if isinstance(spans, list) else [], fault)


def _from_tokens(table: Table) -> Iterator[Example]:
    names = table.source.class_names.get(table.titles[table.chosen[1]], [])
    for number, (tokens, tags) in table.rows:
        if not (isinstance(tokens, list) and isinstance(tags, list) and len(tokens) == len(tags)):
            raise ValueError(f"{table.at(number)} needs a list of tokens, and a tag for each.")
        tags = _named(tags, names)
        if wrong := [
            x
            for x in tags
            if not (isinstance(x, str) and (TAG.fullmatch(x) or BARE_TAG.fullmatch(x)))
        ]:
            raise ValueError(
                f"{table.at(number)} has the tag {wrong[0]!r:.40}, and the file does not say "
                "what that stands for. Write tags such as O and B-PER, or save it as Parquet."
            )
        yield joined_tokens(tokens, tags)
