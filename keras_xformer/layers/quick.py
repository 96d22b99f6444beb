"""Keras's norm and dropout, which in training take a shorter way where the backend has one."""

import keras
from keras import ops

from keras_xformer.backend import Tensor, kernels


class LayerNorm(keras.layers.LayerNormalization):
    """Over the last axis."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (training and kernels.is_unfused() and self.compute_dtype != "float64"):
            return super().call(inputs)
        beta = self.beta if self.center else ops.zeros(self.gamma.shape)
        outputs = kernels.layer_norm(inputs, self.gamma, beta, self.epsilon)
        return ops.cast(outputs, self.compute_dtype)


class Dropout(keras.layers.Dropout):
    """Of single numbers."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if training and self.rate and kernels.is_unfused():
            return kernels.dropout(inputs, self.rate, self.seed_generator)
        return super().call(inputs, training)
