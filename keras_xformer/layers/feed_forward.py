"""The position-wise feed-forward sublayers."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, kernels, register
from keras_xformer.layers.base import (
    DENSE_ARGUMENTS,
    Initializer,
    Regularizer,
    SequenceLayer,
    check_sizes,
    width_of,
)
from keras_xformer.layers.projection import Projection, flatten_tokens, unflatten_tokens

Activation = Callable[[Tensor], Tensor]


class FeedForward(SequenceLayer):
    """`output(activation(intermediate(x)))`, back at the width of `x`."""

    _config_values = ("intermediate_dim", "activation", "use_bias", *DENSE_ARGUMENTS)

    def __init__(
        self,
        intermediate_dim: int,
        activation: str | Activation,
        use_bias: bool,
        *,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(intermediate_dim=intermediate_dim)
        self.intermediate_dim = intermediate_dim
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel_regularizer, self.bias_regularizer = kernel_regularizer, bias_regularizer

    def build(self, input_shape: Shape) -> None:
        width, inner = width_of(input_shape), self.intermediate_dim
        self.intermediate_dense = Projection.between(width, inner, self, "intermediate")
        if self.activation is keras.activations.glu:
            inner //= 2  # One half gates the other.
        self.output_dense = Projection.between(inner, width, self, "output")

    def call(self, inputs: Tensor) -> Tensor:
        return unflatten_tokens(self.output_dense(self._hidden(flatten_tokens(inputs))), inputs)

    def _hidden(self, tokens: Tensor) -> Tensor:
        return self._activate(self.intermediate_dense(tokens))

    def _activate(self, x: Tensor) -> Tensor:
        return exact_gelu(x) if self.activation is keras.activations.gelu else self.activation(x)


@register
class GatedFeedForward(FeedForward):
    """`output(activation(gate(x)) * intermediate(x))`, for a block's `feed_forward`.

    Args:
        intermediate_dim: The inner width.
        activation: A Keras activation, or its name. `"silu"` makes it SwiGLU.
        use_bias: Whether the three projections have biases.
        **kwargs: Keras's own, and the initializers and regularizers of `EncoderBlock`.
    """

    def __init__(
        self,
        intermediate_dim: int,
        activation: str | Activation = "silu",
        *,
        use_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(intermediate_dim, activation, use_bias, **kwargs)

    def build(self, input_shape: Shape) -> None:
        width = width_of(input_shape)
        self.gate_dense = Projection.between(width, self.intermediate_dim, self, "gate")
        super().build(input_shape)

    def _hidden(self, tokens: Tensor) -> Tensor:
        return self._activate(self.gate_dense(tokens)) * self.intermediate_dense(tokens)


@register
def approximate_gelu(x: Tensor) -> Tensor:
    """GELU in the tanh form that GPT-2 and Flan-T5 were trained with."""
    return ops.gelu(x, approximate=True)


@register
def exact_gelu(x: Tensor) -> Tensor:
    """On TensorFlow, Keras's own uses `Erfc`, which ONNX lacks."""
    if kernels.is_learning():
        return kernels.gelu(x)
    return 0.5 * x * (1.0 + ops.erf(x * 0.5**0.5))
