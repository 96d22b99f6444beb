"""What an export computes, apart from the format that it is written in."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.backend import Tensor
from keras_xformer.backend.devices import HALF, computing_in_float32
from keras_xformer.backend.private import seed_states
from keras_xformer.layers.projection import projections, without_adapters

_TOLERANCE = 1e-3


class ExportError(ValueError):
    """The model cannot be exported, or the export does not agree with it."""


class Settings(NamedTuple):
    """The arguments of `export` that decide what is written."""

    format: str
    include_tokenizer: bool
    quantize: str | None
    opset: int
    portable: bool = False
    is_step_file: bool = False


Stages = Callable[[str], None]  # Is told what an export does next.


def sample_path(path: Path) -> Path:
    """Where a file that is to be quantised has the inputs that verified it."""
    return path.with_suffix(".npz")


class Input(NamedTuple):
    """An input of an export. An axis that has a name in place of a size is dynamic."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] = ()
    default: float | str | None = None

    def default_array(self) -> NDArray[Any]:
        """What stands in when the input is left out. It is empty along any dynamic axis."""
        shape = [0 if isinstance(size, str) else size for size in self.shape]
        return np.full(shape, self.default, object if self.dtype == "string" else self.dtype)


@dataclasses.dataclass
class Program:
    """A function of named tensors that reads the weights of `model`."""

    model: keras.Model
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    inputs: Sequence[Input]
    outputs: Mapping[str, tuple[int | str | None, ...]]  # Their shapes.
    manifest: dict[str, Any]
    files: dict[str, str]  # Stored beside the manifest.
    verify: Callable[[Any], None]  # Raises `ExportError` if the opened export is wrong.
    sample: Mapping[str, Any] | None = None  # Inputs for it, unless it takes text.
    # The `SplicedEncoder` and the `SplicedDecoder` whose stand-ins `function` holds, if any.
    encoder: Any = None
    decoder: Any = None

    @property
    def weights(self) -> list[keras.Variable]:
        """Those of the model, without the adapters that `as_exported` has merged."""
        return without_adapters(self.model)

    def weight_values(self) -> Iterator[NDArray[Any]]:
        """The model's weights, with half precision widened."""
        return map(value_of, self.weights)

    def run(self, inputs: dict[str, Tensor], weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """`function`, with `weights` standing in for those of the model."""
        with _reading(self.weights, weights):
            return self.function(inputs)


def refuse_strings(program: Program, form: str) -> None:
    """For the formats that cannot split strings or look them up."""
    if any(spec.dtype == "string" for spec in program.inputs):
        raise ExportError(
            f"The model takes strings, which {form} cannot turn into ids. Export a SavedModel, or "
            "export the layers after your `TextVectorization` or `StringLookup` and give them ids."
        )


def value_of(weight: keras.Variable) -> NDArray[Any]:
    """With half precision widened. It may share the weight's memory."""
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        value = np.asarray(tf.convert_to_tensor(weight.value))  # Keras would copy it.
    else:
        value = np.asarray(keras.ops.convert_to_numpy(weight.value))
    return value.astype(np.float32, copy=False) if weight.dtype in HALF else value


@contextlib.contextmanager
def _reading(weights: Sequence[keras.Variable], values: Sequence[Tensor]) -> Iterator[None]:
    """Make a model read `values` in place of its `weights`."""
    with keras.StatelessScope() as scope:
        # The scope's constructor would cast them back to half precision.
        for update in zip(weights, values, strict=True):
            scope.add_update(update)
        yield


def constant_seeds(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """For a trace. Some of Keras's random layers draw numbers in inference, and do not use them."""
    seeds = seed_states(model)
    values = [x.value for x in model.weights] + [keras.ops.zeros(x.shape, x.dtype) for x in seeds]
    return _reading([*model.weights, *seeds], values)


@contextlib.contextmanager
def as_exported(model: keras.Model) -> Iterator[None]:
    """Merge any LoRA adapters, and compute in float32, which every CPU runtime supports."""
    adapted = [layer for layer in projections(model) if layer.lora_enabled]
    changed = {id(w): keras.ops.cast(w.value, "float32") for w in model.weights if w.dtype in HALF}
    changed |= {id(layer.base_kernel): layer.merged_kernel() for layer in adapted}
    values = [changed.get(id(weight), weight.value) for weight in model.weights]
    try:
        for layer in adapted:
            layer.lora_enabled = False
        with computing_in_float32(model), _reading(model.weights, values):
            yield
    finally:
        for layer in adapted:
            layer.lora_enabled = True


def compare(name: str, got: Any, expected: Any) -> None:
    """Raise unless an output of the export is the model's, to a thousandth of its range."""
    if expected.dtype == object:
        if got.tolist() != expected.tolist():
            raise ExportError(f"The export disagrees with the model: `{name}` has other strings.")
        return
    if not np.isfinite(expected).all():
        raise ExportError(f"The model's `{name}` is not finite. Did its training diverge?")
    if got.shape != expected.shape:
        raise ExportError(f"The export's `{name}` has shape {got.shape}, not {expected.shape}.")
    error = np.abs(got.astype(float) - expected).max(initial=0)
    if not error <= _TOLERANCE * max(np.abs(expected.astype(float)).max(initial=0), 0.01):
        raise ExportError(f"The export disagrees with the model: `{name}` is off by {error:.2g}.")
