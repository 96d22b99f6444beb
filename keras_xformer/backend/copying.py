"""Copying a layer through its config."""

from collections.abc import Callable
from typing import Any

import keras

from keras_xformer.backend.private import building_at_once, layers_of, sharing_objects


def rebuilt(layer: keras.Layer, serialize: Callable[[], dict[str, Any]]) -> Any:
    """A new layer from what `serialize` returns for this one. Its shared parts are shared again."""
    with sharing_objects():
        described = serialize()
    own_classes = {type(part).__name__: type(part) for part in layers_of(layer)}
    with keras.saving.custom_object_scope(own_classes), sharing_objects():
        return deserialized(described)


def deserialized(described: dict[str, Any], custom_objects: Any = None) -> Any:
    """A layer whose description may lack a `build_config`, ready for its first call."""
    with building_at_once():
        layer = keras.saving.deserialize_keras_object(described, custom_objects)
    if isinstance(layer, keras.Sequential) and not layer.built:
        # A call would build it for one batch size, which Keras refuses if its `Input` has None.
        for part in described["config"].get("layers", [])[:1]:
            if part["class_name"] == "InputLayer":
                layer.build(keras.saving.deserialize_keras_object(part).batch_shape)
    return layer
