"""Writing a program as an ONNX file."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf
from onnx_ir.passes import common
from tf2onnx import optimizer, tf_loader, tfonnx

from keras_xformer import __version__
from keras_xformer.backend.devices import HALF
from keras_xformer.exporting.direct.builder import Builder
from keras_xformer.exporting.onnx_editing import inputs as inputs_of
from keras_xformer.exporting.onnx_saving import save_onnx
from keras_xformer.exporting.opsets import OPSET
from keras_xformer.exporting.program import ExportError, Program, refuse_strings, value_of
from keras_xformer.exporting.traced import passes
from keras_xformer.exporting.traced.passes import fourier, repairs
from keras_xformer.exporting.traced.saved_model import all_nodes, tensor_spec
from keras_xformer.runtime.manifest import MANIFEST, write_manifest

# Of tf2onnx's optimizers, `reshape_optimizer` breaks the reshape of an empty cache, and
# `optimize_transpose` transposes the whole cache in each step. Our passes do the rest sooner.
_OPTIMIZERS = {"fold_constants": optimizer.ConstFoldOptimizer}


def write_onnx(program: Program, path: Path, opset: int, embedded: bool = True) -> None:
    """Convert the program with its weights as inputs, and attach them afterwards.

    Given the weights themselves, tf2onnx copies them many times over and stores tied ones twice.
    Here each is read only as it is written.
    """
    refuse_strings(program, "an ONNX file")
    if shared := program.outputs.keys() & {spec.name for spec in program.inputs}:
        raise ExportError(
            f"In ONNX, an input and an output cannot both be named `{min(shared)}`. Rename one."
        )
    weights = {f"{w.path}:{i}": _lazy_tensor(w) for i, w in enumerate(program.weights)}
    model = _convert(program, weights)
    spliced = [x for x in (program.encoder, program.decoder) if x]
    repairs.check_operators(model, has_stand_ins=bool(spliced))
    values = {str(value.name): value for value in model.graph.inputs}
    for name, weight in weights.items():
        if name in values:
            model.graph.inputs.remove(values[name])
        else:
            values[name] = ir.Value(name=name, shape=weight.shape, type=ir.TensorType(weight.dtype))
        _attach(model.graph, values[name], weight)
    passes.tidy(model, opset)
    stored = {id(w): values[name] for w, name in zip(program.weights, weights, strict=False)}
    builder = Builder(model)
    for stack in spliced:
        stack.splice(builder, stored, opset)
    common.RemoveUnusedNodesPass()(model)
    if not program.decoder:
        repairs.hide_first_shapes(model)

    for spec in program.inputs:
        values[spec.name].shape = ir.Shape(spec.shape)
        if spec.default is not None:  # An input that is also an initializer may be left out.
            _attach(model.graph, values[spec.name], ir.tensor(spec.default_array()))
    for output, shape in zip(model.graph.outputs, program.outputs.values(), strict=True):
        output.shape = ir.Shape(shape)
    model.producer_name, model.producer_version = "keras_xformer", __version__
    model.metadata_props.update({MANIFEST: write_manifest(**program.manifest), **program.files})
    save_onnx(model, path, embedded)


def _lazy_tensor(weight: Any) -> Any:
    dtype = ir.DataType.from_numpy(np.dtype("float32" if weight.dtype in HALF else weight.dtype))
    return ir.LazyTensor(lambda: ir.tensor(value_of(weight)), dtype, ir.Shape(weight.shape))


def _attach(graph: ir.Graph, value: ir.Value, tensor: Any) -> None:
    tensor.name, value.const_value = value.name, tensor
    graph.register_initializer(value)


def _convert(program: Program, weights: dict[str, Any]) -> ir.Model:
    """Its inputs are the program's, then the `weights` that it reads. Large constants join them."""
    names = [spec.name for spec in program.inputs]

    def function(inputs: list[Any], weights: list[Any]) -> list[Any]:
        outputs = program.run(dict(zip(names, inputs, strict=True)), weights)
        return [outputs[name] for name in program.outputs]

    traced = tf.function(function, autograph=False).get_concrete_function(
        [tensor_spec(spec) for spec in program.inputs],
        [tf.TensorSpec(weight.shape.numpy(), weight.dtype.numpy()) for weight in weights.values()],
    )
    for index, tensor in enumerate(traced.captured_inputs):
        if tensor.dtype == tf.resource:
            raise ExportError(
                "The model reads a lookup table or a variable that is not a Keras weight, which an "
                "ONNX file cannot hold. Export the layers after the lookup, or a SavedModel."
            )
        weights[f"constant:{index}"] = ir.tensor(tensor.numpy())
    inputs = [tensor.name for tensor in traced.inputs]
    outputs = [tensor.name for tensor in traced.outputs]
    renames = dict(zip(inputs + outputs, [*names, *weights, *program.outputs], strict=True))
    # TensorFlow's optimizer would fill a tensor for each, also for those of a spliced stack.
    unread = [x for x in traced.inputs[len(names) :] if not x.consumers()]
    inputs = [name for name in inputs if name not in {x.name for x in unread}]
    try:
        with _silenced(), tf.device("/cpu:0"):
            with tf.Graph().as_default():
                simplified = tf_loader.tf_optimize(inputs, outputs, _graph_def(traced, unread))
            with tf.Graph().as_default() as graph:
                tf.import_graph_def(simplified, name="")
                converted = tfonnx.process_tf_graph(
                    graph,
                    continue_on_error=True,  # What is left unconverted is named afterwards.
                    opset=OPSET,
                    custom_op_handlers=fourier.left_to_us(all_nodes(simplified)),
                    input_names=inputs,
                    output_names=outputs,
                    tensors_to_rename=renames,
                )
            converted = optimizer.optimize_graph(converted, False, _OPTIMIZERS)
            model = ir.from_proto(converted.make_model(program.model.name))
            _note_shapes(model.graph, converted)
    except Exception as error:  # tf2onnx raises errors of every type.
        raise ExportError(f"The model cannot be converted to ONNX: {error}") from error
    assert isinstance(model, ir.Model)
    return model


def _note_shapes(graph: ir.Graph, converted: Any) -> None:
    """Give each value the type and the sizes that tf2onnx has for it, but does not write."""
    for node in graph:
        for value in node.outputs:
            shape, dtype = converted.get_shape(value.name), converted.get_dtype(value.name)
            if node.op_type == "Split" and len(shape or ()) != len(inputs_of(node)[0].shape or ()):
                shape = None  # For an `unstack`, it has the shape after the squeeze that follows.
            if dtype and not value.is_graph_output():
                value.dtype = ir.DataType(dtype)
                sizes = [size if size >= 0 else None for size in shape or ()]
                value.shape = None if shape is None else ir.Shape(sizes)
        for name, body in converted.contained_graphs.get(node.name, {}).items():
            _note_shapes(node.attributes[name].as_graph(), body)


def _graph_def(traced: Any, unread: list[Any]) -> Any:
    """The graph, with its loops and branches marked to stay whole.

    tf2onnx's own way there freezes variables, of which there are none, and registers functions
    under names that clash with those of the next export.
    """
    graph = traced.graph.as_graph_def(add_shapes=True)
    left_out = {tensor.op.name for tensor in unread}
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in left_out:
            del graph.node[index]
    for node in all_nodes(graph):
        if "_lower_using_switch_merge" in node.attr:
            node.attr["_lower_using_switch_merge"].b = False
    return graph


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hold back tf2onnx's log, and TensorFlow's notes on the deprecated calls that it makes."""
    loggers = {logger: logger.level for logger in (logging.getLogger("tf2onnx"), tf.get_logger())}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
