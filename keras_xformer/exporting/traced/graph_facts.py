"""What the traced graph of a user's model tells about its inputs."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_xformer.backend.private import layers_of

# Operations through which ids or strings may pass on their way to a lookup.
_CARRIERS = frozenset(
    {"Cast", "ConcatV2", "ExpandDims", "Identity", "Reshape", "Slice", "Squeeze", "StridedSlice"}
)
_CONVOLUTIONS = frozenset({"Conv2D", "DepthwiseConv2dNative"})  # `Conv1D` is traced as one too.
_IMAGE_OPERATIONS = _CONVOLUTIONS | {"AvgPool", "ExtractImagePatches", "MaxPool", "ResizeBilinear"}
_SPLITS = frozenset({"StringSplit", "StringSplitV2", "UnicodeDecode"})


class Lookup(NamedTuple):
    """The layer in whose vocabulary an input is looked up, and whether it is split first."""

    layer: Any
    is_split: bool


def cast_dtype(tensor: Any) -> str | None:
    """`"int64"` if the model casts this input to ids or a mask, and `"string"` if to strings."""
    if tensor.dtype.is_integer or tensor.dtype.is_bool:
        return "int64"
    if tensor.dtype == tf.string:
        return "string"
    users = (user for user in tensor.consumers() if user.type in _CARRIERS)
    return next(filter(None, (cast_dtype(user.outputs[0]) for user in users)), None)


def is_mask(tensor: Any) -> bool:
    """Whether the model casts this input to booleans, and looks nothing up with it."""
    users, kinds = list(tensor.consumers()), set()
    while users:
        if (user := users.pop()).type in _CARRIERS:
            kinds.add(user.outputs[0].dtype)
            users += user.outputs[0].consumers()
        elif "Gather" in user.type:
            return False
    return tf.bool in kinds


def widest_window(graph: Any) -> int:
    """The most positions that one convolution or Fourier transform reads."""
    sizes = [1]
    for operation in graph.get_operations():
        if operation.type in _CONVOLUTIONS:
            sizes += operation.inputs[1].shape[:2]
        elif operation.type == "RFFT":
            sizes.append(operation.inputs[0].shape[-1])
    return max(filter(None, sizes))


def has_spectrogram(model: keras.Model, graph: Any) -> bool:
    """Whether the model takes a Fourier transform, which `STFTSpectrogram` does by convolution."""
    return any(operation.type == "RFFT" for operation in graph.get_operations()) or any(
        isinstance(layer, keras.layers.STFTSpectrogram) for layer in layers_of(model)
    )


def is_grey_image(graph: Any, shape: tuple[int | None, ...]) -> bool:
    """Whether an input of three axes is square, and is treated as a picture."""
    return shape[1] == shape[2] and any(
        operation.type in _IMAGE_OPERATIONS
        and tuple(shape[1:]) in (tuple(sizes := operation.inputs[0].shape)[1:3], tuple(sizes)[2:])
        for operation in graph.get_operations()
    )


def captured_tables(model: keras.Model, graph: Any) -> list[Any]:
    """The layers' lookup tables that the graph reads."""
    captured = {id(handle) for handle in graph.external_captures}
    return [
        table
        for layer in layers_of(model)
        for table in vars(layer).values()
        if isinstance(table, tf.saved_model.experimental.TrackableResource)
        and id(table.resource_handle) in captured
    ]


def lookup_of(model: keras.Model, graph: Any, tensor: Any) -> Lookup | None:
    """The first lookup in the vocabulary of a Keras layer that this input reaches."""
    handles = {inner.name: outer for outer, inner in graph.captures}
    waiting, seen, is_split = list(tensor.consumers()), set(), False
    while waiting:
        if (operation := waiting.pop(0)) in seen:
            continue
        seen.add(operation)
        if operation.type == "LookupTableFindV2":
            handle = handles.get(operation.inputs[0].name)
            for layer in layers_of(model):
                if hasattr(layer, "lookup_table") and layer.lookup_table.resource_handle is handle:
                    return Lookup(layer, is_split)
        is_split |= operation.type in _SPLITS
        if operation.type in _CARRIERS or tensor.dtype == tf.string:
            waiting += [user for output in operation.outputs for user in output.consumers()]
    return None
