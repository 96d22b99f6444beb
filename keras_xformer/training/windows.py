"""A language model's batches: windows of its documents, joined into one long run of ids."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from keras_xformer._progress import shows_progress
from keras_xformer.data.batching import BatchSize
from keras_xformer.data.scratch import ScratchArray, permuted
from keras_xformer.training.datasets import TaskDataset, with_weights
from keras_xformer.training.splitting import first_places, held_out_count

_IDS_AT_ONCE = 2**16


class Windows(TaskDataset):
    """Windows of ids, each with the same moved on by one as its labels. All have one shape.

    An epoch's first pass cuts all ids at one new offset, and later passes each window at its own.
    Each pass takes the windows in a new order.

    Args:
        documents: For each, the runs of ids that it consists of.
        length: The tokens in a window, unless there are fewer in all.
        size: How much a batch holds.
        steps: The batches in an epoch. By default, enough for one pass.
        seed: For the shuffling.
    """

    _document_ends: NDArray[np.int64]  # In memory only if the documents have weights.

    @shows_progress("Tokenizing")
    def __init__(
        self,
        documents: Iterable[Iterable[Sequence[int]]],
        length: int,
        size: BatchSize,
        steps: int | None,
        seed: int | None,
    ) -> None:
        super().__init__(size, seed)
        if steps is not None and steps < 1:
            raise ValueError(f"`steps` must be positive, but is {steps}.")
        self._ids = ScratchArray(np.int32)
        self._ends = ScratchArray(np.int64)  # Where each document ends.
        self._store(documents)
        if len(self._ids) < 2:
            raise ValueError("There is no text to learn from.")
        self.checksum, self.num_given = self._ids.checksum, len(self._ends)
        self._length = length
        self._cover(range(len(self._ids)), steps)

    def _store(self, documents: Iterable[Iterable[Sequence[int]]]) -> None:
        ids: list[int] = []
        ends: list[int] = []

        def write() -> None:
            self.highest = max([self.highest, *ids])
            for stored, items in ((self._ids, ids), (self._ends, ends)):
                stored.extend(items)
                items.clear()

        for document in documents:
            for run in document:
                ids += run
                if len(ids) >= _IDS_AT_ONCE:
                    write()
            ends.append(len(self._ids) + len(ids))
        write()

    def _cover(self, places: range, steps: int | None) -> None:
        """Take the windows from these ids only."""
        self._places, self._asked_steps = places, steps
        self._length = min(self._length, len(places) - 1)
        self._rows = self.size.rows_for(self._length) if self.size.tokens else self.size.rows
        self.num_examples = (len(places) - 1) // self._length
        self.steps = steps or math.ceil(self.num_examples / self._rows)

    def set_steps(self, steps: int) -> None:
        """Make an epoch so many batches long, whatever the length of the text."""
        self._cover(self._places, steps)

    def weighted(self, sample_weight: Any) -> Self:
        result = super().weighted(sample_weight)
        result._document_ends = np.concatenate([*self._ends.blocks()])
        return result

    def split(self, share: float) -> tuple[Self, Self]:
        """The end of the text is held out, so that no window sees a part of both sides.

        The copies of a document go where it goes.
        """
        ends = np.concatenate([*self._ends.blocks()])
        starts = np.concatenate([[0], ends[:-1]])
        starts, ends = (np.clip(x, self._places.start, self._places.stop) for x in (starts, ends))
        keys = [hash(tuple(map(hash, map(bytes, x)))) for x in map(self._runs, starts, ends)]
        firsts = first_places(np.array(keys))
        lengths = (ends - starts) * (firsts == np.arange(len(firsts)))  # A copy adds nothing.
        if lengths.sum() < len(self._places):
            cut = lengths.sum() - held_out_count(lengths.sum(), share, "tokens", least=2)
            cuts = starts + np.clip(cut - (np.cumsum(lengths) - lengths), 0, lengths)[firsts]
            return self._part(starts, cuts, self._asked_steps), self._part(cuts, ends, None)
        cut = -held_out_count(len(self._places), share, "tokens", least=2)
        training, held_out = copy.copy(self), copy.copy(self)
        training._cover(self._places[:cut], self._asked_steps)
        held_out._cover(self._places[cut:], None)
        training.checksum += cut
        return training, held_out

    def _runs(self, start: int, end: int) -> Iterator[NDArray[np.int32]]:
        for place in range(start, end, _IDS_AT_ONCE):
            yield self._ids.runs([place], min(_IDS_AT_ONCE, end - place))[0]

    def _part(self, starts: Iterable[int], ends: Iterable[int], steps: int | None) -> Self:
        """With only these ids of each document."""
        documents = ((run.tolist() for run in x) for x in map(self._runs, starts, ends))
        part = type(self)(documents, self._length, self.size, steps, self.seed)
        return part if self._sample_weight is None else part.weighted(self._sample_weight)

    def _count_rows(self, step: int) -> int:
        return self._rows

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        starts = self._places.start + self._starts(step, rows)
        windows = self._ids.runs(starts.tolist(), self._length + 1)
        batch = windows[:, :-1], windows[:, 1:]
        if self._sample_weight is None:
            return batch
        labels_at = starts[:, None] + 1 + np.arange(self._length)
        documents = np.searchsorted(self._document_ends, labels_at, side="right")
        return with_weights(batch, self._sample_weight[documents])

    def _starts(self, step: int, rows: NDArray[np.int_]) -> NDArray[np.int_]:
        choices = len(self._places) - self._length
        count = max(choices // self._length, 1)
        room = choices - (count - 1) * self._length
        passes, places = np.divmod(step * self._rows + rows, count)
        starts: NDArray[np.int_] = np.empty_like(places)
        for number in np.unique(passes).tolist():
            key, own = (self.seed, self.order, number), passes == number
            offset: Any = np.random.default_rng(key).integers(room)
            if number:  # In a short text, one offset for a whole pass would show few alignments.
                offsets = np.random.default_rng((*key, step)).integers(room, size=self._rows)
                offset = offsets[rows[own]]
            starts[own] = offset + permuted(places[own], count, key) * self._length
        return starts
