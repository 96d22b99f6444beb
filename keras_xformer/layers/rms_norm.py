"""Normalisation by the root mean square."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register


@register
class RMSNorm(keras.layers.Layer):
    """`x / sqrt(mean(x ** 2) + epsilon) * gamma` over the last axis, for a block's `norm`.

    Unlike Keras's `RMSNormalization`, it passes a padding mask on.
    """

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.gamma = self.add_weight((input_shape[-1],), "ones", autocast=False, name="gamma")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float32")  # Squares overflow float16.
        x = x / ops.sqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(x * ops.cast(self.gamma, "float32"), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}
