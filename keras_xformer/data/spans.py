"""Entities as character spans, and as the tags of a sequence of words."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

OUTSIDE = "O"
TAG = re.compile(r"[OoBI]|[BIMESLUbimeslu][-_]\S+")
BARE_TAG = re.compile(r"[^\W\d_][\w.-]*")
PHRASE_TAG = re.compile(r"[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR)")

_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u2581\ufeff]")

# What doccano and others call the fields of a span.
_FIELDS = ("start start_offset begin", "end end_offset", "label labels type entity_group")


class Span(NamedTuple):
    """The entity `text[start:end]`."""

    start: int
    end: int
    label: str


def chunks(tags: Sequence[str]) -> list[Span]:
    """The entities in IOB1, IOB2, BIOES, BMES or BILOU tags, as spans of words, as in conlleval.

    A bare tag, such as LOC, counts as I-LOC.
    """
    found: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = (tag[0].upper(), tag[2:] or "ENTITY") if TAG.fullmatch(tag) else ("I", tag)
        if is_open and prefix in "IMEL" and label == found[-1].label:
            found[-1] = found[-1]._replace(end=index + 1)
        elif prefix != OUTSIDE:
            found.append(Span(index, index + 1, label))
        is_open = prefix in "BIM"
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


def checked_spans(
    text: str, entities: Iterable[Any], fault: Callable[[str], Exception]
) -> list[Span]:
    """Spans in order and without outer spaces, from triples, dictionaries or `Entity` objects.

    `fault` makes the error for what is wrong with them, such as "has entities that overlap".
    """
    spans = []
    for entity in entities:
        if isinstance(entity, Mapping):
            fields = _fields_of(entity, text, fault)
        elif hasattr(entity, "label"):
            fields = [getattr(entity, key, None) for key in Span._fields]
        else:
            fields = list(entity) if isinstance(entity, list | tuple) else []
        match fields:
            case [Integral() as a, Integral() as b, str(label)] if (
                label.strip()
                and 0 <= int(a) < int(b) <= len(text)
                and text[int(a) : int(b)].strip()
            ):
                part = text[int(a) : int(b)]
                start = int(b) - len(part.lstrip())
                spans.append(Span(start, start + len(part.strip()), label.strip()))
            case _:
                raise fault(
                    f"has the entity {entity!r:.80}. Each needs a start, an end and a "
                    f"label, within the text's {len(text)} characters."
                )
    spans = sorted(set(spans))
    for left, right in itertools.pairwise(spans):
        if right.start < left.end:
            raise fault(f"has entities that overlap: {[*left]} and {[*right]}.")
    return spans


def _fields_of(
    entity: Mapping[str, Any], text: str, fault: Callable[[str], Exception]
) -> list[Any]:
    """Its start, end and label. If it also has its own text, the offsets must slice just that."""
    start, end, label = (
        next((entity[x] for x in names.split() if x in entity), None) for names in _FIELDS
    )
    if isinstance(label, list) and len(label) == 1:  # As Label Studio writes it.
        (label,) = label
    own = entity.get("text")
    if not (isinstance(own, str) and isinstance(start, int) and isinstance(end, int)):
        return [start, end, label]
    if _comparable(text[start:end]) == _comparable(own):
        return [start, end, label]
    # JavaScript, and so many a labelling tool, counts UTF-16 units and not characters.
    units = text.encode("utf-16-le", "surrogatepass")
    a, b = (len(units[: 2 * x].decode("utf-16-le", "surrogatepass")) for x in (start, end))
    if _comparable(text[a:b]) == _comparable(own):
        return [a, b, label]
    raise fault(
        f"has the entity {own!r:.60}, but characters {start} to {end} of the text are "
        f"{text[start:end]!r:.60}."
    )


def _comparable(text: str) -> list[str]:
    return text.replace("\\n", " ").casefold().split()  # Label Studio escapes line ends.


def joined_tokens(tokens: Iterable[Any], tags: Sequence[str]) -> tuple[str, list[Span]]:
    """The tokens joined by spaces, and the entities that their tags mark in that text."""
    words = [_visible(str(token)) for token in tokens]
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    return " ".join(words), [Span(starts[a], starts[b] - 1, label) for a, b, label in chunks(tags)]


def _visible(token: str) -> str:
    """A token keeps its place and its label even if it is empty, or holds only spaces."""
    return _INVISIBLE.sub("\ufffd", token.strip()) or "\ufffd"
