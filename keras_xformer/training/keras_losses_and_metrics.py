"""Keras's own losses and metrics, on a task's logits and class indices.

Most of them expect probabilities and one-hot labels, and say nothing when they get others.
"""

from typing import Any, Literal, Self

import keras
import numpy as np
from keras import losses, metrics, ops

from keras_xformer.backend import Tensor, register
from keras_xformer.backend.private import direction_of, set_direction
from keras_xformer.tasks.labels import THRESHOLD
from keras_xformer.training.soft_labels import are_vectors

# What a task's `call` returns in training: logits of one class for each token, the same for each
# text, whose label may be soft, logits of labels that each hold or not, pairs of unit vectors, or
# one number for each text.
OutputKind = Literal["classes", "text_classes", "labels", "pairs", "values"]
_ONE_OF_SEVERAL = ("classes", "text_classes")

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
_HINGES = (metrics.CategoricalHinge, metrics.Hinge, metrics.SquaredHinge)
# These would take any probability above 0 for a yes, or only one of exactly 1.
_ON_HARD_LABELS = (*_BINARY_METRICS, *_HINGES, metrics.Accuracy, metrics.FBetaScore, metrics.IoU)
_CORRELATIONS = (metrics.ConcordanceCorrelation, metrics.PearsonCorrelation)

_CROSSENTROPIES = """
    SparseCategoricalCrossentropy CategoricalCrossentropy BinaryCrossentropy
    CategoricalFocalCrossentropy BinaryFocalCrossentropy
""".split()
_PROBABILITY_LOSSES = ("dice", "kl_divergence", "poisson", "tversky")  # These cannot read logits.


@register
class AdaptedMetric(keras.Metric):
    """Gives one of Keras's metrics a task's outputs and labels in the form that it expects."""

    def __init__(self, metric: keras.Metric, kind: OutputKind) -> None:
        super().__init__(metric.dtype, metric.name)
        self.metric, self.kind = metric, kind
        set_direction(self, direction_of(metric))

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_pred = ops.cast(y_pred, "float32")
        if self.kind == "pairs":
            y_true, y_pred = _scores_and_cosines(y_true, y_pred)
        elif self.kind == "labels":
            y_pred = self._for_labels(y_pred)
            if self._wants_hard_labels():
                y_true = ops.cast(ops.cast(y_true, "float32") >= THRESHOLD, "float32")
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
        return ops.cast(logits > 0, "float32") if self._wants_answers() else ops.sigmoid(logits)

    def _for_classes(self, labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each text or token. Of two classes, the second is the positive one."""
        count = logits.shape[-1]
        if are_vectors(labels, logits) and (self._wants_hard_labels() or _is_sparse(self.metric)):
            labels = ops.argmax(labels, axis=-1)
        if _is_sparse(self.metric):
            return labels, logits
        labels = ops.reshape(_one_hot(labels, logits), (-1, count))
        logits = ops.reshape(logits, (-1, count))
        if self._wants_answers():
            is_dense = getattr(self.metric, "sparse_y_pred", True) is False
            return ops.argmax(labels, axis=1), logits if is_dense else ops.argmax(logits, axis=1)
        if not isinstance(self.metric, _BINARY_METRICS):
            return labels, logits if self._wants_logits() else ops.softmax(logits)
        scores = ops.softmax(logits)
        if self._wants_logits():
            scores = ops.log_softmax(logits) - ops.log(ops.maximum(1 - scores, 1e-7))
        config = self.metric.get_config()
        is_by_class = config.get("class_id") is not None or config.get("top_k")
        if count == 2 and not (is_by_class or config.get("multi_label")):
            return labels[:, 1:], scores[:, 1:]
        return labels, scores

    def _wants_hard_labels(self) -> bool:
        is_crossentropy = isinstance(self.metric, metrics.BinaryCrossentropy)
        return isinstance(self.metric, _ON_HARD_LABELS) and not is_crossentropy

    def _wants_answers(self) -> bool:
        """Whether it compares the answers themselves."""
        if isinstance(self.metric, metrics.BinaryIoU | metrics.OneHotIoU | metrics.OneHotMeanIoU):
            return False
        return isinstance(self.metric, metrics.Accuracy | metrics.IoU)

    def _wants_logits(self) -> bool:
        """A threshold of 0 makes sense only for them."""
        threshold = getattr(self.metric, "threshold", getattr(self.metric, "thresholds", None))
        is_zero = threshold is not None and not np.any(threshold)
        is_hinge = isinstance(self.metric, _HINGES)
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
        if kind == "pairs":
            raise ValueError("Pairs have cosines and no classes. Use a metric such as 'mae'.")
        # Keras picks by the first batch's shapes. It would take a text's several labels for one
        # class, and could not go from soft labels to indices.
        if kind == "labels":
            return AdaptedMetric(metrics.BinaryAccuracy(metric, threshold=0.0), kind)
        if kind == "text_classes":
            return AdaptedMetric(metrics.SparseCategoricalAccuracy(metric), kind)
        return metric
    if isinstance(metric, keras.Loss):
        if kind not in _ONE_OF_SEVERAL or metric.name.startswith("sparse"):
            return metric
        raise ValueError(f"`{metric.name}` is a loss. As a metric, use one from `keras.metrics`.")
    if not isinstance(metric, keras.Metric):
        name = getattr(metric, "__name__", metric)
        if not isinstance(metric := metrics.get(name), keras.Metric):
            return given
        metric.name = name
    if kind in ("pairs", "values") and isinstance(metric, _CORRELATIONS):
        raise ValueError(
            f"Keras's `{type(metric).__name__}` correlates the numbers within each example, and "
            "here there is only one. `score` and `TaskScores` give the correlation over all."
        )
    reads_as_given = kind == "values" or (_is_sparse(metric) and kind != "text_classes")
    return metric if reads_as_given else AdaptedMetric(metric, kind)


def loss_on_logits(loss: Any) -> Any:
    """The loss, made to read logits if it is a Keras cross-entropy given by name or function."""
    return _crossentropy_on_logits(loss, losses)


def inputs_for(
    loss: Any, kind: OutputKind | None, labels: Tensor, outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """The labels and outputs in the form that a loss expects, if it is Keras's own."""
    if kind in (None, "values") or not _is_stock(loss):
        return labels, outputs
    if kind == "pairs":
        return _scores_and_cosines(labels, outputs) if len(labels.shape) < 3 else (labels, outputs)
    function = losses.get(loss)
    name = getattr(getattr(function, "fn", function), "__name__", "")
    if kind in _ONE_OF_SEVERAL and not name.startswith("sparse"):
        labels = _one_hot(labels, outputs)
    elif kind == "text_classes" and are_vectors(labels, outputs):
        raise ValueError(
            f"The loss {name} reads class indices, but the labels are probabilities. Compile with "
            "the default loss, or with 'categorical_crossentropy'."
        )
    if name in _PROBABILITY_LOSSES:
        outputs = ops.softmax(outputs) if kind in _ONE_OF_SEVERAL else ops.sigmoid(outputs)
    return labels, outputs


def _scores_and_cosines(scores: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """`(batch, 1)` each. A match that has no score should have a cosine of 1."""
    scores = ops.reshape(ops.where(scores < 0, 1.0, scores), (-1, 1))
    return scores, ops.sum(vectors[:, 0] * vectors[:, 1], axis=1, keepdims=True)


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """Labels that are vectors already stay as they are."""
    if are_vectors(labels, logits):
        return labels
    if len(labels.shape) == len(logits.shape):
        labels = ops.squeeze(labels, -1)
    return ops.one_hot(ops.cast(labels, "int32"), logits.shape[-1], dtype="float32")


def _is_sparse(metric: keras.Metric) -> bool:
    """Whether it reads indices and logits."""
    return type(metric).__name__.startswith("Sparse")


def _is_stock(given: Any) -> bool:
    if type(given) is metrics.MeanMetricWrapper:  # Of the caller's own function.
        return False
    return isinstance(given, str) or getattr(given, "__module__", "").startswith("keras.")


def _crossentropy_on_logits(given: Any, module: Any) -> Any:
    if isinstance(given, keras.Loss | keras.Metric):
        if given.get_config().get("from_logits") is False and not isinstance(given, metrics.AUC):
            raise ValueError(f"The model returns logits: give `{given.name}` `from_logits=True`.")
        return given
    name = getattr(given, "__name__", str(given)).replace("_", "").lower()
    for kind in _CROSSENTROPIES:
        if _is_stock(given) and name == kind.lower():
            # The focal ones are losses only, which Keras also takes as metrics.
            return getattr(module, kind, getattr(losses, kind))(from_logits=True)
    return given
