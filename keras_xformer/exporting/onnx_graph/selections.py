"""Choices that tf2onnx spells out in arithmetic."""

import onnx_ir as ir

from keras_xformer.exporting.onnx_graph.editing import Before, attribute, match, nodes, replace

_WHERE = (
    "Add",
    ("Mul", ("yes=Cast", "condition"), "a"),
    ("Mul", ("Cast", ("Not", "condition")), "b"),
)

# The types for which onnxruntime has the operator.
_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64)


def restore_where(model: ir.Model) -> None:
    """`condition * a + (not condition) * b` is one operator, and not six."""
    for node in nodes(model, "Add"):
        if (found := match(_WHERE, node.outputs[0])) and attribute(found["yes"], "to") in _TYPES:
            replace(
                node.outputs[0], Before(node)("Where", found["condition"], found["a"], found["b"])
            )
