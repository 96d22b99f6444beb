"""Everything in the layers, models and search that depends on the Keras backend."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
from keras import ops

from keras_xformer.backend.private import under_xla
from keras_xformer.data.batching import is_padding
from keras_xformer.generation.options import IMPOSSIBLE as IMPOSSIBLE

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]
Definition = TypeVar("Definition", bound=Callable[..., Any])
State = TypeVar("State", bound=tuple[Any, ...])

NAME: str = keras.config.backend()

# JAX compiles loops with XLA, in which no shape may change from one step to the next.
FIXED_SHAPES = NAME == "jax"


def register(definition: Definition) -> Definition:
    """Make a class or a function known to Keras's loader."""
    keras.saving.register_keras_serializable(package="keras_xformer")(definition)
    return definition


def register_as(name: str) -> Callable[[Definition], Definition]:
    """`register` for a renamed class. Stored models find its weights by the `__name__` it had."""

    def decorate(kind: Definition) -> Definition:
        kind.__name__ = name
        return register(kind)

    return decorate


def checked(
    condition: Tensor, message: str, compute: Callable[[], Tensor], *, on_shapes: bool = False
) -> Tensor:
    """Return `compute()`, and fail with `message` unless `condition` holds when it runs.

    Lookups out of range are silent on GPUs and under XLA, so they need a check of their own.
    TensorFlow's XLA cannot raise an error while it runs. A condition that depends only
    `on_shapes` makes it refuse to compile, and any other makes the result NaN.
    """
    if NAME == "tensorflow":
        import tensorflow as tf

        if under_xla():
            result = compute()
            if not on_shapes:
                return ops.where(condition, result, float("nan"))
            # The error for a slice that is too long quotes the slice's name.
            size, name = 2 - tf.cast(condition, "int32"), re.sub(r"\W+", "_", message).strip("_")
            return result + tf.reduce_sum(tf.slice(tf.zeros([1], result.dtype), [0], [size], name))
        if not tf.executing_eagerly():
            tf.debugging.Assert(condition, [message])
            return compute()
    elif NAME == "jax":
        import jax

        def fail() -> None:
            raise ValueError(message)

        if isinstance(condition, jax.core.Tracer):
            jax.lax.cond(condition, lambda: None, lambda: jax.debug.callback(fail))
            return compute()
    elif NAME == "torch" and getattr(condition, "is_meta", False):
        return compute()  # Keras is only inferring shapes.
    if not condition:
        raise ValueError(message)
    return compute()


def is_concrete(x: Tensor) -> bool:
    """Whether Python can read the tensor's values, which it cannot while a function is traced."""
    if NAME == "tensorflow":
        import tensorflow as tf

        return not tf.is_symbolic_tensor(x)
    if NAME == "jax":
        import jax

        return not isinstance(x, jax.core.Tracer)
    return not x.is_meta


def fill_padding(ids: Tensor, filler_id: int) -> Tensor:
    """`ids` as a network or a caller takes them, with a real id in place of `PADDING`."""
    return ops.where(is_padding(ids), filler_id, ids)


def pick(x: Tensor, indices: Tensor, shape: tuple[Any, ...] | None = None) -> Tensor:
    """`x[i, indices[i, j]]` for each row `i`, as one plain lookup in every runtime.

    In a loop, give the `shape` of `x` in sizes from outside. An export then does the arithmetic on
    them once, and not in every step.
    """
    batch, count, *rest = shape or ops.shape(x)
    offsets = ops.expand_dims(ops.arange(batch, dtype="int32") * count, 1)
    return ops.take(ops.reshape(x, (-1, *rest)), ops.cast(indices, "int32") + offsets, axis=0)


def smaller(a: int | Tensor, b: int | Tensor) -> Any:
    """The minimum, as a Python integer if both are: XLA needs that of a size."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)


def larger(a: int | Tensor, b: int | Tensor) -> Any:
    """The maximum, likewise."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else ops.maximum(a, b)


def when(condition: bool | Tensor, change: Callable[[], Tensor], unchanged: Tensor) -> Tensor:
    """`change()` if `condition` holds, and otherwise `unchanged`, without computing the change."""
    if isinstance(condition, bool):
        return change() if condition else unchanged
    return ops.cond(condition, change, lambda: unchanged)


def while_loop(
    condition: Callable[[State], Tensor], body: Callable[[State], State], state: State
) -> State:
    """Loop over a state in which, unless `FIXED_SHAPES`, rows may leave and empty axes may grow."""
    if FIXED_SHAPES:
        state = ops.while_loop(condition, lambda state: (body(state),), (state,))[0]
    elif NAME == "tensorflow":
        import tensorflow as tf

        def loosened(x: Tensor) -> Any:
            return tf.TensorShape([size if i and size else None for i, size in enumerate(x.shape)])

        invariants = tf.nest.map_structure(loosened, state)
        state = tf.while_loop(condition, lambda state: [body(state)], [state], [invariants])[0]
    else:
        while condition(state):
            state = body(state)
    return state


class Bounded(NamedTuple):
    """A number that is only known when a program runs, and what it is compiled to hold."""

    value: Tensor
    most: int
