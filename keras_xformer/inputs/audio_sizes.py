"""The size that a file of sound says it has. FFmpeg reads one that breaks off without a word."""

import os
import re
from typing import BinaryIO

_HEAD = 256
_SLACK = 2**10  # Writers differ in whether they count a header or a tag.
_LONGEST_OGG_PAGE = 2**16

# A program that writes to a pipe cannot know the size, and declares about the largest.
_PLACEHOLDERS = (0x7F000000, 2**31, 2**32)


def missing_bytes(file: BinaryIO) -> int:
    """How many a seekable file lacks at least, or 0. It is then at its beginning again."""
    size, head = file.seek(0, os.SEEK_END), _read(file, 0)
    if head.startswith(b"OggS"):
        missing = _end_of_ogg(file, size) - size
    else:
        declared = _declared(file, head)
        is_unknown = any(abs(declared - x) < 2**13 for x in _PLACEHOLDERS)
        missing = 0 if is_unknown or declared - size < _SLACK else declared - size
    file.seek(0)
    return max(missing, 0)


def _read(file: BinaryIO, start: int, count: int = _HEAD) -> bytes:
    file.seek(start)
    return file.read(count)


def _declared(file: BinaryIO, head: bytes) -> int:
    match head[:4]:
        case b"RIFF":  # WAV and AVI.
            return int.from_bytes(head[4:8], "little") + 8
        case b"RF64":  # WAV that may exceed 4 GB. Its field is signed, and -1 in a pipe.
            return int.from_bytes(head[20:28], "little", signed=True) + 8
        case b"FORM":  # AIFF.
            return int.from_bytes(head[4:8]) + 8
        case b"\x1aE\xdf\xa3":
            return _size_of_matroska(head)
    return _size_of_mp3(file, head)


def _size_of_matroska(head: bytes) -> int:
    """Also of WebM. The first 1 bit of its segment's size tells how many bytes that number has."""
    before, segment, rest = head.partition(b"\x18S\x80g")
    if not rest:
        return 0
    count = 9 - rest[0].bit_length()
    unknown = 2 ** (7 * count) - 1  # As in a live recording.
    size = int.from_bytes(rest[:count]) & unknown
    return 0 if size == unknown else len(before + segment) + count + size


def _size_of_mp3(file: BinaryIO, head: bytes) -> int:
    """Most encoders fill the first frame, after any ID3 tag, with counts of frames and bytes."""
    start = 0
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
    pattern = rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})"
    found = re.match(pattern, _read(file, start), re.DOTALL)
    return start + int.from_bytes(found[1]) if found else 0


def _end_of_ogg(file: BinaryIO, size: int) -> int:
    """That of its last page. Many whole files lack the mark of an end, so that proves nothing."""
    tail = _read(file, max(size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    if (start := tail.rfind(b"OggS\0")) < 0:
        return 0
    page = tail[start:]
    count = int.from_bytes(page[26:27])  # Of the lengths that follow its header.
    return size - len(page) + 27 + count + sum(page[27 : 27 + count])
