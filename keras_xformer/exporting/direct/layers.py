"""The built-in layers as ONNX operators, on a matrix with a row for each token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
from keras import activations
from numpy.typing import NDArray

from keras_xformer.backend import IMPOSSIBLE
from keras_xformer.exporting.direct.builder import FLOAT, Builder, Symbol
from keras_xformer.exporting.direct.built_in import entry_of, heads_of
from keras_xformer.exporting.opsets import BLOCKS_OPSET, GELU_OPSET, use_opset
from keras_xformer.exporting.program import value_of
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.layer_scale import LayerScaleBlock
from keras_xformer.layers.norm_and_dropout import RMSNorm, SandwichNorm
from keras_xformer.layers.positional_encoding import QUARTER_TURN, split_turns
from keras_xformer.layers.projection import Projection
from keras_xformer.layers.relative_positions import RotaryPositions

KeysAndValues = tuple[Symbol, Symbol]


class Layers:
    """Writes the layers of a built-in network, with a method for each class of layer.

    Args:
        g: Where to write.
        network: Its weights are read only when the file is written.
        stored: The initializers that the graph already has, by their weight's `id`.
        opset: The newest that may be used.
        stack: The network's `Encoder` or `Decoder`. By default, its decoder.
    """

    has_matrices = True  # Or else its tensors keep their batch axis.

    def __init__(
        self,
        g: Builder,
        network: Any,
        stored: Mapping[int, ir.Value] | None = None,
        opset: int = BLOCKS_OPSET,
        stack: Any = None,
    ) -> None:
        self.g, self.network, self._stored, self._opset = g, network, stored or {}, opset
        self.stack = network.decoder if stack is None else stack
        self.blocks: list[Any] = list(self.stack.blocks)
        self.key_heads, self.group, self.head_dim = heads_of(self.blocks[0].self_attention)
        # Paths alone may repeat.
        self._names = {id(x): f"{x.path}:{i}" for i, x in enumerate(network.weights)}

    def name_of(self, weight: keras.Variable) -> str:
        """That of its initializer."""
        if id(weight) in self._stored:
            return str(self._stored[id(weight)].name)
        return self._names[id(weight)]

    def variable(self, weight: keras.Variable) -> Symbol:
        """A weight as it is."""
        value = self._stored.get(id(weight))
        if value is None:
            return self.g.weight(self.name_of(weight), weight.shape, lambda: value_of(weight))
        if not value.is_initializer():
            self.g.model.graph.register_initializer(value)
        return self.g.symbol(value)

    def derived(
        self, like: keras.Variable, suffix: str, shape: Sequence[int], read: Callable[[], Any]
    ) -> Symbol:
        """A weight that is made from this one, and perhaps from others."""
        return self.g.weight(f"{self.name_of(like)}/{suffix}", shape, read)

    def embed(self, ids: Symbol, positions: Symbol) -> Symbol:
        """`StackInput.run` on the embeddings of a decoder's tokens."""
        g, entry = self.g, entry_of(self.network)
        x = g.Gather(self.variable(self.network.embedding.embeddings), ids)
        if entry.scale != 1:
            x = x * float(entry.scale)
        if (encoding := entry.positions) is not None:
            if encoding.input_scale != 1:
                x = x * encoding.input_scale
            if encoding.kind == "learned":
                x = x + g.Gather(self.variable(encoding.table), positions)
            else:
                x = x + self._sines(
                    positions, *encoding.rates_and_phases(self.network.embedding.output_dim)
                )
        return self.norm(entry.norm, x)

    def _sines(self, positions: Symbol, rates: Any, phases: Any) -> Symbol:
        """As `sines`, with the axes of `rates` after that of the positions."""
        g, (coarse, fine) = self.g, split_turns(rates)
        column = g.reshape(g.Cast(positions, to=FLOAT), -1, *[1] * rates.ndim)
        whole = column * coarse
        return g.Sin((whole - g.Floor(whole) + column * fine + phases) * (2 * np.pi))

    def norm(self, layer: Any, x: Symbol) -> Symbol:
        """None leaves `x` as it is."""
        if layer is None or type(layer) is keras.layers.Identity:
            return x
        g, gamma = self.g, self.variable(layer.gamma)
        if isinstance(layer, RMSNorm):  # In the form that runtimes fuse.
            mean_square = g.ReduceMean(g.Pow(x, 2.0), [-1])
            return x / g.Sqrt(mean_square + float(layer.epsilon)) * gamma
        beta = [self.variable(layer.beta)] if layer.center else []
        return g.LayerNormalization(x, gamma, *beta, axis=-1, epsilon=float(layer.epsilon))

    def residual(
        self, block: Any, norm: Any, x: Symbol, sublayer: Callable[[Symbol], Symbol]
    ) -> Symbol:
        """As in `BlockBase._residual`."""
        if isinstance(block, LayerScaleBlock):
            unscaled, scale = sublayer, self.variable(block.scale_of(norm))

            def sublayer(x: Symbol) -> Symbol:
                return unscaled(x) * scale

        if isinstance(norm, SandwichNorm):
            return self.add(x, self.norm(norm.after, sublayer(self.norm(norm, x))))
        if block.normalize_first:
            return self.add(x, sublayer(self.norm(norm, x)))
        return self.norm(norm, self.add(x, sublayer(x)))

    def add(self, x: Symbol, update: Symbol) -> Symbol:
        """The sum of a residual connection."""
        return x + update

    def matmul(self, x: Symbol, kernel: Symbol, bias: Symbol | None = None) -> Symbol:
        """`x @ kernel + bias`."""
        return self.g.MatMul(x, kernel) if bias is None else self.g.Gemm(x, kernel, bias)

    def dense(self, layer: Projection, x: Symbol) -> Symbol:
        """One projection."""
        bias = self.variable(layer.bias) if layer.use_bias else None
        return self.matmul(x, self.variable(layer.base_kernel), bias)

    def merged(self, layers: Sequence[Projection], x: Symbol, join: Callable[..., Any]) -> Symbol:
        """Several projections of `x` as one matmul. `join` lays their columns side by side."""
        first, units = layers[0], sum(layer.units for layer in layers)

        def joined(weights: list[keras.Variable]) -> Symbol:
            shape = (*weights[0].shape[:-1], units)
            return self.derived(
                weights[0], "merged", shape, lambda: join(*map(value_of, weights)).reshape(shape)
            )

        bias = joined([layer.bias for layer in layers]) if first.use_bias else None
        return self.matmul(x, joined([layer.base_kernel for layer in layers]), bias)

    def feed_forward(self, block: Any, x: Symbol) -> Symbol:
        """That sublayer, with its residual connection."""
        layer = block.feed_forward

        def sublayer(x: Symbol) -> Symbol:
            if not isinstance(layer, GatedFeedForward):
                hidden = self._activated(layer.intermediate_dense, layer.activation, x)
                return self.dense(layer.output_dense, hidden)
            both = self.merged(
                [layer.gate_dense, layer.intermediate_dense], x, lambda *x: np.concatenate(x, -1)
            )
            gate, linear = self.g.split(both, [layer.intermediate_dim] * 2, axis=-1)
            return self.dense(layer.output_dense, self.activate(layer.activation, gate) * linear)

        return self.residual(block, block.feed_forward_norm, x, sublayer)

    def _activated(self, layer: Projection, activation: Any, x: Symbol) -> Symbol:
        """onnxruntime adds the bias within a GELU's own pass, unless the matmul has taken it."""
        if not layer.use_bias or activation is not activations.gelu or not self.has_matrices:
            return self.activate(activation, self.dense(layer, x))
        apart = self.g.reshape(self.matmul(x, self.variable(layer.base_kernel)), -1, layer.units)
        return self.activate(activation, apart + self.variable(layer.bias))

    def activate(self, activation: Any, x: Symbol) -> Symbol:
        """One of the activations that `built_in.py` accepts."""
        g, is_exact = self.g, activation is activations.gelu
        if activation is activations.relu:
            return g.Relu(x)
        if activation is activations.silu:
            return x * g.Sigmoid(x)
        if self._opset >= GELU_OPSET:
            use_opset(g.model, GELU_OPSET)
            return g.Gelu(x, approximate="none" if is_exact else "tanh")
        if is_exact:
            return x * 0.5 * (g.Erf(x * 0.5**0.5) + 1.0)
        return x * 0.5 * (g.Tanh((x + g.Pow(x, 3.0) * 0.044715) * (2 / np.pi) ** 0.5) + 1.0)

    def _qkv(self, attention: Any, x: Symbol) -> Symbol:
        """For each token and key head: its scaled queries, then a key and a value."""
        g, (heads, group, size) = self.g, heads_of(attention)
        scale = np.float32(size**-0.5)

        def by_key_head(queries: Any, keys: Any, values: Any) -> Any:
            parts = (queries if attention.has_query_key_norm else queries * scale, keys, values)
            return np.concatenate([x.reshape(*x.shape[:-1], heads, -1) for x in parts], -1)

        layers = (attention.query_dense, attention.key_dense, attention.value_dense)
        merged = self.merged(layers, x, by_key_head)
        if not attention.has_query_key_norm:
            return merged
        query, key, values = g.split(g.reshape(merged, -1, group + 2, size), [group, 1, 1], axis=1)
        query, key = self.norm(attention.query_norm, query), self.norm(attention.key_norm, key)
        return g.Concat(query * scale, key, values, axis=1)

    def project(self, attention: Any, x: Symbol, positions: Symbol) -> Symbol:
        """`(tokens, key_heads, group + 2, head_dim)`: scaled queries, then a key and a value."""
        g, (heads, group, size) = self.g, heads_of(attention)
        projected = g.reshape(self._qkv(attention, x), -1, heads, group + 2, size)
        if not isinstance(rotary := attention.positions, RotaryPositions):
            return projected

        def turns() -> list[Symbol]:
            rates = np.outer([1] * (group + 1) + [0], rotary.rates(size))[None]  # Values stay.
            return [self._sines(positions, rates, phase) for phase in (QUARTER_TURN, 0.0)]

        cos, sin = g.once(("turns", positions, group, size, rotary.base, rotary.slowdown), turns)
        swapped = g.Gather(g.reshape(projected, -1, 2, size // 2), [1, 0], axis=1)
        return projected * cos + g.reshape(swapped, -1, heads, group + 2, size) * sin

    def position_bias(self, attention: Any, ahead: Symbol) -> Symbol:
        """A `RelativePositionBias`, `(key_heads, group, *ahead.shape)`, for keys so far ahead."""
        g, layer = self.g, attention.positions
        buckets, reach = layer.buckets(), layer.max_distance
        shape = (*heads_of(attention)[:2], len(buckets))

        def by_offset() -> NDArray[Any]:
            return np.ascontiguousarray(value_of(layer.table)[buckets].T).reshape(shape)

        table = self.derived(layer.table, f"by_offset_{shape[0]}", shape, by_offset)
        return g.Gather(table, g.Min(g.Max(ahead + reach, 0), 2 * reach), axis=2)

    def split_heads(self, projected: Symbol, rows: Symbol) -> list[Symbol]:
        """Queries, `(rows, key_heads, group, tokens in each, head_dim)`, and keys and values."""
        g = self.g
        by_row = g.reshape(projected, rows, -1, self.key_heads, self.group + 2, self.head_dim)
        return g.split(g.Transpose(by_row, perm=[0, 2, 3, 1, 4]), [self.group, 1, 1], axis=2)

    def attend(self, queries: Symbol, keys: Symbol, values: Symbol, bias: Symbol) -> Symbol:
        """`softmax(queries @ keys.T + bias) @ values`, for heads as `split_heads` gives them.

        Each query head of a group has a matmul of its own, as a runtime multiplies one row by a
        matrix without repacking the matrix.
        """
        g = self.g
        scores = g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 2, 4, 3]))
        return g.MatMul(g.Softmax(scores + bias), values)

    def attend_to_all(self, queries: Symbol, transposed_keys: Symbol, values: Symbol) -> Symbol:
        """The same where no key is hidden."""
        g = self.g
        return g.MatMul(g.Softmax(g.MatMul(queries, transposed_keys)), values)

    def join_heads(self, heads: Symbol, width: int) -> Symbol:
        """Back to a row for each token."""
        return self.g.reshape(self.g.Transpose(heads, perm=[0, 3, 1, 2, 4]), -1, width)

    def hiding(self, is_hidden: Symbol) -> Symbol:
        """The bias that hides these keys."""
        return self.g.Cast(is_hidden, to=FLOAT) * IMPOSSIBLE
