"""Parsing a file once, although it is gone through many times and is not held in memory."""

import contextlib
import io
import itertools
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from keras_xformer.data.lines import Item, Stream

_MAX_BYTES_IN_MEMORY, _MAX_BYTES = 2**18, 2**29
_ALIGNMENT = 8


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
    """Its first items stay in memory, so a small table needs no file.

    Arrays are stored beside their item's pickle and are mapped, so a pass reads only those it uses.
    """

    def __init__(self) -> None:
        self._file: Any = None
        self._held: list[list[bytes]] = []  # For each item, its pickle and then its arrays.
        self._written: list[list[slice]] = []  # For each later item, where those are in the file.
        self._size = 0

    def add(self, item: object) -> bool:
        """Whether there was room for it. If not, all room is given back."""
        with contextlib.suppress(OSError, RecursionError, pickle.PicklingError):
            arrays: list[pickle.PickleBuffer] = []
            parts = [memoryview(pickle.dumps(item, 5, buffer_callback=arrays.append))]
            parts += [array.raw() for array in arrays]
            self._size += sum(map(len, parts))
            if self._size < _MAX_BYTES_IN_MEMORY:
                self._held.append([*map(bytes, parts)])
                return True
            if self._size <= _MAX_BYTES:
                self._written.append([*map(self._write, parts)])
                return True
        if self._file:
            self._file.close()
        return False

    def _write(self, data: memoryview) -> slice:
        if not self._file:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(-self._file.tell() % _ALIGNMENT, io.SEEK_CUR)
        span = slice(start, start + len(data))
        while data:  # An unbuffered file may take only a part.
            data = data[self._file.write(data) :]
        return span

    def items(self) -> Iterator[Any]:
        for pickled, *arrays in itertools.chain(self._held, map(self._read, self._written)):
            yield pickle.loads(pickled, buffers=arrays)

    def _read(self, spans: list[slice]) -> list[Any]:
        """The mapping ends with its last view, so the pages that were read do not add up."""
        mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return [mapped[span] for span in spans]
