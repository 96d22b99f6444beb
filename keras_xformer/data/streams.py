"""From bytes to text, a block of whole lines at a time. Every reader of files starts here."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MAX_LINE_CHARACTERS = 20_000_000

_BLOCK_BYTES = 2**16

# Byte order marks. UTF-32's little-endian one begins like UTF-16's, and so comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# How such a file begins, and what opens it.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
}

# Control characters that no text file holds, unlike tabs, line ends, page breaks and escapes.
_BINARY = "".join(map(chr, range(9)))
_INNER_MARK = re.compile(r"(?m)^\ufeff(?=\S)")  # Files that were joined keep their marks.
_ENCODING_ADVICE = (
    "If it is in another encoding, name that with --encoding, or encoding= in Python."
)


def line_blocks(file: io.BufferedReader, name: str, encoding: str | None) -> Iterator[list[str]]:
    """As many whole lines at a time as have arrived, without their ends.

    A fault in a line does not end the reading. The line keeps invalid bytes as lone surrogates,
    which no model takes, and one that is far too long comes cut, but still too long for any.
    """
    blocks = text_blocks(decoded(file, name, encoding, strict=False), name, strict=False)
    return (text.removesuffix("\n").split("\n") for text in blocks)


def text_blocks(
    chunks: Iterable[str], name: str, strict: bool = True, keep_ends: bool = False
) -> Iterator[str]:
    """The text, with LF for its own line ending and for no other break that Unicode knows."""

    def block(text: str, ending: str) -> str:
        text = text if keep_ends else _with_line_feeds(text, ending)
        return _INNER_MARK.sub("", text) if "\ufeff" in text else text

    parts: list[str] = []  # Of a line that has not ended.
    ending, count = "", 0
    for text in chunks:
        parts.append(text)
        size = sum(map(len, parts))
        # CR ends lines if a whole block, or all of the text, has no LF.
        if not ending and "\n" in text:
            ending = "\n"
        elif not ending and "\r" in text[:-1] and size > _BLOCK_BYTES:
            ending = "\r"
        found = [place for place in map(text.find, _BINARY) if place >= 0]
        if found and (strict or (not count and _is_binary(text))):
            line = count + text.count("\n", 0, min(found)) + 1
            raise ValueError(
                f"{name} is damaged or not text: line {line} holds binary data. {_ENCODING_ADVICE}"
            )
        if ending and ending in text:
            whole, _, rest = "".join(parts).rpartition(ending)
            parts, count = [rest], count + whole.count(ending) + 1
            yield block(whole + ending, ending)
        elif size > MAX_LINE_CHARACTERS and not strict:
            parts.pop()
        elif size > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name}, line {count + 1}, has over {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
    if rest := "".join(parts):
        yield block(rest, ending or "\r").rstrip("\r")


def _is_binary(text: str) -> bool:
    """Whether there are more such characters than a few stray ones."""
    count = sum(map(text.count, _BINARY))
    return count > max(32, len(text) // 100) or count > max(2, len(text) // 3)


def _with_line_feeds(text: str, ending: str) -> str:
    if ending == "\r":
        return text.replace("\r", "\n")
    if "\r" not in text:  # One character is found many times as fast as two.
        return text
    if "\r\r" in text:
        return re.sub("(?<!\r)\r+\n", "\n", text)
    return text.replace("\r\n", "\n")


def decoded(
    file: io.BufferedReader, name: str, encoding: str | None, strict: bool = True
) -> Iterator[str]:
    """The text, uncompressed and without a byte order mark, cut anywhere.

    It is in the encoding that such a mark declares, or else in `encoding`, or else in UTF-8.
    """
    source, kind, lines = file, "text", 0
    for compression, (start, opener) in _COMPRESSIONS.items():
        if source is file and re.match(start, file.peek(10)):
            source, kind = opener(file), compression
    codec = _checked(encoding or "utf-8")
    try:
        data = source.read1(_BLOCK_BYTES)
        if mark := next((mark for mark in _MARKS if data.startswith(mark)), b""):
            codec = _MARKS[mark]
        lenient = "surrogatepass" if codec.startswith("utf-16") else "surrogateescape"
        decoder = codecs.getincrementaldecoder(codec)("strict" if strict else lenient)
        while data:
            text = decoder.decode(data.removeprefix(mark))
            yield text
            mark, lines = b"", lines + text.count("\n")
            data = source.read1(_BLOCK_BYTES)
        if decoder.getstate()[0]:  # It ends within a character.
            yield decoder.decode(b"", final=True) if strict else "\udcff"
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(codec, "replace")
        lines += before.count("\n") or (0 if lines else before.count("\r"))
        raise ValueError(
            f"{name} is damaged or not text: line {lines + 1} is not valid {codec}. "
            f"{_ENCODING_ADVICE}"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{name} is a damaged {kind} file: it breaks after line {lines}."
        ) from None


def _checked(encoding: str) -> str:
    """Python's own name for it."""
    try:
        b" ".decode(encoding, "ignore")
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None
    return codecs.lookup(encoding).name
