"""From a file to valid UTF-8, a block of whole lines at a time. Every reader starts here."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_xformer.lazy_numpy import np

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
_BINARY = bytes(range(9))
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # The bytes of UTF-8 that begin no character.
_INNER_MARK = re.compile(r"(?m)^\ufeff(?=\S)")  # Files that were joined keep their marks.
_ENCODING_ADVICE = (
    "If it is in another encoding, name that with --encoding, or encoding= in Python."
)


def line_blocks(file: io.BufferedReader, name: str, encoding: str | None) -> Iterator[list[str]]:
    """As many whole lines at a time as have arrived, without their ends.

    A fault in a line does not end the reading. The line keeps invalid bytes as lone surrogates,
    which no model takes, and one that is far too long comes cut, but still too long for any.
    """
    blocks = whole_lines(as_utf8(file, name, encoding, strict=False), name, strict=False)
    return (as_text(block).removesuffix("\n").split("\n") for block in blocks)


def as_text(data: bytes) -> str:
    """One of this module's chunks or blocks."""
    return data.decode(errors="surrogatepass")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def count_characters(data: bytes) -> int:
    """Those of UTF-8."""
    return len(data.translate(None, _CONTINUATIONS))


def _count(data: bytes, byte: bytes) -> int:
    """Ten times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


def whole_lines(
    chunks: Iterable[bytes], name: str, strict: bool = True, keep_ends: bool = False
) -> Iterator[bytes]:
    """The text, with LF for its own line ending and for no other break that Unicode knows."""

    def block(data: bytes, ending: bytes) -> bytes:
        data = data if keep_ends else _with_line_feeds(data, ending)
        if codecs.BOM_UTF8[0] in data and codecs.BOM_UTF8 in data:
            return _as_bytes(_INNER_MARK.sub("", as_text(data)))
        return data

    parts: list[bytes] = []  # Of a line that has not ended.
    ending, count, size = b"", 0, 0
    for data in chunks:
        # CR ends lines if a whole block, or all of the text, has no LF.
        if not ending and b"\n" in data:
            ending = b"\n"
        elif not ending and b"\r" in data[:-1] and size + count_characters(data) > _BLOCK_BYTES:
            ending = b"\r"
        is_damaged = bool(data) and np.frombuffer(data, np.uint8).min() <= max(_BINARY)
        if is_damaged and (strict or (not count and _is_binary(data))):
            place = min(data.find(byte) for byte in _BINARY if byte in data)
            line = count + data.count(ending or b"\r", 0, place) + 1
            raise ValueError(
                f"{name} is damaged or not text: line {line} holds binary data. {_ENCODING_ADVICE}"
            )
        if ending and (cut := data.rfind(ending) + 1):
            whole = b"".join([*parts, memoryview(data)[:cut]])
            parts, size = [data[cut:]], count_characters(data[cut:])
            count += _count(whole, ending)
            yield block(whole, ending)
        elif (size := size + count_characters(data)) <= MAX_LINE_CHARACTERS:
            parts.append(data)
        elif strict:
            raise ValueError(
                f"{name}, line {count + 1}, has over {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
    if rest := b"".join(parts):
        yield block(rest, ending or b"\r").rstrip(b"\r")


def _is_binary(data: bytes) -> bool:
    """Whether there are more such characters than a few stray ones."""
    count, size = sum(map(data.count, _BINARY)), count_characters(data)
    return count > max(32, size // 100) or count > max(2, size // 3)


def _with_line_feeds(data: bytes, ending: bytes) -> bytes:
    if ending == b"\r":
        return data.replace(b"\r", b"\n")
    if b"\r" not in data:  # One byte is found many times as fast as two.
        return data
    if b"\r\r" in data:
        return re.sub(b"(?<!\r)\r+\n", b"\n", data)
    return data.replace(b"\r\n", b"\n")


def as_utf8(
    file: io.BufferedReader, name: str, encoding: str | None, strict: bool = True
) -> Iterator[bytes]:
    """The text, uncompressed and without a byte order mark, cut after any character.

    The file is in the encoding that such a mark declares, or else in `encoding`, or else in UTF-8.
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
            begun, data = decoder.getstate()[0], data.removeprefix(mark)
            text = decoder.decode(data)
            if codec == "utf-8" and strict:  # It has only been checked.
                data = (begun + data).removesuffix(decoder.getstate()[0])
            else:
                data = _as_bytes(text)
            yield data
            mark, lines = b"", lines + _count(data, b"\n")
            data = source.read1(_BLOCK_BYTES)
        if decoder.getstate()[0]:  # It ends within a character.
            yield _as_bytes(decoder.decode(b"", final=True) if strict else "\udcff")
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
