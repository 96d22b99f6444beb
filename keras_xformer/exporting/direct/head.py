"""The output matmul, and a shortlist that spares most of it.

For the shortlist, an eight-bit copy of the table ranks the whole vocabulary. The likely tokens then
get their exact logits, and the rest add their rough ones to the softmax's sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from keras_xformer.backend import IMPOSSIBLE
from keras_xformer.exporting.direct.builder import FLOAT, Builder, Symbol
from keras_xformer.exporting.direct.layers import Layers
from keras_xformer.exporting.program import value_of
from keras_xformer.exporting.quantize.rounding import column_levels

# Under these, the output matmul is too small a part of a step.
MIN_TOKENS, MIN_NUMBERS = 8192, 2**22

# A token that is left out adds an error to the softmax's sum, in proportion to its probability.
# That must hardly ever reorder beams. A row has a few dozen tokens above this one.
_LIKELY = 3e-4
_SPARE = 8  # However unlikely, twice the wanted tokens and so many more are on the list.
_BLOCK = 16
MIDDLE = np.uint8(128)  # The level that stands for zero.
_ROWS_AT_ONCE, _SAMPLED_ROWS = 4096, 8192


class RoughTable(NamedTuple):
    """`logits = (x @ mixing) @ (levels * scales) + x @ common + bias`.

    The term with `common` is the same for all tokens. `mixing` spreads a few large channels of `x`
    over all, and enlarges the directions in which tokens differ most. That leaves numbers that
    eight bits hold well. `covariance` is that of the columns of `levels * scales`, up to a factor.
    """

    mixing: NDArray[Any]
    covariance: NDArray[Any]
    levels: NDArray[Any]
    scales: NDArray[Any]
    common: NDArray[Any]


def rough_table(table: NDArray[Any], samples: NDArray[Any]) -> RoughTable:
    """From the `(tokens, width)` table and some hidden vectors. It is filled up to whole blocks."""
    (size, width), common = table.shape, table.mean(axis=0)
    some = table[:: size // _SAMPLED_ROWS or 1] - common
    spread = _relative(samples.std(axis=0) / np.maximum(some.std(axis=0), 1e-12)) ** 0.5
    variances, axes = np.linalg.eigh((some * spread).T @ (some * spread))
    gains = _relative(variances) ** 0.2
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width), np.float32))[0]
    mixing = (axes / spread[:, None] * gains) @ rotation
    unmixing = (axes * spread[:, None] / gains) @ rotation  # The inverse, transposed.

    filled = size + -size % _BLOCK
    levels, scales = np.zeros((width, filled), np.int8), np.zeros(filled, np.float32)
    for start in range(0, size, _ROWS_AT_ONCE):
        part = slice(start, min(start + _ROWS_AT_ONCE, size))
        levels[:, part], scales[part] = column_levels(((table[part] - common) @ unmixing).T)
    covariance = (rotation.T * (_relative(variances) / gains**2)) @ rotation
    return RoughTable(mixing, covariance, levels, scales, common)


def _relative(sizes: NDArray[Any]) -> NDArray[Any]:
    """To their median, and no less than a tenth."""
    return np.asarray(np.maximum(sizes / max(np.median(sizes), 1e-12), 0.1), np.float32)


class Head:
    """Writes the logits of a network that `has_built_in_decoder`."""

    def __init__(self, layers: Layers) -> None:
        self._layers, embedding = layers, layers.network.embedding
        self._weight = (
            embedding.embeddings if embedding.tie_weights else embedding.reverse_embeddings
        )
        self._bias = getattr(layers.network, "output_bias", None)
        self._shape = (embedding.input_dim, embedding.output_dim)

    def _read_table(self) -> NDArray[Any]:
        values = value_of(self._weight)
        return values if self._layers.network.embedding.tie_weights else values.T

    def _table(self) -> Symbol:
        """With a row for each token."""
        if self._layers.network.embedding.tie_weights:
            return self._layers.variable(self._weight)
        return self._layers.derived(self._weight, "by_token", self._shape, self._read_table)

    def logits(self, x: Symbol) -> Symbol:
        """Of all tokens."""
        bias = [] if self._bias is None else [self._layers.variable(self._bias)]
        return self._layers.g.Gemm(x, self._table(), *bias, transB=1)

    def shortlist(
        self, x: Symbol, count: Symbol, samples: NDArray[Any], apart: Sequence[int] = ()
    ) -> tuple[Symbol, Symbol]:
        """The log-probabilities and ids of each row's best `count` tokens. `x` may be empty.

        The tokens that are set `apart` are not ranked, but follow those, each with its exact logit.
        """
        g, table = self._layers.g, rough_table(self._read_table(), samples)
        mixing, covariance, levels, scales, common = (
            g.weight(f"shortlist/{name}", array.shape, array.view, ir.tensor(array).dtype)
            for name, array in zip(table._fields, table, strict=True)
        )
        rounded, scale = rounded_rows(g, g.MatMul(x, mixing), covariance)
        rounded = g.DequantizeLinear(rounded, 1.0, MIDDLE)  # Runtimes fuse it with the matmul.
        rough = g.MatMul(rounded, g.DequantizeLinear(levels, scales, axis=1)) * scale
        filling = len(table.scales) - self._shape[0]
        if filling or apart or self._bias is not None:
            bias = np.zeros(self._shape[0]) if self._bias is None else value_of(self._bias)
            bias = np.pad(bias.astype(np.float32), (0, filling), constant_values=IMPOSSIBLE)
            bias[list(apart)] = IMPOSSIBLE
            rough = rough + g.weight("shortlist/bias", bias.shape, bias.view)
        fixed = [self._fixed_logits(x, np.array(apart))] if apart else []

        def rescored() -> list[Symbol]:
            top_logits, top = _top(g, rough, count * 2 + _SPARE, len(table.scales) // _BLOCK)
            shares = g.Softmax(rough)
            is_listed = _is_likely(g, shares, top)
            ids = g.reshape(g.NonZero(is_listed), -1)
            # What follows is in logarithms, and relative to the rough softmax's sum.
            highest = g.ReduceMax(g.GatherElements(shares, top, axis=1), [1])
            rough_sum = g.ReduceMax(top_logits, [1]) - g.Log(highest)
            shift = rough_sum + g.ReduceSum(x * common, [1])
            exact = [logits - shift for logits in (self._logits_of(x, ids), *fixed)]
            is_other = g.Unsqueeze(g.Cast(g.Not(is_listed), to=FLOAT), [1])
            others = g.Log(g.Max(g.MatMul(shares, is_other), 1e-30))
            scores = g.LogSoftmax(g.Concat(*exact, others, axis=1))
            ranked = -len(apart) - 1  # Where those end.
            best, order = g.several("TopK", 2, g.Slice(scores, [0], [ranked], [1]), count)
            ids = g.Gather(ids, order)
            if apart:
                best = g.Concat(best, g.Slice(scores, [ranked], [-1], [1]), axis=1)
                ids = g.Concat(ids, g.Expand(list(apart), g.sizes(g.size(x, 0), 1)), axis=1)
            return [best, _as_ids(g, ids)]

        def nothing() -> list[Symbol]:
            return [g.symbol(np.zeros((0, 1))), _as_ids(g, np.zeros((0, 1)))]

        best, ids = g.choose(g.size(x, 0) > 0, rescored, nothing)
        return best, ids

    def _fixed_logits(self, x: Symbol, ids: NDArray[Any]) -> Symbol:
        """Those of tokens that are known beforehand, whose columns a runtime can prepare."""
        layers, shape = self._layers, (self._shape[1], len(ids))
        columns = layers.derived(
            self._weight, "apart", shape, lambda: self._read_table()[ids].T.copy()
        )
        bias = None if self._bias is None else layers.g.symbol(value_of(self._bias)[ids])
        return layers.matmul(x, columns, bias)

    def _logits_of(self, x: Symbol, ids: Symbol) -> Symbol:
        g = self._layers.g
        bias = [] if self._bias is None else [g.Gather(self._layers.variable(self._bias), ids)]
        return g.Gemm(x, g.Gather(self._table(), ids), *bias, transB=1)


def _top(g: Builder, logits: Symbol, count: Symbol, blocks: int) -> list[Symbol]:
    """Each row's highest values and their ids, which lie in the blocks with the highest maxima."""
    maxima = g.ReduceMax(g.reshape(logits, -1, blocks, _BLOCK), [2], keepdims=0)
    _, chosen = g.several("TopK", 2, maxima, count, sorted=0)
    members = g.Flatten(g.Unsqueeze(chosen * _BLOCK, [2]) + np.arange(_BLOCK))
    best, places = g.several("TopK", 2, g.GatherElements(logits, members, axis=1), count, sorted=0)
    return [best, g.GatherElements(members, places, axis=1)]


def _is_likely(g: Builder, shares: Symbol, top: Symbol) -> Symbol:
    """One list for all rows, so that one matmul serves: the `top`, and all that is likely."""
    top = g.reshape(top, -1)
    # A runtime adds up rows several times sooner as a matmul than as a reduction.
    summed = g.MatMul(g.Expand(1.0, g.size(shares, 0)), shares)
    return g.ScatterElements(summed, top, g.Expand(1.0, g.Shape(top))) > _LIKELY


def _as_ids(g: Builder, x: Any) -> Symbol:
    ids = g.Cast(x, to=ir.DataType.INT32)
    ids.value.dtype = ir.DataType.INT32
    return ids


def rounded_rows(g: Builder, x: Symbol, covariance: Symbol) -> tuple[Symbol, Symbol]:
    """Each row of `x` in eight bits, around `MIDDLE`, and its scale.

    The tokens that weigh in the softmax's sum lie around the direction `x @ covariance`. A rounding
    error along it would move them all the same way, so each row gets the scale that leaves none.
    """
    rounded = g.Round(x / g.Max(g.ReduceMax(g.Abs(x), [-1]), 1e-20) * 127.0)
    likely = g.MatMul(rounded, covariance)
    scale = g.ReduceSum(x * likely, [-1]) / g.Max(g.ReduceSum(rounded * likely, [-1]), 1e-20)
    return g.QuantizeLinear(rounded, 1.0, MIDDLE), scale
