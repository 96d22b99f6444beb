"""gettext's PO files. Each message without a translation gets one, and no other line changes."""

import re
from typing import Any

import polib

from keras_xformer.documents.plain import plain_units
from keras_xformer.documents.protecting import PERCENT_PLACEHOLDER
from keras_xformer.documents.units import Document, Passage, source_of

_MSGID = re.compile(r'^[ \t]*msgid[ \t]+"', re.MULTILINE)
_EMPTY_MSGSTR = re.compile(r'^([ \t]*msgstr(?:\[(\d+)\])?[ \t]+)""', re.MULTILINE)
_CHARSET = re.compile(r"(Content-Type:[^\n]*charset=)([\w.-]+)")
_PERCENT_FORMATS = {"c-format", "objc-format", "perl-format", "php-format", "python-format"}

# Of printf and strftime. A space is a flag only in a message that is marked as a format.
_DIRECTIVE = (
    r"%(?:\([^()\n\0]{1,100}\)|\d{1,3}\$)?[-+#0'_^SPACE]{0,5}(?:\d{1,9}|\*)?(?:\.(?:\d{1,9}|\*))?"
    r"(?:<PRI\w{1,20}>|(?:hh|ll|[hlLqzjtEO])?[A-Za-z@]|%)"
)
# An escape such as \033, which polib reads as a backslash and digits.
_UNREAD_ESCAPE = re.compile(r'^[ \t]*(?:msgid\w*[ \t]+)?"(?:[^\\\n]|\\[^a0-7x])*\\[a0-7x]', re.M)

# What would be a tag or a placeholder. Those of the message itself never reach the model.
_OPENS_MARKUP = re.compile(r"<(?=[/!A-Za-z]|$)|\$(?=[\w{(])")
_BRACES = str.maketrans("{}", "()")


def read_po(source: str) -> Document:
    starts = [found.start() for found in _MSGID.finditer(source)]
    entries = _entries(source)
    has_header = len(starts) == len(entries) + 1
    if len(starts) != len(entries) + has_header:
        raise ValueError("The document is not valid PO: not every msgid begins a message.")
    bounds = zip(starts, [*starts[1:], len(source)], strict=False)
    chunks = [source[: starts[0]] if starts else source, *(source[a:b] for a, b in bounds)]
    passages: list[Passage] = []
    owners: list[tuple[int, list[int]]] = []  # A chunk, and the passages of its two forms.
    for place, entry in enumerate(entries, 1 + has_header):
        if not (entry.msgstr or any(entry.msgstr_plural.values())):
            forms = [entry.msgid, *filter(None, [entry.msgid_plural])]
            owners.append((place, [*range(len(passages), len(passages) + len(forms))]))
            is_writable = not _UNREAD_ESCAPE.search(chunks[place])
            passages += (_passage(form, entry, is_writable) for form in forms)

    def assemble(sources: list[str]) -> str:
        written = list(chunks)
        for place, own in owners:
            # gettext shows the msgid of a message without a translation.
            if any(sources[i] != source_of(passages[i].units) for i in own):
                written[place] = _filled(chunks[place], [sources[i] for i in own])
        if has_header and written != chunks and not "".join(written).isascii():
            written[1] = _CHARSET.sub(_as_utf8, written[1])
        return "".join(written)

    return Document(passages, assemble)


def _entries(source: str) -> list[Any]:
    """Without the header and the obsolete ones."""
    try:
        # polib would open a text that is the name of a file. With so long a line, none is.
        entries = polib.pofile(f"{source}\n{' ' * 5000}\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ValueError(f"The document is not valid PO: {error}") from None
    return [entry for entry in entries if not entry.obsolete and (entry.msgid or entry.msgctxt)]


def _passage(text: str, entry: Any, is_writable: bool) -> Passage:
    is_marked = _PERCENT_FORMATS & set(entry.flags)
    is_format = is_marked or re.search(PERCENT_PLACEHOLDER, entry.msgid + entry.msgid_plural)

    def escape(text: str, before: str, after: str) -> str:
        text = _OPENS_MARKUP.sub(r"\g<0> ", text.translate(_BRACES))
        if is_format:
            return text.replace("%", "%%")
        return re.sub(r"%(?=[\w(])", "% ", text)

    directives = _DIRECTIVE.replace("SPACE", " " if is_marked else "")
    kept = directives if is_marked else rf"%[A-Z_]{{2,40}}%|{directives}"  # As in %PATH%.
    return Passage(plain_units(text), escape, lambda source: is_writable, kept=kept)


def _filled(chunk: str, forms: list[str]) -> str:
    """The first of several plural forms is the singular. The others all get the plural."""
    count = len(_EMPTY_MSGSTR.findall(chunk))

    def fill(found: re.Match[str]) -> str:
        form = forms[0] if found[2] == "0" and count > 1 else forms[-1]
        return f'{found[1]}"{polib.escape(form)}"'

    return _EMPTY_MSGSTR.sub(fill, chunk)


def _as_utf8(found: re.Match[str]) -> str:
    return found[0] if found[2].upper() == "UTF-8" else f"{found[1]}UTF-8"
