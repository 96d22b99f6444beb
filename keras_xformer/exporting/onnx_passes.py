"""Repairs to the graph that tf2onnx gives."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.program import ExportError


def check_operators(model: ir.Model) -> None:
    """Replace what has a standard equivalent, and name whatever else ONNX lacks."""
    expand_operators(model)
    opset = model.opset_imports[""]
    used = {node.op_type for node in model.graph.all_nodes()}
    unknown = {name for name in used if not onnx.defs.has(name, opset)}
    if unknown:
        raise ExportError(
            f"These operators cannot be converted to ONNX: {', '.join(sorted(unknown))}. "
            "Compute that part another way, or export a SavedModel."
        )


def tidy(model: ir.Model) -> None:
    """Apply the passes that every file needs."""
    common.IdentityEliminationPass()(model)
    hoist_loop_invariants(model)
    allow_empty_reshapes(model)
    common.RemoveUnusedNodesPass()(model)
    common.OutputFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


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


def hoist_loop_invariants(model: ir.Model) -> None:
    """Let a loop's body read unchanging values from outside, and stop carrying them as state.

    tf2onnx carries every weight that way, and onnxruntime then cannot prepare it for products.
    """
    for loop in [node for node in model.graph if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        body.inputs[0].shape = ir.Shape([])  # The counter's, which tf2onnx sometimes loses.
        # The node and its body take two values before the state. The body returns one before it.
        carried = len(loop.inputs) - 2
        kept = [i for i in range(carried) if _origin(body.outputs[1 + i]) is not body.inputs[2 + i]]
        for i in sorted(set(range(carried)).difference(kept), reverse=True):
            outer = loop.inputs[2 + i]
            assert outer is not None
            body.outputs.pop(1 + i)
            body.inputs.pop(2 + i).replace_all_uses_with(outer)
            loop.outputs[i].replace_all_uses_with(outer, replace_graph_outputs=True)
        results = [*kept, *range(carried, len(loop.outputs))]
        inputs = [*loop.inputs[:2], *(loop.inputs[2 + i] for i in kept)]
        slim = ir.node("Loop", inputs, {"body": body}, num_outputs=len(results), name=loop.name)
        old_outputs = [loop.outputs[i] for i in results]
        ir.convenience.replace_nodes_and_values(
            model.graph, loop, [loop], [slim], old_outputs, slim.outputs
        )


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def allow_empty_reshapes(model: ir.Model) -> None:
    """A size of 0 means empty in TensorFlow, but "keep this axis" in ONNX by default."""
    for node in model.graph.all_nodes():
        if node.op_type == "Reshape":
            node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)
