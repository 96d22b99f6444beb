"""Writing a program as a SavedModel."""

import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.backend.kernels import never_converted
from keras_xformer.exporting.program import ExportError, Input, Program, compare
from keras_xformer.exporting.traced.graph_facts import captured_tables
from keras_xformer.exporting.traced.signatures import signatures_of
from keras_xformer.exporting.traced.signatures.base import Tensors
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.models.task import Task
from keras_xformer.runtime.engines import IDS_SIGNATURE, NAMED_IDS_SIGNATURE
from keras_xformer.runtime.manifest import ASSETS_FOLDER, MANIFEST, TOKENIZER, write_manifest
from keras_xformer.tasks.limits import MAX_REQUEST_TOKENS

_log = logging.getLogger(__name__)

_PYTHON_OPERATORS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})

# A call through `signatures` must give every input. So `with_options` and `from_ids` keep to these
# optional ones for good, and any that is added later is reached by name.
_FIXED_OPTIONS = """
    num_beams num_return_sequences max_new_tokens min_new_tokens length_penalty
    length_penalty_offset do_sample temperature top_k top_p seed repetition_penalty
    no_repeat_ngram_size first_row score_input cache
""".split()
_NAMED_OPTIONS = [
    Input("option_names", "string", ("options",), default=""),
    Input("option_values", "float64", ("options",), default=0),
]

_TRIAL_TEXTS = [
    "The cat got fat.",
    "Anna Smith's firm, in New York?",
    " ",
    " Zwo\u0308lf\tBoxka\u0308mpfer, 12 \u732b \U0001f408 </s> ",
]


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

    # All signatures share this one trace. A `tf.function` would be traced again as it is saved.
    specs = {spec.name: tensor_spec(spec) for spec in program.inputs}
    function = tf.function(
        lambda inputs: program.run(inputs, [tf.identity(weight) for weight in module.weights]),
        input_signature=[specs],
        autograph=False,
    )
    with never_converted():
        run = function.get_concrete_function()
    _refuse_python(run.graph.as_graph_def())
    module.tables = captured_tables(program.model, run.graph)

    def run_with_defaults(tensors: Tensors) -> Any:
        missing = (spec for spec in program.inputs if spec.name not in tensors)
        return run(tensors | {spec.name: tf.constant(spec.default_array()) for spec in missing})

    required = [spec for spec in program.inputs if spec.default is None]
    signatures = {"serving_default": (run_with_defaults, required)}
    if isinstance(program.model, Task) or len(required) < len(program.inputs):
        names = IDS_SIGNATURE, NAMED_IDS_SIGNATURE
        signatures |= _with_options(names, run_with_defaults, required, program)
    with_text = {}
    if isinstance(program.model, Task) and program.model.processor.takes_ids and include_tokenizer:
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
    """Those on raw strings, which `signatures/` defines. `run` has defaults for all options."""
    model = program.model
    try:
        from keras_xformer.exporting.traced.graph_text import NotReproducibleError, graph_tokenizer
    except ModuleNotFoundError as error:
        raise ExportError(
            "A SavedModel that takes text needs tensorflow-text. Install it, or leave the "
            "tokenizer out (`include_tokenizer=False`, `--no-tokenizer`)."
        ) from error

    try:
        module.tokenizer = graph_tokenizer(model.tokenizer, model.task)
    except NotReproducibleError as part:
        _log.warning(
            "This SavedModel takes token ids and not raw strings, because tensorflow-text cannot "
            f"reproduce the model's {part}. Its tokenizer is in {ASSETS_FOLDER}/{TOKENIZER}."
        )
        return {}

    def run_ragged(rows: Tensor, **options: Tensor) -> Tensors:
        count, longest = rows.nrows(), tf.reduce_max(rows.row_lengths())
        message = f"A request may hold {MAX_REQUEST_TOKENS} tokens with its padding."
        with tf.control_dependencies(
            [tf.debugging.Assert(count * tf.maximum(longest, 0) <= MAX_REQUEST_TOKENS, [message])]
        ):
            ids, any_rows = rows.to_tensor(), tf.sign(rows.nrows("int32"))
            mask = tf.sequence_mask(rows.row_lengths(), dtype="int64")
        # It cannot run on nothing.
        ids, mask = (tf.pad(x, [[0, 1 - any_rows], [0, 1 - any_rows]]) for x in (ids, mask))
        outputs = run({"input_ids": ids, "attention_mask": mask, **options})
        return {name: x[: any_rows * tf.shape(x)[0]] for name, x in outputs.items()}

    signatures: dict[str, Any] = {}
    defined = signatures_of(model.task).define(model, module.tokenizer, run_ragged)
    for name, signature in defined.items():
        inputs = [Input(text, "string", ("batch",)) for text in signature.inputs]
        if signature.takes_options:
            names = name, "with_named_options"
            signatures |= _with_options(names, signature.function, inputs, program)
        else:
            signatures[name] = (signature.function, inputs)
    return signatures


def _with_options(
    names: tuple[str, str], function: Any, inputs: list[Input], program: Program
) -> dict[str, Any]:
    """A signature with an input for each option, and one with lists of names and values."""
    optional = [spec for spec in program.inputs if spec.default is not None]
    scalars = [spec for spec in optional if not spec.shape]

    def by_name(tensors: Tensors) -> Any:
        given, values = (tensors.pop(spec.name) for spec in _NAMED_OPTIONS)
        is_named = tf.expand_dims(given, 1) == [spec.name for spec in scalars]  # (given, options)
        times = tf.reduce_sum(tf.cast(is_named, "int32"), axis=0)
        is_valid = (tf.reduce_sum(times) == tf.size(given)) & tf.reduce_all(times <= 1)
        known = ", ".join(spec.name for spec in scalars)
        tf.debugging.Assert(is_valid, [f"Name each option at most once, out of {known}."])
        tf.debugging.Assert(tf.size(given) == tf.size(values), ["Give one value for each name."])
        chosen = tf.reduce_sum(tf.where(is_named, tf.expand_dims(values, 1), 0), axis=0)
        chosen = tf.where(times > 0, chosen, tf.constant([x.default for x in scalars], "float64"))
        is_whole = (chosen == tf.round(chosen)) | [x.dtype != "int64" for x in scalars]
        tf.debugging.Assert(tf.reduce_all(is_whole), ["An option that counts must be whole."])
        for spec, value in zip(scalars, tf.unstack(chosen, len(scalars)), strict=True):
            tensors[spec.name] = tf.cast(value, spec.dtype)
        return function(tensors)

    signatures = {names[0]: (function, inputs + [x for x in optional if x.name in _FIXED_OPTIONS])}
    return signatures | ({names[1]: (by_name, inputs + _NAMED_OPTIONS)} if scalars else {})


@counting_unspelled(report=False)
def verify_text(exported: Any) -> None:
    """Compare what the SavedModel makes of raw strings with what the task's text method does."""
    signatures, saved = signatures_of(exported.task), exported.engine.saved_model
    limit = exported._max_text_length
    texts = [text for text in _TRIAL_TEXTS if len(exported.tokenizer.encode(text)) <= limit]
    texts, options = signatures.trial_inputs(exported, texts), signatures.trial_options
    columns = zip(*texts, strict=True) if texts and not isinstance(texts[0], str) else [texts]
    served = (saved.with_options if options else saved.serve)(*map(tf.constant, columns), **options)
    results = signatures.spec.trial.results(exported, texts, **options)
    for name, wanted in signatures.as_served(results).items():
        got = served[name].numpy()
        if got.dtype != object:
            # A blank text's estimate is NaN.
            compare(name, np.nan_to_num(got), np.nan_to_num(wanted.reshape(got.shape)))
        elif [text.decode() for text in got.ravel()] != wanted.ravel().tolist():
            raise ExportError(f"For raw text the SavedModel gives {got}, not {wanted}.")


def _endpoint(function: Callable[[Tensors], Tensors], inputs: Sequence[Input]) -> Any:
    """`function` as a `tf.function` with one named parameter, and any default, for each input."""

    def endpoint(*args: Tensor, **kwargs: Tensor) -> Tensors:
        return function(dict(signature.bind(*args, **kwargs).arguments))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(x.name, kind, default=_default(x)) for x in inputs]
    )
    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(endpoint, input_signature=[*map(tensor_spec, inputs)], autograph=False)


def _default(spec: Input) -> Any:
    """Only a default that is a tensor is written into the signature, for TensorFlow Serving."""
    if spec.default is None:
        return inspect.Parameter.empty
    with tf.init_scope():
        return tf.constant(spec.default_array(), spec.dtype)


def _refuse_python(graph: Any) -> None:
    if found := _PYTHON_OPERATORS.intersection(node.op for node in all_nodes(graph)):
        raise ExportError(
            f"The model calls back into Python ({', '.join(sorted(found))}), which a SavedModel "
            "cannot hold. Write that part in `keras.ops`."
        )
