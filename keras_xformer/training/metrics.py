"""Metrics that weigh each token alike, whatever the batches, and ignore padding."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.training.losses import crossentropy, token_weights


class TokenMetric(keras.metrics.Mean):
    """A mean over the labels other than `pad_id`, which a task's `compile` sets to its own."""

    def __init__(self, name: str, dtype: str | None, pad_id: int | None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.pad_id = pad_id

    def _add(self, values: Tensor, labels: Tensor, sample_weight: Tensor | None) -> None:
        super().update_state(values, token_weights(labels, self.pad_id, sample_weight))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}


@register
class TokenAccuracy(TokenMetric):
    """The share of labels, padding apart, that have the highest logit."""

    def __init__(
        self, name: str = "accuracy", dtype: str | None = None, *, pad_id: int | None = 0
    ) -> None:
        super().__init__(name, dtype, pad_id)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        hits = ops.equal(ops.cast(ops.argmax(y_pred, axis=-1), "int32"), ops.cast(y_true, "int32"))
        self._add(ops.cast(hits, self.dtype), y_true, sample_weight)


@register
class Perplexity(TokenMetric):
    """The exponential of the mean cross-entropy, unsmoothed, of the labels other than padding."""

    def __init__(
        self, name: str = "perplexity", dtype: str | None = None, *, pad_id: int | None = 0
    ) -> None:
        super().__init__(name, dtype, pad_id)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        self._add(crossentropy(y_true, y_pred), y_true, sample_weight)

    def result(self) -> Tensor:
        return ops.exp(super().result())
