"""The logits of a few tokens, from an embedding's own table.

Without oneDNN, TensorFlow rearranges a transposed right factor in every matmul. For a few rows and
a vocabulary's table that takes nine tenths of the time, so the table is made the left factor.
"""

from keras_xformer.backend import Tensor
from keras_xformer.backend.kernels import is_unfused, may_be_converted


def puts_table_first() -> bool:
    """Whether `tied_logits` is the quicker way here. ONNX's passes need a weight on the right."""
    return is_unfused() and not may_be_converted()


def tied_logits(tokens: Tensor, table: Tensor) -> Tensor:
    """`(rows, vocabulary)`, from `(rows, width)` and a float32 `(vocabulary, width)`."""
    import tensorflow as tf

    return tf.transpose(tf.matmul(table, tf.cast(tokens, "float32"), transpose_b=True))
