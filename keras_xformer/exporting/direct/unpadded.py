"""An `Encoder` as ONNX operators, for rows of one known length, such as an image's patches."""

import functools
from typing import Any

import numpy as np

from keras_xformer.exporting.direct.builder import Symbol
from keras_xformer.exporting.direct.built_in import LONG_SOURCE
from keras_xformer.exporting.direct.layers import Layers


def encode_unpadded(layers: Layers, x: Symbol, length: int, first_only: bool) -> Symbol:
    """`Encoder.call`, from and to `(batch * length, width)`, for attentions with no options.

    With `first_only` it gives each row's first vector alone. The last block then needs the other
    tokens only for their keys and values.

    Long rows go through one at a time, and so do their heads. At 1,500 tokens the weights of one
    head fit a processor's cache, where those of a batch would take gigabytes.
    """
    encode = functools.partial(_encode, layers, length, first_only)
    if length < LONG_SOURCE:
        return encode(x)
    g, width = layers.g, layers.blocks[0].self_attention.output_dense.units
    return g.reshape(g.each(encode, g.reshape(x, -1, length, width), ranks=[2]), -1, width)


def _encode(layers: Layers, length: int, first_only: bool, x: Symbol) -> Symbol:
    g = layers.g

    def attend(queries: Symbol, keys: Symbol, values: Symbol) -> Symbol:
        if length < LONG_SOURCE:
            return layers.attend_to_all(queries, g.Transpose(keys, perm=[0, 1, 3, 2]), values)

        def head(queries: Symbol, keys: Symbol, values: Symbol) -> Symbol:
            return layers.attend_to_all(queries, g.Transpose(keys, perm=[1, 0]), values)

        of_one_row = (g.Squeeze(x, [0]) for x in (queries, keys, values))
        return g.Unsqueeze(g.each(head, *of_one_row, ranks=[2, 2, 2]), [0])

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
        joined = g.Transpose(attend(queries, keys, values), perm=[0, 2, 1, 3])
        return layers.dense(attention.output_dense, g.reshape(joined, -1, heads * size))

    for place, block in enumerate(layers.blocks, 1):
        norm, source = block.self_attention_norm, x
        if is_cut := first_only and place == len(layers.blocks):
            x, source = firsts(x), layers.norm(norm, x) if block.normalize_first else x
        attention = functools.partial(self_attention, block.self_attention, source, is_cut)
        x = layers.feed_forward(block, layers.residual(block, norm, x, attention))
    return layers.norm(layers.stack.output_norm, x)
