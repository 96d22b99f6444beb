"""An `Encoder` as ONNX operators, which can skip the padding.

The matmuls see the tokens of all texts as the rows of one matrix. Only attention sees the batch.
"""

import functools
from typing import Any

import numpy as np

from keras_xformer.exporting.direct.builder import FLOAT, Symbol
from keras_xformer.exporting.direct.built_in import heads_of
from keras_xformer.exporting.direct.layers import Layers
from keras_xformer.layers.relative_positions import RelativePositionBias


class EncoderWriter:
    """Writes the encoder of a network that `has_built_in_encoder`, for one batch.

    Args:
        layers: For that stack.
        is_real: `(batch, length)`, false at padding.
        skips_padding: If so, padding is not computed, and gets the vector of the token before it.
    """

    def __init__(self, layers: Layers, is_real: Symbol, skips_padding: bool) -> None:
        g = layers.g
        self._layers, self._is_real, self._skips_padding = layers, is_real, skips_padding
        self._length = g.size(is_real, 1)
        columns = g.count_to(self._length)
        self._ahead = columns - g.Unsqueeze(columns, [1])  # Of each key from each query.
        if skips_padding:
            # Each text keeps its first place, which a pooling may read even if the text is blank.
            is_kept = g.reshape(g.Or(is_real, columns < 1), -1)
            self._places = g.reshape(g.NonZero(is_kept), -1)  # Of each token, in the flat batch.
            tokens = g.CumSum(g.integers(is_kept), 0) - 1
        else:
            self._places = tokens = g.count_to(g.Size(is_real))
        self._tokens = g.Reshape(tokens, g.Shape(is_real), allowzero=1)  # At each place.
        self._texts = self._places // self._length
        self._positions = self._places - self._texts * self._length

    def encode(self, x: Symbol) -> Symbol:
        """`Encoder.call`, from and to `(batch * length, width)`."""
        g, layers = self._layers.g, self._layers
        if self._skips_padding:
            x = g.Gather(x, self._places)
        for block in layers.blocks:
            attention = functools.partial(self._self_attention, block.self_attention)
            x = layers.residual(block, block.self_attention_norm, x, attention)
            x = layers.feed_forward(block, x)
        x = layers.norm(layers.stack.output_norm, x)
        return g.Gather(x, g.reshape(self._tokens, -1)) if self._skips_padding else x

    def _self_attention(self, attention: Any, x: Symbol) -> Symbol:
        g, layers, window = self._layers.g, self._layers, attention.sliding_window
        key_heads, group, size = heads_of(attention)
        *into_heads, into_tokens = g.once(
            (self, "lookups", key_heads, group), lambda: self._lookups(key_heads, group)
        )
        bias, attends = g.once((self, "masks", window), lambda: self._masks(window))
        if isinstance(layer := attention.positions, RelativePositionBias):
            bias = g.once(
                (self, "bias", window, id(layer), group),
                lambda: bias + layers.position_bias(attention, self._ahead),
            )
        vectors = g.reshape(layers.project(attention, x, self._positions), -1, size)
        queries, keys, values = (g.Gather(vectors, rows) for rows in into_heads)
        heads = g.reshape(layers.attend(queries, keys, values, bias), -1, size)
        joined = g.reshape(g.Gather(heads, into_tokens), -1, attention.query_dense.units)
        return layers.dense(attention.output_dense, joined * attends)

    def _lookups(self, key_heads: int, group: int) -> list[Symbol]:
        """Indices by which one copy both moves a head's vectors and adds or drops the padding.

        The first three are for the queries, keys and values, `(batch, key_heads, group or 1,
        length)`. The last is for the way back, `(tokens, heads)`.
        """
        g, heads = self._layers.g, key_heads * group
        in_token = np.arange(key_heads * (group + 2)).reshape(key_heads, group + 2, 1)
        firsts = g.Unsqueeze(self._tokens * in_token.size, [1, 2])
        first_heads = g.Unsqueeze(self._texts * self._length * heads + self._positions, [1])
        return [
            *(firsts + part for part in np.split(in_token, [group, group + 1], axis=1)),
            first_heads + self._length * np.arange(heads),
        ]

    def _masks(self, window: int | None) -> tuple[Symbol, Symbol]:
        """The bias that hides keys, and `(tokens, 1)`, which is 0 where it hides them all."""
        g = self._layers.g
        is_seen, queries = g.Unsqueeze(self._is_real, [1, 2, 3]), self._texts
        if window:
            is_seen, queries = is_seen & (g.Abs(self._ahead) < window), self._places
        sees_any = g.reshape(g.ReduceMax(g.Cast(is_seen, to=FLOAT), [4]), -1, 1)
        return self._layers.hiding(g.Not(is_seen)), g.Gather(sees_any, queries)
