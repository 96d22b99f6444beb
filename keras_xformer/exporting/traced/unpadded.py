"""An encoder that spends no matmul on padding, for an ONNX file that never shows padding's vectors.

Between the attentions, the real tokens of all texts are one long row.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.layers.attention import attend, merge_masks
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens
from keras_xformer.networks.stacks import Encoder


@contextlib.contextmanager
def skipping_padding(network: Any) -> Iterator[None]:
    """Inside, the encoder skips padding. The network must pass `has_built_in_encoder`."""
    vars(network.encoder)["_through"] = functools.partial(_encode, network.encoder)
    try:
        yield
    finally:
        del vars(network.encoder)["_through"]


class _RealTokens:
    """Moves between a matrix with a row for each place of a batch, and one without its padding."""

    def __init__(self, mask: Tensor) -> None:
        # Each text keeps its first place, which a pooling may read even if the text is blank.
        is_first = ops.equal(ops.arange(ops.shape(mask)[1], dtype="int32"), 0)
        is_kept = ops.reshape(ops.logical_or(mask, is_first), (-1,))
        self._places = ops.cast(ops.nonzero(is_kept)[0], "int32")
        self._rows = ops.cumsum(ops.cast(is_kept, "int32"), axis=0) - 1

    def unpad(self, tokens: Tensor) -> Tensor:
        return ops.take(tokens, self._places, axis=0)

    def pad(self, tokens: Tensor) -> Tensor:
        """Padding gets the vector of the token before it."""
        return ops.take(tokens, self._rows, axis=0)


def _encode(encoder: Encoder, inputs: Tensor, *, inputs_mask: Tensor, **_: Any) -> Tensor:
    """`Encoder.call` at the real tokens."""
    real = _RealTokens(inputs_mask)
    x = ops.reshape(real.unpad(flatten_tokens(inputs)), (1, -1, inputs.shape[-1]))
    for block in encoder.blocks:
        attention = functools.partial(_self_attention, block.self_attention, real, inputs_mask)
        x = block._residual(x, attention, block.self_attention_norm, False)
        x = block._residual(x, block.feed_forward, block.feed_forward_norm, False)
    return unflatten_tokens(real.pad(flatten_tokens(encoder._finish(x))), inputs)


def _self_attention(
    layer: MultiHeadSelfAttention, real: _RealTokens, mask: Tensor, x: Tensor, training: bool
) -> Tensor:
    """`MultiHeadSelfAttention.run`, with the padding put back for `attend` alone."""
    batch, length = ops.shape(mask)
    queries, keys, values = (
        layer._split_heads(real.pad(dense(flatten_tokens(x))), batch)
        for dense in (layer.query_dense, layer.key_dense, layer.value_dense)
    )
    if layer.has_query_key_norm:
        queries, keys = layer.query_norm(queries), layer.key_norm(keys)
    bias = None
    if layer.positions is not None:
        queries, keys = layer.positions.rotate(queries, 0), layer.positions.rotate(keys, 0)
        bias = layer.positions.bias(length, length, 0)
    allowed = merge_masks(mask, pairs=layer.position_mask(length, length, 0))
    heads, _ = attend(queries, keys, values, allowed, lambda weights: weights, bias)
    joined = ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (-1, layer.query_dense.units))
    return unflatten_tokens(layer.output_dense(real.unpad(joined)), x)
