"""What the layers share: checks on their arguments, configs, and parts that they are given."""

import functools
import inspect
import json
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from keras_xformer.backend import Shape, Tensor
from keras_xformer.backend.private import serialize_shared
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.quantization import apply_quantization, quantization_of

Initializer: TypeAlias = str | keras.Initializer
Regularizer: TypeAlias = str | keras.Regularizer | None

# What a layer passes on to each of its projections.
DENSE_ARGUMENTS = (
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
)

_WEIGHT_ARGUMENTS = (*DENSE_ARGUMENTS, "embeddings_initializer", "embeddings_regularizer")
_QUANTIZATION = "quantization"


class Configured:
    """Lets a layer be stored: its config, from the names of its arguments, and its quantization."""

    _config_values: Sequence[str] = ()  # The arguments that are plain values.
    _config_layers: Sequence[str] = ()  # Its parts: layers, or lists of them.

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._config_layers}

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in self._config_values}
        if "activation" in config:
            config["activation"] = keras.activations.serialize(config["activation"])
        for name in config.keys() & _WEIGHT_ARGUMENTS:
            config[name] = keras.saving.serialize_keras_object(config[name])
        for name, part in self._parts().items():
            if isinstance(part, list):
                config[name] = [*map(serialize_shared, part)]
            elif part is not None:
                config[name] = serialize_shared(part)
        return {**keras.Layer.get_config(self), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        parts = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in cls._config_layers
            if config.get(name) is not None
        }
        for name in config.keys() & _WEIGHT_ARGUMENTS:
            if isinstance(config[name], dict):
                parts[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        return cls(**config | parts)

    def save_own_variables(self, store: Any) -> None:
        keras.Layer.save_own_variables(self, store)
        if quantization := quantization_of(self):
            store[_QUANTIZATION] = np.frombuffer(json.dumps(quantization).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls it before it loads the layers inside."""
        stored = {name: store[name] for name in store.keys()}  # noqa: SIM118
        if _QUANTIZATION in stored:
            apply_quantization(self, json.loads(np.array(stored.pop(_QUANTIZATION)).tobytes()))
        keras.Layer.load_own_variables(self, stored)


class SequenceLayer(Configured, keras.layers.Layer):
    """Returns the shape that it is given, and passes a padding mask on."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return interceptor().call(self, functools.partial(super().__call__, *args, **kwargs))

    def compute_output_shape(self, input_shape: Any = None, *_: Shape, **shapes: Shape) -> Any:
        """`summary` gives it the arguments of `build`, under whatever names they have there."""
        return next(iter(shapes.values())) if input_shape is None else input_shape


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None. The others are not passed on, since a subclass may not take them."""
    return {name: value for name, value in options.items() if value is not None}


def call_takes(layer: keras.Layer, name: str) -> bool:
    """Whether the layer's `call` has a parameter of this name."""
    return name in inspect.signature(layer.call).parameters


def steps_skip_call(layer: Any, base: Any) -> bool:
    """Whether the layer's class changes the `call` of `base`, and leaves its `step` as it is."""
    return type(layer).call is not base.call and type(layer).step is base.step


def check_parts(kind: type = keras.Layer, **parts: object) -> None:
    """Each part that is given must be of this kind."""
    for name, part in parts.items():
        if part is not None and not isinstance(part, kind):
            raise TypeError(f"`{name}` must be an instance of {kind.__name__}, not {part!r:.60}.")


def build_once(part: keras.Layer | None, *shapes: Shape | None) -> None:
    """A part may be shared, or built already because it was loaded."""
    if part is not None and not part.built:
        part.build(*shapes)


def check_sizes(**sizes: int | None) -> None:
    """Each size that is given must be a positive integer."""
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, Integral) and int(size) > 0):
            raise ValueError(f"`{name}` must be a positive integer, but is {size!r}.")


def check_rates(**rates: float) -> None:
    """Each rate must lie in [0, 1)."""
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"`{name}` must be at least 0 and less than 1, but is {rate!r}.")


def width_of(shape: Shape, name: str = "inputs") -> int:
    """The last axis of a `(batch, length, width)` shape."""
    if len(shape) != 3 or not isinstance(shape[-1], int):
        raise ValueError(
            f"`{name}` must have shape (batch, length, width) with a known width, but has shape "
            f"{tuple(shape)}. Token ids go through an `Embedding` first."
        )
    return shape[-1]
