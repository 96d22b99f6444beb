"""Tokens as the rows of a matrix, for the products with weights.

With three axes of unknown size, TensorFlow wraps each product in a dozen shape operations, which
slow down tracing, training and every export.
"""

from keras import ops

from keras_xformer.backend import Tensor


def flatten_tokens(x: Tensor) -> Tensor:
    """`(batch, length, width)` to `(batch * length, width)`."""
    return ops.reshape(x, (-1, x.shape[-1]))


def unflatten_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    """Back to the batch and length of `like`."""
    batch, length, _ = ops.shape(like)
    return ops.reshape(tokens, (batch, length, tokens.shape[-1]))
