"""A program's message, as a PO file holds it: its placeholders, its tags and its key mark."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from keras_xformer.documents.key_marks import find_key_mark, with_key_mark
from keras_xformer.documents.plain import plain_units
from keras_xformer.documents.protecting import PERCENT_NAME, protected
from keras_xformer.documents.units import (
    Kind,
    Passage,
    Span,
    Unit,
    joined,
    kept,
    searchable,
    wall,
)

_PERCENT_FORMATS = {"c-format", "objc-format", "perl-format", "php-format", "python-format"}

# Of printf and strftime. A space is a flag only in a message that is marked as a format.
_DIRECTIVE = (
    r"%(?:\([^()\n\0]{1,100}\)|<(?!PRI)\w{1,100}>|\d{1,3}\$|\[\d\])?[-+#0'_^SPACE]{0,5}(?:\d{1,9}|\*)?"
    r"(?:\.(?:\d{1,9}|\*))?(?:<PRI\w{1,20}>|(?:hh|ll|[hlLqzjtEO])?[A-Za-z@]|%)"
)
_PLACEHOLDERS = "|".join(
    [
        r"%\d{1,2}(?:![^!\s\0]{1,20}!)?|%\(\w{1,100}\)|%<\w{1,100}>",  # Qt's, and Windows's.
        r"\$[A-Za-z_]\w{0,100}\$|\$t?\([^()\n\0]{1,100}\)|\$\d+(?:[.,]\d+)*|\\\d",
        r"(?<![\w:!])[:!][A-Za-z_]\w*",  # Laravel's, and Drupal's.
        r"@\w{1,100}@|#{1,3}\w{1,100}#{1,3}|__\w{1,100}__|\*\|\w{1,100}\|\*",
        r"\[\[[^\[\]\n\0]{1,200}\]\]|\[(?:[\w.:-]|,(?=\S)){1,100}\]",
        r"</?\d{1,2}/?>|(?<!\w)_\w+",
        r"`[^`'\n\0]{1,100}'(?!\w)",  # GNU's quotes.
        r"\([&_~]\w\)",  # A key mark in brackets.
        r"\x1b\[[\d;]{0,20}[A-Za-z]|[\x01-\x08\x0e-\x1f\x7f]",
        r"(?<!\d)\d+(?:[.,]\d+)? ?%%?(?![\w(%])",  # So that it keeps its one sign, or its two.
    ]
)
_LISP_DIRECTIVE = r"~[\d,:@]{0,9}[A-Za-z%&~]"
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]{0,40}|\d{1,2})(?:\s[^<>\0]{0,500})?(?<!/)>")
_CHOICE = re.compile(
    r"(?P<opens>\{\s*\w{1,100}\s*,\s*(?:plural|select|selectordinal)\s*,(?:\s*offset:\d+)?)"
    r"|(?P<case>(?<![\w=])=?\w{1,100}\s*)?\{|\}|#"
)

# What would be a tag or a placeholder. Those of the message itself never reach the model.
_OPENS_MARKUP = re.compile(r"<(?=[/!\w]|$)|\$(?=[\w{(])")
_BRACES = str.maketrans("{}", "()")


class Message(NamedTuple):
    """`key` is the key mark and its letter, if it has one. The passage is without the mark."""

    passage: Passage
    key: str

    def finished(self, translation: str) -> str:
        """From the translated source of its passage."""
        if not self.key:
            return translation
        return with_key_mark(translation, _open_text(translation, self.passage.kept), self.key)


def read_message(text: str, flags: list[str], words: Container[str]) -> Message:
    """`flags` are its entry's, and `words` are those of the whole file, in lower case."""
    is_marked = bool(_PERCENT_FORMATS & set(flags))
    directive = _DIRECTIVE.replace("SPACE", " " if is_marked else "")
    # Qt's %L1 is not printf's %L, and a date such as %Y-%m-%d is one word.
    own = [PERCENT_NAME, r"%L\d{1,2}", rf"{directive}(?:[-:/.]{directive})*", _PLACEHOLDERS]
    if not is_marked:
        own.insert(1, r"%(?![sd][a-z]*+[^%]{0,200}%[sd]\b)[a-z_]\w{2,}")  # Drupal's %title.
    if {"lisp-format", "scheme-format"} & set(flags):
        own.append(_LISP_DIRECTIVE)
    pattern, key = "|".join(own), ""
    if (place := find_key_mark(text, _open_text(text, pattern), words)) is not None:
        text, key = text[:place] + text[place + 1 :], text[place : place + 2]
    percents = [found[0] for found in re.finditer(f"{pattern}|%", text) if "%" in found[0]]
    is_format = is_marked or (percents and all(re.search(f"{directive}$", x) for x in percents))
    doubled = "%" * bool(is_format) + key[:1] + "&" * ("&&" in text)

    def escape(text: str, before: str, after: str) -> str:
        text = _OPENS_MARKUP.sub(r"\g<0> ", text.translate(_BRACES))
        if not is_format:
            text = re.sub(r"%(?=[\w(])", "% ", text)
        return "".join(2 * x if x in doubled else x for x in text)

    units = plain_units(text)
    for find in (_choices, _paired_tags, _doubled_marks):
        units = joined(units, find(searchable(units)))
    return Message(Passage(units, escape, kept=pattern), key)


def _open_text(text: str, pattern: str) -> str:
    """With NULs for all that is kept, but for a word that may only have a key mark in it."""

    def hide(found: re.Match[str]) -> str:
        return found[0] if re.fullmatch(r"[^\W_]*_[^\W_]+", found[0]) else "\0" * len(found[0])

    return re.sub("&&|__", "\0\0", protected(pattern).sub(hide, text))


def _doubled_marks(text: str) -> Iterator[Span]:
    """Two ampersands show one, and must stay two."""
    return ((*found.span(), kept) for found in re.finditer("&&", text))


def _paired_tags(text: str) -> list[Span]:
    """A tag with an end tag goes with its words. One without, like `<file>`, is a placeholder."""
    opened: dict[str, list[tuple[int, int]]] = {}
    spans: list[Span] = []
    for found in _TAG.finditer(text):
        like = opened.setdefault(found[2].lower(), [])
        if not found[1]:
            like.append(found.span())
        elif like:
            first = like.pop()
            if found[2].lower() in ("code", "kbd", "tt", "var"):
                spans.append((first[0], found.end(), kept))
            else:
                spans.append((*first, lambda source: Unit(Kind.OPEN, source)))
                spans.append((*found.span(), lambda source: Unit(Kind.CLOSE, source)))
    outermost: list[Span] = []
    for span in sorted(spans, key=lambda span: span[0]):
        if not outermost or span[0] >= outermost[-1][1]:
            outermost.append(span)
    return outermost


def _choices(text: str) -> Iterator[Span]:
    """The syntax of ICU's `{n, plural, one {# file} other {# files}}`, around its texts."""
    opened: list[str] = []
    for found in _CHOICE.finditer(text):
        inside = opened[-1] if opened else ""
        if found[0] == "#":
            if inside == "case":
                yield (*found.span(), kept)
            continue
        if found[0] == "}":
            kind = opened.pop() if opened else ""
        else:
            kind = "choice" if found["opens"] else "case" if inside == "choice" else ""
            opened.append(kind)
        if kind:
            yield (*found.span(), wall)
