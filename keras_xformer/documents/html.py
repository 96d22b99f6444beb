"""HTML. The text between tags is translated, and no tag changes."""

import bisect
import html
import itertools
import re
from html.parser import HTMLParser
from typing import Any, NamedTuple

from keras_xformer._turns import take_turn
from keras_xformer.documents.templates import BRACES, TEMPLATE_TAG, template_unit
from keras_xformer.documents.units import (
    Document,
    Kind,
    Passage,
    Unit,
    line_break,
    wall,
    with_entities,
)

_INLINE = frozenset(
    """
    a abbr b bdi bdo big cite data del dfn em font i ins mark q s small span strike strong sub sup
    time u
    """.split()
)
_KEPT_INLINE = frozenset("code kbd math mjx-container samp svg tt var".split())
# Formulas, and icons whose text is their name.
_KEPT_CLASS = re.compile(
    r"notranslate|(?<!\S)(?:(?:arithmatex|katex|math)(?!\S)|material-(?:ic|sy))"
)
_KEPT_BLOCKS = frozenset("iframe pre script style textarea xmp".split())
_VOID_INLINE = frozenset("img input wbr".split())
_VOID = _VOID_INLINE | set("area base br col embed hr link meta param source track".split())
_ENDS_AT_ITS_LIKE = frozenset("dd dt li option p td th tr".split())
_OPT_OUT = ("translate", "no")  # An attribute and its value.

_TAG = re.compile(r"<(/?)([A-Za-z][^\s/>]*)")
_TEMPLATE = re.compile(rf"{TEMPLATE_TAG}|(?<=\w=){BRACES}")  # The last is a property in JSX.
_LINE_BREAK = re.compile(r"((?<![ \t])[ \t]*[\r\n]\s*)", re.ASCII)


class _Event(NamedTuple):
    start: int
    tag: str | None  # None for text, and "" for a comment or a declaration.
    is_end: bool = False
    is_whole: bool = False  # It has no end tag.
    is_kept: bool = False


class _Events(HTMLParser):
    """Notes where each part of the source begins. The parser sees spaces for a template's tags."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.events: list[_Event] = []
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", source))]
        self.templates = [found.span() for found in _TEMPLATE.finditer(source)]
        source = _TEMPLATE.sub(lambda found: re.sub(".", " ", found[0]), source)
        # Not closed, since recovering from a tag that never ends takes the parser quadratic time.
        self.feed(f"{source}<!---->")
        if self._position() < len(source):
            raise ValueError(
                f"The HTML has a tag or script that never ends, on line {self.lineno}."
            )
        self.events = [event for event in self.events if event.start < len(source)]

    def _position(self) -> int:
        take_turn()
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def handle_starttag(self, tag: str, attrs: Any, is_whole: bool = False) -> None:
        values = {name: (value or "").lower() for name, value in attrs}
        is_marked = _OPT_OUT in values.items() or bool(_KEPT_CLASS.search(values.get("class", "")))
        is_kept = is_marked or tag in _KEPT_INLINE or tag in _KEPT_BLOCKS
        self.events.append(_Event(self._position(), tag, False, is_whole or tag in _VOID, is_kept))

    def handle_startendtag(self, tag: str, attrs: Any) -> None:
        self.handle_starttag(tag, attrs, is_whole=True)

    def handle_endtag(self, tag: str) -> None:
        self.events.append(_Event(self._position(), tag, is_end=True))

    def handle_data(self, data: str) -> None:
        if not self.events or self.events[-1].tag is not None:
            self.events.append(_Event(self._position(), None))

    def handle_comment(self, data: str) -> None:
        self.events.append(_Event(self._position(), ""))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def read_html(source: str) -> Document:
    return Document([html_passage(source)])


def html_passage(source: str) -> Passage:
    try:
        parsed = _Events(source)
    except AssertionError as error:  # How the parser refuses a declaration that it does not know.
        raise ValueError(f"The HTML cannot be read: {error}") from None
    events = parsed.events
    starts = [*(event.start for event in events), len(source)]
    units, index = [wall(source[: starts[0]])], 0
    while index < len(events):
        event, end = events[index], _after_element(events, index)
        part = source[event.start : starts[end]]
        if event.tag is None:
            units += _with_templates(source, event.start, starts[end], parsed.templates)
        elif event.is_kept:
            is_inline = event.tag in _INLINE | _KEPT_INLINE | _VOID_INLINE
            units.append(Unit(Kind.KEPT if is_inline else Kind.WALL, part))
        else:
            add_tag(units, part)
        index = end
    return Passage(units, _escape, reserved="{}")


def _escape(text: str, before: str, after: str) -> str:
    """A brace could open a template's tag."""
    return html.escape(text, quote=False).replace("{", "&#123;")


def add_tag(units: list[Unit], source: str) -> None:
    """Append a tag or a comment. An empty inline element, like an icon, is a symbol."""
    found = _TAG.match(source)
    if not found or (name := found[2].lower()) in _VOID_INLINE:
        units.append(Unit(Kind.SYMBOL, source))
    elif name not in _INLINE:
        units.append(wall(source))
    elif not found[1]:
        last = next((x for x in reversed(units) if x.text != " "), wall(""))
        if name == "a" and last.source.lower() == "</a>":  # Links in a row are a menu.
            units.append(wall(""))
        units.append(Unit(Kind.OPEN, source))
    elif units and units[-1].kind is Kind.OPEN:
        units[-1] = Unit(Kind.SYMBOL, units[-1].source + source)
    else:
        units.append(Unit(Kind.CLOSE, source))


def opens_kept_element(source: str) -> str | None:
    """The name of the element that this tag opens, if its content is not to be translated."""
    events = _Events(source).events if _TAG.match(source) else []
    return next((x.tag for x in events[:1] if x.is_kept and not x.is_whole), None)


def unclosed_kept_element(source: str) -> tuple[str, int] | None:
    """The name and the start of a kept element that goes on after the end of this HTML."""
    events, index = _Events(f"{source}<!---->").events, 0
    while index < len(events) - 1:
        first, index = events[index], _after_element(events, index)
        if index == len(events):
            return str(first.tag), first.start
    return None


def _after_element(events: list[_Event], index: int) -> int:
    """The index of the event after this one or, if it opens a kept element, after that element."""
    first = events[index]
    if first.is_whole or not first.is_kept:
        return index + 1
    inside: dict[str | None, int] = {}
    for later in range(index + 1, len(events)):
        event = events[later]
        if event.is_end and not inside.get(event.tag):
            return later + (event.tag == first.tag)  # Or else its parent ends it.
        is_its_like = event.tag == first.tag and event.tag in _ENDS_AT_ITS_LIKE
        if is_its_like and not any(count for tag, count in inside.items() if tag != "p"):
            return later
        if event.tag and not event.is_whole:
            inside[event.tag] = inside.get(event.tag, 0) + (-1 if event.is_end else 1)
    return len(events)


def _with_templates(
    source: str, start: int, end: int, templates: list[tuple[int, int]]
) -> list[Unit]:
    """The units of the text from `start` to `end`."""
    units = []
    first, last = (bisect.bisect_left(templates, (place, 0)) for place in (start, end))
    for opening, closing in templates[first:last]:
        units += [*_text_units(source[start:opening]), template_unit(source[opening:closing])]
        start = closing
    return units + _text_units(source[start:end])


def _text_units(source: str) -> list[Unit]:
    parts = enumerate(_LINE_BREAK.split(source))
    return [*itertools.chain(*([line_break(x)] if i % 2 else with_entities(x) for i, x in parts))]
