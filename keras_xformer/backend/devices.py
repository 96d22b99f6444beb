"""Devices and the precision that suits them, and several processes, on Keras's own engines."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_xformer.backend import NAME, Tensor
from keras_xformer.backend.private import layers_of, share_seed

_AMPERE = (8, 0)  # The first of NVIDIA's generations with bfloat16 and flash attention.
_BLOCK_BYTES = 2**26

HALF = ("float16", "bfloat16")


class Spread(NamedTuple):
    """Among how many devices a batch is split, and how many processes feed them."""

    replicas: int = 1
    processes: int = 1


class Gpu(NamedTuple):
    """One of this machine's GPUs."""

    name: str
    has_bfloat16: bool


def spread_of(model: keras.Model) -> Spread:
    """That of the strategy under which the model was made, or of the distribution in force."""
    if NAME == "tensorflow":
        return Spread(model.distribute_strategy.num_replicas_in_sync)
    distribution = keras.distribution.distribution()
    if distribution is None:
        return Spread()
    if not distribution.auto_shard_dataset:  # Each process has a dataset of its own.
        return Spread(distribution.num_model_replicas // distribution.num_data_shards)
    return Spread(distribution.num_model_replicas, distribution.num_data_shards)


def scope_of(model: keras.Model) -> Any:
    """The context in which to make variables that belong with the model's."""
    return model.distribute_strategy.scope() if NAME == "tensorflow" else contextlib.nullcontext()


def in_cluster() -> bool:
    """Whether several processes train together."""
    distribution = keras.distribution.distribution()
    return NAME == "jax" and distribution is not None and distribution.num_processes > 1


def is_chief() -> bool:
    """Whether this is the process that writes files."""
    if not in_cluster():
        return True
    import jax

    return bool(jax.process_index() == 0)


@contextlib.contextmanager
def without_distribution() -> Iterator[None]:
    """For what only the chief does. Keras makes variables as it saves, and would wait for all."""
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)


def from_chief(data: bytes) -> bytes:
    """The chief's `data`, on every process. All must call it."""
    if not in_cluster():
        return data
    from jax.experimental.multihost_utils import broadcast_one_to_all as broadcast

    blocks = []
    for start in itertools.count(0, _BLOCK_BYTES):  # Each passes through a device's memory.
        block = data[start : start + _BLOCK_BYTES]
        if not (size := int(broadcast(np.int32(len(block))))):
            break
        words = np.frombuffer(block[:size].ljust(size + -size % 4, b"\0"), np.uint32)
        blocks.append(broadcast(words).tobytes()[:size])
    return b"".join(blocks)


def highest_of_all(number: int) -> int:
    """The highest that any process gives. All must call it."""
    if not in_cluster():
        return number
    from jax.experimental.multihost_utils import process_allgather

    return int(process_allgather(np.int32(number)).max())


def replicas_in_step() -> int:
    """TensorFlow runs a step once for each device, on its rows. JAX sees the whole batch."""
    if NAME != "tensorflow":
        return 1
    import tensorflow as tf

    return int(getattr(tf.distribute.get_replica_context(), "num_replicas_in_sync", 1))


def mean_over_replicas(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inside a step that has several replicas."""
    import tensorflow as tf

    dense = [*map(tf.convert_to_tensor, tensors)]
    return list(tf.distribute.get_replica_context().all_reduce("MEAN", dense))


def over_whole_batch(compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Inside a step: this replica's rows of what `compute` gives for the rows of all replicas."""
    if replicas_in_step() == 1:
        return compute(*tensors)
    import tensorflow as tf

    context, rows = tf.distribute.get_replica_context(), tf.shape(tensors[0])[0]
    start = rows * context.replica_id_in_sync_group
    gathered = (tf.ensure_shape(context.all_gather(x, 0), [None, *x.shape[1:]]) for x in tensors)
    return compute(*gathered)[start : start + rows]


def has_flash_attention(dtype: str) -> bool:
    """Whether `ops.dot_product_attention` has a kernel here that never stores the weights."""
    if NAME == "tensorflow" or keras.config.is_flash_attention_enabled() is False:
        return False
    return NAME == "torch" or (dtype != "float32" and any(gpu.has_bfloat16 for gpu in gpus()))


def gpus() -> list[Gpu]:
    """Those that the backend can use on this machine."""
    found: list[tuple[str, Any]]
    if NAME == "tensorflow":
        import tensorflow as tf

        devices = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        found = [(x.get("device_name", "GPU"), x.get("compute_capability", ())) for x in devices]
    elif NAME == "jax":
        import jax

        found = [
            (x.device_kind, str(getattr(x, "compute_capability", "")).split("."))
            for x in jax.local_devices()
            if x.platform == "gpu"
        ]
    else:
        from torch import cuda

        numbers = range(cuda.device_count())
        found = [(cuda.get_device_name(i), cuda.get_device_capability(i)) for i in numbers]
    return [
        Gpu(name, tuple(int(x) for x in version if str(x).isdigit()) >= _AMPERE)
        for name, version in found
    ]


@contextlib.contextmanager
def distributed(
    devices: int | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Iterator[int]:
    """A scope in which new models train on several devices. It yields how many there are in all.

    It is `tf.distribute.MirroredStrategy` on TensorFlow, and `keras.distribution.DataParallel` on
    JAX. Enter it before anything else uses the backend.

    Args:
        devices: How many of this machine's GPUs to use. By default all. With no GPU, the processor
            is split into so many virtual devices, which is only of use for trying things out.
        coordinator: For several machines, on JAX: `HOST:PORT` of process 0.
        num_processes: How many processes take part.
        process_id: This one's number, from 0.
    """
    cluster = (coordinator, num_processes, process_id)
    if any(x is not None for x in cluster):
        if coordinator is None or process_id not in range(num_processes or 0):
            raise ValueError(
                "Give all of `coordinator`, `num_processes` and a `process_id` below that number."
            )
        if NAME != "jax":
            raise ValueError("Training on several machines needs KERAS_BACKEND=jax.")
    if NAME == "jax":
        import jax

        if devices and devices > 1:
            with contextlib.suppress(RuntimeError):  # Once JAX runs, `_scope` says what it has.
                jax.config.update("jax_num_cpu_devices", devices)
        if coordinator and not jax.distributed.is_initialized():
            # Under Slurm or mpirun, detection would give this process one GPU, and not all.
            first = coordinator.partition(",")[0]
            jax.distributed.initialize(first, *cluster[1:], cluster_detection_method="deactivate")
            share_seed()
    available = len(gpus())
    if devices and 0 < available < devices:
        raise ValueError(f"`devices` is {devices}, but there are only {available} GPUs.")
    count, scope = _scope(devices, available)
    with scope:
        yield count


def _scope(devices: int | None, available: int) -> tuple[int, Any]:
    count = devices or available
    if NAME == "jax":
        import jax

        own = range(jax.process_count())
        chosen = [device for i in own for device in jax.local_devices(i)[: count or None]]
        _check_enough(devices, len(jax.local_devices()))
        if len(chosen) > 1:
            return len(chosen), keras.distribution.DataParallel(devices=chosen).scope()
    elif NAME == "tensorflow" and count > 1:
        import tensorflow as tf

        if not available:
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            processor = tf.config.list_physical_devices()[0]
            with contextlib.suppress(RuntimeError):  # Once TensorFlow runs, they are fixed.
                tf.config.set_logical_device_configuration(processor, parts)
        names = tf.config.list_logical_devices("GPU" if available else "CPU")[:count]
        _check_enough(count, len(names))
        return count, tf.distribute.MirroredStrategy(names).scope()
    elif devices and devices > 1:
        raise ValueError("Training on several devices needs the TensorFlow or the JAX backend.")
    return 1, contextlib.nullcontext()


def _check_enough(wanted: int | None, present: int) -> None:
    if wanted and wanted > present:
        raise ValueError(
            f"`devices` is {wanted}, but the backend has already started with {present}. Enter "
            "`kx.distributed` with the highest count first, before anything else uses Keras."
        )


@contextlib.contextmanager
def computing_in_float32(model: keras.Model) -> Iterator[None]:
    """For saving and exporting: half precision is slow on most processors, or missing."""
    policies = {x: x.dtype_policy for x in layers_of(model) if x.compute_dtype in HALF}
    try:
        for layer in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy
