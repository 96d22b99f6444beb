"""Arrays that may be larger than memory, and a random order of them that takes none."""

import io
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MAX_BYTES_IN_MEMORY = 2**18
_ITEMS_IN_BLOCK = 4096

_ROUNDS = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.


class ScratchArray:
    """Grows at its end, in a temporary file that has no name and so cannot be left behind."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()  # Keras reads ahead on another thread.
        self._size = self.checksum = 0
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._size

    def extend(self, items: Any) -> None:
        """Append an array or a list."""
        data = np.asarray(items, self.dtype).tobytes()
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.seek(0, io.SEEK_END)
        try:
            while data:  # An unbuffered file may take only a part.
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OSError(
                f"Cannot keep the examples in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self._size += len(items)

    def runs(self, starts: Iterable[int], length: int = 1) -> NDArray[Any]:
        """`(starts, length)`: so many items from each of these places on."""
        size, parts = self.dtype.itemsize, []
        with self._lock:
            for start in starts:
                self._file.seek(start * size)
                parts.append(self._file.read(length * size))
        return np.frombuffer(bytearray().join(parts), self.dtype).reshape(-1, length)

    def blocks(self) -> Iterator[NDArray[Any]]:
        """All items, a few thousand at a time."""
        for start in range(0, self._size, _ITEMS_IN_BLOCK):
            yield self.runs([start], min(_ITEMS_IN_BLOCK, self._size - start))[0]


def permuted(places: ArrayLike, size: int, key: Sequence[int]) -> NDArray[np.int64]:
    """The items at these places in the order of `range(size)` that `key` stands for.

    A Feistel network permutes all numbers of so many bits. One that falls past `size` goes through
    it again, until it falls within.
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 4) // 2)
    keys = np.random.SeedSequence(list(key)).generate_state(_ROUNDS, np.uint64)
    items = np.array(places, np.uint64, ndmin=1)
    outside = np.ones(len(items), bool)
    while outside.any():
        left, right = np.divmod(items[outside], np.uint64(1) << half)
        for round_key in keys:
            mixed = (right + round_key) * _MULTIPLIER
            mixed = (mixed ^ (mixed >> np.uint64(32))) * _MULTIPLIER
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        items[outside] = (left << half) | right
        outside = items >= size
    return items.astype(np.int64)
