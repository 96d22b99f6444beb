"""Repairs to the graph that tf2onnx gives."""

import numpy as np
import onnx
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter, inputs, nodes, replace
from keras_xformer.exporting.program import ExportError
from keras_xformer.exporting.traced.passes.fourier import expand_transforms

# A guard is a lookup with this name and then its message, with a slash for each space.
GUARD = "refused"

# The operator that stands in for a part of the graph which is written later.
STAND_IN = "PyFuncStateless"


def check_operators(model: ir.Model, has_stand_ins: bool = False) -> None:
    """Replace what has a standard equivalent, and name whatever else ONNX lacks."""
    expand_operators(model)
    expand_transforms(model)
    opset = model.opset_imports[""]
    used = {node.op_type for node in model.graph.all_nodes()}
    unknown = {name for name in used if not onnx.defs.has(name, opset)}
    if unknown := unknown - ({STAND_IN} if has_stand_ins else set()):
        raise ExportError(
            f"These operators cannot be converted to ONNX: {', '.join(sorted(unknown))}. "
            "Compute that part another way, or export a SavedModel."
        )


def expand_operators(model: ir.Model) -> None:
    """Spell out two that Keras's activations use: `1 - erf(x)` and `exp(x) - 1`."""
    for node in list(model.graph.all_nodes()):
        if node.op_type in ("Erfc", "Expm1") and node.graph is not None:
            one = ir.node("Constant", [], {"value": ir.tensor(np.float32(1))})
            inner = ir.node(node.op_type[:3], node.inputs)
            terms = [one.outputs[0], inner.outputs[0]]
            difference = ir.node("Sub", terms if node.op_type == "Erfc" else terms[::-1])
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [one, inner, difference], node.outputs, difference.outputs
            )


def trim_identities(model: ir.Model) -> None:
    """tf2onnx turns a recurrent layer's tensor lists into these, and leaves their shapes on."""
    for node in nodes(model, "Identity"):
        node.resize_inputs(1)


def allow_empty_reshapes(model: ir.Model) -> None:
    """A size of 0 means empty in TensorFlow, but "keep this axis" in ONNX by default."""
    for node in nodes(model, "Reshape"):
        node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def shape_loop_counters(model: ir.Model) -> None:
    """tf2onnx sometimes loses that they are scalars."""
    for node in nodes(model, "Loop"):
        node.attributes["body"].as_graph().inputs[0].shape = ir.Shape([])


def hide_first_shapes(model: ir.Model) -> None:
    """Slice each loop's first state to its own sizes, which a rounding hides from inference.

    OpenVINO takes sizes that are equal on entering a loop to stay equal. A search in which one
    text ends before the others would then give wrong tokens. It sees through a reshape.
    """
    for node in nodes(model, "Loop"):
        add, body = Inserter(node), node.attributes["body"].as_graph()
        for index in range(2, len(node.inputs)):  # After the limit and the condition.
            first, shape = node.inputs[index], body.inputs[index].shape
            if shape is not None and not shape.is_static():
                sizes = add("Round", add("Cast", add("Shape", first), to=ir.DataType.DOUBLE))
                sizes = add("Cast", sizes, to=ir.DataType.INT64)
                starts = np.zeros(len(shape), np.int64)
                node.replace_input_with(index, add("Slice", first, starts, sizes))


def harden_guards(model: ir.Model) -> None:
    """On a GPU, a lookup out of range gives 0. A reshape of one number to two fails everywhere."""
    for node in nodes(model, "Gather"):
        scope, _, words = str(node.name).partition("/")
        if scope == GUARD:
            add, (zeros, index) = Inserter(node), inputs(node)
            checked = add("Reshape", zeros, add("Add", index, np.ones(1, np.int64)))
            reshape = checked.producer()
            assert reshape is not None
            reshape.name = f"Refused: {words.replace('/', ' ')}."
            # onnxruntime would merge a Squeeze with the reshape, and lose the check.
            replace(node.outputs[0], add("ReduceSum", checked, keepdims=0))


def forget_inner_shapes(model: ir.Model) -> None:
    """A runtime infers them itself, and would trust any that a pass has left stale."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
