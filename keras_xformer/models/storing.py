"""What a task keeps in a `.keras` file beside its weights: its config, and its assets."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.layers.projection import projections
from keras_xformer.layers.quantization import apply_quantization, quantization_of
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.text.tokenizer import restore

_RANDOM_STATES = "random_states.json"
_CHECKPOINT = "checkpoint."  # What the names of those assets begin with.


def plain(value: Any) -> Any:
    """An attribute's value, without the wrappers in which Keras tracks lists and dictionaries."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return list(value) if isinstance(value, list | tuple) else value


def config_of(task: keras.Model) -> dict[str, Any]:
    """All that `rebuild` needs."""
    network = keras.saving.serialize_keras_object(task.network)
    # The task builds its network, on integer ids, and is the one that trains.
    network.pop("build_config", None)
    network.pop("compile_config", None)
    adapted = [i for i, layer in enumerate(projections(task.network)) if layer.lora_enabled]
    return {
        **keras.layers.Layer.get_config(task),
        "format_version": FORMAT_VERSION,
        "network": network,
        **task.stored_settings(*task._model_settings),
        "fine_tuning": {
            "rate": task.fine_tuning_rate,
            "new_head": task.has_new_head,
            "frozen": task.encoder_frozen,
            "lora": [adapted, task.lora_rank, task.lora_alpha] if task.lora_rank else None,
        },
        "quantization": quantization_of(task),
        "tokenizer": task.tokenizer.to_json(),
    }


def rebuild(kind: type, config: dict[str, Any], custom_objects: Any) -> Any:
    """A task of this kind, with a place for each stored weight. It uses `config` up."""
    check_version(config.pop("format_version"))
    network = keras.saving.deserialize_keras_object(config.pop("network"), custom_objects)
    tokenizer = restore(config.pop("tokenizer"), config.pop("tokenizer_settings", None))
    tuning, quantization = config.pop("fine_tuning", {}), config.pop("quantization", [])
    task = kind(tokenizer, network=network, **config)
    apply_quantization(task, quantization)
    task.fine_tuning_rate = tuning.get("rate")
    task.has_new_head = tuning.get("new_head", False)
    if tuning.get("frozen"):
        task.freeze_encoder()
    if tuning.get("lora"):
        (indices, rank, alpha), layers = tuning["lora"], projections(network)
        task._adapt([layers[i] for i in indices], rank, alpha)
    return task


def write_random_states(states: list[keras.Variable], folder: Path) -> None:
    """As one of the file's assets."""
    values = [ops.convert_to_numpy(state).tolist() for state in states]
    (folder / _RANDOM_STATES).write_text(json.dumps(values))


def read_random_states(states: list[keras.Variable], folder: Path) -> None:
    """A file of the first format has none."""
    if (path := folder / _RANDOM_STATES).is_file():
        for state, values in zip(states, json.loads(path.read_text()), strict=False):
            state.assign(np.array(values).astype(state.dtype))


def write_checkpoint_files(files: Mapping[str, bytes], folder: Path) -> None:
    """As assets too."""
    for name, data in files.items():
        (folder / f"{_CHECKPOINT}{name}").write_bytes(data)


def read_checkpoint_files(folder: Path) -> dict[str, bytes]:
    """A model that was trained from scratch has none, and nor has a file of the second format."""
    paths = folder.glob(f"{_CHECKPOINT}*")
    return {path.name.removeprefix(_CHECKPOINT): path.read_bytes() for path in paths}
