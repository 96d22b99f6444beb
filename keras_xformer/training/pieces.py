"""Batches in which a long text is several examples, and the same with masks to fill."""

import array
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import BatchSize
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.training.datasets import Batches, Example, one_for_each, with_weights
from keras_xformer.training.splitting import held_out

# Of the tokens to restore, as in BERT: the share that is masked, and the share that is swapped for
# a random token. The rest stay, because the texts of later tasks have no masks.
_MASKED, _SWAPPED = 0.8, 0.1


class Pieces(Batches):
    """`Batches` from a list of examples for each text, which is empty if the text is left out.

    A text's examples share its `sample_weight`, and stay on one side of a `validation_split`.
    """

    def __init__(
        self,
        by_text: Iterable[list[Example]],
        size: BatchSize,
        seed: int | None,
        padding: Sequence[int],
    ) -> None:
        counts = array.array("q")

        def examples() -> Iterator[Example | None]:
            for own in by_text:
                counts.append(len(own) or 1)
                yield from own
                if not own:
                    yield None

        super().__init__(examples(), size, seed, padding)
        self._counts = np.array(counts)

    def weighted(self, sample_weight: Any) -> Self:
        weights = one_for_each(sample_weight, len(self._counts))
        return super().weighted(np.repeat(weights, self._counts))

    def _held_out(self, share: float) -> NDArray[np.bool_]:
        starts = np.cumsum(self._counts) - self._counts
        if self.split_keys is None:
            keys = np.add.reduceat(self._keys_of_ids(), starts)
        else:
            keys = np.array(self.split_keys)
        is_kept = np.logical_or.reduceat(self.is_kept(), starts)
        return np.repeat(held_out(is_kept, keys, share), self._counts)


class MaskedPieces(Pieces):
    """From examples of ids alone. The masks follow from the seed, the epoch and the step."""

    def __init__(
        self,
        by_text: Iterable[list[Example]],
        size: BatchSize,
        seed: int | None,
        tokenizer: Tokenizer,
        rate: float,
    ) -> None:
        super().__init__(by_text, size, seed, [tokenizer.filler_id])
        frame, self._mask_id, self._rate = tokenizer.frame, tokenizer.mask_id or 0, rate
        self._special = [tokenizer.filler_id, self._mask_id, *frame.opening, *frame.closing]
        self._words = np.setdiff1d(np.arange(len(tokenizer), dtype=np.int32), self._special)

    def _held_out(self, share: float) -> NDArray[np.bool_]:
        """By piece if the corpus is a few long texts, of which one alone exceeds the share."""
        if self._counts.max() <= share * self.num_examples:
            return super()._held_out(share)
        return held_out(self.is_kept(), self._keys_of_ids(), share)

    def _read(self, step: int, rows: NDArray[np.int_]) -> Any:
        ids, *weights = super()._read(step, rows)
        count, length = self._count_rows(step), ids.shape[1]
        most = math.ceil(self._rate * length)
        random = np.random.default_rng((self.seed, self.order, step))

        def draw(columns: int) -> NDArray[Any]:
            """For the whole step, so that a row's masks are the same in any process."""
            return random.random((count, columns))[rows]

        is_word = ~np.isin(ids, self._special)
        positions = np.argsort(draw(length) - is_word, axis=1)[:, :most].astype(np.int32)
        words = is_word.sum(axis=1, keepdims=True)
        wanted = np.maximum(np.floor(self._rate * words + draw(1)), np.minimum(words, 1))
        is_chosen = np.arange(most) < wanted
        true_ids, how = np.take_along_axis(ids, positions, axis=1), draw(most)
        others = self._words[(draw(most) * len(self._words)).astype(int)]
        shown = np.where(how < _MASKED, self._mask_id, others)
        shown = np.where(is_chosen & (how < _MASKED + _SWAPPED), shown, true_ids)
        np.put_along_axis(ids := ids.copy(), positions, shown, axis=1)
        batch = ((ids, positions), true_ids, is_chosen.astype(np.float32))
        return with_weights(batch, weights[0]) if weights else batch
