"""What a Keras model remembers of its inputs."""

from typing import Any, NamedTuple

import keras


class KnownInputs(NamedTuple):
    """A model's inputs.

    Attributes:
        structure: A spec with `name`, `dtype` and `shape` for each input, nested as they are.
        declared: Whether the user stated the sizes. Otherwise they are those of the first call.
    """

    structure: Any
    declared: bool


def known_inputs(model: keras.Layer) -> KnownInputs | None:
    """Those that the model was defined with, or was first called on. A call leaves no dtypes."""
    if isinstance(model, keras.Sequential) and hasattr(model, "inputs"):
        return KnownInputs(model.inputs[0], _declares_input(model))
    if isinstance(model, keras.Function):
        return KnownInputs(model.input, True)
    shape = (model.get_build_config() or {}).get("input_shape")
    shape = shape["input_shape"] if isinstance(shape, dict) and "input_shape" in shape else shape
    if not model.built or shape is None:
        return None
    specs = keras.tree.map_shape_structure(lambda s: keras.InputSpec("float32", tuple(s)), shape)
    return KnownInputs(specs, False)


def _declares_input(model: keras.Sequential) -> bool:
    """A `Sequential` that has no `Input` makes its own, and only private state tells them apart."""
    first = model._tracker.config["layers"][1][0]  # In the order in which they were added.
    if not isinstance(first, keras.layers.InputLayer):
        known = known_inputs(first) if isinstance(first, keras.Model) else None
        return known is not None and known.declared
    # A file has an `Input` either way. There, a batch size is the mark of a first call.
    arguments = first._auto_config.config if first._auto_config else {}
    is_loaded = arguments.get("sparse") is False
    return not (is_loaded and first.batch_shape[0] is not None)
