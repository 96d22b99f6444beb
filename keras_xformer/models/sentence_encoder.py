"""The sentence embedding task."""

from collections.abc import Iterable
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.models.encoder_task import EncoderTask, checked_pooling
from keras_xformer.models.presets import TaskArguments
from keras_xformer.tasks.embed import EmbeddingMethods
from keras_xformer.text.inputs import aligned
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training.datasets import Batches
from keras_xformer.training.losses import UNSCORED, PairLoss


@register
class SentenceEncoder(EncoderTask, EmbeddingMethods):
    """Learns vectors whose cosine says how alike two texts are.

    Called on ids, it gives vectors, `(batch, width)`. Called on a pair of such inputs, as in
    training, it gives unit vectors, `(batch, 2, width)`.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        pooling: How the vectors of the real tokens become one: `"mean"`, `"max"` or `"first"`.
        normalize: Whether the vectors have length 1.
        **arguments: See `TaskArguments`. A `network` maps ids to a vector for each token.
            `max_length` is 1,024 by default.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self.pooling = checked_pooling(pooling)
        self.normalize = normalize
        self.build()

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        if isinstance(inputs, list):
            x = ops.stack([self._pooled(ids, training, self.pooling) for ids in inputs], axis=1)
        else:
            x = self._pooled(inputs, training, self.pooling)
            if not self.normalize:
                return x
        return x / ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-12))

    def _default_loss(self) -> keras.Loss:
        return PairLoss()

    def dataset(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None = None,
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `((first_ids, second_ids), scores)`. Pairs with a blank side are left out.

        Args:
            first: One text of each pair.
            second: The other.
            scores: How alike each pair is, on any scale: the lowest is trained toward a cosine of
                0 and the highest toward 1. Without scores, each pair is a match, and the other
                texts of its batch are its negatives.
            batch_size: Pairs in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                pairs come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        first, second = aligned(first=first, second=second)
        rows = list(zip(self._encode(first), self._encode(second), strict=True))
        kept = np.array([not any(map(self.tokenizer.frame.is_blank, pair)) for pair in rows])
        targets = np.full(len(rows), UNSCORED, np.float32)
        if scores is not None and kept.any():
            targets = np.array(aligned(pairs=first, scores=scores)[1], np.float32)
            low, high = targets[kept].min(), targets[kept].max()
            if not (np.isfinite(targets).all() and low < high):
                raise ValueError("`scores` must be finite numbers, and not all the same.")
            targets = (targets - low) / (high - low)
        examples = [(x, y) if k else None for x, y, k in zip(rows, targets, kept, strict=True)]
        size = self._batch_size(batch_size, batch_tokens)
        return Batches(examples, size, seed, [self.tokenizer.filler_id] * 2)
