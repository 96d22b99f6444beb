"""A `tf.data` pipeline of text, which may give other examples each time that it is read."""

import contextlib
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.backend.private import repeats
from keras_xformer.data.keras_forms import TextData, readings
from keras_xformer.training.datasets import TaskDataset

_SPLIT_FIRST = "Split the examples before they enter the pipeline, and give `validation_data`."


class Reread(TaskDataset):
    """A pipeline's batches, which `ReadEachEpoch` replaces with those of a new reading.

    Keras fixes the number of steps for a whole `fit`, so every epoch has as many as the first.

    Args:
        first: The task's dataset of the first reading.
        later: The other readings. If they run out, as a generator's do, the last one stays.
        make: From a later reading and a seed to the task's dataset.
    """

    def __init__(
        self,
        first: TaskDataset,
        later: Iterator[TextData],
        make: Callable[[TextData, int], TaskDataset],
    ) -> None:
        super().__init__(first.size, first.seed)
        self.num_examples, self.steps = first.num_examples, first.steps
        self.checksum, self.highest = first.checksum, first.highest
        self.first = self._current = first
        self._later, self._make, self._reading = later, make, 0

    def advance_to(self, reading: int) -> None:
        """Readings count from 0. A resumed run skips some, so that seeded draws catch up."""
        if reading <= self._reading:
            return
        skipped, self._reading = reading - self._reading - 1, reading
        if data := next(itertools.islice(self._later, skipped, None), None):
            with _without_notices():
                self._current = self._make(data, self.seed)

    def _count_rows(self, step: int) -> int:
        return self._in_step()._count_rows(step % self._current.steps)

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        return self._in_step()._read(step % self._current.steps, rows)

    def _in_step(self) -> TaskDataset:
        self._current.seed, self._current.order = self.seed, self.order
        return self._current


class ReadEachEpoch(keras.callbacks.Callback):
    """With `steps_per_epoch`, the pipeline is read again once its batches have been used."""

    def __init__(self, dataset: Reread, first_epoch: int, steps_per_epoch: int | None) -> None:
        super().__init__()
        self._dataset, self._first_epoch = dataset, first_epoch
        self._steps = min(steps_per_epoch or dataset.steps, dataset.steps)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._dataset.advance_to((epoch - self._first_epoch) * self._steps // self._dataset.steps)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The first reading has given them."""
    log = logging.getLogger("keras_xformer")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def text_to_split(pipeline: Any, y: Any, weights: Any, batches: int | None) -> TextData:
    """Its examples in an order that is always the same, so that every `fit` holds out the same."""
    if repeats(pipeline):
        raise ValueError(
            "The pipeline has a `repeat`, so `validation_split` would hold out copies of what is "
            f"trained on. {_SPLIT_FIRST}"
        )
    passes = readings(pipeline, y, weights, batches, 3)
    sums = [np.fromiter(map(_checksum, _rows(x)), np.uint32) for x in itertools.islice(passes, 2)]
    data = next(passes, None)
    if data is None or not np.array_equal(np.sort(sums[0]), np.sort(sums[1])):
        raise ValueError(
            "The pipeline does not give the same examples each time that it is read, as with a "
            f"random `map`, so `validation_split` cannot keep any out of training. {_SPLIT_FIRST}"
        )
    if np.array_equal(sums[0], sums[1]):
        return data
    rows = [*_rows(data)]
    order = sorted(range(len(rows)), key=lambda i: (repr(rows[i][1]), _checksum(rows[i])))
    return data._replace(
        texts=[rows[i][0] for i in order],
        labels=None if data.labels is None else [rows[i][1] for i in order],
        weights=None if data.weights is None else [data.weights[i] for i in order],
    )


def _rows(data: TextData) -> Iterator[tuple[Any, Any]]:
    labels = itertools.repeat(None) if data.labels is None else data.labels
    return zip(data.texts, labels, strict=False)


def _checksum(row: tuple[Any, Any]) -> int:
    return zlib.crc32(ascii(row).encode())
