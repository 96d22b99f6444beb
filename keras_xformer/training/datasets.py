"""Batches for `fit` and `evaluate`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import BucketPlan, pad
from keras_xformer.text.tokenizer import Frame


def _generator(seed: int | None) -> np.random.Generator:
    # NumPy's global generator is the one that `keras.utils.set_random_seed` sets.
    return np.random.default_rng(np.random.randint(2**31 - 1) if seed is None else seed)


def without_blanks(pairs: Iterable[tuple[Any, ...]], frame: Frame) -> list[tuple[Any, ...]]:
    """Those in which neither of the first two is a blank text."""
    return [pair for pair in pairs if not any(map(frame.is_blank, pair[:2]))]


class Batches(keras.utils.PyDataset):
    """Examples, bucketed by length and remixed every epoch.

    Args:
        examples: Tuples, which may be nested, and are stacked field by field. Lists are padded.
        batch_size: The most examples in a batch.
        seed: For the shuffling.
        num_dropped: Kept as an attribute, beside `num_examples`: how many were left out as blank.
        padding: What each of an example's lists is padded with, in their order.
    """

    def __init__(
        self,
        examples: Sequence[tuple[Any, ...]],
        batch_size: int,
        seed: int | None,
        num_dropped: int,
        padding: Sequence[int],
    ) -> None:
        super().__init__()
        if not examples:
            raise ValueError("Every example is blank, or has a blank side.")
        self._examples = examples
        self._padding = padding
        self.num_examples = len(examples)
        self.num_dropped = num_dropped
        self._plan = BucketPlan(np.array([_lengths(example) for example in examples]), batch_size)
        self._random = _generator(seed)
        self.on_epoch_end()

    def on_epoch_end(self) -> None:
        # On TensorFlow, Keras fixes each axis on which the first two batches agree. The plan's two
        # ends differ on every axis that varies at all, so they come first.
        slots = self._plan.slots
        middle = [slots[1 + i] for i in self._random.permutation(max(len(slots) - 2, 0))]
        self._slots = slots[:1] + slots[1:][-1:] + middle
        self._order = self._plan.shuffled(self._random)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> Any:
        start, stop, padded = self._slots[index]
        shapes = zip(padded, self._padding, strict=True)

        def stack(fields: Sequence[Any]) -> Any:
            if isinstance(fields[0], tuple):
                return tuple(map(stack, zip(*fields, strict=True)))
            return pad(fields, *next(shapes)) if isinstance(fields[0], list) else np.stack(fields)

        return stack([self._examples[i] for i in self._order[start:stop]])


def _lengths(field: Any) -> list[int]:
    if isinstance(field, tuple):
        return [length for part in field for length in _lengths(part)]
    return [len(field)] if isinstance(field, list) else []


class Windows(keras.utils.PyDataset):
    """Windows of one long run of ids, each with the same moved on by one. All have one shape.

    Each pass over the ids cuts them at a new offset and takes the windows in a new order.
    """

    num_dropped = 0

    def __init__(
        self, ids: Sequence[int], length: int, batch_size: int, steps: int | None, seed: int | None
    ) -> None:
        super().__init__()
        if len(ids) < 2:
            raise ValueError("There is no text to learn from.")
        if batch_size < 1 or (steps is not None and steps < 1):
            raise ValueError(
                f"`batch_size` and `steps` must be positive, not {batch_size}, {steps}."
            )
        self._ids = np.array(ids, np.int32)
        self._length = min(length, len(ids) - 1)
        self.num_examples = (len(ids) - 1) // self._length
        self._shape = (steps or math.ceil(self.num_examples / batch_size), batch_size)
        self._random = _generator(seed)
        self.on_epoch_end()

    def on_epoch_end(self) -> None:
        starts: list[int] = []
        stop = len(self._ids) - self._length
        while len(starts) < math.prod(self._shape):
            offset = self._random.integers(min(self._length, stop))
            starts.extend(self._random.permutation(np.arange(offset, stop, self._length)))
        self._starts = np.resize(starts, self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        windows = self._ids[self._starts[index][:, None] + np.arange(self._length + 1)]
        return windows[:, :-1], windows[:, 1:]
