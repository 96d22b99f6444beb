"""All use of what Keras and TensorFlow do not promise to keep. Each has a canary test."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state, masking
from keras.src.saving.serialization_lib import DeferredBuildScope, ObjectSharingScope
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

_PROBE = keras.initializers.Zeros()


def layers_of(model: keras.Layer) -> list[Any]:
    """The model and all layers inside it. Stored LoRA adapters and runs rely on this order."""
    found, waiting = {id(model): model}, deque(model._layers)
    while waiting:
        layer = waiting.popleft()
        if id(layer) not in found:
            found[id(layer)] = layer
            waiting.extendleft(layer._layers)
    return list(found.values())


@contextlib.contextmanager
def zero_kernels() -> Iterator[None]:
    """For layers whose kernels will be assigned: drawing them first would take seconds."""
    with keras.StatelessScope():  # It initialises the new variables as it ends.
        yield
        for variable in global_state.get_global_attribute("uninitialized_variables") or ():
            if variable.name == "kernel":
                variable._initializer = keras.initializers.Zeros()


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    """The states of the generators behind dropout, which are not among the weights."""
    return [x for x in model.variables if x.name == "seed_generator_state"]


def serialize_shared(part: keras.Layer) -> dict[str, Any]:
    """A part's config, marked so that a file's loader makes a shared part only once.

    Keras loses its own mark when the part has different owners.
    """
    config: dict[str, Any] = keras.saving.serialize_keras_object(part)
    # Only while a file is being saved does Keras mark what it sees twice.
    probes = [keras.saving.serialize_keras_object(_PROBE) for _ in range(2)]
    return config | {"shared_object_id": id(part)} if "shared_object_id" in probes[1] else config


def sharing_objects() -> Any:
    """The context in which configs keep shared parts shared. Keras opens it only for a file."""
    return ObjectSharingScope()


@contextlib.contextmanager
def building_at_once() -> Iterator[None]:
    """Otherwise what is deserialized is only built when the whole model around it has been."""
    outer = DeferredBuildScope.get_state()
    DeferredBuildScope.set_state(None)
    try:
        yield
    finally:
        DeferredBuildScope.set_state(outer)


def direction_of(metric: keras.Metric) -> str | None:
    """`"up"` or `"down"`, if Keras's callbacks know which way is better for this metric."""
    return getattr(metric, "_direction", None)


def set_direction(metric: keras.Metric, direction: str | None) -> None:
    """Let a callback monitor the metric without being given a `mode`."""
    if direction:
        metric._direction = direction


def mask_of(x: Any) -> Any:
    """The padding mask that Keras has attached to a tensor, or None."""
    return masking.get_keras_mask(x)


def with_mask(x: Any, mask: Any) -> Any:
    """`x` itself, to which that mask is now attached."""
    masking.set_keras_mask(x, mask)
    return x


def share_seed() -> None:
    """On JAX, give all processes one random seed, unless the user has set one."""
    from keras.src.backend.jax.distribution_lib import initialize_rng

    initialize_rng()


def under_xla() -> bool:
    """Whether TensorFlow is tracing for XLA."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def is_on_tape() -> bool:
    """Whether a `tf.GradientTape` is recording."""
    from tensorflow.python.eager import record

    return bool(record.could_possibly_record())


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """The graphs that this thread calls inside are run as they were traced."""
    from tensorflow.python.eager import context

    runtime = context.context()
    usual, config = runtime.function_call_options, runtime.config
    config.ParseFromString(usual.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    runtime.function_call_options = context.FunctionCallOptions(usual.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = usual


def repeats(pipeline: Any) -> bool:
    """Whether a `tf.data.Dataset` has a `repeat` among its stages."""
    waiting = [pipeline]
    while waiting:
        stage = waiting.pop()
        if type(stage).__name__ == "_RepeatDataset" and int(stage._count) not in (0, 1):
            return True
        waiting += stage._inputs()
    return False


def with_free_lengths(dataset: keras.utils.PyDataset) -> Any:
    """What `fit` takes in its place, if its later batches may be longer than all present ones.

    On TensorFlow, Keras would fix each axis on which the first two batches agree.
    """
    if keras.config.backend() != "tensorflow":
        return dataset
    import tensorflow as tf

    def spec(array: Any) -> Any:
        return tf.TensorSpec([None] * array.ndim, array.dtype)

    batch, adapter = dataset[0], PyDatasetAdapter(dataset)
    inputs, labels, *weights = keras.tree.map_structure(spec, batch)
    if labels.dtype.is_floating:  # They have a place for each class, and not for each token.
        labels = tf.TensorSpec([None, *batch[1].shape[1:]], labels.dtype)
    adapter._output_signature = (inputs, labels, *weights)
    return adapter


class ModelWithoutAutotuning(keras.Model):
    """On TensorFlow, its `fit` and `evaluate` read a `PyDataset` with no thread to tune `tf.data`.

    That thread sleeps for ever longer, up to a minute. It often misses the signal to stop, and the
    end of the epoch then waits until it wakes.
    """

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        batches = getattr(iterator, "_distributed_dataset", None)  # Only TensorFlow's has one.
        if batches is not None and isinstance(iterator.data_adapter, PyDatasetAdapter):
            import tensorflow as tf

            options = tf.data.Options()
            options.autotune.enabled = False
            if isinstance(batches, tf.data.Dataset) and batches.options().autotune.enabled is None:
                iterator._distributed_dataset = batches.with_options(options)
        super()._maybe_symbolic_build(iterator, data_batch)


class AdamWWithHooks(keras.optimizers.AdamW):
    """Lets a subclass act around Keras's clipping and weight decay, and reach Adam's moments."""

    def moments_of(self, variable: Any) -> tuple[keras.Variable, keras.Variable]:
        """The running means of its gradient and of the gradient's square."""
        index = self._get_variable_index(variable)
        return self._momentums[index], self._velocities[index]

    def clip(self, gradients: list[Any]) -> list[Any]:
        return list(super()._clip_gradients(gradients))

    def decay(self, variables: list[Any]) -> None:
        super()._apply_weight_decay(variables)

    def decays(self, variable: Any) -> bool:
        """Whether weight decay applies to it."""
        return self.weight_decay is not None and bool(self._use_weight_decay(variable))

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        self.decay(variables)

    def _clip_gradients(self, grads: list[Any]) -> list[Any]:
        return self.clip(grads)
