"""Batches for `fit` and `evaluate`.

Examples are kept on disk, and a batch follows from the seed, the epoch's order and the step alone.
So any corpus is shuffled whole, a run resumes anywhere, and a process reads only its own rows.
"""

import copy
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer._progress import shows_progress
from keras_xformer.backend.devices import Spread
from keras_xformer.data.batching import BatchSize, BucketPlan, bucket, pad
from keras_xformer.data.lines import in_runs
from keras_xformer.data.scratch import ScratchArray, permuted
from keras_xformer.training.splitting import held_out, keys_of_rows

Example = tuple[Any, ...]


class TaskDataset(keras.utils.PyDataset):
    """What a task's `dataset` returns.

    Attributes:
        num_examples: How many examples it has.
        num_dropped: How many were left out for being blank.
        num_given: How many texts or documents it was made from, the blank ones included.
        facts: What its model takes from the examples when `fit` begins, such as `has_pairs`.
        checksum: Of the examples' ids and labels.
        highest: The highest of the ids.
        size: How much a batch holds.
        steps: The batches in a whole epoch.
        order: The number that stands for this epoch's shuffling.
        spread: The devices that share each batch. A task's `fit` and `evaluate` set it.
    """

    num_examples: int
    num_dropped = 0
    num_given: int
    checksum: int
    highest = 0
    steps: int

    def __init__(self, size: BatchSize, seed: int | None) -> None:
        super().__init__()
        self.size = size
        # NumPy's global generator is the one that `keras.utils.set_random_seed` sets.
        self.seed = int(np.random.randint(2**31 - 1)) if seed is None else seed
        self.spread = Spread()
        self.facts: dict[str, Any] = {}
        self._sample_weight: NDArray[np.float32] | None = None
        self.seek(0)

    def weighted(self, sample_weight: Any) -> Self:
        """A copy in which each of the texts that it was given counts so much."""
        weights = one_for_each(sample_weight, self.num_given)
        result = copy.copy(self)
        result._sample_weight = checked_weights(weights, "sample_weight")
        result.checksum = zlib.crc32(result._sample_weight.tobytes(), self.checksum)
        return result

    def split(self, share: float) -> tuple[Self, Self]:
        """What is left to train on, and this share held out. It is the same in every call."""
        raise NotImplementedError

    def seek(self, order: int, step: int = 0) -> None:
        """Make the next epoch that of `order`, from `step` on."""
        self.order, self._first_step = order, step

    def on_epoch_end(self) -> None:
        self.seek(self.order + 1)

    def __len__(self) -> int:
        return (self.steps - self._first_step) * self.spread.processes

    def __getitem__(self, index: int) -> Any:
        step, rows, is_real = self._rows_at(index)
        batch = self._read(step, rows)
        return batch if self.spread.replicas == 1 else with_weights(batch, is_real)

    def _rows_at(self, index: int) -> tuple[int, NDArray[np.int_], NDArray[np.bool_]]:
        """The step, which of its rows to read, and which of those are not mere filling.

        Keras deals the indices to the processes in turn, so each gets a part of a step. Each device
        needs as many rows, so the last row may be repeated.
        """
        replicas, processes = self.spread
        step, process = divmod(range(len(self))[index], processes)
        step += self._first_step
        count = self._count_rows(step)
        rows = np.arange(-(-count // replicas) * replicas).reshape(processes, -1)[process]
        return step, np.minimum(rows, count - 1), rows < count

    def _count_rows(self, step: int) -> int:
        raise NotImplementedError

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        raise NotImplementedError


def one_for_each(sample_weight: Any, texts: int) -> NDArray[Any]:
    """A caller's `sample_weight` as a vector, checked to have a number for each of the texts."""
    weights = np.asarray(sample_weight)
    if weights.shape not in ((texts,), (texts, 1)):
        raise ValueError(
            f"`sample_weight` must hold one number for each of the {texts:,} inputs, but has shape "
            f"{weights.shape}."
        )
    return weights.ravel()


def checked_weights(weights: NDArray[Any], name: str) -> NDArray[np.float32]:
    """A caller's weights, as float32."""
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"`{name}` must hold finite numbers that are not negative.")
    if not weights.any():
        raise ValueError(f"`{name}` is 0 throughout, so nothing would count.")
    return weights.astype(np.float32)


def with_weights(batch: tuple[Any, ...], weights: NDArray[Any]) -> tuple[Any, ...]:
    """The batch, with any weights of its own multiplied by these, for each row or each token."""
    if len(batch) == 3:
        weights = (batch[2].T * weights.T).T  # A row's weight spreads over its tokens.
    return *batch[:2], weights.astype(np.float32)


class Batches(TaskDataset):
    """Examples, bucketed by length and remixed every epoch.

    Args:
        examples: Tuples, which may be nested, and are stacked field by field. Lists are padded.
            None stands for an example that is left out.
        size: How much a batch holds.
        seed: For the shuffling.
        padding: What each of an example's lists is padded with, in their order.

    Attributes:
        split_keys: A number for each text that was given. Texts with the same number stay on one
            side of a `validation_split`. By default, those whose first list of ids is the same do.
    """

    split_keys: Sequence[int] | None = None

    @shows_progress("Tokenizing")
    def __init__(
        self,
        examples: Iterable[Example | None],
        size: BatchSize,
        seed: int | None,
        padding: Sequence[int],
    ) -> None:
        super().__init__(size, seed)
        self._padding = padding
        self._buckets: dict[int, ScratchArray] = {}
        self._numbers: dict[int, ScratchArray] = {}  # Each example's place among those given.
        self._longest: dict[int, NDArray[np.int_]] = {}  # Of each list.
        self._class_weight: NDArray[np.float32] | None = None
        self._same_lengths = False
        self.num_given = 0
        for run in in_runs(examples):
            self._store(run)
            self.num_given += len(run)
        if not self._buckets:
            raise ValueError("Every example is blank, or has a blank side.")
        self._plan_epoch()
        self.num_dropped = self.num_given - self.num_examples
        self.checksum = sum(rows.checksum for rows in self._buckets.values())

    def _plan_epoch(self) -> None:
        self._buckets = dict(sorted(self._buckets.items()))
        counts = [len(rows) for rows in self._buckets.values()]
        self._plan = BucketPlan(counts, [self._longest[key] for key in self._buckets], self.size)
        self.num_examples, self.steps = sum(counts), len(self._plan)

    def labels(self) -> NDArray[Any]:
        """Each example's label, in no useful order, if that is one number."""
        blocks = (x for stored in self._buckets.values() for x in stored.blocks())
        return np.concatenate([records["f1"].copy() for records in blocks])  # The second field.

    def weighted_by_class(self, class_weight: NDArray[np.float32]) -> Self:
        """A copy in which a label that is the index `i` counts `class_weight[i]` times.

        A soft label counts as the mean of those weights under its probabilities.
        """
        result = copy.copy(self)
        result._class_weight = class_weight
        result.checksum = zlib.crc32(class_weight.tobytes(), self.checksum)
        return result

    def with_class_indices(self) -> Self:
        """A copy whose batches have indices in place of its one-hot labels."""
        result = copy.copy(self)
        result._buckets, result._numbers = {}, {}
        for room, stored in self._buckets.items():
            dtype = np.dtype([("", stored.dtype[0]), ("", np.int32)])
            for records, numbers in zip(stored.blocks(), self._numbers[room].blocks(), strict=True):
                columns = [records["f0"], records["f1"].argmax(axis=1)]
                result._append(room, np.rec.fromarrays(columns, dtype), numbers)
        result.checksum = sum(rows.checksum for rows in result._buckets.values())
        return result

    def with_same_lengths(self) -> Self:
        """A copy whose batches are all padded to the longest example."""
        result = copy.copy(self)
        result._same_lengths = True
        return result

    def split(self, share: float) -> tuple[Self, Self]:
        is_held_out = self._held_out(share)
        return self._only(~is_held_out), self._only(is_held_out)

    def _held_out(self, share: float) -> NDArray[np.bool_]:
        keys = self._keys_of_ids() if self.split_keys is None else np.array(self.split_keys)
        return held_out(self.is_kept(), keys, share)

    def _keys_of_ids(self) -> NDArray[np.int64]:
        keys = np.zeros(self.num_given, np.int64)
        for room, stored in self._buckets.items():
            for records, numbers in zip(stored.blocks(), self._numbers[room].blocks(), strict=True):
                keys[numbers] = keys_of_rows(records["f0"], self._padding[0])
        return keys

    def is_kept(self) -> NDArray[np.bool_]:
        """For each example that was given, whether it is here, and neither blank nor split off."""
        kept = np.zeros(self.num_given, bool)
        for stored in self._numbers.values():
            for numbers in stored.blocks():
                kept[numbers] = True
        return kept

    def _only(self, is_kept: NDArray[np.bool_]) -> Self:
        result = copy.copy(self)
        result._buckets, result._numbers = {}, {}
        for room, stored in self._buckets.items():
            for records, numbers in zip(stored.blocks(), self._numbers[room].blocks(), strict=True):
                if (kept := is_kept[numbers]).any():
                    result._append(room, records[kept], numbers[kept])
        result._plan_epoch()
        result.checksum = zlib.crc32(is_kept.tobytes(), self.checksum)
        return result

    def example_numbers(self) -> NDArray[np.int64]:
        """For each row of this epoch, its example's place among those given."""
        return np.concatenate([self._numbers_at(*self._rows_at(i)[:2]) for i in range(len(self))])

    def _append(self, room: int, records: NDArray[Any], numbers: Any) -> None:
        if room not in self._buckets:
            self._buckets[room] = ScratchArray(records.dtype)
            self._numbers[room] = ScratchArray(np.int64)
        self._buckets[room].extend(records)
        self._numbers[room].extend(numbers)

    def _store(self, examples: list[Example | None]) -> None:
        groups, numbers = defaultdict(list), defaultdict(list)
        for number, example in enumerate(examples, self.num_given):
            if example is not None:
                self._form, fields = example, list(_fields(example))
                room = bucket(max(len(x) for x in fields if isinstance(x, list)))
                groups[room].append(fields)
                numbers[room].append(number)
        for room, group in groups.items():
            padding = iter(self._padding)
            columns = [
                pad(column, room, next(padding))
                if isinstance(column[0], list)
                else np.array(column)
                for column in zip(*group, strict=True)
            ]
            inputs = columns[: len(list(_fields(self._form[0])))]
            self.highest = max(self.highest, *(int(column.max()) for column in inputs))
            dtype = np.dtype([("", column.dtype, column.shape[1:]) for column in columns])
            self._append(
                room, np.rec.fromarrays(columns, dtype).view(dtype, np.ndarray), numbers[room]
            )
            lengths = np.max([[len(x) for x in row if isinstance(x, list)] for row in group], 0)
            self._longest[room] = np.maximum(self._longest.get(room, 0), lengths)

    def _slot(self, step: int) -> Any:
        # On TensorFlow, Keras fixes each axis on which the first two batches agree. The plan's two
        # ends differ on every axis that varies at all, so they come first.
        if step < 2:
            return self._plan[step * (self.steps - 1)]
        return self._plan[1 + int(permuted(step - 2, self.steps - 2, (self.seed, self.order))[0])]

    def _count_rows(self, step: int) -> int:
        return int(self._slot(step).rows)

    def _chosen(self, step: int, rows: NDArray[np.int_]) -> Iterator[tuple[int, list[int]]]:
        """Each bucket that holds some of these rows, and their places in it."""
        places = self._slot(step).start + rows
        for room, stored in self._buckets.items():
            if len(own := places[(places >= 0) & (places < len(stored))]):
                yield room, permuted(own, len(stored), (self.seed, self.order, room)).tolist()
            places = places - len(stored)

    def _numbers_at(self, step: int, rows: NDArray[np.int_]) -> NDArray[np.int64]:
        parts = [self._numbers[room].runs(places) for room, places in self._chosen(step, rows)]
        return np.concatenate(parts)[:, 0]

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        slot = self._plan[self.steps - 1] if self._same_lengths else self._slot(step)
        parts = [
            list(self._resized(self._buckets[room].runs(places)[:, 0], slot.lengths))
            for room, places in self._chosen(step, rows)
        ]
        batch = _like(self._form, map(np.concatenate, zip(*parts, strict=True)))
        if self._sample_weight is not None:
            batch = with_weights(batch, self._sample_weight[self._numbers_at(step, rows)])
        if self._class_weight is not None:
            table, labels = self._class_weight, batch[1]
            batch = with_weights(
                batch, labels @ table if labels.dtype.kind == "f" else table[labels]
            )
        return batch

    def _resized(self, records: NDArray[Any], lengths: Sequence[int]) -> Iterator[NDArray[Any]]:
        shapes = zip(lengths, self._padding, strict=True)
        for name, field in zip(records.dtype.names or (), _fields(self._form), strict=True):
            column = records[name]
            if isinstance(field, list):
                length, padding = next(shapes)
                more = ((0, 0), (0, max(length - column.shape[1], 0)))
                column = np.pad(column[:, :length], more, constant_values=padding)
            yield column


def _fields(example: Any) -> Iterator[Any]:
    if isinstance(example, tuple):
        return itertools.chain.from_iterable(map(_fields, example))
    return iter([example])


def _like(form: Any, fields: Iterator[Any]) -> Any:
    return tuple(_like(part, fields) for part in form) if isinstance(form, tuple) else next(fields)
