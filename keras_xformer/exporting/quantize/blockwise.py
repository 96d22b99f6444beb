"""Weights of eight or four bits in blocks, which is the quickest form for matmuls with few rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_editing import Inserter, inputs, replace
from keras_xformer.exporting.opsets import BLOCKS_OPSET, use_opset
from keras_xformer.exporting.quantize.forms import StandardForm, Stored
from keras_xformer.exporting.quantize.matmuls import MatMul, lookups_of
from keras_xformer.exporting.quantize.rounding import Array, block_levels, compensated_levels
from keras_xformer.exporting.quantize.smoothing import divide_inputs, spread_for

# In four-bit files, tables of tokens keep eight bits while the weights stay under this share.
_MAX_SHARE = 0.19


def quantize_blocks(
    model: ir.Model,
    matmuls: list[MatMul],
    form: StandardForm,
    bits: int,
    samples: Mapping[str, Array],
    progress: Callable[[int, int], None],
) -> None:
    """Quantise the weights of these matmuls and of all lookups, by any samples of inputs.

    `progress` is told how many matrices are done, and of how many.
    """
    lookups = lookups_of(model)
    by_token = {inputs(x)[0] for x in lookups} | {x.weight for x in matmuls if x.transposed}
    matmuls = [x for x in matmuls if x.transposed or x.weight not in by_token]
    weights = list(dict.fromkeys([*(x.weight for x in matmuls), *(inputs(x)[0] for x in lookups)]))
    table_bits = _table_bits(form, bits, weights, by_token)

    stored: dict[ir.Value, Stored] = {}
    spreads: dict[ir.Value, Array | None] = {}  # Each input's weights were multiplied by it.
    for weight in weights:
        progress(len(stored), len(weights))
        is_table, rows = weight in by_token, samples.get(str(weight.name))
        own_bits = table_bits if is_table else bits
        own = [x for x in matmuls if x.weight is weight]
        spread = spread_for(own, rows) if own and rows is not None and own_bits == 8 else None
        stored[weight] = _store(form, weight, is_table, own_bits, rows, spread)
        spreads[weight] = spread

    for matmul in matmuls:
        if (spread := spreads[matmul.weight]) is not None:
            divide_inputs(matmul, spread)
        add, (x, weight, *bias) = Inserter(matmul.node, "quantized"), inputs(matmul.node)
        y = form.matmul(add, x, stored[weight])
        replace(matmul.node.outputs[0], add("Add", y, *bias) if bias else y)
    for node in lookups:
        add, (table, ids) = Inserter(node, "quantized"), inputs(node)
        vectors, spread = form.lookup(add, ids, stored[table]), spreads[table]
        replace(node.outputs[0], vectors if spread is None else add("Div", vectors, spread))
    use_opset(model, BLOCKS_OPSET)
    common.RemoveUnusedNodesPass()(model)


def _table_bits(
    form: StandardForm, bits: int, weights: list[ir.Value], tables: set[ir.Value]
) -> int:
    def size_in(weight: ir.Value, bits: int) -> float:
        return float(_tensor(weight).size * (bits / 8 + 4 / form.blocks[bits]))

    with_wide_tables = sum(size_in(x, 8 if x in tables else bits) for x in weights)
    return 8 if with_wide_tables <= _MAX_SHARE * sum(_tensor(x).nbytes for x in weights) else bits


def _store(
    form: StandardForm,
    weight: ir.Value,
    is_table: bool,
    bits: int,
    rows: Array | None,
    spread: Array | None,
) -> Stored:
    tensor, block = _tensor(weight), form.blocks[bits]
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
    assert weight.graph is not None
    values = []
    for name, array in zip(
        (f"int{bits}", "scales"), form.arrays(levels, scales, bits), strict=True
    ):
        values.append(ir.Value(name=f"{weight.name}/{name}", const_value=ir.tensor(array)))
        weight.graph.register_initializer(values[-1])
    return Stored(values[0], values[1], bits, levels.shape)


def _tensor(weight: ir.Value) -> Any:
    return weight.const_value
