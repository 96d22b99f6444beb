"""Eight-bit weights, and products in integers, with standard operators.

Each column of a weight has its own scale, and so has each row of the inputs, which is found as
the model runs. So a text's result does not depend on the others in its batch.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_graph.editing import Inserter, attribute, inputs, nodes, replace
from keras_xformer.exporting.onnx_graph.fusions import is_weight

Array = NDArray[Any]

# A matrix whose outputs are off by more than this share of their size stays in float32, the worst
# first, while they make up at most this share of all weights. That keeps them under a third.
_MAX_ERROR, _MAX_FLOAT_SHARE = 0.02, 0.085

_MIN_SIZE = 4096  # Smaller matrices gain nothing.
_MAX_ROWS, _MAX_COLUMNS = 512, 2048
_TINY = np.float32(1e-20)


class _Product(NamedTuple):
    node: ir.Node
    weight: ir.Value
    transposed: bool

    @property
    def matrix(self) -> Array:
        """`(inputs, outputs)`."""
        assert self.weight.const_value is not None
        array = self.weight.const_value.numpy()
        return array.T if self.transposed else array

    @property
    def is_unsigned(self) -> bool:
        """Whether its inputs are never negative, so that they can use all 256 levels."""
        source = inputs(self.node)[0].producer()
        return source is not None and source.op_type == "Relu"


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


def _products(model: ir.Model) -> list[_Product]:
    """Those with a large weight, unless it is multiplied both ways round."""
    found = [
        _Product(node, weight, bool(attribute(node.outputs[0], "transB")))
        for node in nodes(model, "MatMul", "Gemm")
        if _is_large(weight := inputs(node)[1]) and {*node.attributes} <= {"transB"}
    ]
    ways = {(x.weight, x.transposed) for x in found}
    return [x for x in found if (x.weight, not x.transposed) not in ways]


def _is_large(value: ir.Value) -> bool:
    return is_weight(value, 2) and getattr(value.const_value, "size", 0) >= _MIN_SIZE


def add_probes(
    model: ir.Model, rows_per_step: int
) -> Callable[[Sequence[Mapping[str, Array]]], dict[str, Array]]:
    """Make the model also output some rows of the inputs of each product with a weight.

    Returns a function from the outputs of several runs to those rows, by the weight's name.
    """
    probes: dict[str, _Product] = {}
    loops = {
        node.attributes["body"].as_graph(): node for node in model.graph if node.op_type == "Loop"
    }
    for product in _products(model):
        add, graph = Inserter(product.node, "probe"), product.node.graph
        rows = add("Reshape", inputs(product.node)[0], np.array([-1, len(product.matrix)]))
        if graph in loops:  # Each step must give the same shape.
            count = add("Mul", add("Shape", rows, end=1), np.arange(rows_per_step))
            rows = add("Gather", rows, add("Div", count, np.int64(rows_per_step)))
            rows.dtype = ir.DataType.FLOAT
            graph.outputs.append(rows)
            loops[graph].resize_outputs(len(loops[graph].outputs) + 1)
            rows = loops[graph].outputs[-1]
        elif graph is not model.graph:
            continue
        rows.name, rows.dtype = f"probe:{len(probes)}", ir.DataType.FLOAT
        probes[rows.name] = product
        model.graph.outputs.append(rows)

    def collect(runs: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        samples = {}
        for name, product in probes.items():
            rows = np.concatenate([run[name].reshape(-1, len(product.matrix)) for run in runs])
            if len(rows):
                samples[str(product.weight.name)] = rows[:: -(-len(rows) // _MAX_ROWS)].copy()
        return samples

    return collect


def quantize(model: ir.Model, samples: Mapping[str, Array]) -> int:
    """Quantise the weights of products and lookups. Returns how many matrices stay in float32."""
    products = _products(model)
    plans = {x.weight: _best_plan(x, samples.get(str(x.weight.name))) for x in products}
    tensors = [
        x.const_value for x in model.graph.initializers.values() if x.const_value is not None
    ]
    room, kept = _MAX_FLOAT_SHARE * sum(tensor.size for tensor in tensors), set()
    for product in sorted(products, key=lambda x: -plans[x.weight].error):
        if plans[product.weight].error > _MAX_ERROR and product.matrix.size <= room:
            kept.add(product.weight)
            room -= product.matrix.size

    store = _Store(model.graph)
    tied = {}
    for product in products:
        if product.weight not in kept:
            parts = _quantize_product(product, plans[product.weight], store)
            if product.transposed:
                tied[product.weight] = parts
    for node in nodes(model, "Gather"):
        table = inputs(node)[0]
        if _is_large(table) and table not in kept and not attribute(node.outputs[0], "axis"):
            _quantize_lookup(node, tied.get(table), plans.get(table, _Plan()), store)
    common.RemoveUnusedNodesPass()(model)
    return len(kept)


def _levels(matrix: Array) -> tuple[Array, Array]:
    """Integers, and a scale for each column.

    Processors without VNNI add neighbouring products in 16 bits. They cannot overflow if each pair
    of neighbouring weights adds up to 128 at most.
    """
    pairs = matrix[: len(matrix) // 2 * 2].reshape(-1, 2, matrix.shape[1]).sum(axis=1)
    largest = np.maximum(np.abs(matrix).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    scales = np.maximum(largest / 127, _TINY).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


def _best_plan(product: _Product, rows: Array | None) -> _Plan:
    """Try each way on the sample, and take a slower one only if it is clearly better."""
    if rows is None:
        return _Plan()
    matrix = product.matrix[:, :: -(-product.matrix.shape[1] // _MAX_COLUMNS)]
    exact = rows @ matrix
    # What is the same for all tokens, or for all of a token's logits, tells nothing apart.
    size = (exact - np.median(exact, axis=0)).std(axis=1)
    size = np.maximum(size, max(np.median(size), _TINY))

    def tried(centre: Array | None, power: float) -> _Plan:
        x, spread = rows if centre is None else rows - centre, None
        if power:  # No channel is scaled up: the sample may just have missed its peaks.
            peaks = np.abs(x).max(axis=0)
            spread = np.maximum(peaks / max(np.median(peaks), peaks.mean(), _TINY), 1) ** power
            x = x / spread
        levels, scales = _levels(matrix if spread is None else matrix * spread[:, None])
        top = 255 if product.is_unsigned and centre is None else 127
        step = np.maximum(np.abs(x).max(axis=1, keepdims=True) / top, _TINY)
        found = (np.rint(x / step) * step) @ (levels * scales)
        found += 0 if centre is None else centre @ matrix
        return _Plan(float(((found - exact).std(axis=1) / size).mean()), centre, spread)

    best = tried(None, 0)
    for centre, power in ((None, 0.5), (np.median(rows, axis=0), 0.5)):
        if best.error > _MAX_ERROR / 2 and (plan := tried(centre, power)).error < 0.8 * best.error:
            best = plan
    return best


def _quantize_product(product: _Product, plan: _Plan, store: _Store) -> tuple[ir.Value, ir.Value]:
    node, matrix, name = product.node, product.matrix, product.weight.name
    add, (x, _, *biases) = Inserter(node, "quantized"), inputs(node)
    if plan.centre is not None:
        x = add("Sub", x, store(f"{name}/centre", plan.centre))
        shift = store(f"{name}/shift", plan.centre @ matrix)
        biases = [add("Add", biases[0], shift) if biases else shift]
    if plan.spread is not None:
        x = add("Mul", x, store(f"{name}/gain", 1 / plan.spread))
        matrix = matrix * plan.spread[:, None]
    levels, steps = _levels(matrix)
    table = store(f"{name}/int8", levels.T if product.transposed else levels)
    scales = store(f"{name}/scales", steps)
    weight = store.transposed(table) if product.transposed else table  # A lookup reads rows.

    unsigned = product.is_unsigned and plan.centre is None
    top, zero = (255, np.uint8(0)) if unsigned else (127, np.uint8(128))
    peak = add("Max", add("ReduceMax", x if unsigned else add("Abs", x), np.array([-1])), _TINY)
    # Runtimes make one integer product of this form. onnxruntime's is wrong if given a scale for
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
    """A table that also gives the logits is stored once, with the scales that the product needs."""
    add, (table, ids) = Inserter(node, "quantized"), inputs(node)
    assert table.const_value is not None
    if tied:
        levels, scales = tied
    else:
        array = table.const_value.numpy()
        steps = np.maximum(np.abs(array).max(axis=1) / 127, _TINY)
        scales = store(f"{table.name}/row_scales", steps)
        levels = store(f"{table.name}/rows", np.rint(array / steps[:, None]).astype(np.int8))
    rows = add("Gather", levels, ids)
    sizes = add("Unsqueeze", add("Gather", scales, ids), np.array([-1]))
    vectors = add("Mul", add("Cast", rows, to=ir.DataType.FLOAT), sizes)
    if tied and plan.spread is not None:
        vectors = add("Mul", vectors, store(f"{table.name}/gain", 1 / plan.spread))
    replace(node.outputs[0], vectors)
