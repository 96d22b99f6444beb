"""Running an encoder on its real tokens alone, laid end to end as one row.

Only attention needs to know which text a token belongs to, so only its heads are padded.
"""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, kernels
from keras_xformer.backend.private import layers_of
from keras_xformer.layers.attention import merge_masks
from keras_xformer.layers.interception import Interceptor, intercepted_by

# Keras's layers that treat each token alike and on its own.
_BY_TOKEN = (keras.layers.Identity, keras.layers.LayerNormalization)


class SkipPadding(Interceptor):
    """For a caller that reads only the outputs of real tokens and of each row's first place."""

    def encode(self, encoder: Any, x: Tensor, is_real: Tensor, training: bool | None) -> Tensor:
        if not all(map(_can_be_packed, layers_of(encoder))):
            return super().encode(encoder, x, is_real, training)
        packed = _Packed(is_real)
        with intercepted_by(packed):
            outputs = encoder(ops.expand_dims(packed.pack(x), 0), training=training)
        return packed.unpack(ops.squeeze(outputs, 0))


def _can_be_packed(layer: keras.Layer) -> bool:
    """A user's layer may mix positions. So may Keras's `Dropout`, which `drop_path` draws by."""
    is_ours = type(layer).__module__.startswith("keras_xformer.")
    return (is_ours or type(layer) in _BY_TOKEN) and layer.activity_regularizer is None


class _Packed(Interceptor):
    def __init__(self, is_real: Tensor) -> None:
        self._mask = merge_masks(is_real)
        self._batch, self._length = ops.shape(is_real)
        is_first = ops.equal(ops.arange(self._length), 0)
        self._places = kernels.places_of(ops.logical_or(is_real, is_first))

    def pack(self, x: Tensor) -> Tensor:
        """`(batch, length, width)` to `(tokens, width)`."""
        return kernels.gather(x, self._places)

    def unpack(self, tokens: Tensor) -> Tensor:
        """The other way, with zeros for padding."""
        return kernels.scatter(tokens, self._places, self._batch, self._length)

    def self_attention(
        self, layer: Any, inputs: Tensor, mask: Tensor | None, bias: Tensor | None, training: Any
    ) -> Tensor:
        return super().self_attention(layer, inputs, self._mask, bias, training)

    def length(self, inputs: Tensor) -> int | Tensor:
        return self._length

    def into_rows(self, tokens: Tensor, batch: int | Tensor) -> tuple[Tensor, int | Tensor]:
        return self.unpack(tokens), self._batch

    def out_of_rows(self, tokens: Tensor) -> Tensor:
        return self.pack(ops.reshape(tokens, (self._batch, self._length, tokens.shape[-1])))
