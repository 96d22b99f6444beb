"""Copying a layer through its config."""

from collections.abc import Callable
from typing import Any

import keras

# Private: Keras opens it only while it writes or reads a file.
from keras.src.saving.serialization_lib import ObjectSharingScope

from keras_xformer.backend.private import layers_of


def rebuilt(layer: keras.Layer, serialize: Callable[[], dict[str, Any]]) -> Any:
    """A new layer from what `serialize` returns for this one. Its shared parts are shared again."""
    with ObjectSharingScope():
        described = serialize()
    own_classes = {type(part).__name__: type(part) for part in layers_of(layer)}
    with keras.saving.custom_object_scope(own_classes), ObjectSharingScope():
        return keras.saving.deserialize_keras_object(described)
