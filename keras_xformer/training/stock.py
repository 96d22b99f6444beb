"""Keras's stock losses and metrics, on a task's logits and class indices.

Most of them expect probabilities and one-hot labels, and say nothing when they get others.
"""

from typing import Any, Literal, Self

import keras
import numpy as np
from keras import losses, metrics, ops

from keras_xformer.backend import Tensor, register
from keras_xformer.backend.private import direction_of, set_direction

# What a task's `call` returns in training: logits of one class among several, logits of labels
# that each hold or not, or pairs of unit vectors.
OutputKind = Literal["classes", "labels", "pairs"]

# These count right and wrong answers to a question of yes or no.
_BINARY_METRICS = (
    metrics.AUC,
    metrics.BinaryAccuracy,
    metrics.BinaryCrossentropy,
    metrics.BinaryIoU,
    metrics.FalseNegatives,
    metrics.FalsePositives,
    metrics.Precision,
    metrics.PrecisionAtRecall,
    metrics.Recall,
    metrics.RecallAtPrecision,
    metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity,
    metrics.TrueNegatives,
    metrics.TruePositives,
)
_ONE_HOT_METRICS = (
    metrics.CategoricalAccuracy,
    metrics.CategoricalCrossentropy,
    metrics.CategoricalHinge,
    metrics.FBetaScore,
    metrics.KLDivergence,
    metrics.OneHotIoU,
    metrics.OneHotMeanIoU,
    metrics.TopKCategoricalAccuracy,
)
_ANSWER_METRICS = (metrics.Accuracy, metrics.IoU)  # These compare the answers themselves.

_CROSSENTROPIES = ("SparseCategoricalCrossentropy", "CategoricalCrossentropy", "BinaryCrossentropy")
_ONE_HOT_LOSSES = (
    losses.BinaryCrossentropy,
    losses.BinaryFocalCrossentropy,
    losses.CategoricalCrossentropy,
    losses.CategoricalFocalCrossentropy,
    losses.CategoricalHinge,
)


@register
class AdaptedMetric(keras.Metric):
    """Gives one of Keras's metrics a task's outputs and labels in the form that it expects."""

    def __init__(self, metric: keras.Metric, kind: OutputKind) -> None:
        super().__init__(metric.dtype, metric.name)
        self.metric, self.kind = metric, kind
        set_direction(self, direction_of(metric))

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_pred = ops.cast(y_pred, "float32")
        if self.kind == "pairs":  # A match that has no score should have a cosine of 1.
            y_true = ops.reshape(ops.where(y_true < 0, 1.0, y_true), (-1, 1))
            y_pred = ops.sum(y_pred[:, 0] * y_pred[:, 1], axis=1, keepdims=True)
        elif self.kind == "labels":
            y_pred = self._for_labels(y_pred)
        else:
            y_true, y_pred = self._for_classes(y_true, y_pred)
        if sample_weight is not None:
            sample_weight = ops.reshape(sample_weight, (-1,))
            if isinstance(self.metric, metrics.IoU) and len(y_true.shape) == 2:
                sample_weight = self._for_iou(sample_weight, y_true)
        self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)

    def _for_iou(self, weights: Tensor, y_true: Tensor) -> Tensor:
        """It counts each place of a vector, unless it first takes the argmax."""
        if not self.metric.sparse_y_true:
            return weights
        return ops.expand_dims(weights, 1) * ops.ones_like(y_true, weights.dtype)

    def _for_labels(self, logits: Tensor) -> Tensor:
        if self._wants_logits():
            return logits
        if isinstance(self.metric, _BINARY_METRICS + _ONE_HOT_METRICS):
            return ops.sigmoid(logits)
        return ops.cast(logits > 0, "float32")

    def _for_classes(self, labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each text or token. Of two classes, the second is the positive one."""
        count = logits.shape[-1]
        labels = ops.reshape(_one_hot(labels, logits), (-1, count))
        logits = ops.reshape(logits, (-1, count))
        if isinstance(self.metric, _ONE_HOT_METRICS):
            return labels, logits if self._wants_logits() else ops.softmax(logits)
        if not isinstance(self.metric, _BINARY_METRICS):
            is_dense = getattr(self.metric, "sparse_y_pred", True) is False
            return ops.argmax(labels, axis=1), logits if is_dense else ops.argmax(logits, axis=1)
        scores = ops.softmax(logits)
        if self._wants_logits():
            scores = ops.log_softmax(logits) - ops.log(ops.maximum(1 - scores, 1e-7))
        config = self.metric.get_config()
        is_by_class = config.get("class_id") is not None or config.get("top_k")
        if count == 2 and not (is_by_class or config.get("multi_label")):
            return labels[:, 1:], scores[:, 1:]
        return labels, scores

    def _wants_logits(self) -> bool:
        """A threshold of 0 makes sense only for them."""
        threshold = getattr(self.metric, "threshold", getattr(self.metric, "thresholds", None))
        is_zero = threshold is not None and not np.any(threshold)
        is_hinge = isinstance(self.metric, metrics.CategoricalHinge)
        return is_zero or is_hinge or bool(self.metric.get_config().get("from_logits"))

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": keras.saving.serialize_keras_object(self.metric), "kind": self.kind}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["metric"]), config["kind"])


def metric_on_logits(given: Any, kind: OutputKind | None) -> Any:
    """The metric, adapted to a task's outputs if it is Keras's own. Others get them as they are."""
    metric = _crossentropy_on_logits(given, metrics)
    if kind is None or not _is_stock(metric):
        return metric
    if isinstance(metric, str) and metric.lower() in ("accuracy", "acc"):
        # Keras picks by the shapes, and would take a text's several labels for one class.
        return metrics.BinaryAccuracy(metric, threshold=0.0) if kind == "labels" else metric
    if not isinstance(metric, keras.Metric):
        name = getattr(metric, "__name__", metric)
        if not isinstance(metric := metrics.get(name), keras.Metric):
            return given
        metric.name = name
    if kind == "pairs" or isinstance(metric, _BINARY_METRICS + _ONE_HOT_METRICS + _ANSWER_METRICS):
        return AdaptedMetric(metric, kind)
    return metric


def loss_on_logits(loss: Any) -> Any:
    """The loss, made to read logits if it is a Keras cross-entropy given by name or function."""
    return _crossentropy_on_logits(loss, losses)


def labels_for(loss: Any, labels: Tensor, logits: Tensor) -> Tensor:
    """One-hot in place of class indices, if it is a Keras loss that needs them so."""
    has_classes = isinstance(loss, _ONE_HOT_LOSSES) and logits.shape[-1] > 1
    return _one_hot(labels, logits) if has_classes else labels


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """Labels that are vectors already stay as they are."""
    if len(labels.shape) == len(logits.shape):
        if labels.shape[-1] != 1:
            return labels
        labels = ops.squeeze(labels, -1)
    return ops.one_hot(ops.cast(labels, "int32"), logits.shape[-1], dtype="float32")


def _is_stock(given: Any) -> bool:
    return isinstance(given, str) or getattr(given, "__module__", "").startswith("keras.")


def _crossentropy_on_logits(given: Any, module: Any) -> Any:
    if isinstance(given, keras.Loss | keras.Metric):
        if given.get_config().get("from_logits") is False and not isinstance(given, metrics.AUC):
            raise ValueError(f"The model returns logits: give `{given.name}` `from_logits=True`.")
        return given
    name = getattr(given, "__name__", str(given)).replace("_", "").lower()
    for kind in _CROSSENTROPIES:
        if _is_stock(given) and name == kind.lower():
            return getattr(module, kind)(from_logits=True)
    return given
