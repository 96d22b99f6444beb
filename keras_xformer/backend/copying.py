"""Copying a layer through its config."""

from collections.abc import Callable
from typing import Any

import keras

from keras_xformer.backend.private import layers_of, sharing_objects


def rebuilt(layer: keras.Layer, serialize: Callable[[], dict[str, Any]]) -> Any:
    """A new layer from what `serialize` returns for this one. Its shared parts are shared again."""
    with sharing_objects():
        described = serialize()
    own_classes = {type(part).__name__: type(part) for part in layers_of(layer)}
    with keras.saving.custom_object_scope(own_classes), sharing_objects():
        return keras.saving.deserialize_keras_object(described)
