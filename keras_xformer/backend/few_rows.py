"""TensorFlow's matmuls in a step of a search, which has few rows.

Without oneDNN, TensorFlow rearranges the right factor of every matmul that has two rows or more.
For a few rows, that takes up to nine tenths of the time. With oneDNN, these forms are about as
quick as the usual ones.
"""

from keras_xformer.backend import Tensor
from keras_xformer.backend.kernels import is_unfused, may_be_converted


def is_quicker() -> bool:
    """Whether these forms are the quicker here. ONNX's passes need the usual ones."""
    return is_unfused() and not may_be_converted()


def tied_logits(tokens: Tensor, table: Tensor) -> Tensor:
    """`(rows, vocabulary)`, from `(rows, width)` and a float32 `(vocabulary, width)`."""
    import tensorflow as tf

    return tf.transpose(tf.matmul(table, tf.cast(tokens, "float32"), transpose_b=True))


def matmul_by_rows(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """Of stacks of matrices. Each row of `a` is a product of its own, which reads `b` as it is."""
    import tensorflow as tf

    rows = tf.matmul(tf.expand_dims(a, -2), tf.expand_dims(b, -3), transpose_b=transpose_b)
    return tf.squeeze(rows, -2)
