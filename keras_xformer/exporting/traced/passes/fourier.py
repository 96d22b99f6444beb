"""Fourier transforms of real signals, of which tf2onnx converts only some at fixed shapes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter, inputs, nodes, replace

_PARTS = {"Real": 0, "Imag": 1}


def left_to_us(traced_nodes: list[Any]) -> dict[str, Any] | None:
    """Handlers that make tf2onnx keep such transforms as they are."""
    if all(node.op != "RFFT" for node in traced_nodes):
        return None
    return {name: (lambda *arguments: None, []) for name in ("RFFT", "ComplexAbs")}


def expand_transforms(model: ir.Model) -> None:
    """Write ONNX's `DFT` for each `RFFT` of which only the parts or the magnitude are read."""
    for node in nodes(model, "RFFT"):
        users = list(node.outputs[0].consumers())
        if node.graph is None or any(x.op_type not in (*_PARTS, "ComplexAbs") for x in users):
            continue
        add = Inserter(node)
        spectrum = _transform(add, *inputs(node))
        for user in users:
            if user.op_type in _PARTS:
                part = add("Gather", spectrum, np.int64(_PARTS[user.op_type]), axis=-1)
            else:
                part = add("ReduceL2", spectrum, np.array([-1], np.int64), keepdims=0)
            replace(user.outputs[0], add("Cast", part, to=user.outputs[0].dtype))
            node.graph.remove(user, safe=True)
        node.graph.remove(node, safe=True)


def _transform(add: Inserter, signals: ir.Value, length: ir.Value) -> ir.Value:
    """`(..., length)` to `(..., length // 2 + 1, 2)`. TensorFlow has padded the signals."""
    one, two = np.array([1], np.int64), np.array([2], np.int64)
    length = add("Cast", length, to=ir.DataType.INT64)
    # In float32, onnxruntime is imprecise at a length that is no power of two.
    rows = add("Cast", add("Flatten", signals, axis=-1), to=ir.DataType.DOUBLE)
    # Opset 20 changes how the axis is given. With three axes, the default is the same in both.
    spectrum = add("DFT", add("Unsqueeze", rows, two), add("Squeeze", length), onesided=1)
    bins = add("Add", add("Div", length, two), one)
    return add("Reshape", spectrum, add("Concat", add("Shape", signals, end=-1), bins, two, axis=0))
