"""Arrays that may be larger than memory."""

import io
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_BYTES_IN_MEMORY = 2**18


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
