"""Grouping sequences of like length, so that batches hold little padding and few shapes."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A batch of sequences longer than this has fewer rows, so that its memory stays bounded.
# Training keeps every layer's outputs, and so has the lower limit.
TOKENS_PER_ROW, TOKENS_PER_INFERENCE_ROW = 64, 128

# Stands for no token in the ids that text methods and searches pass around. Any real id can be a
# token: in GPT-2, 0 is "!".
PADDING = -1

_ALIKE, _EFFICIENT_TOKENS = 0.9, 384

_SHORT_BUCKETS = (8, 12, 16, 20, 24, 32)


def bucket(length: int) -> int:
    """The next of 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, ... that holds `length`."""
    if length <= _SHORT_BUCKETS[-1]:
        return next(size for size in _SHORT_BUCKETS if size >= length)
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power


def pad(
    sequences: Sequence[Sequence[int]], length: int | None = None, value: int = 0
) -> NDArray[np.int32]:
    """The sequences as rows of one column or more, with `value` on the right."""
    length = max([1, *map(len, sequences)]) if length is None else length
    rows = np.full((len(sequences), length), value, np.int32)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows


def rows_for(length: int, batch_size: int, usual: int = TOKENS_PER_ROW) -> int:
    """How many sequences of `length` tokens make a batch."""
    if not (isinstance(batch_size, Integral) and batch_size > 0):
        raise ValueError(f"`batch_size` must be a positive integer, but is {batch_size!r}.")
    return max(1, min(batch_size, batch_size * usual // max(length, 1)))


def longest_first(lengths: Sequence[int], batch_size: int, tight: bool) -> Iterator[list[int]]:
    """The indices of `lengths`, in batches for inference.

    `tight` ends a batch that is large enough to be efficient where rows get much shorter. That
    suits an encoder, which pays for padding. A search gains more from each row that shares a step.
    """
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        batch = order[start : start + rows_for(longest, batch_size, TOKENS_PER_INFERENCE_ROW)]
        if tight:
            alike = sum(lengths[i] >= _ALIKE * longest for i in batch)
            batch = batch[: max(alike, _EFFICIENT_TOKENS // max(longest, 1))]
        yield batch
        start += len(batch)


class Slot(NamedTuple):
    """A batch: a range of the examples sorted by bucket, and each field's padded length."""

    start: int
    stop: int
    lengths: tuple[int, ...]


class BucketPlan:
    """Training batches whose shapes are few and the same in every epoch.

    There is one shape for each bucket, and one more for the last batch: what a bucket leaves over
    joins the next. Along `slots`, lengths never fall and row counts never rise.

    Args:
        lengths: `(examples, fields)`, such as the lengths of each source and its target.
        batch_size: The most rows in a batch.
    """

    def __init__(self, lengths: NDArray[np.int_], batch_size: int) -> None:
        self._buckets = np.array([bucket(int(length)) for length in lengths.max(axis=1)])
        self.slots: list[Slot] = []
        start = 0
        for size in np.unique(self._buckets):
            members = lengths[self._buckets <= size]
            padded = tuple(members.max(axis=0).tolist())
            rows = rows_for(max(padded), batch_size)
            while start + rows <= len(members):
                self.slots.append(Slot(start, start + rows, padded))
                start += rows
        if start < len(lengths):
            self.slots.append(Slot(start, len(lengths), padded))

    def shuffled(self, random: np.random.Generator) -> NDArray[np.intp]:
        """The examples' indices, by bucket and at random within each, for `slots` to index."""
        return np.lexsort((random.random(len(self._buckets)), self._buckets))
