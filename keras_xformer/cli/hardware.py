"""The devices, the precision and the compiler that `train` uses."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from keras_xformer.cli.flags import POSITIVE

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}

HARDWARE_OPTIONS = [
    click.Option(
        ["--precision"],
        type=click.Choice(list(_POLICIES)),
        help="Of the arithmetic. Weights stay float32.  [default: suits the device]",
    ),
    click.Option(["--xla/--no-xla"], default=None, help="[default: on a GPU, and on JAX]"),
    click.Option(["--devices"], type=POSITIVE, help="GPUs on this machine.  [default: all]"),
    click.Option(["--coordinator"], metavar="HOST:PORT", help="Of process 0, on several machines."),
    click.Option(["--num-processes"], type=POSITIVE, help="One on each machine."),
    click.Option(["--process-id"], type=click.IntRange(min=0), help="This one's number, from 0."),
]


class Hardware(NamedTuple):
    """What was chosen."""

    policy: str
    jit_compile: bool
    description: str


def choose_backend(for_training: bool = False, for_cluster: bool = False) -> None:
    """Unless the user has: JAX for a cluster or if it has CUDA, and one that is installed."""
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    plugins = importlib.metadata.entry_points(group="jax_plugins") if for_training else ()
    if for_cluster and "jax" not in installed:
        raise ValueError("Training on several machines needs JAX. Install the `jax` extra.")
    if "jax" in installed and (for_cluster or any("cuda" in x.name for x in plugins)):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    elif installed and "tensorflow" not in installed:
        os.environ.setdefault("KERAS_BACKEND", installed[0])


@contextlib.contextmanager
def hardware(
    precision: str | None = None, xla: bool | None = None, **cluster: Any
) -> Iterator[Hardware]:
    """The scope to make and train a model in. `cluster` holds the arguments of `distributed`."""
    choose_backend(for_training=True, for_cluster="coordinator" in cluster)
    from keras_xformer.backend import NAME, devices

    with devices.distributed(**cluster) as count:
        gpus = devices.gpus()
        half = "bfloat16" if all(gpu.has_bfloat16 for gpu in gpus) else "float16"
        can_compile = NAME == "jax" or (NAME == "tensorflow" and count == 1)
        is_safe = half == "bfloat16" or NAME == "jax" or count == 1
        precision = precision or (half if gpus and is_safe else "float32")
        if xla and not can_compile:
            raise ValueError("`xla` needs JAX, or TensorFlow on one device.")
        xla = can_compile and (NAME == "jax" or bool(gpus)) if xla is None else xla
        uses_onednn = NAME == "tensorflow" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
        features = {
            "XLA": xla,
            "oneDNN": uses_onednn and not (gpus or xla),
            "flash attention where it applies": devices.has_flash_attention(precision),
        }
        device = gpus[0].name if gpus else f"{platform.machine()} CPU"
        parts = [f"{count} x {device}" if count > 1 else device, NAME, precision]
        description = ", ".join([*parts, *filter(features.get, features)])
        yield Hardware(_POLICIES[precision], xla, description)
