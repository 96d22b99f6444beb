"""The devices, the precision and the compiler that `train` uses."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from keras_xformer._progress import showing
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import POSITIVE

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}
_OVERFLOW = "This model's numbers overflow float16"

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
    """What was chosen. `precision` is a key of `_POLICIES`."""

    devices: str
    precision: str
    is_precision_given: bool
    jit_compile: bool
    has_gpu: bool

    def prepare(self, model: Any, dataset: Any) -> str:
        """Give the model a precision that is safe for it. Returns a description of it all."""
        from keras_xformer.backend import NAME, devices
        from keras_xformer.training.finite import has_finite_outputs

        precision = self.precision
        if model.variable_dtype == "float32":
            model.set_precision(_POLICIES[precision])
            if precision == "float16" and not has_finite_outputs(model, dataset):
                if self.is_precision_given:
                    raise ValueError(f"{_OVERFLOW}. Choose bfloat16 or float32 as the `precision`.")
                say(f"{_OVERFLOW}, so it trains in float32.")
                model.set_precision(precision := "float32")
        uses_onednn = NAME == "tensorflow" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
        features = {
            "XLA": self.jit_compile,
            "oneDNN": uses_onednn and not (self.has_gpu or self.jit_compile),
            "flash attention where it applies": devices.has_flash_attention(precision),
        }
        return ", ".join([self.devices, NAME, precision, *filter(features.get, features)])


def choose_backend(for_cluster: bool = False) -> None:
    """Unless the user has: JAX for a cluster or if it has CUDA, and one that is installed."""
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if for_cluster and "jax" not in installed:
        raise ValueError("Training on several machines needs JAX. Install the `jax` extra.")
    if "jax" in installed and (for_cluster or any("cuda" in x.name for x in plugins)):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    elif installed and "tensorflow" not in installed:
        os.environ.setdefault("KERAS_BACKEND", installed[0])


def _show_only(count: int) -> None:
    """Hide the other GPUs. A backend takes memory on each one that it sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])


@contextlib.contextmanager
def hardware(
    precision: str | None = None, xla: bool | None = None, **cluster: Any
) -> Iterator[Hardware]:
    """The scope to make and train a model in. `cluster` holds the arguments of `distributed`."""
    choose_backend(for_cluster="coordinator" in cluster)
    if "devices" in cluster:
        _show_only(cluster["devices"])
    with showing("Starting Keras"):
        from keras_xformer.backend import NAME, devices

    with devices.distributed(**cluster) as count:
        gpus = devices.gpus()
        half = "bfloat16" if all(gpu.has_bfloat16 for gpu in gpus) else "float16"
        can_compile = NAME == "jax" or (NAME == "tensorflow" and count == 1)
        is_safe = half == "bfloat16" or NAME == "jax" or count == 1
        usual = half if gpus and is_safe else "float32"
        if xla and not can_compile:
            raise ValueError("`xla` needs JAX, or TensorFlow on one device.")
        xla = can_compile and (NAME == "jax" or bool(gpus)) if xla is None else xla
        device = gpus[0].name if gpus else f"{platform.machine()} CPU"
        described = f"{count} x {device}" if count > 1 else device
        yield Hardware(described, precision or usual, bool(precision), xla, bool(gpus))
