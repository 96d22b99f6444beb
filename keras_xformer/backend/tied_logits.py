"""The logits of a few tokens, from an embedding's own table.

Without oneDNN, TensorFlow rearranges a transposed right factor in every matmul. For a few rows and
a vocabulary's table that takes nine tenths of the time, so the table is made the left factor.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from keras_xformer.backend import Tensor
from keras_xformer.backend.kernels import is_unfused

_is_never_converted = ContextVar("is_never_converted", default=False)


@contextlib.contextmanager
def never_converted() -> Iterator[None]:
    """For tracing what only TensorFlow will run. ONNX's passes look for a weight on the right."""
    token = _is_never_converted.set(True)
    try:
        yield
    finally:
        _is_never_converted.reset(token)


def puts_table_first() -> bool:
    """Whether `tied_logits` is the quicker way here."""
    return _is_never_converted.get() and is_unfused()


def tied_logits(tokens: Tensor, table: Tensor) -> Tensor:
    """`(rows, vocabulary)`, from `(rows, width)` and a float32 `(vocabulary, width)`."""
    import tensorflow as tf

    return tf.transpose(tf.matmul(table, tf.cast(tokens, "float32"), transpose_b=True))
