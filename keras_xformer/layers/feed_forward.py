"""The position-wise feed-forward sublayer."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor
from keras_xformer.layers.arguments import width_of
from keras_xformer.layers.tokens import flatten_tokens, unflatten_tokens

Activation = Callable[[Tensor], Tensor]


class FeedForward(keras.layers.Layer):
    """`output(activation(intermediate(x)))`, back at the width of `x`."""

    def __init__(
        self, intermediate_dim: int, activation: Activation, use_bias: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.intermediate_dim = intermediate_dim
        self.activation = _gelu if activation is keras.activations.gelu else activation
        self.use_bias = use_bias
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        options = {"use_bias": self.use_bias, "dtype": self.dtype_policy}
        self.intermediate_dense = keras.layers.Dense(
            self.intermediate_dim, name="intermediate", **options
        )
        self.intermediate_dense.build(input_shape)
        self.output_dense = keras.layers.Dense(width_of(input_shape), name="output", **options)
        halved = self.activation is keras.activations.glu
        self.output_dense.build((None, None, self.intermediate_dim // (2 if halved else 1)))

    def call(self, inputs: Tensor) -> Tensor:
        hidden = self.activation(self.intermediate_dense(flatten_tokens(inputs)))
        return unflatten_tokens(self.output_dense(hidden), inputs)


def _gelu(x: Tensor) -> Tensor:
    # On TensorFlow, Keras's exact GELU uses `Erfc`, which ONNX lacks.
    return 0.5 * x * (1.0 + ops.erf(x * 0.5**0.5))
