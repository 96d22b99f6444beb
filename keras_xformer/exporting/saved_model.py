"""Writing a program as a SavedModel."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Input, Program
from keras_xformer.models.task import Task
from keras_xformer.runtime.engines import IDS_SIGNATURE
from keras_xformer.runtime.manifest import ASSETS_FOLDER, MANIFEST, TOKENIZER, write_manifest

Tensors = dict[str, Tensor]

_PYTHON_OPERATORS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


def tensor_spec(spec: Input) -> Any:
    """TensorFlow's form of an input."""
    shape = [None if isinstance(size, str) else size for size in spec.shape]
    return tf.TensorSpec(shape, spec.dtype, spec.name)


def all_nodes(graph: Any) -> list[Any]:
    """The nodes of a `GraphDef`, and of the functions that it calls."""
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def write_saved_model(program: Program, path: Path, include_tokenizer: bool) -> None:
    """Write a fresh module that holds each weight once, and nothing of the optimizer."""
    module = tf.Module()
    with tf.init_scope():
        module.weights = [tf.Variable(value, trainable=False) for value in program.weight_values()]

    # All signatures share this one trace.
    specs = {spec.name: tensor_spec(spec) for spec in program.inputs}
    run = tf.function(
        lambda inputs: program.run(inputs, [tf.identity(weight) for weight in module.weights]),
        input_signature=[specs],
        autograph=False,
    )
    _refuse_python(run.get_concrete_function().graph.as_graph_def())

    def run_with_defaults(tensors: Tensors) -> Any:
        missing = (spec for spec in program.inputs if spec.name not in tensors)
        return run(tensors | {spec.name: tf.constant(spec.default_array()) for spec in missing})

    required = [spec for spec in program.inputs if spec.default is None]
    signatures = {"serving_default": (run_with_defaults, required)}
    if isinstance(program.model, Task):
        signatures[IDS_SIGNATURE] = (run, list(program.inputs))
    with_text = {}
    if isinstance(program.model, Task) and include_tokenizer:
        with_text = _text_signatures(module, program, run_with_defaults)
    signatures |= with_text
    endpoints = {name: _endpoint(*signature) for name, signature in signatures.items()}
    for name, endpoint in endpoints.items():
        setattr(module, "serve" if name == "serving_default" else name, endpoint)
    tf.saved_model.save(
        module,
        str(path),
        signatures=endpoints,
        options=tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )

    manifest = write_manifest(**program.manifest, takes_text=bool(with_text))
    (path / ASSETS_FOLDER).mkdir()
    for name, text in {MANIFEST: manifest, **program.files}.items():
        (path / ASSETS_FOLDER / name).write_text(text, encoding="utf-8")


def _text_signatures(module: Any, program: Program, run: Callable[[Tensors], Tensors]) -> Any:
    try:
        from keras_xformer.exporting.graph_text import NotReproducibleError, graph_tokenizer
        from keras_xformer.exporting.text_signatures import TextSignatures
    except ModuleNotFoundError as error:
        raise ExportError(
            "A SavedModel that takes text needs tensorflow-text. Install it, or leave the "
            "tokenizer out (`include_tokenizer=False`, `--no-tokenizer`)."
        ) from error

    try:
        module.tokenizer = graph_tokenizer(program.model.tokenizer, program.model.task)
    except NotReproducibleError as part:
        print(
            "This SavedModel takes token ids and not raw strings, because tensorflow-text cannot "
            f"reproduce the model's {part}. Its tokenizer is in {ASSETS_FOLDER}/{TOKENIZER}.",
            file=sys.stderr,
        )
        return {}
    options = [spec for spec in program.inputs if spec.default is not None]
    signatures = TextSignatures(program.model, module.tokenizer, run, options)
    return getattr(signatures, program.model.task)()


def _endpoint(function: Callable[[Tensors], Tensors], inputs: Sequence[Input]) -> Any:
    """`function` as a `tf.function` with one named parameter, and any default, for each input."""

    def endpoint(*args: Tensor, **kwargs: Tensor) -> Tensors:
        return function(dict(signature.bind(*args, **kwargs).arguments))

    signature = inspect.Signature(
        [
            inspect.Parameter(
                spec.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=_default(spec),
            )
            for spec in inputs
        ]
    )
    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(endpoint, input_signature=[*map(tensor_spec, inputs)], autograph=False)


def _default(spec: Input) -> Any:
    if spec.default is None:
        return inspect.Parameter.empty
    return spec.default_array() if spec.shape else spec.default


def _refuse_python(graph: Any) -> None:
    if found := _PYTHON_OPERATORS.intersection(node.op for node in all_nodes(graph)):
        raise ExportError(
            f"The model calls back into Python ({', '.join(sorted(found))}), which a SavedModel "
            "cannot hold. Write that part in `keras.ops`."
        )
