"""Eight-bit weights by columns, for those of a step file's matmuls that can bear it.

With one scale for each column, and one for each row of the inputs, a matmul is a plain product of
integers. onnxruntime has a far quicker kernel for that than for blocks: twice as quick from eight
rows on, without VNNI. It is also coarser, so the inputs must have no huge channel. That holds after
a norm, which can absorb the smoothing, and mostly after attention, but not inside a feed-forward.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter, inputs, replace
from keras_xformer.exporting.quantize.forms import in_own_domain
from keras_xformer.exporting.quantize.matmuls import MatMul, lookups_of
from keras_xformer.exporting.quantize.rounding import TINY, Array, column_levels, product_by_columns
from keras_xformer.exporting.quantize.smoothing import divide_inputs, own_norm, spread_for

# A matrix is left for blocks if its outputs would be off by more than this share of their size.
_MAX_ERROR = 0.025
_TRIED_COLUMNS = 512
_MIN_SIZE = 2**18  # In a smaller matrix, rounding the inputs costs more than the kernel saves.
_COLUMNS_AT_ONCE = 8192  # So that a large table is never in memory as floats.

_TOP = np.float32(127)


def quantize_columns(
    model: ir.Model, matmuls: list[MatMul], samples: Mapping[str, Array]
) -> list[MatMul]:
    """Rewrite the matmuls that suit, with any lookups in their weights. Returns the others."""
    others = []
    for matmul in matmuls:
        rows = samples.get(str(matmul.weight.name))
        mixing = _Mixing(matmul, rows) if rows is not None and _may_suit(matmul) else None
        if mixing and mixing.error() <= _MAX_ERROR:
            _rewrite(matmul, mixing, [x for x in lookups_of(model) if x.inputs[0] is matmul.weight])
        else:
            others.append(matmul)
        if isinstance(tensor := matmul.weight.const_value, ir.ExternalTensor):
            tensor.release()  # Or all of the float32 file would end up in memory.
    return others


def _may_suit(matmul: MatMul) -> bool:
    source = inputs(matmul.node)[0].producer()
    is_attention = source is not None and source.op_type == "GroupQueryAttention"
    return matmul.matrix.size >= _MIN_SIZE and (is_attention or own_norm(matmul) is not None)


class _Mixing:
    """`x @ w = (x / spread @ rotation) @ (rotation.T @ (spread * w))`, with evener channels.

    A random rotation spreads each large channel over all others (Ashkboos et al., 2024, "QuaRot").
    It costs a float32 matmul, which is worth while only before the output matmul.
    """

    def __init__(self, matmul: MatMul, rows: Array) -> None:
        self._matmul, self._rows = matmul, rows
        self.spread, self.rotation = spread_for([matmul], rows), None
        if matmul.transposed:
            noise = np.random.default_rng(0).standard_normal((matmul.num_inputs,) * 2, np.float32)
            self.rotation = np.linalg.qr(noise).Q

    def inputs(self, x: Array) -> Array:
        x = x if self.spread is None else x / self.spread
        return x if self.rotation is None else x @ self.rotation

    def weights(self, matrix: Array) -> Array:
        matrix = matrix if self.spread is None else matrix * self.spread[:, None]
        return matrix if self.rotation is None else self.rotation.T @ matrix

    def error(self) -> float:
        """Of the sample's outputs in eight bits, as a share of their size."""
        matrix = self._matmul.matrix
        matrix = matrix[:, :: -(-matrix.shape[1] // _TRIED_COLUMNS)]
        exact = self._rows @ matrix
        found = product_by_columns(self.inputs(self._rows), self.weights(matrix))
        return float(((found - exact).std(axis=1) / np.maximum(exact.std(axis=1), TINY)).mean())


def _rewrite(matmul: MatMul, mixing: _Mixing, tied: list[ir.Node]) -> None:
    node, matrix = matmul.node, matmul.matrix
    starts = range(0, matrix.shape[1], _COLUMNS_AT_ONCE)
    parts = [column_levels(mixing.weights(matrix[:, i : i + _COLUMNS_AT_ONCE])) for i in starts]
    levels, scales = (np.concatenate(own, axis=-1) for own in zip(*parts, strict=True))
    del parts

    def stored(name: str, array: Array) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=f"{matmul.weight.name}/{name}")
        value = ir.Value(name=tensor.name, const_value=tensor)
        assert matmul.weight.graph is not None
        matmul.weight.graph.register_initializer(value)
        return value

    if mixing.spread is not None:
        divide_inputs(matmul, mixing.spread)
    add, x = Inserter(node, "quantized"), inputs(node)[0]
    if mixing.rotation is not None:
        x = add("MatMul", x, rotation := stored("rotation", mixing.rotation))
    # A lookup reads a token's levels in one run. A runtime transposes them once, on loading.
    table = stored("int8", levels.T if tied else levels)
    steps, middle = stored("scales", scales / _TOP), stored("middle", np.array(128, np.uint8))

    # Each row has its own scale, so a text's result does not depend on the others in its batch.
    # A row of zeros gives 0 / 0, but whatever that is rounded to is then multiplied by 0.
    peak = add("ReduceMax", add("Abs", x), np.array([-1]))
    rounded = add("QuantizeLinear", add("Div", x, peak), 1 / _TOP, middle)
    weight = add("Transpose", table) if tied else table
    y = add("MatMulIntegerToFloat", rounded, weight, peak, steps, middle)
    replace(node.outputs[0], in_own_domain(y))

    for lookup in tied:
        add, ids = Inserter(lookup, "quantized"), inputs(lookup)[1]
        found = add(
            "DequantizeLinear", add("Gather", table, ids), add("Gather", steps, ids), axis=0
        )
        found = add("Gemm", found, rotation, transB=1, alpha=float(_TOP))
        replace(
            lookup.outputs[0], found if mixing.spread is None else add("Div", found, mixing.spread)
        )
    for old in (node, *tied):
        assert old.graph is not None
        old.graph.remove(old, safe=True)
