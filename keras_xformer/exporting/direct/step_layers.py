"""A decoder's layers in onnxruntime's own operators, on `(batch, length, width)` tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import activations
from numpy.typing import NDArray

from keras_xformer.exporting.direct.builder import Builder, Symbol
from keras_xformer.exporting.direct.built_in import heads_of
from keras_xformer.exporting.direct.layers import KeysAndValues, Layers
from keras_xformer.exporting.opsets import ONNXRUNTIME
from keras_xformer.exporting.program import value_of
from keras_xformer.layers.norm_and_dropout import RMSNorm
from keras_xformer.layers.relative_positions import RotaryPositions

# What `GroupQueryAttention` needs the size of a head to be a multiple of.
_HEAD_MULTIPLE, _ROTARY_HEAD_MULTIPLE = 8, 16


class Lengths(NamedTuple):
    """As `GroupQueryAttention` takes them, in int32."""

    last_positions: Symbol  # (batch,): that of each row's last token, cached or new.
    total: Symbol  # Of the longest row.


def cache_sizes(network: Any) -> dict[str, int]:
    """As the manifest gives them. Heads are padded to a size that the attention takes."""
    attentions = [block.self_attention for block in network.decoder.blocks]
    key_heads, _, size = heads_of(attentions[0])
    is_rotary = any(attention.positions is not None for attention in attentions)
    padding = -size % (_ROTARY_HEAD_MULTIPLE if is_rotary else _HEAD_MULTIPLE)
    return {"blocks": len(attentions), "key_heads": key_heads, "head_dim": size + padding}


class StepLayers(Layers):
    """Writes each layer in as few operators as onnxruntime allows: about ten for a block.

    Args:
        g: Where to write.
        network: One that `has_built_in_decoder`.
        max_length: How many positions the rotary tables cover.
    """

    has_matrices = False

    def __init__(self, g: Builder, network: Any, max_length: int) -> None:
        super().__init__(g, network)
        self._max_length = max_length
        self._sums: dict[Symbol, tuple[Symbol, Symbol]] = {}
        self.padded_head_dim = cache_sizes(network)["head_dim"]

    def matmul(self, x: Symbol, kernel: Symbol, bias: Symbol | None = None) -> Symbol:
        y = self.g.MatMul(x, kernel)
        return y if bias is None else y + bias

    def activate(self, activation: Any, x: Symbol) -> Symbol:
        if activation is activations.silu:
            return self.g.QuickGelu(x, alpha=1.0, domain=ONNXRUNTIME)  # x * sigmoid(alpha * x)
        return super().activate(activation, x)

    def add(self, x: Symbol, update: Symbol) -> Symbol:
        """A norm of this sum will compute the sum too, which leaves this operator unused."""
        total = super().add(x, update)
        self._sums[total] = (x, update)
        return total

    def norm(self, layer: Any, x: Symbol) -> Symbol:
        if layer is None or (x not in self._sums and not isinstance(layer, RMSNorm)):
            return super().norm(layer, x)
        g, weights, epsilon = self.g, [self.variable(layer.gamma)], float(layer.epsilon)
        if x not in self._sums:
            return g.SimplifiedLayerNormalization(x, *weights, axis=-1, epsilon=epsilon)
        if isinstance(layer, RMSNorm):
            op_type = "SkipSimplifiedLayerNormalization"
        else:
            op_type = "SkipLayerNormalization"
            weights += [self.variable(layer.beta)] if layer.center else []
        normed, *statistics, total = g.several(
            op_type, 4, *self._sums.pop(x), *weights, epsilon=epsilon, domain=ONNXRUNTIME
        )
        for unused in statistics:
            unused.value.name = ""
        x.value = total.value
        return normed

    def cached_attention(
        self, attention: Any, x: Symbol, past: KeysAndValues, lengths: Lengths
    ) -> tuple[Symbol, KeysAndValues]:
        """The heads' outputs, side by side, and the keys and values with the new ones added."""
        tables = [] if attention.positions is None else self._rotary_tables(attention.positions)
        heads, keys, values = self.g.several(
            "GroupQueryAttention",
            3,
            *self._queries_keys_values(attention, x),
            *past,
            *lengths,
            *tables,
            num_heads=attention.num_heads,
            kv_num_heads=self.key_heads,
            scale=self.head_dim**-0.5,
            local_window_size=attention.sliding_window or -1,
            do_rotary=int(bool(tables)),
            domain=ONNXRUNTIME,
        )
        return heads, (keys, values)

    def attention_output(self, attention: Any, heads: Symbol) -> Symbol:
        """The output projection, which ignores the heads' padding."""
        dense = attention.output_dense
        kernel = self.derived(
            dense.base_kernel,
            "padded",
            (attention.num_heads * self.padded_head_dim, dense.units),
            lambda: np.ascontiguousarray(self._padded(value_of(dense.base_kernel).T).T),
        )
        return self.matmul(heads, kernel, self.variable(dense.bias) if dense.use_bias else None)

    def _queries_keys_values(self, attention: Any, x: Symbol) -> list[Symbol | None]:
        """From one matmul. They stay in one tensor unless they need norms."""
        layers = (attention.query_dense, attention.key_dense, attention.value_dense)
        sizes = [layer.units // self.head_dim * self.padded_head_dim for layer in layers]

        def joined(weights: list[Any]) -> Symbol:
            return self.derived(
                weights[0],
                "merged",
                (*weights[0].shape[:-1], sum(sizes)),
                lambda: self._padded(np.concatenate([*map(value_of, weights)], -1)),
            )

        bias = joined([layer.bias for layer in layers]) if layers[0].use_bias else None
        packed = self.matmul(x, joined([layer.base_kernel for layer in layers]), bias)
        if not attention.has_query_key_norm:
            return [packed, None, None]
        queries, keys, values = self.g.split(packed, sizes, axis=-1)
        return [
            self._head_norm(attention.query_norm, queries, sizes[0]),
            self._head_norm(attention.key_norm, keys, sizes[1]),
            values,
        ]

    def _head_norm(self, layer: RMSNorm, x: Symbol, width: int) -> Symbol:
        """Padding lowers a head's mean square, which `gamma` and `epsilon` make up for."""
        g, size = self.g, self.padded_head_dim
        share = self.head_dim / size
        gamma = self.derived(
            layer.gamma, "padded", (size,), lambda: self._padded(value_of(layer.gamma) * share**0.5)
        )
        heads = g.Reshape(x, [0, 0, width // size, size])
        normed = g.SimplifiedLayerNormalization(heads, gamma, epsilon=layer.epsilon * share)
        return g.Reshape(normed, [0, 0, width])

    def _padded(self, array: NDArray[Any]) -> NDArray[Any]:
        """With zeros after each half of each head, as rotation pairs the halves."""
        size, padded_size = self.head_dim, self.padded_head_dim
        if size == padded_size:
            return array
        channels = np.arange(size)
        places = np.where(channels < size / 2, channels, channels + (padded_size - size) // 2)
        heads = array.reshape(*array.shape[:-1], -1, size)
        padded = np.zeros((*heads.shape[:-1], padded_size), array.dtype)
        padded[..., places] = heads
        return padded.reshape(*array.shape[:-1], -1)

    def _rotary_tables(self, rotary: RotaryPositions) -> list[Symbol]:
        """The cosine and the sine of each pair's angle at each position."""
        shape = (self._max_length, self.padded_head_dim // 2)
        rates = self._padded(rotary.rates(self.head_dim))[shape[1] :]

        def read(function: Callable[..., Any]) -> Any:
            return function(np.outer(np.arange(shape[0]), rates)).astype(np.float32)

        def write() -> list[Symbol]:
            name = f"rotary:{len(self.g.model.graph.initializers)}"
            return [
                self.g.weight(f"{name}/{x.__name__}", shape, functools.partial(read, x))
                for x in (np.cos, np.sin)
            ]

        return self.g.once(("rotary", rotary.base, rotary.slowdown), write)
