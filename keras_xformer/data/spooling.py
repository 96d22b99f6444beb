"""Parsing a file once, although it is gone through many times and is not held in memory."""

import contextlib
import pickle
import tempfile
import threading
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
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()  # Keras reads ahead on another thread.
        self._sizes: list[int] = []
        weakref.finalize(self, self._file.close)

    def add(self, item: object) -> bool:
        """Whether there was room for it. If not, all room is given back."""
        with contextlib.suppress(OSError, RecursionError, pickle.PicklingError):
            data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            self._sizes.append(len(data))
            if self._file.write(data) == len(data) and self._file.tell() <= _MAX_BYTES:
                return True
        self._file.close()
        return False

    def items(self) -> Iterator[Any]:
        start = 0
        for size in self._sizes:
            with self._lock:
                self._file.seek(start)
                data = self._file.read(size)
            start += size
            yield pickle.loads(data)
