"""The export of a Keras model that is not a task: what its `predict` computes."""

import inspect
import logging
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.private import seed_states
from keras_xformer.exporting.program import ExportError, Program, compare, constant_seeds
from keras_xformer.exporting.traced.signature import infer_signature, nested
from keras_xformer.runtime.exported import ExportedModel

_log = logging.getLogger(__name__)

_REPEATS = 8  # Two random flips of a few images may well agree.

Forward = Callable[[Any], Any]


def describe_model(model: keras.Model, input_signature: Any) -> Program:
    """The program, with the inputs given or inferred."""
    structure, inputs, samples = infer_signature(model, input_signature)
    batches = [nested(structure, list(sample.values())) for sample in samples]
    forward, reference = _forward_and_reference(model, batches[0])
    results = [reference(batch) for batch in batches]
    names = _output_names(model, results[0], taken=[spec.name for spec in inputs])

    def by_name(outputs: Any) -> dict[str, Tensor]:
        return dict(zip(names, keras.tree.flatten(outputs), strict=True))

    def function(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with constant_seeds(model):
            return by_name(forward(nested(structure, [tensors[spec.name] for spec in inputs])))

    answers = [{k: np.asarray(x) for k, x in by_name(result).items()} for result in results]

    def verify(exported: ExportedModel) -> None:
        for sample, answer in zip(samples, answers, strict=True):
            outputs = exported.engine.run(sample)
            for name, expected in answer.items():
                compare(name, np.asarray(outputs[name]), expected)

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
        manifest={
            "task": None,
            "inputs": [spec.name for spec in inputs],
            "input_shapes": {spec.name: spec.shape for spec in inputs},
            "outputs": names,
        },
        files={},
        verify=verify,
        sample=samples[0],
    )


def _forward_and_reference(model: keras.Model, batch: Any) -> tuple[Forward, Forward]:
    """What the export traces, and what it is compared with: the step of `predict`, run eagerly."""

    def predict(inputs: Any) -> Any:
        return model.predict_step((inputs,))

    def infer(inputs: Any) -> Any:
        return model(inputs, training=False)

    if not _is_random(model, predict, batch):
        # Keras's step passes `training=False` only to a `call` that takes it.
        takes_training = "training" in inspect.signature(model.call).parameters
        has_own_step = type(model).predict_step is not keras.Model.predict_step
        return infer if takes_training and not has_own_step else predict, predict
    if _is_random(model, infer, batch):
        raise ExportError(
            "The model draws random numbers even with `training=False`, so no export can equal "
            "it. Look for a layer that samples, or that is called with `training=True`."
        )
    _log.warning(
        f"`predict` is random for this {type(model).__name__}, because `training=False` does not "
        "reach its random layers. They are off in the export. To turn them off in `predict` and "
        "`evaluate` too, give the model's `call` the argument `training=None`."
    )
    return infer, infer


def _is_random(model: keras.Model, forward: Forward, batch: Any) -> bool:
    """Whether it draws random numbers, and they change its outputs."""

    def outputs() -> list[Any]:
        return [np.asarray(x) for x in keras.tree.flatten(forward(batch))]

    def states() -> list[list[int]]:
        return [ops.convert_to_numpy(state.value).tolist() for state in seed_states(model)]

    if not (before := states()):
        return False
    first = outputs()
    return states() != before and not all(
        all(map(np.array_equal, first, outputs())) for _ in range(_REPEATS)
    )


def _output_names(model: keras.Model, outputs: Any, taken: list[str]) -> list[str]:
    """A dictionary's keys, a named tuple's fields, or the names given to the last layers."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    layers = _given_layer_names(model)
    if len(layers) != len(paths):
        layers = [None] * len(paths)
    names: list[str] = []
    for i, (path, layer) in enumerate(zip(paths, layers, strict=True)):
        if hasattr(outputs, "_fields") and isinstance(path[0], int):
            path = (outputs._fields[path[0]], *path[1:])
        if any(isinstance(key, str) for key in path):
            name = "_".join(map(str, path))
        elif layer is None or layer in taken:
            name = f"output_{i}"
        else:
            name = f"{layer}_{layers[:i].count(layer)}" if layers.count(layer) > 1 else layer
        names.append(f"{name}_{i}" if name in names else name)
    return names


def _given_layer_names(model: keras.Model) -> list[str | None]:
    """For each output of a functional or Sequential model, its layer's given name."""
    if isinstance(model, keras.Sequential):
        last = model.layers[-1:]
    elif isinstance(model, keras.Function):
        operations = {operation.name: operation for operation in model.operations}
        last = [operations[name] for name in model.output_names]
    else:
        last = []
    return [None if _has_automatic_name(layer) else layer.name for layer in last]


def _has_automatic_name(layer: keras.Operation) -> bool:
    """Such as `dense_2` or `layer_normalization`: its class's name, and perhaps a number."""
    letters = type(layer).__name__.replace("_", "").lower()
    return bool(re.fullmatch(rf"{letters}\d*", layer.name.replace("_", "")))
