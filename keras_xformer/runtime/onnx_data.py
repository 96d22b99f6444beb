"""The data file that holds a large ONNX file's weights, and whether it is that file's own.

We begin a data file with a stamp: a tensor that no operator reads, whose bytes are its own name.
The name holds a digest of the weights. So the graph says what its data file must begin with, and
that stays true when another tool lays the weights out anew.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STAMP = "keras_xformer.weights."
_STAMP_BYTES = len(STAMP) + 64

# The numbers of fields in onnx.proto. The light install has no `onnx` to read them with.
_GRAPH, _INITIALIZER, _NAME, _EXTERNAL_DATA, _KEY, _VALUE = 7, 5, 8, 13, 1, 2
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_MAX_FIELDS = 1_000_000  # Far more than a graph has nodes. Plain text can look like endless fields.

Bytes = bytes | mmap.mmap


class Stored(NamedTuple):
    """Where a tensor lies in a data file."""

    name: str
    offset: int
    length: int


def stored_tensors(path: Path) -> dict[str, list[Stored]]:
    """By the name of each data file that an ONNX file refers to. Any other file has none."""
    found: dict[str, list[Stored]] = {}
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for graph in _fields(data, range(len(data)), _GRAPH):
                for tensor in _fields(data, graph, _INITIALIZER):
                    entries = _fields(data, tensor, _EXTERNAL_DATA)
                    place = {_text(data, x, _KEY): _text(data, x, _VALUE) for x in entries}
                    if "location" in place:
                        sizes = (int(place.get(key, 0)) for key in ("offset", "length"))
                        stored = Stored(_text(data, tensor, _NAME), *sizes)
                        found.setdefault(place["location"], []).append(stored)
    except (OSError, ValueError, LookupError):
        return {}
    return found


class DataFile:
    """A data file that has been checked, and whose bytes onnxruntime will map into memory."""

    def __init__(self, path: Path, tensors: list[Stored]) -> None:
        if not path.is_file():
            raise ValueError(f"Its weights are in {path}, which is missing. Copy both files.")
        self._path, self._file = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._status, self._start = os.fstat(self._file.fileno()), self._read(0)
        for name, offset, _ in tensors:
            is_stamp = name.startswith(STAMP) or (offset == 0 and self._is_stamped)
            if is_stamp and self._read(offset) != name.encode():
                raise ValueError(f"{path} holds the weights of another export. Copy both files.")
        if any(offset + length > self._status.st_size for _, offset, length in tensors):
            raise ValueError(f"{path} is cut short, or is another export's. Copy both files.")

    def check_unchanged(self) -> None:
        """A new file under its name does no harm. Writing into it, as `cp` does, reaches memory."""
        status = os.fstat(self._file.fileno())
        if status.st_size == self._status.st_size and (
            status.st_mtime_ns == self._status.st_mtime_ns
            or (self._is_stamped and self._read(0) == self._start)
        ):
            return
        raise ValueError(f"{self._path} was overwritten while the model was open. Load it again.")

    @property
    def _is_stamped(self) -> bool:
        return self._start.startswith(STAMP.encode())

    def _read(self, offset: int) -> bytes:
        if not os.fstat(self._file.fileno()).st_size:
            return b""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data[offset : offset + _STAMP_BYTES]


def _fields(data: Bytes, message: range, number: int) -> Iterator[range]:
    """Where the strings or inner messages of this number lie. Nothing else is read."""
    place = message.start
    for _ in range(_MAX_FIELDS):
        if place >= message.stop:
            return
        tag, place = _varint(data, place)
        if tag & 7 == _VARINT:
            _, place = _varint(data, place)
        elif tag & 7 == _BYTES:
            size, start = _varint(data, place)
            place = start + size
            if tag >> 3 == number:
                yield range(start, place)
        else:
            place += _FIXED_SIZES[tag & 7]
    raise ValueError("It is no ONNX file.")


def _text(data: Bytes, message: range, number: int) -> str:
    return "".join(data[x.start : x.stop].decode() for x in _fields(data, message, number))


def _varint(data: Bytes, place: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, place = data[place], place + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, place
    raise ValueError("A number is too long.")
