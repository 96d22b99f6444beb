"""From the images that a caller gives a task to batches of pixels, a few at a time."""

import inspect
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_xformer._progress import counted, known_length
from keras_xformer._turns import take_turn
from keras_xformer.data.batching import check_batch_size
from keras_xformer.data.images import files_in
from keras_xformer.data.in_memory import as_rows, check_column, is_tf_data, peeked
from keras_xformer.data.keras_forms import TextData, holds_text, text_data
from keras_xformer.data.lines import in_runs
from keras_xformer.inputs.images import ImageError, ImageProcessing, is_encoded, pillow
from keras_xformer.inputs.texts import InputError, counting_from
from keras_xformer.inputs.threads import on_threads
from keras_xformer.lazy_numpy import Array, np
from keras_xformer.tasks.processor import Processor, TensorSpec

_MAX_BATCH_BYTES = 2**24
_LEAST_BYTES_FOR_THREADS = 2**13  # Smaller images are mostly Python's work, which cannot be shared.


class ImageProcessor(Processor):
    """Decodes, resizes and crops as `processing` says. A row is an image's pixels."""

    noun = "image"

    def __init__(self, processing: ImageProcessing, threads: int | None = None) -> None:
        self.processing, self._threads = processing, threads

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return [TensorSpec("pixels", "uint8", ("batch", *self.processing.shape))]

    def encode(self, inputs: Iterable[Any]) -> list[Array]:
        numbered = list(enumerate(as_images(inputs)))
        is_large = math.prod(self.processing.shape) >= _LEAST_BYTES_FOR_THREADS
        are_files = all(is_encoded(image) for _, image in numbered)
        if is_large and are_files:
            return on_threads(self._pixels_of, numbered, self._threads)
        return [*map(self._pixels_of, numbered)]

    def _pixels_of(self, numbered: tuple[int, Any]) -> Array:
        index, image = numbered
        take_turn()
        try:
            return self.processing.pixels_of(image)
        except ImageError as error:
            name = f"({str(image)[:300]!r}) " if isinstance(image, str | os.PathLike) else ""
            raise InputError("Image", index, f"{name}{error}") from None

    def stream(self, images: Iterable[Any], batch_size: int) -> Iterator[Array]:
        """Their batches, in order. An image is opened only when its batch is asked for."""
        check_batch_size(batch_size)
        pillow()
        size = min(batch_size, max(_MAX_BATCH_BYTES // math.prod(self.processing.shape), 1))
        images, done = as_images(images), 0
        for run in counted(in_runs(images, size), known_length(images), "images", len):
            with counting_from(done):
                rows = self.encode(run)
            yield np.stack(rows)
            done += len(rows)

    def checked(self, batch: Any) -> Array:
        raise TypeError(f"An export takes a list or an array of images, not {batch!r:.60}.")

    def samples(self, sizes: tuple[int, ...]) -> Array:
        random = np.random.default_rng(sizes)
        return np.stack([made_up_image(random, self.processing.shape) for _ in sizes])

    def inspected(self, x: Any) -> tuple[Any, bool]:
        """A pipeline or a loader gives batches of pixels, unless it is one of paths."""
        if is_tf_data(x):
            return x, holds_text(x)
        if inspect.isgenerator(x):
            first, items = peeked(x)
            return (item for item in items), not (first and isinstance(first[0], tuple))
        return x, not (hasattr(type(x), "num_batches") or hasattr(x, "batch_sampler"))

    def columns(
        self, x: Any, y: Any = None, weights: Any = None, batches: int | None = None
    ) -> TextData:
        return text_data(x, y, weights, batches) if is_tf_data(x) else TextData(x, y, weights)


def as_images(images: Any) -> Iterable[Any]:
    """A caller's column of them, or the paths of those in a folder."""
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        return files_in(images)
    shape = tuple(getattr(images, "shape", ()))
    is_numbers = "int" in (dtype := str(getattr(images, "dtype", ""))) or "float" in dtype
    is_one_array = is_numbers and (len(shape) == 2 or shape[2:] in ((1,), (3,), (4,)))
    if is_one_array or is_encoded(images) or hasattr(images, "getpixel") or hasattr(images, "read"):
        given = f"an array of shape {shape}" if is_one_array else f"{images!r:.60}"
        raise TypeError(
            f"Expected a list of images or a folder, but got {given}. If that is one image, put it "
            "in a list."
        )
    check_column(images, "images")
    is_table = hasattr(images, "itertuples") or is_tf_data(images)
    rows: Iterable[Any] = as_rows(images) if is_table else images
    return rows


def made_up_image(random: Any, shape: tuple[int, int, int]) -> Array:
    """Blotches of several sizes, which are more like a photo than noise is."""
    height, width, channels = shape
    values = np.zeros(shape)
    for cells in (2, 5, 17, 61):
        rows, columns = (np.arange(size) * cells // size for size in (height, width))
        values += random.normal(size=(cells, cells, channels))[rows][:, columns] / cells**0.5
    return np.asarray((128 + 64 * values).clip(0, 255), np.uint8)
