"""A classifier's loss, for labels that are class indices or rows of probabilities."""

from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.training.losses import ClassCrossentropy


@register
class LabelCrossentropy(ClassCrossentropy):
    """The mean cross-entropy of `(batch, classes)` logits.

    Only indices are smoothed. Probabilities already say how sure the model is to be.
    """

    # A stopped run records its loss by this name, and on indices the two losses are one.
    __name__ = "ClassCrossentropy"

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if not are_vectors(y_true, y_pred):
            return super().call(y_true, y_pred)
        return -ops.sum(y_true * ops.log_softmax(y_pred), axis=-1)


def are_vectors(labels: Tensor, logits: Tensor) -> bool:
    """Whether the labels have a number for each class, and are not indices."""
    return len(labels.shape) == len(logits.shape) and labels.shape[-1] != 1
