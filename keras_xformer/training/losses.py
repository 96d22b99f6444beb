"""Cross-entropy over the tokens that are not padding."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register


@register
class TokenCrossentropy(keras.losses.Loss):
    """The mean cross-entropy of logits `(batch, length, vocabulary)` where the label is not 0.

    Args:
        label_smoothing: The share of each label that is spread evenly over the vocabulary.
    """

    def __init__(self, label_smoothing: float = 0.0, name: str = "token_crossentropy") -> None:
        super().__init__(name=name, reduction="mean_with_sample_weight", dtype="float32")
        if not 0 <= label_smoothing < 1:
            raise ValueError(
                f"`label_smoothing` must be at least 0 and less than 1, but is {label_smoothing}."
            )
        self.label_smoothing = label_smoothing

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        return super().__call__(y_true, y_pred, token_weights(y_true, sample_weight))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return crossentropy(y_true, y_pred, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "name": self.name}


def crossentropy(labels: Tensor, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`(batch, length)`, in float32."""
    logits = ops.cast(logits, "float32")
    log_probabilities = ops.log_softmax(logits)
    flat = ops.reshape(log_probabilities, (-1, logits.shape[-1]))
    picked = ops.take_along_axis(flat, ops.reshape(ops.cast(labels, "int32"), (-1, 1)), axis=1)
    loss = -ops.reshape(picked, ops.shape(labels))
    if label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * ops.mean(log_probabilities, axis=-1)
    return loss


def token_weights(labels: Tensor, sample_weight: Tensor | None = None) -> Tensor:
    """`(batch, length)`: 0 at padding, and elsewhere 1 or the row's or token's own weight."""
    weights = ops.cast(ops.not_equal(labels, 0), "float32")
    if sample_weight is None:
        return weights
    return weights * ops.reshape(ops.cast(sample_weight, "float32"), (ops.shape(weights)[0], -1))
