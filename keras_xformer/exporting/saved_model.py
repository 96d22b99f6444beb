"""Writing a program as a SavedModel."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Input, Program
from keras_xformer.models import Translator
from keras_xformer.runtime.engines import IDS_SIGNATURE
from keras_xformer.runtime.manifest import ASSETS_FOLDER, MANIFEST, write_manifest

Tensors = dict[str, Tensor]

_PYTHON_OPERATORS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


def tensor_spec(spec: Input) -> Any:
    """TensorFlow's form of an input."""
    shape = [None if isinstance(size, str) else size for size in spec.shape]
    return tf.TensorSpec(shape, spec.dtype, spec.name)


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

    model = program.model
    is_task = isinstance(model, Translator)
    required = [spec for spec in program.inputs if spec.default is None]
    endpoints = {
        "serving_default": _endpoint(lambda x: run(_completed(x, program.inputs)), required)
    }
    if is_task:
        endpoints[IDS_SIGNATURE] = _endpoint(run, program.inputs)
    takes_text = is_task and include_tokenizer
    if takes_text:
        endpoints |= _text_endpoints(module, model, run, program.inputs)
    for name, endpoint in endpoints.items():
        setattr(module, "serve" if name == "serving_default" else name, endpoint)
    tf.saved_model.save(
        module,
        str(path),
        signatures=endpoints,
        options=tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )

    manifest = write_manifest(**program.manifest, takes_text=takes_text)
    (path / ASSETS_FOLDER).mkdir()
    for name, text in {MANIFEST: manifest, **program.files}.items():
        (path / ASSETS_FOLDER / name).write_text(text, encoding="utf-8")


def _text_endpoints(
    module: Any, model: Translator, run: Callable[[Tensors], Tensors], inputs: Sequence[Input]
) -> dict[str, Any]:
    try:
        from keras_xformer.exporting.graph_tokenizer import GraphTokenizer
    except ImportError as error:
        raise ExportError(
            "A SavedModel that takes text needs tensorflow-text. Install it, or leave the "
            "tokenizer out (`include_tokenizer=False`, `--no-tokenizer`)."
        ) from error

    tokenizer = module.tokenizer = GraphTokenizer(model.tokenizer, model.max_length)
    options = [spec for spec in inputs if spec.default is not None]

    def translate(tensors: Tensors) -> Tensors:
        count = tf.size(tensors["text"])  # The network cannot run on no rows at all.
        ids = tokenizer.encode(tf.concat([tensors.pop("text"), [""]], 0)[: tf.maximum(count, 1)])
        outputs = run(
            _completed({"input_ids": ids, "attention_mask": tf.sign(ids), **tensors}, inputs)
        )
        results = {"text": tokenizer.decode(outputs["sequences"]), "scores": outputs["scores"]}
        return {name: x[: tf.sign(count) * tf.shape(x)[0]] for name, x in results.items()}

    text = Input("text", "string", ("batch",))
    return {
        "serving_default": _endpoint(lambda tensors: {"text": translate(tensors)["text"]}, [text]),
        "with_options": _endpoint(translate, [text, *options]),
    }


def _completed(tensors: Tensors, inputs: Sequence[Input]) -> Tensors:
    """With the default for each input that is missing."""
    missing = (spec for spec in inputs if spec.name not in tensors)
    return tensors | {spec.name: tf.constant(spec.default, spec.dtype) for spec in missing}


def _endpoint(function: Callable[[Tensors], Tensors], inputs: Sequence[Input]) -> Any:
    """`function` as a `tf.function` with one named parameter, and any default, for each input."""

    def endpoint(*args: Tensor, **kwargs: Tensor) -> Tensors:
        return function(dict(signature.bind(*args, **kwargs).arguments))

    signature = inspect.Signature(
        [
            inspect.Parameter(
                spec.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if spec.default is None else spec.default,
            )
            for spec in inputs
        ]
    )
    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(endpoint, input_signature=[*map(tensor_spec, inputs)], autograph=False)


def _refuse_python(graph: Any) -> None:
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    if found := _PYTHON_OPERATORS.intersection(node.op for node in nodes):
        raise ExportError(
            f"The model calls back into Python ({', '.join(sorted(found))}), which a SavedModel "
            "cannot hold. Write that part in `keras.ops`."
        )
