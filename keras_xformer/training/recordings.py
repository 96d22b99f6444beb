"""Batches of recordings, which are kept on disk as samples and bucketed by length like texts."""

import zlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import BatchSize
from keras_xformer.data.scratch import ScratchArray
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.training.datasets import Batches, Example


class SampleStore:
    """Recordings in numbered blocks of so many samples. Block 0 is silence.

    Attributes:
        keys: A hash of each recording.
    """

    def __init__(self, block_size: int) -> None:
        self._samples, self._size = ScratchArray(np.float32), block_size
        self._samples.extend(np.zeros(block_size))
        self.keys = array("q")

    @property
    def checksum(self) -> int:
        """Of all samples."""
        return self._samples.checksum

    def add(self, samples: Floats) -> list[int]:
        """Returns the numbers of their blocks."""
        self.keys.append(zlib.crc32(samples.tobytes()))
        first = len(self._samples) // self._size
        self._samples.extend(np.pad(samples, (0, -len(samples) % self._size)))
        return list(range(first, len(self._samples) // self._size))

    def read(self, blocks: Ids) -> Floats:
        """A row of samples for each row of numbers."""
        starts = blocks.ravel().astype(np.int64) * self._size
        return self._samples.runs(starts.tolist(), self._size).reshape(len(blocks), -1)


class RecordingBatches(Batches):
    """Batches of `((samples, target_ids), labels, weights)`.

    Args:
        examples: Of that form, with the numbers of blocks in place of the samples.
        store: It gets one recording for each example, also for one that is None.
        size: How much a batch holds. A block counts as a token.
        seed: For the shuffling.
        filler_id: What pads the targets.
        most_samples: The longest that a batch may be.
    """

    def __init__(
        self,
        examples: Iterable[Example | None],
        store: SampleStore,
        size: BatchSize,
        seed: int | None,
        filler_id: int,
        most_samples: int,
    ) -> None:
        super().__init__(examples, size, seed, [0, filler_id, filler_id, 0])
        self._sounds, self._most_samples = store, most_samples
        self.split_keys = store.keys  # Copies of a recording stay on one side.
        self.checksum += store.checksum

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        (blocks, ids), labels, weights = super()._read(step, rows)
        samples = self._sounds.read(blocks)[:, : self._most_samples]
        return (samples, ids), labels, weights.astype(np.float32)
