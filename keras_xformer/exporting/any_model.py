"""The export of a Keras model that is not a task: its forward pass."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Program
from keras_xformer.exporting.signature import forward, infer_signature, sample_inputs
from keras_xformer.runtime.exported import ExportedModel

_TOLERANCE = 1e-3


def describe_model(model: keras.Model, input_signature: Any) -> Program:
    """The program, with the inputs given or inferred."""
    signature = infer_signature(model, input_signature)
    structure, inputs, _ = signature

    def function(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = forward(model, structure, [tensors[spec.name] for spec in inputs])
        if isinstance(outputs, dict) and not any(map(keras.tree.is_nested, outputs.values())):
            return dict(outputs)
        return {f"output_{i}": output for i, output in enumerate(keras.tree.flatten(outputs))}

    samples = [sample_inputs(signature, model, trial) for trial in range(2)]
    answers = [
        {name: ops.convert_to_numpy(x) for name, x in function(_tensors(sample)).items()}
        for sample in samples
    ]

    def verify(exported: ExportedModel) -> None:
        for sample, answer in zip(samples, answers, strict=True):
            outputs = exported.engine.run(sample)
            for name, expected in answer.items():
                _compare(name, outputs[name], expected)

    return Program(
        model,
        function,
        inputs,
        outputs={
            name: tuple(
                a if a == b else None for a, b in zip(x.shape, answers[1][name].shape, strict=True)
            )
            for name, x in answers[0].items()
        },
        manifest={"task": None, "inputs": [spec.name for spec in inputs], "outputs": [*answers[0]]},
        files={},
        verify=verify,
    )


def _tensors(arrays: dict[str, Any]) -> dict[str, Tensor]:
    return {name: ops.convert_to_tensor(array) for name, array in arrays.items()}


def _compare(name: str, got: Any, expected: Any) -> None:
    if not np.isfinite(expected).all():
        raise ExportError(f"The model's `{name}` is not finite. Did its training diverge?")
    if got.shape != expected.shape:
        raise ExportError(f"The export's `{name}` has shape {got.shape}, not {expected.shape}.")
    error = np.abs(got.astype(float) - expected).max(initial=0)
    if not error <= _TOLERANCE * max(np.abs(expected.astype(float)).max(initial=0), 0.01):
        raise ExportError(f"The export disagrees with the model: `{name}` is off by {error:.2g}.")
