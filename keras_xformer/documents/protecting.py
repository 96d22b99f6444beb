"""Finding what a model must not be given: URLs, placeholders, code, and what it cannot spell."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator

from keras_xformer._turns import take_turn
from keras_xformer.documents.formulas import LATEX, formulas
from keras_xformer.documents.phrases import STAND_IN
from keras_xformer.documents.templates import TEMPLATE_TAG, template_unit
from keras_xformer.documents.units import Passage, Span, Unit, joined, kept, searchable, symbol
from keras_xformer.inputs.subwords import BYTE_PIECES, word_spans
from keras_xformer.inputs.tokenizer import Tokenizer

_PERCENT_PLACEHOLDER = (
    r"(?<!\d)%(?:\([\w.]{1,100}\)|\d{1,3}\$)?[-+#0']{0,5}(?:\d{1,9}|\*)?(?:\.(?:\d{1,9}|\*))?"
    r"(?:hh|ll|[hlLzjt])?[diouxXeEfFgGcrsap@]"
)
PERCENT_NAME = r"(?:%%?[A-Za-z_][\w.-]{1,60}%){1,9}%?(?![A-Za-z0-9])"  # As in %PATH%.
_FILE_SUFFIXES = """
    bat cfg conf cpp css csv dll docx exe gif gz html ini java jpeg jpg js json lock log md pdf php
    png py rb rs sh sql svg tar toml ts tsv txt xlsx xml yaml yml zip
""".split()

# A pattern that could fail after a long run either begins only where that run does, or is bounded.
# So the search takes linear time.
_PROTECTED = "|".join(
    [
        r"(?P<url>(?:(?<![A-Za-z0-9+.-])[A-Za-z][A-Za-z0-9+.-]*://|\bwww\.|\bmailto:)"
        r"[^\s<>\"\x00\u3000-\u303f\uff00-\uff65“”„«»]+)",
        r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
        r"``[^\x00]{1,500}?``|`[^`\x00]{1,500}`",
        f"(?P<template>{TEMPLATE_TAG})",
        r"(?P<emoji>(?<![\w:])(?::(?:[a-z][a-z0-9_+-]{0,60}|[-+]1|100):)+(?!\w))",
        r"(?<![\w@])@\w[\w-]*(?:[./@]\w[\w-]*)*|(?<![\w&#])#\w[\w-]*",  # @anna, and #123.
        r"[$%#]?\{(?:[^{}\n\x00]|\{[^{}\x00]{0,200}\}){0,200}\}",
        LATEX,
        rf"{PERCENT_NAME}|%%|{_PERCENT_PLACEHOLDER}|\$[A-Za-z_]\w*",
        r"\$\d(?!\w|[.,]\d|\s\w{1,4}illion)",  # $1, but no larger sum.
        r"(?<!\d)%(?:\d{1,2}|[A-Za-z])\b",  # Qt's %1, and strftime's %H.
        r"</?[A-Za-z][^<>\x00]{0,500}>|&(?:#\d+|#x[0-9a-fA-F]+|[a-zA-Z]+);",
        r"(?<![\d:])\d+:\d\d(?::\d\d(?:[.,]\d+)?|\.\d{3})",
        r"(?<![\w/.~-])(?:~|\.\.?)?/[\w.-]*\w(?:/[\w.-]*\w)+/?",  # A path.
        r"(?<![\w/.~-])(?:~|\.\.?)/[\w.-]*\w",
        rf"(?a:(?<![\w/.-])\.?\w[\w/.-]*\.(?:{'|'.join(_FILE_SUFFIXES)})\b)",
        r"(?a:(?<![^\s\x00(\[,/\"'“‘„«])\*?\.[A-Za-z_](?:[\w./-]*[\w/])?)",  # .env, and *.py.
        # Such as os.path.join(), Node.js and example.org/page.
        r"(?a:(?<![\w.-])[A-Za-z_][\w-]+(?:\.[a-z_][\w-]*\w)+(?:\(\)|/[\w./-]*\w)?)",
        r"\b(?:Alt|Cmd|Ctrl|Meta|Option|Shift)(?:\+\w+)+",
        r"(?<![\w:\\])[A-Za-z]:(?:\\[\w.-]*\w)+",
        r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]\b",  # A flag.
        r"(?a:\b_*[A-Za-z0-9]+(?:[_=]+[A-Za-z0-9]+)+_*)",  # snake_case, and key=value.
    ]
)
CODE = re.compile(
    r"\bhttps?://\S*[A-Za-z0-9/]|`[^`]{1,200}`|\{[^{}]{0,200}\}|</?[A-Za-z][^<>]{0,200}>"
)
_AFTER_URL = ".,;:!?'’*]"
_JOINERS = ("Cf", "Mn", "Me", "Sk")  # Such as those inside an emoji.


class Protector:
    """Turns those parts of a text into single units, for the vocabulary of one model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._targets = tokenizer, tokenizer.for_targets()
        self._lacks: dict[str, bool] = dict.fromkeys(" \n\0", False)

    def protect(self, passage: Passage) -> list[Unit]:
        units = joined(passage.units, _patterns(searchable(passage.units), passage.kept))
        take_turn()
        units = joined(units, formulas(units))
        take_turn()
        units = joined(units, self._unspelled(searchable(units)))
        reserved = set(passage.reserved)
        return [symbol(x.source) if x.text in reserved else x for x in units]

    def protect_plain(self, units: list[Unit]) -> list[Unit]:
        """Outside a document: only what the vocabulary lacks, and the code that often holds it."""
        units = joined(units, ((*x.span(), kept) for x in CODE.finditer(searchable(units))))
        return joined(units, self._unspelled(searchable(units)))

    def can_spell(self, text: str) -> bool:
        return not any(map(self._is_lacking, set(text)))

    def would_lose(self, text: str) -> bool:
        """Whether a plain text has what the vocabulary lacks. A typed special token is in it."""
        return not (self.can_spell(text) or self.can_spell(self._as_read(text)))

    def with_stand_ins(
        self, text: str, known: dict[str, str] | None = None
    ) -> tuple[str, dict[str, str]]:
        """A plain text with a name for each span that the vocabulary lacks, and those spans.

        With the `known` spans of another text, only those are replaced.
        """
        text = unicodedata.normalize("NFC", text)
        free = (name for n in itertools.count(1) if (name := f"{STAND_IN}{n}") not in text)
        names, parts, done = {span: name for name, span in (known or {}).items()}, list[str](), 0
        for start, end, _ in self._unspelled(self._as_read(text)):
            if (span := text[start:end]) not in names and known is None:
                names[span] = next(free)
            if span in names:
                gap = " " if text[end : end + 1].isdigit() else ""  # It would change the name.
                parts += [text[done:start], names[span], gap]
                done = end
        return "".join([*parts, text[done:]]), {name: span for span, name in names.items()}

    def _as_read(self, text: str) -> str:
        """In form NFC, with spaces for white space, control characters and typed special tokens."""
        text = re.sub(r"[\s\x00-\x1f\x7f-\x9f\ufeff]", " ", unicodedata.normalize("NFC", text))
        for token in filter(text.__contains__, getattr(self.tokenizer, "special_tokens", ())):
            text = text.replace(token, " " * len(token))
        return text

    def _unspelled(self, text: str) -> Iterator[Span]:
        """The whole word around a letter that the vocabulary lacks, and any other such symbol."""
        if self.can_spell(text):
            return
        for run in re.finditer(r"[^ \n\0]+", text):
            take_turn()
            if self.can_spell(run[0]):
                continue
            is_kept = [*map(self._is_lacking, run[0])]
            for start, end in word_spans(run[0]):
                if any(is_kept[i] and run[0][i].isalpha() for i in range(start, end)):
                    is_kept[start:end] = [True] * (end - start)
            for index, character in enumerate(run[0][1:], 1):
                if unicodedata.category(character) in _JOINERS:
                    is_kept[index] = is_kept[index - 1] = is_kept[index] or is_kept[index - 1]
            for found in re.finditer(b"\x01+", bytes(is_kept)):
                start, end = run.start() + found.start(), run.start() + found.end()
                yield start, end, kept if any(map(str.isalnum, text[start:end])) else symbol

    def _is_lacking(self, character: str) -> bool:
        if character not in self._lacks:
            self._lacks[character] = not self._is_known(character)
        return self._lacks[character]

    def _is_known(self, character: str) -> bool:
        """A sign is copied, so the targets need it too. A letter may be of another script."""
        if not character.isalpha():
            return all(_spells(x, character) for x in {self.tokenizer, self._targets})
        return _spells(self.tokenizer, character) or self._is_crowded

    @functools.cached_property
    def _is_crowded(self) -> bool:
        """Whether its texts had more letters than it has room for, so that bytes spell some."""
        if self.tokenizer.is_pretrained:
            return False
        pieces = self.tokenizer.pieces
        return BYTE_PIECES[0] in pieces and 3 * sum(len(x) == 1 for x in pieces) > len(pieces)


def _spells(tokenizer: Tokenizer, character: str) -> bool:
    """A character that is spelled in bytes is one that the model has hardly seen."""
    ids = tokenizer.encode(character)
    if tokenizer.unknown_id in ids or any(tokenizer.piece(i) in BYTE_PIECES for i in ids):
        return False
    if unicodedata.category(character)[0] in "PM" or character == "\xad":
        return True  # An ellipsis may become three dots, and an accent joins its letter.
    same = unicodedata.normalize("NFC", character)
    return tokenizer.decode(ids).strip() in (same, same.lower())


@functools.cache
def protected(own: str) -> re.Pattern[str]:
    """What is kept in every format, and what a format's `own` pattern adds."""
    return re.compile(f"{own}|{_PROTECTED}" if own else _PROTECTED)


def _patterns(text: str, own: str) -> Iterator[Span]:
    for found in protected(own).finditer(text):
        take_turn()
        span = found[0]
        if found["url"]:  # The sentence's punctuation is not part of it.
            span = span.rstrip(_AFTER_URL)
            unopened = span.count(")") - span.count("(")
            if unopened > 0 and span.endswith(")" * unopened):
                span = span[:-unopened].rstrip(_AFTER_URL)
        make = template_unit if found["template"] else symbol if found["emoji"] else kept
        yield found.start(), found.start() + len(span), make
