"""The output product, and a shortlist that spares most of it.

For the shortlist, an eight-bit copy of the table ranks the whole vocabulary. The best few tokens
then get their exact logits, and the rest add their rough ones to the softmax's sum.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from keras_xformer.backend import IMPOSSIBLE
from keras_xformer.exporting.onnx_decoder.builder import Builder, Symbol
from keras_xformer.exporting.onnx_decoder.parts import Parts
from keras_xformer.exporting.onnx_graph.rounding import column_levels
from keras_xformer.exporting.program import value_of

# Under these, the output product is too small a part of a step.
MIN_TOKENS, MIN_NUMBERS = 8192, 2**22

_SHORTLIST, _BLOCK = 64, 32
_ROWS_AT_ONCE = 4096


class RoughTable(NamedTuple):
    """`logits = ((x - centre) * gain) @ (levels * scales) + shift + (x - centre) @ common`.

    The last term is the same for all tokens. Taking it out, and evening out the channels of `x`,
    leaves numbers that eight bits hold well.
    """

    centre: NDArray[Any]
    gain: NDArray[Any]
    levels: NDArray[Any]
    scales: NDArray[Any]
    shift: NDArray[Any]
    common: NDArray[Any]


def rough_table(table: NDArray[Any], bias: Any, samples: NDArray[Any]) -> RoughTable:
    """From the `(tokens, width)` table and some hidden vectors. It is filled up to whole blocks."""
    (size, width), centre, common = table.shape, np.median(samples, axis=0), table.mean(axis=0)
    deviations = (samples - centre).std(axis=0) / np.maximum(table[::16].std(axis=0), 1e-12)
    spread = np.sqrt(np.maximum(deviations / max(np.median(deviations), 1e-12), 0.1))
    filled = size + -size % _BLOCK
    levels, scales = np.zeros((width, filled), np.int8), np.zeros(filled, np.float32)
    for start in range(0, size, _ROWS_AT_ONCE):
        part = slice(start, min(start + _ROWS_AT_ONCE, size))
        levels[:, part], scales[part] = column_levels(((table[part] - common) * spread).T)
    shift = np.pad(table @ centre + bias, (0, filled - size), constant_values=IMPOSSIBLE)
    return RoughTable(centre, 1 / spread, levels, scales, shift, common)


class Head:
    """Writes the logits of a network that `is_stock`."""

    def __init__(self, parts: Parts) -> None:
        self._parts, embedding = parts, parts.network.embedding
        self._weight = (
            embedding.embeddings if embedding.tie_weights else embedding.reverse_embeddings
        )
        self._bias = getattr(parts.network, "output_bias", None)
        self._shape = (embedding.input_dim, embedding.output_dim)

    def _read_table(self) -> NDArray[Any]:
        values = value_of(self._weight)
        return values if self._parts.network.embedding.tie_weights else values.T

    def _table(self) -> Symbol:
        """With a row for each token."""
        if self._parts.network.embedding.tie_weights:
            return self._parts.variable(self._weight)
        return self._parts.derived(self._weight, "by_token", self._shape, self._read_table)

    def logits(self, x: Symbol) -> Symbol:
        """Of all tokens."""
        bias = [] if self._bias is None else [self._parts.variable(self._bias)]
        return self._parts.g.Gemm(x, self._table(), *bias, transB=1)

    def shortlist(self, x: Symbol, count: Symbol, samples: NDArray[Any]) -> tuple[Symbol, Symbol]:
        """The log-probabilities and ids of each row's best `count` tokens. `x` may be empty."""
        g, rows = self._parts.g, self._parts.g.size(x, 0)
        bias = np.float32(0) if self._bias is None else value_of(self._bias)
        table = rough_table(self._read_table(), bias, samples)
        centre, gain, levels, scales, shift, common = (
            g.weight(f"shortlist/{name}", array.shape, array.view, ir.tensor(array).dtype)
            for name, array in zip(table._fields, table, strict=True)
        )
        centred = x - centre
        rough = _integer_product(g, centred * gain, levels, scales, len(table.shift)) + shift

        size, blocks = g.Max(count * 2, _SHORTLIST), len(table.shift) // _BLOCK
        by_block = g.reshape(rough, rows, blocks, _BLOCK)
        _, chosen = g.several("TopK", 2, g.ReduceMax(by_block, [2], keepdims=0), size, sorted=0)
        members = g.Unsqueeze(chosen * _BLOCK, [2]) + np.arange(_BLOCK)
        members = g.reshape(members, rows, size * _BLOCK)
        rough_best, places = g.several(
            "TopK", 2, g.GatherElements(rough, members, axis=1), size, sorted=0
        )
        ids = g.GatherElements(members, places, axis=1)

        exact = g.MatMul(
            g.Unsqueeze(x, [1]), g.Transpose(g.Gather(self._table(), ids), perm=[0, 2, 1])
        )
        exact = g.Squeeze(exact, [1]) - g.ReduceSum(centred * common, [1])
        if self._bias is not None:
            exact = exact + g.Gather(self._parts.variable(self._bias), ids)
        rough_shares = g.GatherElements(g.LogSoftmax(rough), ids, axis=1)
        shares = exact - rough_best + rough_shares  # Of the rough sum, in logarithms.
        others = g.Max(g.symbol(1.0) - g.ReduceSum(g.Exp(rough_shares), [1]), 1e-12)
        scores = g.Slice(g.LogSoftmax(g.Concat(shares, g.Log(others), axis=1)), [0], [-1], [1])
        best, order = g.several("TopK", 2, scores, count)
        return best, g.Cast(g.GatherElements(ids, order, axis=1), to=ir.DataType.INT32)


def _integer_product(g: Builder, x: Symbol, levels: Symbol, scales: Symbol, size: int) -> Symbol:
    """`x @ (levels * scales)`, with each row of `x` as two eight-bit digits.

    One digit's rounding would move all unlikely tokens the same way, and the softmax's sum with
    them, by enough to reorder beams. The table is read once for both digits.
    """
    rows, base = g.size(x, 0), 127.0
    peak = g.Max(g.ReduceMax(g.Abs(x), [1]), 1e-20)
    scaled = x / peak * base
    high = g.Round(scaled)
    digits = g.Concat(g.Unsqueeze(high, [1]), g.Unsqueeze((scaled - high) * base, [1]), axis=1)
    middle = np.uint8(128)  # Runtimes make one integer product of this form.
    digits = g.reshape(digits, rows * 2, g.size(x, 1))
    digits = g.DequantizeLinear(g.QuantizeLinear(digits, 1.0, middle), 1.0, middle)
    products = g.MatMul(digits, g.DequantizeLinear(levels, scales, axis=1))
    worth = g.Unsqueeze(peak * [1 / base, 1 / base**2], [1])
    return g.reshape(g.MatMul(worth, g.reshape(products, rows, 2, size)), rows, size)
