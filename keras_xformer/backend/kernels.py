"""Quicker forms of operators for one backend, and when each pays.

Most are for training where no compiler fuses operators, so that each is a pass over memory.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np

from keras_xformer._context import set_to
from keras_xformer.backend import NAME, Tensor, onednn
from keras_xformer.backend.private import is_on_tape, under_xla
from keras_xformer.runtime.memory import reuse_freed_memory

_LEVELS = 2**16
_LARGE_WEIGHT = 100_000  # For fewer numbers, a copy is quicker than an operator.

# For other lengths, JAX refuses to take gradients through cuDNN's flash attention.
NEEDS_EVEN_LENGTHS = NAME == "jax"

# Below this length, cuDNN's kernel is slower than what XLA makes of the explicit equation.
_SHORTEST_FOR_CUDNN = 128

_stays_here = ContextVar("stays_here", default=False)
_is_never_converted = ContextVar("is_never_converted", default=False)


def is_unfused() -> bool:
    """Whether this is TensorFlow without XLA, which most functions here are for."""
    return NAME == "tensorflow" and not under_xla()


@contextlib.contextmanager
def never_exported() -> Iterator[None]:
    """For tracing inference that only this process will run."""
    with set_to(_stays_here, True):
        yield


@contextlib.contextmanager
def never_converted() -> Iterator[None]:
    """For tracing what only TensorFlow will run, here or in a SavedModel."""
    with set_to(_is_never_converted, True):
        yield


def may_be_converted() -> bool:
    """Whether what is being traced may become an ONNX or LiteRT file."""
    return NAME == "tensorflow" and not _is_never_converted.get()


def takes_shortcuts(training: bool | None) -> bool:
    """Whether TensorFlow's own forms may be used, which an export could not convert."""
    return bool(training or _stays_here.get()) and is_unfused()


def is_learning() -> bool:
    """Whether TensorFlow will take gradients of this, without XLA."""
    return is_unfused() and is_on_tape()


def is_compiled() -> bool:
    """Whether XLA will fuse what is being traced."""
    return NAME != "torch" and not is_unfused()


def flash_pays(*lengths: Any) -> bool:
    """Whether flash attention is the quicker way for queries and keys of these lengths."""
    if NAME != "jax":
        return True
    # Lengths are symbols while Keras infers shapes.
    return all(isinstance(n, int) for n in lengths) and max(lengths) >= _SHORTEST_FOR_CUDNN


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Over the last axis, with a gradient in half as many operators as the automatic one."""
    import tensorflow as tf

    width = x.shape[-1]

    @tf.custom_gradient
    def normalize(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + epsilon)
        unit = centred * scale

        def gradient(upstream: Tensor) -> Any:
            along, mean = upstream * unit, tf.expand_dims(gamma / width, 1)
            inward = upstream * gamma - tf.matmul(upstream, mean) - unit * tf.matmul(along, mean)
            return inward * scale, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(unit * gamma, beta), gradient

    given = (tf.cast(tf.convert_to_tensor(v), "float32") for v in (x, gamma, beta))
    rows = normalize(tf.reshape(next(given), (-1, width)), *given)
    return tf.reshape(tf.cast(rows, x.dtype), keras.ops.shape(x))


def matmul(a: Tensor, b: Tensor, training: bool | None, transpose_b: bool = False) -> Tensor:
    """`a @ b`, where `b` is a matrix or has the other axes of `a`."""
    if not (takes_shortcuts(training) and a.dtype == "float32"):
        return keras.ops.matmul(a, keras.ops.swapaxes(b, -1, -2) if transpose_b else b)
    import tensorflow as tf

    learns = is_on_tape()  # `training` alone may be for dropout, in a model that is exported.
    if learns:  # A user's own model passes through no other code of ours.
        reuse_freed_memory()
    a, b = (tf.cast(tf.convert_to_tensor(x), "float32") for x in (a, b))
    is_own_graph = tf.inside_function() and (learns or _stays_here.get())
    if is_own_graph and a.shape.rank == b.shape.rank and onednn.is_usable():
        return onednn.matmul(a, b, transpose_b=transpose_b)
    return tf.matmul(a, b, transpose_b=transpose_b)


def places_of(is_chosen: Tensor) -> Tensor:
    """The row and the column of each true value, as `(count, 2)`."""
    import tensorflow as tf

    return tf.cast(tf.where(is_chosen), "int32")


def move_rows(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """A lookup whose gradient is a lookup too, which is much quicker than a scatter.

    Args:
        x: A matrix.
        sources: For each row of the result, its row of `x`. One past the last gives zeros.
        targets: For each row of `x`, its row of the result. One past the last means none.
    """
    import tensorflow as tf

    zeros = tf.zeros((1, x.shape[1]), x.dtype)

    def taken(matrix: Tensor, rows: Tensor) -> Tensor:
        return tf.gather(tf.concat([matrix, zeros], 0), rows)

    @tf.custom_gradient
    def move(x: Tensor) -> Any:
        return taken(x, sources), lambda upstream: taken(upstream, targets)

    return move(x)


def gelu(x: Tensor) -> Tensor:
    """The exact form, with a gradient that works in one buffer and keeps fewer alive."""
    import tensorflow as tf

    @tf.custom_gradient
    def activate(x: Tensor) -> Any:
        share = tf.math.erf(x * 0.5**0.5) * 0.5 + 0.5

        def gradient(upstream: Tensor) -> Tensor:
            with tf.control_dependencies([upstream]):  # Or it would run early, and be kept.
                density = tf.exp(tf.square(x) * -0.5) * (2 * np.pi) ** -0.5
            return (density * x + share) * upstream

        return x * share, gradient

    return activate(x)


def has_dropout() -> bool:
    """Whether `dropout` can stand in for Keras's here."""
    return NAME == "jax" or is_unfused()


def dropout(x: Tensor, rate: float, seeds: keras.random.SeedGenerator) -> Tensor:
    """Of single numbers, with less work for each than Keras's."""
    return (_jax_dropout if NAME == "jax" else _tensorflow_dropout)(x, rate, seeds)


def _jax_dropout(x: Tensor, rate: float, seeds: keras.random.SeedGenerator) -> Tensor:
    """Hashes each number's index. JAX's generator has 20 rounds, which XLA compiles at each use."""
    from jax import numpy as jnp

    seed, step = seeds.next()
    offset = _hashed(_hashed(seed) + step)
    indices = jnp.arange(x.size, dtype="uint32").reshape(x.shape)
    bits = _hashed(_hashed(indices + offset) ^ _hashed(offset ^ seed))
    return jnp.where(bits > np.uint32(rate * (2**32 - 1)), x / (1 - rate), 0)


def _hashed(words: Tensor) -> Tensor:
    """MurmurHash3's finalizer: each bit of a uint32 flips each bit of the result half the time."""
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16


def _tensorflow_dropout(x: Tensor, rate: float, seeds: keras.random.SeedGenerator) -> Tensor:
    """With 16 random bits for each number and not 32, and a product in place of a choice."""
    import tensorflow as tf

    size, dropped = tf.size(x), min(round(rate * _LEVELS), _LEVELS - 1)
    words = tf.random.stateless_uniform([(size + 3) // 4], seeds.next(), None, None, "int64")
    bits = tf.reshape(tf.reshape(tf.bitcast(words, "int16"), [-1])[:size], keras.ops.shape(x))
    kept = tf.cast(bits >= dropped - _LEVELS // 2, x.dtype)
    return x * (kept * (_LEVELS / (_LEVELS - dropped)))


def crossentropy(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """Of rows of logits. One softmax serves both directions, and labels touch single numbers."""
    labels = keras.ops.maximum(labels, 0)  # A negative one marks a row that has no weight.
    if NAME == "torch":
        from torch.nn.functional import cross_entropy

        given = keras.ops.cast(logits, "float32"), labels.long()
        return cross_entropy(*given, reduction="none", label_smoothing=smoothing)
    import tensorflow as tf

    places = tf.stack([tf.range(tf.size(labels)), labels], axis=1)

    @tf.custom_gradient
    def losses(x: Tensor) -> Any:
        found = tf.nn.softmax(x)
        log_sum = tf.reduce_max(x, 1) - tf.math.log(tf.reduce_max(found, 1))
        wanted = tf.gather_nd(x, places)
        if smoothing:
            wanted = (1 - smoothing) * wanted + smoothing * tf.reduce_mean(x, 1)

        def gradient(upstream: Tensor) -> Tensor:
            errors = (found - smoothing / x.shape[1] if smoothing else found) * upstream[:, None]
            return tf.tensor_scatter_nd_sub(errors, places, (1 - smoothing) * upstream)

        return log_sum - wanted, gradient

    return losses(tf.cast(logits, "float32"))


def argmax(logits: Tensor) -> Tensor:
    """Over the last axis. On TensorFlow, Keras's first makes five passes to find negative zeros."""
    if NAME != "tensorflow":
        return keras.ops.cast(keras.ops.argmax(logits, axis=-1), "int32")
    import tensorflow as tf

    return tf.argmax(logits, -1, "int32")


def clip_by_global_norm(gradients: list[Tensor], most: float) -> list[Tensor]:
    """With one pass to measure each gradient. A lookup's is measured and scaled by its rows."""
    import tensorflow as tf

    def numbers(x: Any) -> Tensor:
        if not isinstance(x, tf.IndexedSlices):
            return x
        rows, places = tf.unique(x.indices)
        return tf.math.unsorted_segment_sum(x.values, places, tf.size(rows))

    def scaled(x: Any) -> Tensor:
        if not isinstance(x, tf.IndexedSlices):
            return tf.multiply(x, scale)
        return tf.convert_to_tensor(tf.IndexedSlices(x.values * scale, x.indices, x.dense_shape))

    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(numbers(x)) for x in gradients]))
    scale = most / tf.maximum(norm, most) + 0 * norm  # An overflow gives NaN, as in Keras.
    return [*map(scaled, gradients)]


def has_finite_sum(weight: keras.Variable) -> bool:
    """On TensorFlow, a proof that a large weight is finite, for which it need not be copied."""
    if NAME != "tensorflow" or np.prod(weight.shape) < _LARGE_WEIGHT:
        return False
    return bool(keras.ops.isfinite(keras.ops.sum(weight)))


def suits_adam(gradient: Tensor, weight: Any) -> bool:
    """Whether `adam` can stand in for Keras's update. That is for dense float32 gradients."""
    return weight.dtype == "float32" and not hasattr(gradient, "indices")


def adam(beta_1: float, beta_2: float, epsilon: float) -> Callable[..., None]:
    """An update for each weight of a step, as one operator in place of thirty, to trace quickly.

    It moves the moments, and subtracts `rate * mean / (sqrt(mean_square) + epsilon)`.
    """
    import tensorflow as tf

    zero, *settings = (tf.constant(x, "float32") for x in (0, beta_1, beta_2, epsilon))
    constants = dict(zip(("beta1", "beta2", "epsilon"), settings, strict=True))

    def update(weight: Any, mean: Any, mean_square: Any, gradient: Tensor, rate: Tensor) -> None:
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=mean.value.handle,
            v=mean_square.value.handle,
            beta1_power=zero,  # `rate` has the correction for the moments' bias.
            beta2_power=zero,
            lr=rate,
            grad=tf.cast(gradient, "float32"),
            **constants,
        )

    return update
