"""From bytes to text, a block of whole lines at a time. Every reader of files starts here."""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator

import charset_normalizer

MAX_LINE_CHARACTERS = 20_000_000

_BLOCK_BYTES = 2**16
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]

# Control characters that no text file holds, unlike tabs, line ends, page breaks and escapes.
_BINARY = re.compile(r"[\x00-\x08]")


def line_blocks(file: io.BufferedReader, name: str, encoding: str | None) -> Iterator[list[str]]:
    """As many whole lines at a time as have arrived, without their ends.

    A fault in a line does not end the reading. The line keeps invalid bytes as lone surrogates,
    which no model takes, and one that is far too long comes cut, but still too long for any.
    """
    blocks = text_blocks(file, name, encoding, strict=False)
    return (text.removesuffix("\n").split("\n") for text in blocks)


def text_blocks(
    file: io.BufferedReader, name: str, encoding: str | None, strict: bool = True
) -> Iterator[str]:
    """The text, with LF for its own line ending and for no other break that Unicode knows."""
    parts: list[str] = []  # Of a line that has not ended.
    ending, count = "", 0
    try:
        for text in _decoded(file, encoding, strict):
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
                    f"{name}, line {count + 1}, has over {MAX_LINE_CHARACTERS:,} characters. "
                    "Split it."
                )
    except UnicodeDecodeError as error:
        codec = "latin_1" if error.encoding == "charmap" else error.encoding
        line = count + error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise ValueError(
            f"{name} is damaged or not text: line {line} is not valid {error.encoding}. "
            "If it has another encoding, give that in `encoding`."
        ) from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise ValueError(f"{name} is a damaged gzip file: it breaks after line {count}.") from None
    if rest := "".join(parts):
        yield _with_line_feeds(rest, ending or "\r").rstrip("\r")


def _is_binary(text: str) -> bool:
    """Whether there are more such characters than a few stray ones."""
    return len(_BINARY.findall(text)) > max(32, len(text) // 100)


def _with_line_feeds(text: str, ending: str) -> str:
    if ending == "\r":
        return text.replace("\r", "\n")
    return re.sub("(?<!\r)\r+\n", "\n", text) if "\r" in text else text


def _decoded(file: io.BufferedReader, encoding: str | None, strict: bool) -> Iterator[str]:
    """ASCII fits every usual encoding, so the first block with other bytes decides."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    decoder, chosen, is_first = None, encoding, True
    while data := source.read1(_BLOCK_BYTES):
        if is_first and not chosen and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            chosen = "utf_16"
        elif not chosen and not data.isascii():
            if not data.endswith(b"\n"):  # Half a character would mislead.
                data += source.readline(_BLOCK_BYTES)
            chosen = _guess_encoding(data)
        decoder = decoder or (_decoder(chosen, strict) if chosen else None)
        text = decoder.decode(data) if decoder else data.decode()
        yield text.removeprefix("\ufeff") if is_first else text
        is_first = False
    if decoder and decoder.getstate()[0]:  # It ends within a character.
        yield decoder.decode(b"", final=True) if strict else "\udcff"


def _guess_encoding(data: bytes) -> str:
    """The first of the usual encodings that fits."""
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, preemptive_behaviour=False, threshold=math.inf
    )
    fitting = {name for match in matches for name in match.could_be_from_charset}
    # Damaged UTF-8 fits Windows-1252 too, and must be refused and not misread.
    text = data.decode(errors="replace")
    if len(re.findall("[^\0-\x7f]", text)) > 2 * text.count("\ufffd"):
        return "utf_8"
    return next((name for name in _ENCODINGS if name in fitting), "utf_8")


def _decoder(encoding: str, strict: bool) -> codecs.IncrementalDecoder:
    try:
        b" ".decode(encoding, "ignore")
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None
    lenient = "surrogatepass" if "utf-16" in codecs.lookup(encoding).name else "surrogateescape"
    return codecs.getincrementaldecoder(encoding)("strict" if strict else lenient)
