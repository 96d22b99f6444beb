"""Parsing a file once, although it is gone through many times and is not held in memory."""

import contextlib
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from keras_xformer.data.lines import Item, Stream

_MAX_BYTES_IN_MEMORY, _MAX_BYTES = 2**18, 2**29


class Spooled(Stream[Item]):
    """The first whole pass leaves the items in a temporary file, which later passes read.

    The file has no name, so it cannot be left behind. If the items are too large for it, or the
    disk is full, each pass calls `read`, as that of any stream does.
    """

    def __init__(self, read: Callable[[], Iterable[Item]]) -> None:
        super().__init__(read)
        self._spool: _Spool | None = None
        self._fits = True

    def __iter__(self) -> Iterator[Item]:
        return self._recorded() if self._spool is None else self._spool.items()

    def filled(self) -> Self:
        """After its first pass."""
        for _ in self:
            pass
        return self

    def _recorded(self) -> Iterator[Item]:
        spool = _Spool()
        for item in self._read():
            self._fits = self._fits and spool.add(item)
            yield item
        if self._fits:
            self._spool = spool


class _Spool:
    """Its first items stay in memory, so a small table needs no file."""

    def __init__(self) -> None:
        self._file: Any = None
        self._items: list[bytes | slice] = []  # Each pickled, or where it is in the file.
        self._size = 0

    def add(self, item: object) -> bool:
        """Whether there was room for it. If not, all room is given back."""
        with contextlib.suppress(OSError, RecursionError, pickle.PicklingError):
            data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            self._size += len(data)
            if self._size <= _MAX_BYTES:
                self._items.append(data if self._size < _MAX_BYTES_IN_MEMORY else self._write(data))
                return True
        if self._file:
            self._file.close()
        return False

    def _write(self, data: bytes) -> slice:
        if not self._file:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.tell()
        while data:  # An unbuffered file may take only a part.
            data = data[self._file.write(data) :]
        return slice(start, self._file.tell())

    def items(self) -> Iterator[Any]:
        for item in self._items:
            yield pickle.loads(item if isinstance(item, bytes) else self._read(item))

    def _read(self, span: slice) -> bytes:
        """Without the file's position, which threads and forked processes would share."""
        if hasattr(os, "pread"):  # It is quicker, but Windows lacks it.
            return os.pread(self._file.fileno(), span.stop - span.start, span.start)
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return mapped[span]
