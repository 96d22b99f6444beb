"""The export of a Keras model that is not a task: its forward pass, on inputs that are inferred.

Keras remembers only the shapes of the first call, so its own signature for a subclassed model has
float inputs of one length. Here it is found out which inputs are ids, and which axes may vary.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Input, Program, compare
from keras_xformer.exporting.saved_model import tensor_spec
from keras_xformer.networks.shapes import Network
from keras_xformer.runtime.exported import ExportedModel

_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")

# Shorter ones are for models with few positions.
_SAMPLE_LENGTHS = (23, 8, 3)

# Operations through which ids may pass on their way to a lookup.
_CARRIERS = frozenset(
    {"Cast", "ConcatV2", "ExpandDims", "Identity", "Reshape", "Slice", "Squeeze", "StridedSlice"}
)


class Signature(NamedTuple):
    """How a model's inputs are nested, their descriptions, and a length that it can take."""

    structure: Any
    inputs: list[Input]
    longest: int


def forward(model: keras.Model, structure: Any, tensors: Sequence[Tensor]) -> Any:
    """The model's outputs for its flattened inputs."""
    inputs = keras.tree.pack_sequence_as(structure, [*map(ops.convert_to_tensor, tensors)])
    if isinstance(model, keras.Sequential | keras.Function):
        return model.call(inputs, training=False)  # `__call__` insists on the length first seen.
    return model(inputs, training=False)


def infer_signature(model: keras.Model, input_signature: Any) -> Signature:
    """The most general signature with which the model runs and can be traced."""
    given = input_signature is not None
    if given and isinstance(input_signature, list | tuple) and len(input_signature) == 1:
        input_signature = input_signature[0]  # Keras lists the arguments of `call`.
    structure = input_signature if given else _remembered(model)
    specs = keras.tree.flatten(structure)
    dtypes = [keras.backend.standardize_dtype(spec.dtype) for spec in specs]
    if "string" in dtypes:
        raise ExportError("The model takes strings. Export the part after its tokenizer.")
    if not given:
        dtypes = _with_ids(model, structure, dtypes)
    names = _names(structure, dtypes)

    # Which inputs' second axis is a length: those of ids, of sequences of vectors, and perhaps of
    # float masks, which are as long as the ids.
    sure = {i for i, s in enumerate(specs) if len(s.shape) > (2 if "float" in dtypes[i] else 1)}
    lengths = {specs[i].shape[1] for i in sure}
    likely = {i for i, s in enumerate(specs) if len(s.shape) > 1 and s.shape[1] in lengths}
    choices = [set[int]()] if given else [likely, sure, set()]

    def described(loose: set[int], shared: bool) -> tuple[Input, ...]:
        inputs = []
        for i, (name, spec, dtype) in enumerate(zip(names, specs, dtypes, strict=True)):
            shape: list[int | str] = []
            for axis, size in enumerate(spec.shape):
                if axis == 0 and (size is None or not given):
                    shape.append("batch")
                elif size is None or (axis == 1 and i in loose):
                    label = "length" if axis == 1 else f"axis_{axis}"
                    shape.append(label if shared or len(specs) == 1 else f"{name}_{label}")
                else:
                    shape.append(size)
            inputs.append(Input(name, dtype, tuple(shape)))
        return tuple(inputs)

    failure = None
    candidates = dict.fromkeys(described(x, shared) for x in choices for shared in (False, True))
    for inputs, longest in itertools.product(candidates, _SAMPLE_LENGTHS):
        signature = Signature(structure, list(inputs), longest)
        try:
            for trial in range(2):
                arrays = sample_inputs(signature, model, trial).values()
                forward(model, structure, list(arrays))
            _trace(model, structure, [*map(tensor_spec, inputs)])
            return signature
        except (ValueError, TypeError, tf.errors.OpError) as error:
            failure = error
    raise ExportError(
        "The model does not run on numeric sample inputs of "
        f"{[(spec.dtype, spec.shape) for spec in inputs]}. Describe them in `input_signature`."
    ) from failure


def sample_inputs(signature: Signature, model: keras.Model, trial: int) -> dict[str, Any]:
    """Inputs at sizes that differ by trial and by axis. Ids end in padding."""
    random = np.random.default_rng(trial)
    inputs = signature.inputs
    axes = dict.fromkeys(
        size for spec in inputs for size in spec.shape[1:] if isinstance(size, str)
    )
    sizes = {axis: max(1, signature.longest - i - trial) for i, axis in enumerate(axes)}
    sizes["batch"] = 3 - 2 * trial
    tables = [w.shape[0] for w in model.weights if w.name == "embeddings"]
    samples = {}
    for spec in inputs:
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        values: Any
        if "float" in spec.dtype:
            values = random.normal(size=shape)
        else:
            values = random.integers(1, max(min(tables, default=2), 2), shape)
            if len(shape) > 1:
                values[-1, shape[1] // 2 + 1 :] = 0
        samples[spec.name] = values.astype(spec.dtype)
    return samples


def _trace(model: keras.Model, structure: Any, specs: list[Any]) -> Any:
    traced = tf.function(lambda *xs: forward(model, structure, xs), autograph=False)
    return traced.get_concrete_function(*specs)


def _remembered(model: keras.Model) -> Any:
    """Specs of the inputs that the model was defined with, or was first called on."""
    if isinstance(model, Network):
        specs = [keras.InputSpec("int64", (None, None), name=name) for name in model.id_inputs]
        return specs if len(specs) > 1 else specs[0]
    if isinstance(model, keras.Sequential) and model.built:
        return model.inputs[0]
    if isinstance(model, keras.Function):
        return model.input
    shape = (model.get_build_config() or {}).get("input_shape")
    shape = shape["input_shape"] if isinstance(shape, dict) and "input_shape" in shape else shape
    if not model.built or shape is None:
        raise ExportError(
            "The model's inputs are unknown. Pass `input_signature`, or build the model by calling "
            "it on one argument, which may be a list or a dictionary."
        )
    return keras.tree.map_shape_structure(lambda s: keras.InputSpec("float32", tuple(s)), shape)


def _with_ids(model: keras.Model, structure: Any, dtypes: list[str]) -> list[str]:
    """`dtypes`, with int64 for each float input that the model casts to ids or a mask."""
    shapes = [(None, *spec.shape[1:]) for spec in keras.tree.flatten(structure)]
    try:
        graph = _trace(model, structure, [*map(tf.TensorSpec, shapes, dtypes)])
    except (ValueError, TypeError):  # It takes no floats where it needs ids.
        is_ids = [len(shape) == 2 for shape in shapes]
    else:
        is_ids = [_becomes_integer(tensor) for tensor in graph.inputs[: len(dtypes)]]
    return [
        ("int64" if ids else "float32") if "float" in dtype else dtype
        for dtype, ids in zip(dtypes, is_ids, strict=True)
    ]


def _becomes_integer(tensor: Any) -> bool:
    return bool(tensor.dtype.is_integer or tensor.dtype.is_bool) or any(
        _becomes_integer(user.outputs[0]) for user in tensor.consumers() if user.type in _CARRIERS
    )


def _names(structure: Any, dtypes: list[str]) -> list[str]:
    names = []
    for i, (path, spec) in enumerate(keras.tree.flatten_with_path(structure)):
        if path and isinstance(path[-1], str):
            names.append(path[-1])
        elif spec.name and not _AUTOMATIC_NAME.fullmatch(spec.name):
            names.append(spec.name)
        else:
            names.append("input_ids" if dtypes in (["int32"], ["int64"]) else f"input_{i}")
    return [re.sub(r"\W|^(?=\d)", "_", name) for name in names]  # SavedModels need identifiers.


def describe_model(model: keras.Model, input_signature: Any) -> Program:
    """The program, with the inputs given or inferred."""
    signature = infer_signature(model, input_signature)
    structure, inputs, _ = signature

    def function(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = forward(model, structure, [tensors[spec.name] for spec in inputs])
        if isinstance(outputs, dict) and not any(map(keras.tree.is_nested, outputs.values())):
            return dict(outputs)
        return {f"output_{i}": output for i, output in enumerate(keras.tree.flatten(outputs))}

    samples = [sample_inputs(signature, model, trial) for trial in range(2)]
    answers = [
        {name: ops.convert_to_numpy(x) for name, x in function(sample).items()}
        for sample in samples
    ]

    def verify(exported: ExportedModel) -> None:
        for sample, answer in zip(samples, answers, strict=True):
            outputs = exported.engine.run(sample)
            for name, expected in answer.items():
                compare(name, outputs[name], expected)

    return Program(
        model,
        function,
        inputs,
        outputs={
            name: tuple(
                a if a == b else None for a, b in zip(x.shape, answers[1][name].shape, strict=True)
            )
            for name, x in answers[0].items()
        },
        manifest={"task": None, "inputs": [spec.name for spec in inputs], "outputs": [*answers[0]]},
        files={},
        verify=verify,
        sample=samples[0],
    )
