"""Remembering which layers Keras's `quantize` has changed, so that a saved model loads.

Keras keeps that in a layer's config. But a layer that its owner makes has no stored config, and so
would be loaded as float32, with no place for its scales.
"""

from typing import Any

import keras

from keras_xformer.backend.private import layers_of

Quantization = list[tuple[int, dict[str, Any]]]  # Indices of `layers_of`, and how each was done.


def quantization_of(owner: keras.Layer) -> Quantization:
    """For the quantized layers inside `owner`, in a form that JSON holds."""
    return [
        (index, keras.saving.serialize_keras_object(layer.quantization_config))
        for index, layer in enumerate(layers_of(owner))
        if getattr(layer, "quantization_config", None) is not None
    ]


def apply_quantization(owner: keras.Layer, quantization: Quantization) -> None:
    """Give a new `owner` the same form, ready for the stored weights."""
    layers = layers_of(owner) if quantization else []
    for index, config in quantization:
        if not layers[index].quantization_mode:
            layers[index].quantize(config=keras.saving.deserialize_keras_object(config))
