"""Text files as lists of lines."""

import math
import os
import re
from pathlib import Path

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]

# Control characters that no text file holds, unlike tabs, line ends, page breaks and escapes.
_BINARY = re.compile(r"[\x00-\x08]")

# Bytes that are usual in UTF-8, and all but impossible in Windows-1252.
_LIKE_UTF8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xe2\xef\xf0][\x80-\xbf]{2}|(?:[\xc4-\xef][\x80-\xbf]{1,2}){2}"
)


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a text file, blank ones included, without their line ends.

    Without `encoding`, it reads UTF-8, UTF-16 with a byte order mark, and Windows-1252.
    """
    return split_lines(read_text(path, encoding))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file that must not be empty, with LF for its line ends. See `read_lines`."""
    text = decode(Path(path).read_bytes(), str(path), encoding)
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text in `data`, which came from `name`."""
    encoding = encoding or guess_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None
    except UnicodeDecodeError as error:
        raise undecodable(error, name) from None
    check_is_text(text, name)
    return text.removeprefix("\ufeff")


def guess_encoding(data: bytes) -> str:
    """The first of the usual encodings that fits."""
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, preemptive_behaviour=False, threshold=math.inf
    )
    fitting = {name for match in matches for name in match.could_be_from_charset}
    encoding = next((name for name in _ENCODINGS if name in fitting), "utf_8")
    # UTF-8 that is damaged fits Windows-1252, and decoding it as what it is finds the place.
    return "utf_8" if encoding == "cp1252" and _LIKE_UTF8.search(data) else encoding


def undecodable(error: UnicodeDecodeError, name: str, earlier_lines: int = 0) -> ValueError:
    """The error to raise in place of this one."""
    codec = "latin_1" if error.encoding == "charmap" else error.encoding
    before = error.object[: error.start].decode(codec, "replace")
    line = earlier_lines + before.count("\n") + 1
    return ValueError(
        f"{name} is damaged or not text: line {line} is not valid {error.encoding}. "
        "If it has another encoding, give that in `encoding`."
    )


def check_is_text(text: str, name: str, earlier_lines: int = 0) -> None:
    """Refuse what only a binary file holds."""
    if found := _BINARY.search(text):
        line = earlier_lines + text.count("\n", 0, found.start()) + 1
        raise ValueError(f"{name} is damaged or not text: line {line} holds binary data.")


def split_lines(text: str) -> list[str]:
    """Split at the text's own line ending only, and not at every break that Unicode knows."""
    lines = text.split("\n" if "\n" in text else "\r")
    if not lines[-1]:
        lines.pop()
    return [line.rstrip("\r") for line in lines]
