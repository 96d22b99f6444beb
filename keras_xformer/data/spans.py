"""Entities as character spans, and as the tags of a sequence of words."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

OUTSIDE = "O"


class Span(NamedTuple):
    """The entity `text[start:end]`."""

    start: int
    end: int
    label: str


def chunks(tags: Sequence[str]) -> list[Span]:
    """The entities in IOB1, IOB2, BIOES or BILOU tags, as spans of words, as in conlleval."""
    found: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = tag[0].upper(), tag[2:] or "ENTITY"
        if is_open and prefix in "IEL" and label == found[-1].label:
            found[-1] = found[-1]._replace(end=index + 1)
        elif prefix != OUTSIDE:
            found.append(Span(index, index + 1, label))
        is_open = prefix in "BI"
    return found


def word_tags(words: Sequence[tuple[int, int]], spans: Sequence[Span]) -> list[str]:
    """IOB2 tags. A word belongs to the first of the ordered `spans` that it overlaps."""
    tags, remaining, previous = [], iter(spans), None
    span = next(remaining, None)
    for start, end in words:
        while span and span.end <= start:
            span = next(remaining, None)
        if span and span.start < end:
            tags.append(f"{'I' if span is previous else 'B'}-{span.label}")
            previous = span
        else:
            tags.append(OUTSIDE)
    return tags


def as_spans(texts: Sequence[str], entities: Sequence[Iterable[Any]]) -> list[list[Span]]:
    """`checked_spans` for each text."""
    rows = enumerate(zip(texts, entities, strict=True), 1)
    return [checked_spans(text, row, f"Text {number}") for number, (text, row) in rows]


def checked_spans(text: str, entities: Iterable[Any], name: str) -> list[Span]:
    """Spans in order and without outer spaces, from triples, dictionaries or `Entity` objects."""
    spans = []
    for entity in entities:
        if isinstance(entity, Mapping):
            fields = [entity.get(key) for key in Span._fields]
        elif hasattr(entity, "label"):
            fields = [getattr(entity, key, None) for key in Span._fields]
        else:
            fields = list(entity) if isinstance(entity, list | tuple) else []
        match fields:
            case [Integral() as a, Integral() as b, str(label)] if (
                label and 0 <= int(a) < int(b) <= len(text) and text[int(a) : int(b)].strip()
            ):
                part = text[int(a) : int(b)]
                start = int(b) - len(part.lstrip())
                spans.append(Span(start, start + len(part.strip()), label))
            case _:
                raise ValueError(
                    f"{name} has the entity {entity!r:.80}. Each needs a start, an end and a "
                    f"label, within the text's {len(text)} characters."
                )
    spans = sorted(set(spans))
    for left, right in itertools.pairwise(spans):
        if right.start < left.end:
            raise ValueError(f"{name} has entities that overlap: {[*left]} and {[*right]}.")
    return spans
