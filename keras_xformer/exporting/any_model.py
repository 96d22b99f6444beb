"""The export of a Keras model that is not a task: its forward pass."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import Program, compare
from keras_xformer.exporting.signature import forward, infer_signature, sample_inputs
from keras_xformer.runtime.exported import ExportedModel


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
                compare(name, outputs[name], expected)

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
