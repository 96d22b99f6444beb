"""All that decides a run's result, which a resumed run must share with the stopped one."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend.private import layers_of
from keras_xformer.data.in_memory import as_rows
from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.recipe import RecipeAdamW, inner_optimizer
from keras_xformer.training.validation import TaskScores

# They do not change what is learned, or they change while it is.
_FREE = {"name", "learning_rate", "fixed_rate", "search_options", "tokenizer_settings"}


def run_settings(
    model: Any, dataset: TaskDataset, epochs: int, validation: Any, callbacks: Iterable[Any]
) -> dict[str, Any]:
    """By the name that an error gives each."""
    optimizer = inner_optimizer(model)
    shapes = json.dumps([[[*x.shape], x.trainable] for x in model.weights])
    pieces = model.tokenizer.pieces if model.has_tokenizer else []
    scored = [x.arguments() for x in callbacks if isinstance(x, TaskScores)]
    return {
        "data": [dataset.num_examples, dataset.checksum],
        "vocabulary": hashlib.sha256(json.dumps(pieces).encode()).hexdigest(),
        "network": hashlib.sha256(shapes.encode()).hexdigest(),
        "batch size": [*dataset.size, optimizer.gradient_accumulation_steps],
        "number of epochs or steps": [epochs, dataset.steps],
        "dropout": [x.rate for x in layers_of(model) if isinstance(x, keras.layers.Dropout)],
        "optimizer or precision": [type(model.optimizer).__name__, model.dtype_policy.name],
        "learning rate": getattr(getattr(optimizer, "schedule", None), "peak", None),
        "set of validation data": [_checksum_of_batches(validation), *map(_checksum, scored)],
        "setting of the model": _arguments(model.stored_settings(*model._model_settings)),
        "setting of a layer": _layer_arguments(model),
        "setting of the optimizer": _optimizer_arguments(optimizer),
        "loss": _loss_arguments(model.loss),
    }


def first_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Its name. What only one side has is not compared, as releases record more over time."""
    for name, value in json.loads(json.dumps(current)).items():
        earlier = stored.get(name, value)
        if isinstance(value, dict) and isinstance(earlier, dict):
            if inner := first_difference(earlier, value):
                return f"{name} ({inner})"
        elif earlier != value:
            return str(name)
    return None


def _arguments(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: _as_text(value) for name, value in config.items() if name not in _FREE}


def _as_text(value: Any) -> str:
    """The same in every process, so with no address and no order of a set in it."""

    def plain(x: Any) -> Any:
        if isinstance(x, set):
            return sorted(map(str, x))
        if isinstance(x, np.ndarray | np.generic):
            return x.tolist()
        return getattr(x, "__name__", None) or str(getattr(x, "path", type(x).__name__))

    return json.dumps(value, default=plain)


def _layer_arguments(model: keras.Model) -> dict[str, str]:
    return {
        f"{name} of {type(layer).__name__} {index}": _as_text(getattr(layer, name))
        for index, layer in enumerate(layers_of(model))
        for name in getattr(layer, "_config_values", ())
        if not name.endswith("initializer")  # The checkpoint replaces what those gave.
    }


def _optimizer_arguments(optimizer: Any) -> dict[str, str]:
    config = optimizer.get_config()
    arguments = _arguments(config)
    # Callbacks change an optimizer's own rate, so only a new one says where it began.
    if not isinstance(optimizer, RecipeAdamW) and not ops.convert_to_numpy(optimizer.iterations):
        rate = config["learning_rate"]
        arguments["learning_rate"] = _as_text(rate["config"] if isinstance(rate, dict) else rate)
    return arguments


def _loss_arguments(loss: Any) -> dict[str, str]:
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    return {"kind": _as_text(loss), **_arguments(config | {"fn": None})}


def _checksum_of_batches(data: Any) -> int | None:
    """Of a task's dataset or of arrays. A pipeline or a generator cannot be read for this."""
    if isinstance(data, TaskDataset):
        return data.checksum
    arrays = [x for x in keras.tree.flatten(data) if isinstance(x, np.ndarray)]
    return sum(zlib.crc32(x.tobytes()) for x in arrays) if arrays else None


def _checksum(arguments: Iterable[Any]) -> int:
    """Of columns, and of other values beside them."""
    checksum = 0
    for argument in arguments:
        is_column = isinstance(argument, Iterable) and not isinstance(argument, str | Mapping)
        for row in (
            as_rows(argument) if is_column and iter(argument) is not argument else [argument]
        ):
            checksum = zlib.crc32(_as_text(row).encode(), checksum)
    return checksum
