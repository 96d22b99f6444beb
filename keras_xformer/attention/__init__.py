"""What a model attends to in a text: as arrays, as a picture, and as a page."""

from keras_xformer.attention.maps import AttentionMap, attention_maps

__all__ = ["AttentionMap", "attention_maps"]
