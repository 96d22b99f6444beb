"""A block whose sublayers each end in a learned scale (Touvron et al., 2021, "LayerScale")."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.blocks import EncoderBlock


@register
class LayerScaleBlock(EncoderBlock):
    """An `EncoderBlock` that multiplies each channel of a sublayer's output, as in DINOv2."""

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        shape = (input_shape[-1],)
        self.attention_scale = self.add_weight(shape, "ones", name="attention_gamma")
        self.feed_forward_scale = self.add_weight(shape, "ones", name="feed_forward_gamma")

    def scale_of(self, norm: keras.Layer) -> keras.Variable:
        """That of the sublayer which has this norm."""
        return self.feed_forward_scale if norm is self.feed_forward_norm else self.attention_scale

    def _residual(
        self, x: Tensor, sublayer: Callable[..., Tensor], norm: keras.Layer, training: bool | None
    ) -> Tensor:
        def scaled(x: Tensor, **options: Any) -> Tensor:
            return sublayer(x, **options) * ops.cast(self.scale_of(norm), self.compute_dtype)

        return super()._residual(x, scaled, norm, training)
