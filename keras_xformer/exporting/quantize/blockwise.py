"""Weights of eight or four bits in blocks, which is the quickest form for products with few rows.

Each is a `DequantizeLinear` before its product. onnxruntime makes one integer product of the two.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_editing import Inserter, inputs, replace
from keras_xformer.exporting.opsets import BLOCKS_OPSET, use_opset
from keras_xformer.exporting.quantize.matmuls import lookups_of, products_of
from keras_xformer.exporting.quantize.rounding import Array, block_levels, compensated_levels
from keras_xformer.exporting.quantize.smoothing import divide_inputs, spread_for

_BLOCKS = {8: 128, 4: 32}  # By the bits of a weight: how many share a scale.

# In four-bit files, tables of tokens keep eight bits while the weights stay under this share.
_MAX_SHARE = 0.19


class _Stored(NamedTuple):
    levels: ir.Value
    scales: ir.Value
    bits: int
    spread: Array | None  # Each input's weights were multiplied by it.


def quantize_blocks(
    model: ir.Model, bits: int, samples: Mapping[str, Array], progress: Callable[[int, int], None]
) -> None:
    """Quantise the weights of products and lookups. Rounding makes use of any samples of inputs.

    `progress` is told how many matrices are done, and of how many.
    """
    products, lookups = products_of(model), lookups_of(model)
    by_token = {inputs(x)[0] for x in lookups} | {x.weight for x in products if x.transposed}
    products = [x for x in products if x.transposed or x.weight not in by_token]
    weights = list(dict.fromkeys([*(x.weight for x in products), *(inputs(x)[0] for x in lookups)]))
    sizes = {weight: _tensor(weight).size for weight in weights}
    with_wide_tables = sum(
        size * _bytes_each(8 if x in by_token else bits) for x, size in sizes.items()
    )
    table_bits = 8 if with_wide_tables <= _MAX_SHARE * 4 * sum(sizes.values()) else bits

    stored: dict[ir.Value, _Stored] = {}
    for weight in weights:
        progress(len(stored), len(weights))
        is_table, rows = weight in by_token, samples.get(str(weight.name))
        own_bits = table_bits if is_table else bits
        own = [x for x in products if x.weight is weight]
        spread = spread_for(own, rows) if own and rows is not None and own_bits == 8 else None
        stored[weight] = _store(model.graph, weight, is_table, own_bits, rows, spread)

    for product in products:
        if (spread := stored[product.weight].spread) is not None:
            divide_inputs(product, spread)
        node = product.node
        add, (x, weight, *bias) = Inserter(node, "quantized"), inputs(node)
        # A runtime transposes them on loading. That also makes them constants of this loop or
        # branch, without which onnxruntime cannot fuse the product.
        levels, scales = (add("Transpose", part) for part in stored[weight][:2])
        own_bits = stored[weight].bits
        y = add(
            "MatMul",
            x,
            add("DequantizeLinear", levels, scales, axis=0, block_size=_BLOCKS[own_bits]),
        )
        replace(node.outputs[0], add("Add", y, *bias) if bias else y)
    for node in lookups:
        add, (table, ids) = Inserter(node, "quantized"), inputs(node)
        levels, scales, own_bits, spread = stored[table]
        if own_bits == 4:  # No operator looks up such numbers.
            levels = Inserter(model.graph[0], "quantized")("Cast", levels, to=ir.DataType.INT8)
        found = add("Gather", levels, ids), add("Gather", scales, ids)
        vectors = add("DequantizeLinear", *found, axis=-1, block_size=_BLOCKS[own_bits])
        replace(node.outputs[0], vectors if spread is None else add("Div", vectors, spread))
    use_opset(model, BLOCKS_OPSET)
    common.RemoveUnusedNodesPass()(model)


def _store(
    graph: ir.Graph,
    weight: ir.Value,
    is_table: bool,
    bits: int,
    rows: Array | None,
    spread: Array | None,
) -> _Stored:
    """With a row for each output or token, and blocks along those rows."""
    tensor, block = _tensor(weight), _BLOCKS[bits]
    matrix = tensor.numpy().T if is_table else tensor.numpy()
    if spread is not None:
        matrix = matrix * spread[:, None]
    if rows is None or bits == 8:
        levels, scales = block_levels(matrix, bits, block)
    else:
        levels, scales = compensated_levels(matrix, rows.astype(np.float32), bits, block)
    del matrix
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # Or all of the float32 file would end up in memory.
    values = []
    for name, array in ((f"int{bits}", levels), ("scales", scales)):
        array = np.ascontiguousarray(array.T)
        if array.dtype == np.int8 and bits == 4:
            array = array.astype(ml_dtypes.int4)
        values.append(ir.Value(name=f"{weight.name}/{name}", const_value=ir.tensor(array)))
        graph.register_initializer(values[-1])
    return _Stored(values[0], values[1], bits, spread)


def _bytes_each(bits: int) -> float:
    return bits / 8 + 4 / _BLOCKS[bits]


def _tensor(weight: ir.Value) -> Any:
    return weight.const_value
