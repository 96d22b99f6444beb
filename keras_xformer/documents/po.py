"""gettext's PO files. Each message without a translation gets one, and no other line changes."""

import gettext
import itertools
import re
from typing import Any

import polib

from keras_xformer.documents.messages import Message, read_message
from keras_xformer.documents.units import Document, source_of

_STRINGS = r'((?:"(?:[^"\\\n]|\\.)*"\s*)+)'
_MSGID = re.compile(r'^[ \t]*msgid[ \t]+"', re.MULTILINE)
_FORM = re.compile(rf"^[ \t]*msgid(?:_plural)?[ \t]+{_STRINGS}", re.MULTILINE)
_MSGSTR = re.compile(rf"^[ \t]*msgstr(?:\[\d+\])?[ \t]+{_STRINGS}", re.MULTILINE)
_EMPTY_MSGSTR = re.compile(r'^([ \t]*msgstr(?:\[(\d+)\])?[ \t]+)""', re.MULTILINE)
_FLAGS = re.compile(r"^[ \t]*#,", re.MULTILINE)
_AFTER_FLAGS = re.compile(r"^[ \t]*(?:#\||msgctxt|msgid)", re.MULTILINE)
_OBSOLETE = re.compile(r"(?s:.*)^[ \t]*#~.*\n", re.MULTILINE)
_CHARSET = re.compile(r"(Content-Type:[^\n]*charset=)([\w.-]+)")

_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))")
_NAMED_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_ESCAPED = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(character): f"\\{name}" for name, character in _NAMED_ESCAPES.items()
}


def read_po(source: str) -> Document:
    (entries, header), chunks = _entries(source), _chunks(source)
    has_header = len(chunks) == len(entries) + 2
    if len(chunks) != len(entries) + has_header + 1:
        raise ValueError("The document is not valid PO: not every msgid begins a message.")
    words = {x for entry in entries for x in re.findall(r"\w+", entry.msgid.lower())}
    messages: dict[int, list[Message]] = {}  # For a chunk, its singular and perhaps its plural.
    for place, entry in enumerate(entries, has_header):
        if not (entry.msgstr or any(entry.msgstr_plural.values())):
            forms = map(_unescaped, _FORM.findall(chunks[place]))
            messages[place] = [read_message(form, entry.flags, words) for form in forms]
    singular = _singular_form(header.get("Plural-Forms", ""))

    def assemble(sources: list[str]) -> str:
        written, remaining = list(chunks), iter(sources)
        for place, own in messages.items():
            pairs = [(message, next(remaining)) for message in own]
            # gettext shows the msgid of a message without a translation.
            if any(new != source_of(message.passage.units) for message, new in pairs):
                forms = [message.finished(new) for message, new in pairs]
                written[place] = _as_fuzzy(_filled(chunks[place], forms, singular))
        if has_header and written != chunks and not "".join(written).isascii():
            written[0] = _CHARSET.sub(_as_utf8, written[0])
        return "".join(written)

    return Document([x.passage for own in messages.values() for x in own], assemble)


def _chunks(source: str) -> list[str]:
    """The source of each entry with its comments, and then all that follows the last."""
    starts = [found.start() for found in _MSGID.finditer(source)]
    ends = [0]
    for start, following in itertools.pairwise([*starts, len(source)]):
        strings = [found.end() for found in _MSGSTR.finditer(source, start, following)]
        ends.append(strings[-1] if strings else following)
    return [source[start:end] for start, end in itertools.pairwise([*ends, len(source)])]


def _entries(source: str) -> tuple[list[Any], dict[str, str]]:
    """Those that are not obsolete, and the fields of the header."""
    try:
        # polib would open a text that is the name of a file. With so long a line, none is.
        entries = polib.pofile(f"{source}\n{' ' * 5000}\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ValueError(f"The document is not valid PO: {error}") from None
    return [x for x in entries if not x.obsolete and (x.msgid or x.msgctxt)], entries.metadata


def _unescaped(strings: str) -> str:
    """The text of some quoted strings. polib reads an escape such as \\033 as four characters."""

    def byte(found: re.Match[bytes]) -> bytes:
        if found[3]:
            return _NAMED_ESCAPES.get(found[3].decode("latin-1"), "").encode() or found[0]
        return bytes([int(found[1], 8) % 256 if found[1] else int(found[2], 16)])

    parts = re.findall(r'"((?:[^"\\]|\\.)*)"', strings)
    try:
        return b"".join(_ESCAPE.sub(byte, part.encode()) for part in parts).decode()
    except UnicodeDecodeError:
        raise ValueError(
            f"The escapes in the message {strings.strip():.60} are not UTF-8."
        ) from None


def _singular_form(plural_forms: str) -> int:
    """Which of the target language's forms is for one thing. In Arabic, the first is for none."""
    found = re.search(r"plural\s*=([^;]*)", plural_forms)
    try:
        return gettext.c2py(found[1])(1) if found else 0
    except (ValueError, ZeroDivisionError):  # A template has the word EXPRESSION there.
        return 0


def _filled(chunk: str, forms: list[str], singular: int) -> str:
    """One of several plural forms gets the singular. The others all get the plural."""
    count = len(_EMPTY_MSGSTR.findall(chunk))

    def fill(found: re.Match[str]) -> str:
        form = forms[0] if found[2] == str(singular) and count > 1 else forms[-1]
        return f'{found[1]}"{form.translate(_ESCAPED)}"'

    return _EMPTY_MSGSTR.sub(fill, chunk)


def _as_fuzzy(chunk: str) -> str:
    """With gettext's flag for a translation that no person has checked."""
    start = obsolete.end() if (obsolete := _OBSOLETE.match(chunk)) else 0
    if re.compile(r"^[ \t]*#,.*\bfuzzy\b", re.MULTILINE).search(chunk, start):
        return chunk
    if flags := [*_FLAGS.finditer(chunk, start)]:
        return f"{chunk[: flags[-1].end()]} fuzzy,{chunk[flags[-1].end() :]}"
    place = next(_AFTER_FLAGS.finditer(chunk, start)).start()
    line_end = "\r\n" if "\r\n" in chunk else "\n"
    return f"{chunk[:place]}#, fuzzy{line_end}{chunk[place:]}"


def _as_utf8(found: re.Match[str]) -> str:
    return found[0] if found[2].upper() == "UTF-8" else f"{found[1]}UTF-8"
