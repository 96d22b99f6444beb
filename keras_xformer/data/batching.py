"""Grouping sequences of like length, so that batches hold little padding and few shapes."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from keras_xformer.lazy_numpy import Array, Ids, np

# A batch of sequences longer than this has fewer rows, so that its memory stays bounded.
# Training keeps every layer's outputs, and so has the lower limit.
TOKENS_PER_ROW, TOKENS_PER_INFERENCE_ROW = 64, 128

MAX_BATCH_SIZE, MAX_BATCH_TOKENS = 1_000_000, 100_000_000

# Stands for no token in the ids that text methods and searches pass around. Any real id can be a
# token: in GPT-2, 0 is "!".
PADDING = -1

_ALIKE = 0.9  # Of a batch's longest length.

_SHORT_BUCKETS = (8, 12, 16, 20, 24, 32)


def is_padding(ids: Any) -> Any:
    """Where an array or a tensor of ids holds `PADDING`."""
    return ids < 0


def is_token(ids: Any) -> Any:
    """Where it does not."""
    return ids >= 0


def power_of_two(number: int) -> int:
    """The least that is at least `number`."""
    return 1 << (number - 1).bit_length()


def bucket(length: int) -> int:
    """The next of 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, ... that holds `length`."""
    if length <= _SHORT_BUCKETS[-1]:
        return next(size for size in _SHORT_BUCKETS if size >= length)
    power = power_of_two(length)
    return power * 3 // 4 if length <= power * 3 // 4 else power


def pad(sequences: Sequence[Sequence[int]], length: int | None = None, value: int = 0) -> Ids:
    """The sequences as rows of one column or more, with `value` on the right."""
    length = max([1, *map(len, sequences)]) if length is None else length
    rows = np.full((len(sequences), length), value, np.int32)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows


def check_batch_size(size: object, name: str = "batch_size", most: int = MAX_BATCH_SIZE) -> None:
    """Refuse what is no whole number in range."""
    if not (isinstance(size, Integral) and 0 < int(size) <= most):
        raise ValueError(f"`{name}` must be a positive integer up to {most:,}, but is {size!r}.")


def rows_for(length: int, batch_size: int, usual: int = TOKENS_PER_ROW) -> int:
    """How many sequences of `length` tokens make a batch."""
    check_batch_size(batch_size)
    return max(1, min(batch_size, batch_size * usual // max(length, 1)))


def longest_first(
    lengths: Sequence[int],
    batch_size: int,
    efficient_tokens: int | None,
    spread: Callable[[int], float] | None = None,
    most_tokens: int | None = None,
) -> Iterator[list[int]]:
    """The indices of `lengths`, in batches for inference.

    A batch that has `efficient_tokens` ends where rows get much shorter. That suits an encoder,
    which pays for padding. A search gains more from each row that shares a step, and gives None.
    `spread` gives, for a batch's longest length, how much shorter its other rows may be.
    Only a batch of one row has more than `most_tokens`, padding included.
    """
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        batch = order[start : start + rows_for(longest, batch_size, TOKENS_PER_INFERENCE_ROW)]
        if efficient_tokens:
            alike = sum(lengths[i] >= _ALIKE * longest for i in batch)
            batch = batch[: max(alike, efficient_tokens // max(longest, 1))]
        if most_tokens:
            batch = batch[: max(most_tokens // max(longest, 1), 1)]
        if spread:
            least = longest - spread(longest)
            batch = [i for i in batch if lengths[i] >= least]
        yield batch
        start += len(batch)


class BatchSize(NamedTuple):
    """The most rows in a training batch or, if given, the most tokens in each of its fields."""

    rows: int
    tokens: int | None = None

    @classmethod
    def checked(cls, rows: int | None, tokens: int | None, usual_rows: int) -> "BatchSize":
        """From a caller's `batch_size` and `batch_tokens`."""
        if tokens is not None:
            if rows is not None:
                raise ValueError("Give `batch_size` or `batch_tokens`, but not both.")
            check_batch_size(tokens, "batch_tokens", MAX_BATCH_TOKENS)
        check_batch_size(rows := usual_rows if rows is None else rows)
        return cls(rows, tokens)

    def rows_for(self, length: int) -> int:
        """How many sequences of `length` tokens make a batch."""
        return max(1, self.tokens // length) if self.tokens else rows_for(length, self.rows)


class Slot(NamedTuple):
    """A batch: a range of the examples sorted by bucket, and each field's padded length."""

    start: int
    rows: int
    lengths: tuple[int, ...]


class BucketPlan:
    """A sequence of training batches whose shapes are few and the same in every epoch.

    There is one shape for each bucket, and one more for the last batch: what a bucket leaves over
    joins the next. Along the sequence, lengths never fall and row counts never rise.

    Args:
        counts: The examples in each bucket, shortest first.
        longest: For each bucket, the longest of each field, such as the source and the target.
        size: How much a batch holds.
    """

    def __init__(self, counts: Sequence[int], longest: Sequence[Array], size: BatchSize) -> None:
        self._firsts: list[Slot] = []  # The first batch of each shape.
        self._steps = [0]  # Their indices, and then the number of all batches.
        start = 0
        for stop, lengths in zip(np.cumsum(counts), np.maximum.accumulate(longest), strict=True):
            padded = tuple(lengths.tolist())
            rows = size.rows_for(max(padded))
            count = (int(stop) - start) // rows
            self._add(Slot(start, rows, padded), count)
            start += count * rows
        self._add(Slot(start, sum(counts) - start, padded), int(start < sum(counts)))

    def _add(self, first: Slot, count: int) -> None:
        if count:
            self._firsts.append(first)
            self._steps.append(self._steps[-1] + count)

    def __len__(self) -> int:
        return self._steps[-1]

    def __getitem__(self, index: int) -> Slot:
        shape = bisect.bisect(self._steps, index) - 1
        first = self._firsts[shape]
        return first._replace(start=first.start + (index - self._steps[shape]) * first.rows)
