"""Runs of small operators that one operator can do in a single pass over memory.

Attention is left as a matmul, a sum, a softmax and a matmul. onnxruntime folds the scaling and
the transposition into the first, and ONNX's own `Attention` is no faster there.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import (
    Found,
    Inserter,
    attribute,
    constant,
    inputs,
    is_weight,
    match,
    nodes,
    replace,
)
from keras_xformer.exporting.opsets import GELU_OPSET, use_opset

_CENTRED = ("centred=Sub", "x", ("mean=ReduceMean", "x", "axes"))
_DRIFT = ("ReduceMean", "centred", "_")  # Zero, but for rounding.
_VARIANCE = ("Sub", ("ReduceMean", ("Mul", "centred", "centred"), "_"), ("Mul", _DRIFT, _DRIFT))
_SCALE = ("Reciprocal", ("Sqrt", ("Add", ("Max", _VARIANCE, 0), "epsilon")))
_LAYER_NORM = ("Mul", _CENTRED, ("Mul", _SCALE, "gamma"))

_WHERE = (
    "Add",
    ("Mul", ("yes=Cast", "condition"), "a"),
    ("Mul", ("Cast", ("Not", "condition")), "b"),
)

# The types for which onnxruntime has `Where`.
_WHERE_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64)

_EXACT_GELU = ("Mul", ("Mul", "x", 0.5), ("Add", ("Erf", ("Mul", "x", 0.5**0.5)), 1))
_CUBIC = ("Add", "x", ("Mul", ("Pow", "x", 3), 0.044715))
_TANH_GELU = ("Mul", ("Mul", "x", 0.5), ("Add", ("Tanh", ("Mul", _CUBIC, (2 / np.pi) ** 0.5)), 1))


def fuse_norms(model: ir.Model) -> None:
    """Layer norms become `LayerNormalization`, and RMS norms take the form that runtimes fuse."""
    for pattern in (("Add", _LAYER_NORM, "beta"), _LAYER_NORM):
        for node in nodes(model, str(pattern[0])):
            found = match(pattern, node.outputs[0])
            if (
                found
                and _is_over_width(found)
                and (epsilon := constant(found["epsilon"])) is not None
            ):
                given = [found[name] for name in ("x", "gamma", "beta") if name in found]
                norm = Inserter(node)("LayerNormalization", *given, axis=-1, epsilon=epsilon.item())
                replace(node.outputs[0], norm)
    for node in nodes(model, "ReduceMean"):
        found = match(("Mul", "x", "x"), node.inputs[0])
        if found and found["x"].dtype == ir.DataType.FLOAT:
            node.replace_input_with(0, Inserter(node)("Pow", found["x"], np.float32(2)))


def _is_over_width(found: Found) -> bool:
    shape, axes = found["x"].shape, constant(found["axes"])
    if shape is None or axes is None or axes.tolist() not in ([-1], [len(shape) - 1]):
        return False
    vectors = [found[name].shape for name in ("gamma", "beta") if name in found]
    return all(vector is not None and tuple(vector) == (shape[-1],) for vector in vectors)


def fuse_gelu(model: ir.Model) -> None:
    """Both forms become `Gelu`. The operators that we use mean the same in its later opset."""
    for node in nodes(model, "Mul"):
        for pattern, approximate in ((_EXACT_GELU, "none"), (_TANH_GELU, "tanh")):
            found = match(pattern, node.outputs[0])
            if found and found["x"].dtype == ir.DataType.FLOAT:
                replace(
                    node.outputs[0], Inserter(node)("Gelu", found["x"], approximate=approximate)
                )
                use_opset(model, GELU_OPSET)


def fuse_matmuls(model: ir.Model) -> None:
    """A matmul with a weight takes in the weight's transposition and the bias after it."""
    for node in nodes(model, "MatMul"):
        x, weight = inputs(node)
        options: dict[str, Any] = {}
        found = match(("Transpose", "weight"), weight)
        if found and tuple(attribute(weight, "perm", (1, 0))) == (1, 0):
            weight, options = found["weight"], {"transB": 1}
        if not (is_weight(weight, 2) and x.shape is not None and len(x.shape) == 2):
            continue
        result, bias = node.outputs[0], []
        readers = result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Add" and readers[0].graph is node.graph:
            width = _sizes(weight)[0 if options else 1]
            bias = [x for x in inputs(readers[0]) if is_weight(x, 1) and _sizes(x) == (width,)]
        if bias and not result.is_graph_output():
            replace(readers[0].outputs[0], Inserter(node)("Gemm", x, weight, *bias, **options))
        elif options:
            replace(result, Inserter(node)("Gemm", x, weight, **options))


def _sizes(weight: ir.Value) -> tuple[Any, ...]:
    assert weight.const_value is not None
    return tuple(weight.const_value.shape)


def restore_where(model: ir.Model) -> None:
    """`condition * a + (not condition) * b` is one operator, and not six."""
    for node in nodes(model, "Add"):
        found = match(_WHERE, node.outputs[0])
        if found and attribute(found["yes"], "to") in _WHERE_TYPES:
            where = Inserter(node)("Where", found["condition"], found["a"], found["b"])
            replace(node.outputs[0], where)
