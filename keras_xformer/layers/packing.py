"""Running an encoder on its real tokens alone, laid end to end as one row.

Only attention needs to know which text a token belongs to, so only its heads are padded.
"""

import functools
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
        packed, width = _Packed(is_real), x.shape[-1]
        tokens = packed.join_heads(ops.expand_dims(x, 1), width)  # As if it were one head.
        with intercepted_by(packed):
            outputs = encoder(ops.expand_dims(tokens, 0), training=training)
        return ops.squeeze(packed.split_heads(outputs, 1, width), 1)


def _can_be_packed(layer: keras.Layer) -> bool:
    """A user's layer may mix positions. So may Keras's `Dropout`, which `drop_path` draws by."""
    is_ours = type(layer).__module__.startswith("keras_xformer.")
    return (is_ours or type(layer) in _BY_TOKEN) and layer.activity_regularizer is None


class _Packed(Interceptor):
    def __init__(self, is_real: Tensor) -> None:
        self._mask = merge_masks(is_real)
        self._batch, self._length = ops.shape(is_real)
        self._is_kept = ops.logical_or(is_real, ops.equal(ops.arange(self._length), 0))
        self._places = functools.cache(self._find_places)

    def _find_places(self, count: int) -> tuple[Tensor, Tensor]:
        """With so many heads: where each packed one is among the padded ones, and the reverse."""
        rows, columns = ops.split(kernels.places_of(self._is_kept), 2, axis=1)
        heads = ops.arange(count, dtype="int32")
        padded = ops.reshape((rows * count + heads) * self._length + columns, (-1,))
        is_kept = ops.expand_dims(self._is_kept, 1)  # (batch, 1, length)
        tokens = ops.reshape(ops.cumsum(is_kept, dtype="int32") - 1, (self._batch, 1, self._length))
        packed = ops.where(is_kept, tokens * count + ops.expand_dims(heads, 1), ops.size(padded))
        return padded, ops.reshape(packed, (-1,))

    def self_attention(
        self, layer: Any, inputs: Tensor, mask: Tensor | None, bias: Tensor | None, training: Any
    ) -> Tensor:
        return super().self_attention(layer, inputs, self._mask, bias, training)

    def length(self, inputs: Tensor) -> int | Tensor:
        return self._length

    def split_heads(self, tokens: Tensor, batch: int | Tensor, head_dim: int) -> Tensor:
        """Padding gets zeros."""
        padded, packed = self._places(count := tokens.shape[-1] // head_dim)
        heads = kernels.move_rows(ops.reshape(tokens, (-1, head_dim)), packed, padded)
        return ops.reshape(heads, (self._batch, count, self._length, head_dim))

    def join_heads(self, heads: Tensor, width: int) -> Tensor:
        padded, packed = self._places(count := heads.shape[1])
        tokens = kernels.move_rows(ops.reshape(heads, (-1, width // count)), padded, packed)
        return ops.reshape(tokens, (-1, width))
