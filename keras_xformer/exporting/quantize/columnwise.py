"""Eight-bit weights by columns, which is the quickest form for matmuls with many rows.

Each column of a weight has its own scale, and so has each row of the inputs, which is found as
the model runs. So a text's result does not depend on the others in its batch.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_editing import Inserter, inputs, replace
from keras_xformer.exporting.quantize.matmuls import MatMul, lookups_of, matmuls_of
from keras_xformer.exporting.quantize.rounding import TINY, Array, column_levels, product_by_columns
from keras_xformer.exporting.quantize.smoothing import spread_of_peaks

# A matrix whose outputs are off by more than this share of their size stays in float32, the worst
# first, while they make up at most this share of all weights. That keeps them under a third.
_MAX_ERROR, _MAX_FLOAT_SHARE = 0.02, 0.085

_MAX_COLUMNS = 2048


class _Plan(NamedTuple):
    """The inputs become `(x - centre) / spread`, which tames channels that dwarf the others."""

    error: float = 0.0
    centre: Array | None = None
    spread: Array | None = None


class _Store:
    """Adds initializers. Equal ones become one, so that q, k and v can share their scaling."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[Any, ...], ir.Value] = {}

    def __call__(self, name: str, array: Array) -> ir.Value:
        array = np.ascontiguousarray(array)
        key = (array.dtype, array.shape, hashlib.sha256(array.data).digest())
        if key not in self._known:
            tensor = ir.tensor(array, name=f"{name}:{len(self._known)}")
            self._known[key] = ir.Value(name=tensor.name, const_value=tensor)
            self._graph.register_initializer(self._known[key])
        return self._known[key]

    def transposed(self, value: ir.Value) -> ir.Value:
        """Outside any loop, so that runtimes do it once, on loading."""
        return Inserter(self._graph[0], "quantized")("Transpose", value)


def quantize(model: ir.Model, samples: Mapping[str, Array]) -> int:
    """Quantise the weights of matmuls and lookups. Returns how many matrices stay in float32."""
    matmuls = matmuls_of(model)
    distinct = {x.weight: x for x in matmuls}
    plans = {weight: _best_plan(x, samples.get(str(weight.name))) for weight, x in distinct.items()}
    tensors = [
        x.const_value for x in model.graph.initializers.values() if x.const_value is not None
    ]
    room, kept = _MAX_FLOAT_SHARE * sum(tensor.size for tensor in tensors), set()
    for matmul in sorted(distinct.values(), key=lambda x: -plans[x.weight].error):
        if plans[matmul.weight].error > _MAX_ERROR and matmul.matrix.size <= room:
            kept.add(matmul.weight)
            room -= matmul.matrix.size

    store = _Store(model.graph)
    tied = {}
    for matmul in matmuls:
        if matmul.weight not in kept:
            parts = _quantize_matmul(matmul, plans[matmul.weight], store)
            if matmul.transposed:
                tied[matmul.weight] = parts
    for node in lookups_of(model):
        if (table := inputs(node)[0]) not in kept:
            _quantize_lookup(node, tied.get(table), plans.get(table, _Plan()), store)
    common.RemoveUnusedNodesPass()(model)
    return len(kept)


def _best_plan(matmul: MatMul, rows: Array | None) -> _Plan:
    """Try each way on the sample, and take a slower one only if it is clearly better."""
    if rows is None:
        return _Plan()
    matrix = matmul.matrix[:, :: -(-matmul.matrix.shape[1] // _MAX_COLUMNS)]
    exact = rows @ matrix
    # What is the same for all tokens, or for all of a token's logits, tells nothing apart.
    size = (exact - np.median(exact, axis=0)).std(axis=1)
    size = np.maximum(size, max(np.median(size), TINY))

    def tried(centre: Array | None, smooths: bool) -> _Plan:
        x, spread = rows if centre is None else rows - centre, None
        if smooths:
            spread = spread_of_peaks(x)
            x = x / spread
        top = 255 if matmul.is_unsigned and centre is None else 127
        found = product_by_columns(x, matrix if spread is None else matrix * spread[:, None], top)
        found += 0 if centre is None else centre @ matrix
        return _Plan(float(((found - exact).std(axis=1) / size).mean()), centre, spread)

    best = tried(None, smooths=False)
    for centre in (None, np.median(rows, axis=0)):
        if best.error > _MAX_ERROR / 2 and (plan := tried(centre, True)).error < 0.8 * best.error:
            best = plan
    return best


def _quantize_matmul(matmul: MatMul, plan: _Plan, store: _Store) -> tuple[ir.Value, ir.Value]:
    node, matrix, name = matmul.node, matmul.matrix, matmul.weight.name
    add, (x, _, *biases) = Inserter(node, "quantized"), inputs(node)
    if plan.centre is not None:
        x = add("Sub", x, store(f"{name}/centre", plan.centre))
        shift = store(f"{name}/shift", plan.centre @ matrix)
        biases = [add("Add", biases[0], shift) if biases else shift]
    if plan.spread is not None:
        x = add("Mul", x, store(f"{name}/gain", 1 / plan.spread))
        matrix = matrix * plan.spread[:, None]
    levels, steps = column_levels(matrix)
    table = store(f"{name}/int8", levels.T if matmul.transposed else levels)
    scales = store(f"{name}/scales", steps)
    weight = store.transposed(table) if matmul.transposed else table  # A lookup reads rows.

    unsigned = matmul.is_unsigned and plan.centre is None
    top, zero = (255, np.uint8(0)) if unsigned else (127, np.uint8(128))
    peak = add("Max", add("ReduceMax", x if unsigned else add("Abs", x), np.array([-1])), TINY)
    # Runtimes make one integer matmul of this form. onnxruntime's is wrong if given a scale for
    # each row, so that is applied around it.
    step = np.float32(1 / top)
    rounded = add(
        "DequantizeLinear", add("QuantizeLinear", add("Div", x, peak), step, zero), step, zero
    )
    y = add("Mul", add("MatMul", rounded, add("DequantizeLinear", weight, scales, axis=1)), peak)
    replace(node.outputs[0], add("Add", y, biases[0]) if biases else y)
    return table, scales


def _quantize_lookup(
    node: ir.Node,
    tied: tuple[ir.Value, ir.Value] | None,
    plan: _Plan,
    store: _Store,
) -> None:
    """A table that also gives the logits is stored once, with the scales that the matmul needs."""
    add, (table, ids) = Inserter(node, "quantized"), inputs(node)
    assert table.const_value is not None
    if tied:
        levels, scales = tied
    else:
        array = table.const_value.numpy()
        steps = np.maximum(np.abs(array).max(axis=1) / 127, TINY)
        scales = store(f"{table.name}/row_scales", steps)
        levels = store(f"{table.name}/rows", np.rint(array / steps[:, None]).astype(np.int8))
    rows = add("Gather", levels, ids)
    sizes = add("Unsqueeze", add("Gather", scales, ids), np.array([-1]))
    vectors = add("Mul", add("Cast", rows, to=ir.DataType.FLOAT), sizes)
    if tied and plan.spread is not None:
        vectors = add("Mul", vectors, store(f"{table.name}/gain", 1 / plan.spread))
    replace(node.outputs[0], vectors)
