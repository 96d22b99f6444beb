"""Batches of images for `fit` and `evaluate`."""

import array
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import BatchSize
from keras_xformer.data.scratch import ScratchArray
from keras_xformer.training.datasets import Batches


class ImageBatches(Batches):
    """Of `(pixels, target)`. Each image is decoded once, and its pixels are kept on disk.

    To `Batches`, an image is two ids: its number, and a checksum by which a resumed run knows it.
    Equal images stay on one side of a `validation_split`.

    Args:
        images: Batches of pixels, of any number of rows.
        targets: One for each image.
        size: How many a batch holds.
        seed: For the shuffling.
    """

    def __init__(
        self,
        images: Iterable[NDArray[np.uint8]],
        targets: Iterable[Any],
        size: BatchSize,
        seed: int | None,
    ) -> None:
        self._pixels, self.split_keys = ScratchArray(np.uint8), array.array("q")
        for batch in images:
            self._shape = batch.shape[1:]
            self._pixels.extend(batch.ravel())
            self.split_keys.extend(zlib.crc32(image.tobytes()) >> 1 for image in batch)
        ids = map(list, enumerate(self.split_keys))
        super().__init__(zip(ids, targets, strict=True), size, seed, [0])

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        ids, *rest = super()._read(step, rows)
        count = math.prod(self._shape)
        pixels = self._pixels.runs([number * count for number in ids[:, 0].tolist()], count)
        return pixels.reshape(-1, *self._shape), *rest
