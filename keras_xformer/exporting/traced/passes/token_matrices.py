"""Keeping tokens as the rows of a matrix from one matmul to the next.

Layers return `(batch, length, width)`, and the next one flattens that again. In a step on a few
tokens, such idle operators cost about as much as those that compute.
"""

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import (
    Inserter,
    attribute,
    constant,
    graphs,
    inputs,
    replace,
)
from keras_xformer.exporting.traced.passes.shapes import RESHAPES_TO, Size, Sizes

_BY_TOKEN = frozenset("Add Div LayerNormalization Mul Pow ReduceMean Sqrt".split())


def keep_rows(model: ir.Model) -> None:
    """Do on matrices what is done to each token alone between a reshape and the next."""
    sizes = Sizes()
    for graph in graphs(model):
        flat: dict[ir.Value, ir.Value] = {}  # From a value with three axes to the same with two.
        targets: dict[tuple[Size, ...], ir.Value] = {}  # What reshapes to each such shape.
        for node in list(graph):
            sizes.learn(node)
            output, shape = node.outputs[0], sizes.shape(node.outputs[0]) or []
            if node.op_type == "Reshape":
                source = inputs(node)[0]
                before = sizes.shape(source) or []
                if before[-1:] != shape[-1:]:
                    continue
                if (len(before), len(shape)) == (2, 3):
                    flat[output] = source
                    targets.setdefault(tuple(shape), inputs(node)[1])
                elif len(shape) == 2 and source in flat:
                    sizes.shapes[flat[source]] = shape
                    replace(output, flat[source])
            elif len(shape) == 3 and (rows := _on_rows(node, shape, sizes, flat)):
                flat[output] = rows
                if target := targets.get(tuple(shape)):  # For whatever still needs three axes.
                    whole = Inserter(node)("Reshape", rows, target, allowzero=1)
                    flat[whole], sizes.shapes[whole] = rows, shape
                    rows.meta[RESHAPES_TO] = target
                    replace(output, whole)


def _on_rows(
    node: ir.Node, shape: list[Size], sizes: Sizes, flat: dict[ir.Value, ir.Value]
) -> ir.Value | None:
    add, given = Inserter(node), inputs(node)
    if node.op_type not in _BY_TOKEN or not any(value in flat for value in given):
        return None
    if node.op_type == "ReduceMean":
        axes = constant(given[-1])
        if axes is None or axes.tolist() not in ([-1], [2]):
            return None
        return add("ReduceMean", flat[given[0]], np.array([-1]), keepdims=1)
    if attribute(node.outputs[0], "axis", -1) != -1:
        return None
    arguments = []
    for value in given:
        own = sizes.shape(value)
        if own is not None and len(own) <= 1:  # The same for every token.
            arguments.append(value)
        elif own is not None and len(own) == 3 and own[:2] == shape[:2] and not own[2].unknowns:
            if value not in flat:
                flat[value] = add("Reshape", value, np.array([-1, own[2].factor]), allowzero=1)
            arguments.append(flat[value])
        else:
            return None
    rows = add(node.op_type, *arguments, **{k: x.value for k, x in node.attributes.items()})
    rows.dtype, rows.shape = node.outputs[0].dtype or ir.DataType.FLOAT, ir.Shape([None, None])
    return rows
