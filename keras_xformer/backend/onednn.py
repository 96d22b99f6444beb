"""oneDNN's matmul, whether or not TensorFlow would use it.

TensorFlow decides that as it is imported, by the processor's make, so a library comes too late to
set `TF_ENABLE_ONEDNN_OPTS`. The kernels are registered all the same, and a graph can name them.
Their names are private, so they are tried once before they are relied on.
"""

import functools
import os
import platform
from typing import Any

import numpy as np

from keras_xformer.backend import Tensor

# For matrices and for stacks of them: the operator, and its names for transposing each side.
_FOR_MATRICES = ("_MklMatMul", "transpose_a", "transpose_b")
_FOR_STACKS = ("_MklBatchMatMulV2", "adj_x", "adj_y")


@functools.cache
def is_usable() -> bool:
    """On an x86 CPU, unless the user has turned oneDNN off."""
    import tensorflow as tf

    is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    if is_off or platform.machine() != "x86_64":
        return False
    if tf.config.get_visible_devices() != tf.config.get_visible_devices("CPU"):
        return False
    trial = tf.function(lambda x: matmul(x, x, transpose_b=True), autograph=False)
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    try:
        with tf.init_scope():
            return all(np.allclose(trial(x), matrix @ matrix.T) for x in (matrix, matrix[None]))
    except (tf.errors.OpError, AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return False


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """In a graph, of float32 matrices, or of stacks of them whose other axes are the same."""
    import tensorflow as tf

    _register_gradients()
    kind, first, second = _FOR_MATRICES if a.shape.rank == 2 else _FOR_STACKS
    value = tf.compat.v1.AttrValue
    attributes = {
        first: value(b=transpose_a),
        second: value(b=transpose_b),
        "T": value(type=tf.float32.as_datatype_enum),
        "_kernel": value(s=b"MklNameChangeOp"),
    }
    graph = tf.compat.v1.get_default_graph()
    made = graph.create_op(kind, [a, b], [tf.float32], name="matmul", attrs=attributes)
    flags = (first, transpose_a, second, transpose_b)
    tf.__internal__.record_gradient(kind, list(made.inputs), flags, made.outputs)
    return made.outputs[0]


@functools.cache
def _register_gradients() -> None:
    """`tf.custom_gradient` would take several times as long to trace."""
    import tensorflow as tf

    for kind, *flags in (_FOR_MATRICES, _FOR_STACKS):
        tf.RegisterGradient(kind)(functools.partial(_gradients, flags))


def _gradients(flags: list[str], operation: Any, upstream: Tensor) -> list[Tensor | None]:
    import tensorflow as tf

    (a, b), (transpose_a, transpose_b) = operation.inputs, map(operation.get_attr, flags)
    upstream = tf.convert_to_tensor(upstream)  # That of a lookup is sparse.
    for_a, for_b = (upstream, b, False, not transpose_b), (a, upstream, not transpose_a, False)
    if transpose_a:
        for_a = (b, upstream, transpose_b, True)
    if transpose_b:
        for_b = (upstream, a, True, transpose_a)
    frozen = getattr(operation, "skip_input_indices", None) or ()
    return [None if i in frozen else matmul(*factors) for i, factors in enumerate((for_a, for_b))]
