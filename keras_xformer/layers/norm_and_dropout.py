"""Norms and dropout. In training, Keras's own take a shorter way where the backend has one."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, kernels, register
from keras_xformer.layers.base import SequenceLayer


class LayerNorm(keras.layers.LayerNormalization):
    """Over the last axis."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (kernels.takes_shortcuts(training) and self.compute_dtype != "float64"):
            return super().call(inputs)
        beta = self.beta if self.center else ops.zeros(self.gamma.shape)
        outputs = kernels.layer_norm(inputs, self.gamma, beta, self.epsilon)
        return ops.cast(outputs, self.compute_dtype)


@register
class RMSNorm(SequenceLayer):
    """`x / sqrt(mean(x ** 2) + epsilon) * gamma` over the last axis, for a block's `norm`.

    Unlike Keras's `RMSNormalization`, it passes a padding mask on.
    """

    _config_values = ("epsilon",)

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, input_shape: Shape) -> None:
        self.gamma = self.add_weight((input_shape[-1],), "ones", autocast=False, name="gamma")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float32")  # Squares overflow float16.
        x = x / ops.sqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(x * ops.cast(self.gamma, "float32"), self.compute_dtype)


@register
class SandwichNorm(RMSNorm):
    """Two `RMSNorm`s for each sublayer of a pre-norm block, as in Gemma.

    As the block's `norm`, it gives `x + norm.after(sublayer(norm(x)))`.
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.after = RMSNorm(self.epsilon, dtype=self.dtype_policy, name="after")
        self.after.build(input_shape)


def copy_of(norm: keras.Layer, owner: keras.Layer, name: str) -> keras.Layer:
    """A new norm with the same settings, in its owner's precision."""
    kind, config = type(norm), norm.get_config() | {"dtype": owner.dtype_policy, "name": name}
    is_usual = config.get("axis") in (-1, [-1]) and config.get("scale")
    if kind is keras.layers.LayerNormalization and is_usual and not config.get("rms_scaling"):
        kind = LayerNorm
    return kind.from_config(config)


class Dropout(keras.layers.Dropout):
    """Of single numbers."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if training and 0 < self.rate < 1 and kernels.has_dropout():
            return kernels.dropout(inputs, self.rate, self.seed_generator)
        return super().call(inputs, training)
