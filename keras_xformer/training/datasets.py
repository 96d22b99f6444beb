"""Batches of sentence pairs for `fit` and `evaluate`."""

from collections.abc import Sequence

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import BucketPlan, pad
from keras_xformer.text.subwords import START_ID

Ids = NDArray[np.int32]


class PairDataset(keras.utils.PyDataset):
    """Yields `((source_ids, target_ids), labels)`, bucketed by length and remixed every epoch.

    `target_ids` are the labels moved one place right, behind the start token.

    Attributes:
        num_pairs: How many pairs it holds.
        num_dropped: How many were left out for being blank on a side.
    """

    def __init__(
        self,
        sources: Sequence[list[int]],
        targets: Sequence[list[int]],
        batch_size: int,
        seed: int | None,
    ) -> None:
        super().__init__()
        # A blank text is its end token alone.
        self._pairs = [
            pair for pair in zip(sources, targets, strict=True) if min(map(len, pair)) > 1
        ]
        self.num_pairs = len(self._pairs)
        self.num_dropped = len(sources) - self.num_pairs
        if not self._pairs:
            raise ValueError("Every pair is blank on one side or both.")
        self._plan = BucketPlan(np.array([(len(s), len(t)) for s, t in self._pairs]), batch_size)
        # NumPy's global generator is the one that `keras.utils.set_random_seed` sets.
        self._random = np.random.default_rng(np.random.randint(2**31 - 1) if seed is None else seed)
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

    def __getitem__(self, index: int) -> tuple[tuple[Ids, Ids], Ids]:
        start, stop, (source_length, target_length) = self._slots[index]
        sources, targets = zip(*(self._pairs[i] for i in self._order[start:stop]), strict=True)
        shifted = pad([[START_ID, *ids[:-1]] for ids in targets], target_length)
        return (pad(sources, source_length), shifted), pad(targets, target_length)
