"""Attention weights as the output of a functional model."""

from typing import Any

import keras

from keras_xformer.backend import Tensor, register
from keras_xformer.layers.base import Configured


@register
class AttentionWeights(Configured, keras.layers.Layer):
    """Its `call` is a layer's `attention_weights`, since a functional model holds only calls."""

    _config_layers = ("layer",)

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False, "trainable": layer.trainable})
        self.layer = layer

    def build(self, inputs_shape: Any, context_shape: Any = None) -> None:
        if not self.layer.built:
            self.layer.build(*(x for x in (inputs_shape, context_shape) if x is not None))

    def call(self, inputs: Tensor, context: Tensor | None = None, **masks: Tensor) -> Any:
        return self.layer.attention_weights(
            inputs, *([] if context is None else [context]), **masks
        )

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """The weights have no axis that a padding mask would fit."""


def is_symbolic(*tensors: Tensor | None) -> bool:
    """Whether a functional model is being put together from them."""
    return any(keras.backend.is_keras_tensor(x) for x in tensors)
