"""An `Encoder` as ONNX operators, for rows of one known length, such as an image's patches."""

import functools
from typing import Any

import numpy as np

from keras_xformer.exporting.direct.builder import Symbol
from keras_xformer.exporting.direct.layers import Layers


def encode_unpadded(layers: Layers, x: Symbol, length: int, first_only: bool) -> Symbol:
    """`Encoder.call`, from and to `(batch * length, width)`, for attentions with no options.

    With `first_only` it gives each row's first vector alone. The last block then needs the other
    tokens only for their keys and values.
    """
    g = layers.g

    def firsts(x: Symbol) -> Symbol:
        return g.Slice(x, [0], g.size(x, 0), [0], [length])

    def self_attention(attention: Any, source: Symbol, is_cut: bool, x: Symbol) -> Symbol:
        heads, size = attention.num_heads, attention.query_dense.units // attention.num_heads
        scale = np.float32(size**-0.5)

        def split(tokens: Symbol, count: int, order: list[int]) -> Symbol:
            return g.Transpose(g.reshape(tokens, -1, count, heads, size), perm=order)

        context = source if is_cut else x
        queries = layers.merged([attention.query_dense], x, lambda weight: weight * scale)
        queries = split(queries, 1 if is_cut else length, [0, 2, 1, 3])
        keys = split(layers.dense(attention.key_dense, context), length, [0, 2, 1, 3])
        values = split(layers.dense(attention.value_dense, context), length, [0, 2, 1, 3])
        weights = g.Softmax(g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 3, 2])))
        joined = g.Transpose(g.MatMul(weights, values), perm=[0, 2, 1, 3])
        return layers.dense(attention.output_dense, g.reshape(joined, -1, heads * size))

    for place, block in enumerate(layers.blocks, 1):
        norm, source = block.self_attention_norm, x
        if is_cut := first_only and place == len(layers.blocks):
            x, source = firsts(x), layers.norm(norm, x) if block.normalize_first else x
        attention = functools.partial(self_attention, block.self_attention, source, is_cut)
        x = layers.feed_forward(block, layers.residual(block, norm, x, attention))
    return layers.norm(layers.stack.output_norm, x)
