"""Compiling a task's training step once, for all shapes and for every `fit`."""

from collections.abc import Callable
from typing import Any

import keras

from keras_xformer.backend import NAME, Tensor, jax_gpu
from keras_xformer.backend.inference import free_spec
from keras_xformer.backend.private import without_grappler


class Adjustable:
    """Numbers that a step traced by TensorFlow reads as it runs, so that a change traces nothing.

    They are no variables of Keras's, which would be stored among an optimizer's.
    """

    def __init__(self) -> None:
        self._variable: Any = None

    @staticmethod
    def suits(model: keras.Model) -> bool:
        """Whether it trains with TensorFlow on one device."""
        return NAME == "tensorflow" and not _is_distributed(model)

    @property
    def is_set(self) -> bool:
        """Whether there is anything to `get`."""
        return self._variable is not None

    def set(self, *numbers: float) -> None:
        """Call it between steps."""
        import tensorflow as tf

        if self._variable is None:
            self._variable = tf.Variable(numbers, trainable=False, dtype="float32")
        self._variable.assign(numbers)

    def get(self) -> list[Tensor]:
        """A scalar for each."""
        return list(keras.ops.unstack(self._variable.value()))


def _is_distributed(model: keras.Model) -> bool:
    import tensorflow as tf

    has_own = model.distribute_strategy != tf.distribute.get_strategy()
    return bool(has_own or tf.distribute.has_strategy())


def train_function(
    model: keras.Model, usual: Callable[..., Any], free_axes: tuple[int, int]
) -> Callable[..., Any]:
    """Keras's `usual` one, or one that starts sooner.

    Args:
        model: What it trains.
        usual: The function that Keras made.
        free_axes: How many first axes of the inputs, and of the labels and their weights, may have
            other sizes in a later `fit`.
    """
    if NAME == "jax":
        return jax_gpu.train_function(model, usual)
    return _traced_once(model, usual, free_axes)


def _traced_once(
    model: keras.Model, usual: Callable[[Any], Any], free_axes: tuple[int, int]
) -> Callable[[Any], Any]:
    """Keras's `usual` train function takes three or four traces to fit all shapes."""
    plain = NAME == "tensorflow" and not (model.jit_compile or model.run_eagerly)
    is_stock = type(model).train_step is keras.Model.train_step
    if not (plain and is_stock) or model.steps_per_execution > 1 or _is_distributed(model):
        return usual
    import tensorflow as tf

    traced, steps = tf.function(lambda data: model.train_step(data)), {}

    def loosened(specs: Any, axes: int) -> Any:
        return tf.nest.map_structure(lambda spec: free_spec(spec, axes), specs)

    def train(iterator: Any) -> Any:
        specs = tf.nest.flatten(getattr(iterator, "element_spec", None))
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return usual(iterator)
        data, spec = next(iterator), iterator.element_spec
        if any(free_axes):
            spec = (loosened(spec[0], free_axes[0]), *loosened(spec[1:], free_axes[1]))
        if (key := repr(spec)) not in steps:
            if not model.optimizer.built:  # A trace that makes variables is done twice.
                model.test_step(data)
                model.reset_metrics()
                model.optimizer.build(model.trainable_variables)
            steps[key] = traced.get_concrete_function(spec)
        with without_grappler():  # Its passes take seconds, and make a step no quicker.
            return steps[key](data)

    return train
