"""Stopping at a loss or a weight that is not a finite number."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import jax_gpu, kernels

_ROWS_TRIED = 4


def check_weights(model: keras.Model, error: type[ValueError] = ValueError) -> None:
    """Raise if a weight is NaN or infinite. A fixed one may hold minus infinity, as masks do."""
    weights = [weight for weight in model.weights if "float" in weight.dtype]
    if jax_gpu.is_in_use() and jax_gpu.are_finite([weight.value for weight in weights]):
        return
    for weight in weights:
        if kernels.has_finite_sum(weight):
            continue
        values = ops.convert_to_numpy(weight)
        if not (np.isfinite(values) if weight.trainable else values < np.inf).all():
            raise error(
                f"The weight {weight.path} is not finite, so the model is of no use. If its "
                "training diverged, train it again with a lower `learning_rate`."
            )


def has_finite_outputs(model: keras.Model, dataset: Any) -> bool:
    """On some rows of the first two batches, which hold the shortest texts and the longest."""
    for index in range(min(len(dataset), 2)):
        ids = keras.tree.map_structure(lambda x: x[:_ROWS_TRIED], dataset[index][0])
        if not np.isfinite(ops.convert_to_numpy(model(ids, training=False))).all():
            return False
    return True


class RequireFinite(keras.callbacks.Callback):
    """Ends `fit` with an error. It goes before any callback that could save the weights."""

    async_safe = True  # So that the next step does not wait for this one's loss.

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self._advice = "Try a lower `learning_rate`."
        if model.compute_dtype == "float16":
            self._advice = "Try a lower `learning_rate`, or bfloat16 or float32 as the `precision`."

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._check(logs, "loss")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check(logs, "loss")
        check_weights(self.model)
        self._check(logs, "val_loss")

    def _check(self, logs: Any, name: str) -> None:
        if not math.isfinite(value := float((logs or {}).get(name, 0))):
            raise ValueError(f"The {name} became {value}, which is not finite. {self._advice}")
