"""Finding out what a Keras model takes: which inputs are ids, and which axes may vary.

Keras remembers only the shapes of the first call, so its own signature for a subclassed model has
float inputs of one length.
"""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Input
from keras_xformer.layers.positional_encoding import longest_table

_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")

# Operations through which ids may pass on their way to a lookup.
_CARRIERS = frozenset(
    {"Cast", "ConcatV2", "ExpandDims", "Identity", "Reshape", "Slice", "Squeeze", "StridedSlice"}
)


def forward(model: keras.Model, structure: Any, tensors: Sequence[Tensor]) -> Any:
    """The model's outputs for its flattened inputs."""
    inputs = keras.tree.pack_sequence_as(structure, list(tensors))
    if isinstance(model, keras.Sequential):  # Its `__call__` insists on the length first seen.
        return model.call(inputs, training=False)
    return model(inputs, training=False)


def infer_inputs(model: keras.Model, input_signature: Any) -> tuple[Any, list[Input]]:
    """How the inputs are nested, and each one's description."""
    given = input_signature is not None
    if given and isinstance(input_signature, list | tuple) and len(input_signature) == 1:
        input_signature = input_signature[0]  # Keras lists the arguments of `call`.
    structure = input_signature if given else _remembered(model)
    specs = keras.tree.flatten(structure)
    dtypes = [keras.backend.standardize_dtype(spec.dtype) for spec in specs]
    if not given:
        dtypes = _with_ids(model, structure, dtypes)
    names = _names(structure, dtypes)

    def described(loose: bool, shared: bool) -> list[Input]:
        inputs = []
        for name, spec, dtype in zip(names, specs, dtypes, strict=True):
            shape: list[int | str] = []
            for axis, size in enumerate(spec.shape):
                is_length = axis == 1 and (len(spec.shape) > 2 or "float" not in dtype)
                if axis == 0 and (size is None or not given):
                    shape.append("batch")
                elif size is None or (loose and is_length):
                    label = "length" if axis == 1 else f"axis_{axis}"
                    shape.append(label if shared or len(specs) == 1 else f"{name}_{label}")
                else:
                    shape.append(size)
            inputs.append(Input(name, dtype, tuple(shape)))
        return inputs

    # From the most general signature down, take the first that the model runs with.
    failure = None
    for loose in (False,) if given else (True, False):
        for shared in (False, True):
            inputs = described(loose, shared)
            try:
                for trial in range(2):
                    arrays = sample_inputs(inputs, model, trial).values()
                    forward(model, structure, [ops.convert_to_tensor(x) for x in arrays])
                return structure, inputs
            except (ValueError, TypeError, tf.errors.OpError) as error:
                failure = error
    raise ExportError(
        "The model does not run on sample inputs of "
        f"{[(spec.dtype, spec.shape) for spec in inputs]}. Describe them in `input_signature`."
    ) from failure


def sample_inputs(inputs: Sequence[Input], model: keras.Model, trial: int) -> dict[str, Any]:
    """Inputs at sizes that differ by trial and by axis. Ids end in padding."""
    random = np.random.default_rng(trial)
    longest = longest_table(model) or 64
    axes = dict.fromkeys(size for spec in inputs for size in spec.shape if isinstance(size, str))
    sizes = {axis: max(1, min(longest, 23) - 2 * i - 5 * trial) for i, axis in enumerate(axes)}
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


def _remembered(model: keras.Model) -> Any:
    """Specs of the inputs that the model was defined with, or was first called on."""
    if isinstance(model, keras.Sequential) and model.built:
        return model.inputs[0]
    if isinstance(model, keras.Function):
        return model.input
    shape = (model.get_build_config() or {}).get("input_shape")
    shape = shape["input_shape"] if isinstance(shape, dict) and "input_shape" in shape else shape
    if not model.built or shape is None:
        raise ExportError(
            "The model's inputs are unknown. Call it once on a single argument, which may be a "
            "list or a dictionary, or pass `input_signature`."
        )
    return keras.tree.map_shape_structure(lambda s: keras.InputSpec("float32", tuple(s)), shape)


def _with_ids(model: keras.Model, structure: Any, dtypes: list[str]) -> list[str]:
    """`dtypes`, with int64 for each float input that the model casts to integers."""
    shapes = [(None, *spec.shape[1:]) for spec in keras.tree.flatten(structure)]
    traced = tf.function(lambda *xs: forward(model, structure, xs), autograph=False)
    try:
        graph = traced.get_concrete_function(*map(tf.TensorSpec, shapes, dtypes))
    except (ValueError, TypeError):  # It takes no floats where it needs ids.
        is_ids = [len(shape) == 2 for shape in shapes]
    else:
        is_ids = [_becomes_integer(tensor) for tensor in graph.inputs[: len(dtypes)]]
    return [
        ("int64" if ids else "float32") if "float" in dtype else dtype
        for dtype, ids in zip(dtypes, is_ids, strict=True)
    ]


def _becomes_integer(tensor: Any) -> bool:
    return bool(tensor.dtype.is_integer) or any(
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
    return names
