"""From bytes to text, a block of whole lines at a time. Every reader of files starts here."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import charset_normalizer

MAX_LINE_CHARACTERS = 20_000_000

_BLOCK_BYTES = 2**16
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In the order in which they are preferred.

# How such a file begins, and what opens it.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
}

_log = logging.getLogger(__name__)

# Control characters that no text file holds, unlike tabs, line ends, page breaks and escapes.
_BINARY = re.compile(r"[\x00-\x08]")


def line_blocks(file: io.BufferedReader, name: str, encoding: str | None) -> Iterator[list[str]]:
    """As many whole lines at a time as have arrived, without their ends.

    A fault in a line does not end the reading. The line keeps invalid bytes as lone surrogates,
    which no model takes, and one that is far too long comes cut, but still too long for any.
    """
    blocks = text_blocks(Decoding(name, encoding, strict=False).chunks(file), name, strict=False)
    return (text.removesuffix("\n").split("\n") for text in blocks)


def text_blocks(chunks: Iterable[str], name: str, strict: bool = True) -> Iterator[str]:
    """The text, with LF for its own line ending and for no other break that Unicode knows."""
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
        found = _BINARY.search(text)
        if found and (strict or (not count and _is_binary(text))):
            line = count + text.count("\n", 0, found.start()) + 1
            raise ValueError(f"{name} is damaged or not text: line {line} holds binary data.")
        if ending and ending in text:
            whole, _, rest = "".join(parts).rpartition(ending)
            parts, count = [rest], count + whole.count(ending) + 1
            yield _with_line_feeds(whole + ending, ending)
        elif size > MAX_LINE_CHARACTERS and not strict:
            parts.pop()
        elif size > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name}, line {count + 1}, has over {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
    if rest := "".join(parts):
        yield _with_line_feeds(rest, ending or "\r").rstrip("\r")


def _is_binary(text: str) -> bool:
    """Whether there are more such characters than a few stray ones."""
    return len(_BINARY.findall(text)) > max(32, len(text) // 100)


def _with_line_feeds(text: str, ending: str) -> str:
    if ending == "\r":
        return text.replace("\r", "\n")
    return re.sub("(?<!\r)\r+\n", "\n", text) if "\r" in text else text


class Decoding:
    """Turns one input into text, as often as it is read. Its encoding is chosen only once."""

    def __init__(self, name: str, encoding: str | None, strict: bool = True) -> None:
        self._name, self._encoding, self._strict = name, encoding, strict

    def chunks(self, file: io.BufferedReader) -> Iterator[str]:
        """The text, uncompressed and without a byte order mark, cut anywhere."""
        source, kind, lines = file, "text", 0
        for name, (start, opener) in _COMPRESSIONS.items():
            if source is file and re.match(start, file.peek(10)):
                source, kind = opener(file), name
        try:
            for index, text in enumerate(self._decoded(source)):
                yield text if index else text.removeprefix("\ufeff")
                lines += text.count("\n")
        except UnicodeDecodeError as error:
            codec = "latin_1" if error.encoding == "charmap" else error.encoding
            lines += error.object[: error.start].decode(codec, "replace").count("\n")
            raise ValueError(
                f"{self._name} is damaged or not text: line {lines + 1} is not valid "
                f"{error.encoding}. If it has another encoding, give that in `encoding`."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{self._name} is a damaged {kind} file: it breaks after line {lines}."
            ) from None

    def _decoded(self, source: io.BufferedReader) -> Iterator[str]:
        """ASCII fits every usual encoding, so the first block with other bytes decides."""
        decoder = None
        while data := source.read1(_BLOCK_BYTES):
            if not self._encoding and not data.isascii():
                if not data.endswith(b"\n"):  # Half a character would mislead.
                    data += source.readline(_BLOCK_BYTES)
                self._choose_encoding(data.removesuffix(b"\n") if len(data) % 2 else data)
            if self._encoding:
                decoder = decoder or _decoder(self._encoding, self._strict)
            yield decoder.decode(data) if decoder else data.decode()
        if decoder and decoder.getstate()[0]:  # It ends within a character.
            yield decoder.decode(b"", final=True) if self._strict else "\udcff"

    def _choose_encoding(self, sample: bytes) -> None:
        matches = charset_normalizer.from_bytes(
            sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False, threshold=math.inf
        )
        fitting = {name for match in matches for name in match.could_be_from_charset}
        self._encoding = next((name for name in _ENCODINGS if name in fitting), "utf_8")
        if self._encoding == "cp1252" and not _is_binary(sample.decode("latin_1")):
            _log.warning(
                f"{self._name} is not valid Unicode, so it is read as Windows-1252. If its letters "
                "come out wrong, name its encoding with --encoding, or `encoding` in Python."
            )


def _decoder(encoding: str, strict: bool) -> codecs.IncrementalDecoder:
    try:
        b" ".decode(encoding, "ignore")
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None
    lenient = "surrogatepass" if "utf-16" in codecs.lookup(encoding).name else "surrogateescape"
    return codecs.getincrementaldecoder(encoding)("strict" if strict else lenient)
