"""Metrics that weigh each token alike, whatever the batches, and ignore padding."""

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.training.losses import crossentropy, token_weights


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of labels other than 0 that have the highest logit."""

    def __init__(self, name: str = "accuracy", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        hits = ops.equal(ops.cast(ops.argmax(y_pred, axis=-1), "int32"), ops.cast(y_true, "int32"))
        super().update_state(ops.cast(hits, self.dtype), token_weights(y_true, sample_weight))


@register
class Perplexity(keras.metrics.Mean):
    """The exponential of the mean cross-entropy, unsmoothed, of the labels other than 0."""

    def __init__(self, name: str = "perplexity", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        super().update_state(crossentropy(y_true, y_pred), token_weights(y_true, sample_weight))

    def result(self) -> Tensor:
        return ops.exp(super().result())
