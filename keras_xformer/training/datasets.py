"""Batches for `fit` and `evaluate`.

Examples are kept on disk, and a batch follows from the seed, the epoch's order and the step alone.
So any corpus is shuffled whole, a run resumes anywhere, and a process reads only its own rows.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.backend.devices import Spread
from keras_xformer.data.batching import BatchSize, BucketPlan, bucket, pad
from keras_xformer.data.lines import in_runs
from keras_xformer.data.scratch import ScratchArray, permuted

Example = tuple[Any, ...]


class TaskDataset(keras.utils.PyDataset):
    """What a task's `dataset` returns.

    Attributes:
        num_examples: How many examples it has.
        num_dropped: How many were left out for being blank.
        checksum: Of the examples' ids and labels.
        highest: The highest of the ids.
        size: How much a batch holds.
        steps: The batches in a whole epoch.
        order: The number that stands for this epoch's shuffling.
        spread: The devices that share each batch. A task's `fit` and `evaluate` set it.
    """

    num_examples: int
    num_dropped = 0
    checksum: int
    highest = 0
    steps: int

    def __init__(self, size: BatchSize, seed: int | None) -> None:
        super().__init__()
        self.size = size
        # NumPy's global generator is the one that `keras.utils.set_random_seed` sets.
        self.seed = int(np.random.randint(2**31 - 1)) if seed is None else seed
        self.spread = Spread()
        self.seek(0)

    def seek(self, order: int, step: int = 0) -> None:
        """Make the next epoch that of `order`, from `step` on."""
        self.order, self._first_step = order, step

    def on_epoch_end(self) -> None:
        self.seek(self.order + 1)

    def __len__(self) -> int:
        return (self.steps - self._first_step) * self.spread.processes

    def __getitem__(self, index: int) -> Any:
        """Keras deals the indices to the processes in turn, so each gets a part of a step."""
        replicas, processes = self.spread
        step, process = divmod(range(len(self))[index], processes)
        step += self._first_step
        count = self._count_rows(step)
        rows = np.arange(-(-count // replicas) * replicas).reshape(processes, -1)[process]
        batch = self._read(step, np.minimum(rows, count - 1))
        if replicas == 1:
            return batch
        # Each device needs as many rows. Those that fill up have no weight.
        weights = (rows < count).astype(np.float32)
        return *batch[:2], batch[2] * weights[:, None] if batch[2:] else weights

    def _count_rows(self, step: int) -> int:
        raise NotImplementedError

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        raise NotImplementedError


class Batches(TaskDataset):
    """Examples, bucketed by length and remixed every epoch.

    Args:
        examples: Tuples, which may be nested, and are stacked field by field. Lists are padded.
            None stands for an example that is left out.
        size: How much a batch holds.
        seed: For the shuffling.
        padding: What each of an example's lists is padded with, in their order.
    """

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
        self._longest: dict[int, NDArray[np.int_]] = {}  # Of each list.
        for run in in_runs(examples):
            self._store([example for example in run if example is not None])
            self.num_dropped += sum(example is None for example in run)
        if not self._buckets:
            raise ValueError("Every example is blank, or has a blank side.")
        self._buckets = dict(sorted(self._buckets.items()))
        counts = [len(rows) for rows in self._buckets.values()]
        self._plan = BucketPlan(counts, [self._longest[key] for key in self._buckets], size)
        self.num_examples, self.steps = sum(counts), len(self._plan)
        self.checksum = sum(rows.checksum for rows in self._buckets.values())

    def _store(self, examples: list[Example]) -> None:
        groups = defaultdict(list)
        for example in examples:
            self._form, fields = example, list(_fields(example))
            groups[bucket(max(len(x) for x in fields if isinstance(x, list)))].append(fields)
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
            self._buckets.setdefault(room, ScratchArray(dtype)).extend(
                np.rec.fromarrays(columns, dtype)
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

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        slot = self._slot(step)
        places, parts = slot.start + rows, []
        for room, stored in self._buckets.items():
            if len(own := places[(places >= 0) & (places < len(stored))]):
                chosen = permuted(own, len(stored), (self.seed, self.order, room))
                parts.append(list(self._resized(stored.runs(chosen.tolist())[:, 0], slot.lengths)))
            places = places - len(stored)
        return _like(self._form, map(np.concatenate, zip(*parts, strict=True)))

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


class Windows(TaskDataset):
    """Windows of one long run of ids, each with the same moved on by one. All have one shape.

    An epoch's first pass cuts all ids at one new offset, and later passes each window at its own.
    Each pass takes the windows in a new order.
    """

    def __init__(
        self,
        runs: Iterable[Sequence[int]],
        length: int,
        size: BatchSize,
        steps: int | None,
        seed: int | None,
    ) -> None:
        super().__init__(size, seed)
        if steps is not None and steps < 1:
            raise ValueError(f"`steps` must be positive, but is {steps}.")
        self._ids = ScratchArray(np.int32)
        for run in runs:
            self._ids.extend(run)
            self.highest = max([self.highest, *run])
        if len(self._ids) < 2:
            raise ValueError("There is no text to learn from.")
        self.checksum = self._ids.checksum
        self._length = min(length, len(self._ids) - 1)
        self._rows = size.rows_for(self._length) if size.tokens else size.rows
        self.num_examples = (len(self._ids) - 1) // self._length
        self.steps = steps or math.ceil(self.num_examples / self._rows)

    def _count_rows(self, step: int) -> int:
        return self._rows

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        choices = len(self._ids) - self._length
        count = max(choices // self._length, 1)
        passes, places = np.divmod(step * self._rows + rows, count)
        starts = np.empty_like(places)
        for number in np.unique(passes).tolist():
            key, own = (self.seed, self.order, number), passes == number
            room = choices - (count - 1) * self._length
            offset: Any = np.random.default_rng(key).integers(room)
            if number:  # In a short text, one offset for a whole pass would show few alignments.
                offset = np.random.default_rng((*key, step)).integers(room, size=self._rows)[
                    rows[own]
                ]
            starts[own] = offset + permuted(places[own], count, key) * self._length
        windows = self._ids.runs(starts.tolist(), self._length + 1)
        return windows[:, :-1], windows[:, 1:]
