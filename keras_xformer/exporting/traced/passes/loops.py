"""Keeping out of a loop what is the same in each of its steps."""

import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import inputs, is_fixed


def drop_unchanging_state(model: ir.Model) -> None:
    """Let a loop's body read unchanging values from outside, and stop carrying them as state.

    tf2onnx carries every weight that way, and onnxruntime then cannot prepare it for matmuls.
    """
    for loop in [node for node in model.graph if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        # The node and its body take two values before the state. The body returns one before it.
        carried = len(loop.inputs) - 2
        origins = [*map(_origin, body.outputs)]
        kept = [
            i
            for i, state in enumerate(body.inputs[2:])
            if origins[1 + i] is not state or origins.count(state) > 1  # Another may be set to it.
        ]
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


def hoist_invariants(model: ir.Model) -> None:
    """Compute before a loop what its body computes from outer values alone."""
    for loop in [node for node in model.graph if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        for value in list(body.initializers.values()):
            model.graph.register_initializer(body.initializers.pop(str(value.name)))
        for node in list(body):
            stays = is_fixed(node) or any(value.is_graph_output() for value in node.outputs)
            if not stays and all(value.graph is not body for value in inputs(node)):
                body.remove(node)
                model.graph.insert_before(loop, node)
