"""Attention masks. True means attend."""

import functools

import keras
from keras import ops

from keras_xformer.backend import Tensor


def causal_mask(length: int | Tensor, key_length: int | Tensor, position: int | Tensor) -> Tensor:
    """Let the queries, of which the first is at `position`, see no key after their own."""
    rows = ops.arange(length, dtype="int32") + position
    columns = ops.arange(key_length, dtype="int32")
    return ops.greater_equal(ops.reshape(rows, (1, 1, -1, 1)), ops.reshape(columns, (1, 1, 1, -1)))


def merge_masks(*masks: Tensor | None, pairs: Tensor | None = None) -> Tensor | None:
    """Allow what all of the given masks allow, as `(batch, heads, length, key_length)` or less.

    Args:
        *masks: Each `(batch, key_length)`, or already merged.
        pairs: `(length, key_length)`, with or without a batch axis, or batch and heads axes, first.
    """
    if pairs is not None and len(ops.shape(pairs)) == 2:
        pairs = ops.expand_dims(pairs, 0)
    expanded = []
    for mask in (*masks, pairs):
        if mask is None:
            continue
        mask = ops.cast(mask, "bool")
        if not 2 <= len(mask.shape) <= 4:
            raise ValueError(f"A mask must have 2, 3 or 4 axes, but has shape {tuple(mask.shape)}.")
        while len(mask.shape) < 4:
            mask = ops.expand_dims(mask, 1)
        expanded.append(mask)
    return functools.reduce(ops.logical_and, expanded) if expanded else None


def keras_mask(x: Tensor | None) -> Tensor | None:
    """The padding mask that Keras has attached to `x`, for methods other than `call`."""
    if x is None:
        return None
    found = []

    # Keras hands a mask to `call` and has no other public way to read it.
    class Reader(keras.layers.Layer):
        def build(self, input_shape: object) -> None:
            self.supports_masking = True

        def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
            found.append(mask)
            return inputs

    Reader(name="mask_reader")(x)
    return found[-1]
