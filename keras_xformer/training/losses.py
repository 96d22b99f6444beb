"""The losses and metrics of the default recipes."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, kernels, register
from keras_xformer.backend.devices import over_whole_batch
from keras_xformer.backend.private import set_direction
from keras_xformer.layers.base import check_rates

UNSCORED = -1.0  # The target of a pair that is a match but has no score.
_LEFT_OUT = -2.0  # That of a pair with no weight, which is no rival to the others either.


@register
class ClassCrossentropy(keras.losses.Loss):
    """The mean cross-entropy of logits, for labels that are class indices.

    Args:
        label_smoothing: The share of each label that is spread evenly over all classes.
    """

    def __init__(self, label_smoothing: float = 0.0, name: str | None = None) -> None:
        super().__init__(name=name, reduction="mean_with_sample_weight", dtype="float32")
        check_rates(label_smoothing=label_smoothing)
        self.label_smoothing = label_smoothing

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return crossentropy(y_true, y_pred, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "name": self.name}


@register
class TokenCrossentropy(ClassCrossentropy):
    """The mean cross-entropy of logits `(batch, length, vocabulary)` over all but padding.

    Args:
        label_smoothing: The share of each label that is spread evenly over the vocabulary.
        pad_id: The label that does not count, if any. A task's `compile` sets it to its own.
    """

    def __init__(
        self, label_smoothing: float = 0.0, name: str | None = None, *, pad_id: int | None = 0
    ) -> None:
        super().__init__(label_smoothing, name)
        self.pad_id = pad_id

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        return super().__call__(y_true, y_pred, token_weights(y_true, self.pad_id, sample_weight))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}


@register
class PairLoss(keras.losses.Loss):
    """For pairs of unit vectors, `(batch, 2, width)`, which any hard negatives follow.

    A scored pair's loss is the squared error of its cosine. An `UNSCORED` pair's is the
    cross-entropy of picking each side's partner among the batch, by cosines times `scale`. A first
    text's rivals include all negatives of the batch. A vector of zeros is no negative.
    """

    def __init__(self, scale: float = 20.0, name: str | None = None) -> None:
        super().__init__(name=name, dtype="float32")
        self.scale = scale

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        if sample_weight is not None:
            counts = ops.reshape(sample_weight, (-1,)) > 0
            y_true = ops.where(counts, ops.cast(ops.reshape(y_true, (-1,)), "float32"), _LEFT_OUT)
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return over_whole_batch(self._each, ops.reshape(y_true, (-1,)), y_pred)

    def _each(self, scores: Tensor, vectors: Tensor) -> Tensor:
        first, second = vectors[:, 0], vectors[:, 1]
        cosines = ops.sum(first * second, axis=1)
        logits = self.scale * ops.matmul(first, ops.transpose(second))
        absent = ops.cast(ops.equal(scores, _LEFT_OUT), "float32") * IMPOSSIBLE
        forward, backward = logits + absent, ops.transpose(logits) + absent
        if vectors.shape[1] != 2:
            negatives = vectors[:, 2:]
            is_empty = ops.cast(ops.equal(ops.sum(ops.abs(negatives), axis=2), 0), "float32")
            hidden = ops.reshape(is_empty * IMPOSSIBLE + ops.expand_dims(absent, 1), (-1,))
            negatives = ops.transpose(ops.reshape(negatives, (-1, vectors.shape[2])))
            forward = ops.concatenate(
                [forward, self.scale * ops.matmul(first, negatives) + hidden], 1
            )
        rivals = (ops.logsumexp(forward, axis=1) + ops.logsumexp(backward, axis=1)) / 2
        return ops.where(scores < 0, rivals - self.scale * cosines, ops.square(cosines - scores))

    def get_config(self) -> dict[str, Any]:
        return {"scale": self.scale, "name": self.name}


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
        set_direction(self, "up")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        hits = ops.equal(kernels.argmax(y_pred), ops.cast(y_true, "int32"))
        self._add(ops.cast(hits, self.dtype), y_true, sample_weight)


@register
class Perplexity(TokenMetric):
    """The exponential of the mean cross-entropy, unsmoothed, of the labels other than padding."""

    def __init__(
        self, name: str = "perplexity", dtype: str | None = None, *, pad_id: int | None = 0
    ) -> None:
        super().__init__(name, dtype, pad_id)
        set_direction(self, "down")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        self._add(crossentropy(y_true, y_pred), y_true, sample_weight)

    def result(self) -> Tensor:
        return ops.exp(super().result())


def crossentropy(labels: Tensor, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """For each label, in float32. Its gradient is written out, to keep no copies of the logits."""
    compute = _fused_crossentropy if kernels.is_compiled() else kernels.crossentropy
    rows, flat_labels = ops.reshape(logits, (-1, logits.shape[-1])), ops.reshape(labels, (-1,))
    losses = compute(ops.cast(flat_labels, "int32"), rows, label_smoothing)
    return ops.reshape(losses, ops.shape(logits)[:-1])


def _fused_crossentropy(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """A compiler fuses all that has the logits' size, so it holds only them and their gradient."""
    size = logits.shape[-1]

    def targets() -> Tensor:
        is_label = ops.equal(ops.expand_dims(labels, 1), ops.arange(size, dtype="int32"))
        return ops.cast(is_label, "float32") * (1 - smoothing) + smoothing / size

    @ops.custom_gradient
    def losses(given: Tensor) -> Any:
        x = ops.cast(given, "float32")
        log_sum = ops.logsumexp(x, axis=1, keepdims=True)

        def gradient(upstream: Tensor) -> Tensor:
            errors = ops.exp(ops.cast(given, "float32") - log_sum) - targets()
            return ops.cast(errors * ops.expand_dims(upstream, 1), given.dtype)

        weights = targets()  # A logit of minus infinity must not meet a weight of 0.
        return log_sum[:, 0] - ops.sum(ops.where(weights > 0, x, 0) * weights, axis=1), gradient

    return losses(logits)


def token_weights(labels: Tensor, pad_id: int | None, sample_weight: Tensor | None) -> Tensor:
    """`(batch, length)`: 0 at padding, and elsewhere 1 or the row's or token's own weight."""
    weights = ops.cast(ops.not_equal(labels, -1 if pad_id is None else pad_id), "float32")
    if sample_weight is None:
        return weights
    return weights * ops.reshape(ops.cast(sample_weight, "float32"), (ops.shape(weights)[0], -1))
