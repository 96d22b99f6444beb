"""What a task keeps in a `.keras` file beside its weights: its config, and its assets."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_xformer._progress import shows_progress
from keras_xformer.backend import devices
from keras_xformer.backend.copying import deserialized
from keras_xformer.backend.private import layers_of, seed_states
from keras_xformer.data.output import staged
from keras_xformer.inputs.tokenizer import restore
from keras_xformer.layers.projection import projections
from keras_xformer.layers.quantization import apply_quantization, quantization_of
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.tasks.methods import TaskMethods
from keras_xformer.training.finite import check_weights

_RANDOM_STATES = "random_states.json"
_CHECKPOINT = "checkpoint."  # What the names of those assets begin with.


class StoringMethods(keras.Model, TaskMethods):
    """The part of `Task` that writes and reads its `.keras` file."""

    _model_settings: ClassVar[tuple[str, ...]] = ()  # Stored, but of no use to an export.

    @shows_progress("Saving")
    def save(
        self,
        filepath: Any,
        overwrite: bool = True,
        zipped: Any = None,
        *,
        include_optimizer: bool = True,
        **kwargs: Any,
    ) -> None:
        """Keras's `save`, with the tokenizer included. A local file is replaced whole.

        Of several processes that train together, only the first writes.

        Args:
            include_optimizer: If False, the file leaves out the optimizer, whose state is twice
                the size of the trained weights, and loads as a model that is not compiled.
        """
        check_weights(self)
        if not devices.is_chief():
            return
        with contextlib.ExitStack() as stack:
            staging = staged_for_keras(filepath, ".keras", overwrite, zipped is not False)
            filepath = stack.enter_context(staging)
            stack.enter_context(devices.without_distribution())
            if not include_optimizer:
                stack.enter_context(_without_optimizer(self))
            super().save(filepath, overwrite, zipped, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        check_weights(self)
        with staged_for_keras(filepath, ".weights.h5", overwrite, max_shard_size is None) as path:
            super().save_weights(path, overwrite, max_shard_size)

    @property
    def checkpoint_files(self) -> dict[str, bytes]:
        """The config and the tokenizer files of the checkpoint that it began as, by name."""
        files: dict[str, bytes] = self.__dict__.setdefault("_checkpoint_files", {})
        return files

    @property
    def checkpoint_origin(self) -> dict[str, Any]:
        """That checkpoint's `name` and `revision`, as `from_pretrained` was given them."""
        origin: dict[str, Any] = self.__dict__.setdefault("_checkpoint_origin", {})
        return origin

    @property
    def _is_pretrained(self) -> bool:
        """Whether it began as a checkpoint. In a file of format 2, only the tokenizer tells."""
        return self.tokenizer.is_pretrained if self.has_tokenizer else bool(self.checkpoint_files)

    def stored_settings(self, *more: str) -> dict[str, Any]:
        """The tokenizer's settings and ours, as plain values and not as Keras tracks them."""
        own = {name: plain(getattr(self, name)) for name in (*self.settings, *more)}
        return own | (
            {"tokenizer_settings": self.tokenizer.settings()} if self.has_tokenizer else {}
        )

    def get_config(self) -> dict[str, Any]:
        return config_of(self)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        model: Self = rebuild(cls, dict(config), custom_objects)
        return model

    def random_states(self) -> list[keras.Variable]:
        """Those of the generators behind dropout, which are not among the weights."""
        return seed_states(self)

    def save_assets(self, dir_path: str) -> None:
        """Keras stores no generator's state, without which dropout would start over."""
        write_random_states(self.random_states(), Path(dir_path))
        write_checkpoint_files(self.checkpoint_files, Path(dir_path))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path:
            read_random_states(self.random_states(), Path(dir_path))
            self.checkpoint_files.update(read_checkpoint_files(Path(dir_path)))


def staged_for_keras(
    filepath: Any, suffix: str, overwrite: bool, is_one_file: bool
) -> contextlib.AbstractContextManager[Any]:
    """The path to give Keras. It deals with a remote one itself, and asks before overwriting."""
    if not is_one_file or "://" in str(filepath) or (not overwrite and Path(filepath).exists()):
        return contextlib.nullcontext(filepath)
    if not Path(filepath).name.endswith(suffix):
        raise ValueError(f"The file's name must end in {suffix}, but is {filepath}.")
    return staged(filepath)


@contextlib.contextmanager
def _without_optimizer(task: keras.Model) -> Iterator[None]:
    """Keras stores whichever optimizer it finds, and heeds `include_optimizer` only for HDF5."""
    compiled = [vars(x) for x in layers_of(task) if getattr(x, "compiled", False)]
    optimizers = [attributes["optimizer"] for attributes in compiled]
    try:
        for attributes in compiled:
            attributes.update(compiled=False, optimizer=None)
        yield
    finally:
        for attributes, optimizer in zip(compiled, optimizers, strict=True):
            attributes.update(compiled=True, optimizer=optimizer)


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
            "checkpoint": dict(task.checkpoint_origin) or None,
            "lora": [adapted, task.lora_rank, task.lora_alpha] if task.lora_rank else None,
        },
        "quantization": quantization_of(task),
        **({"tokenizer": task.tokenizer.to_json()} if task.has_tokenizer else {}),
    }


def rebuild(kind: type, config: dict[str, Any], custom_objects: Any) -> Any:
    """A task of this kind, with a place for each stored weight. It uses `config` up."""
    check_version(config.pop("format_version"))
    network = deserialized(config.pop("network"), custom_objects)
    leading = []
    if "tokenizer" in config:
        leading.append(restore(config.pop("tokenizer"), config.pop("tokenizer_settings", None)))
    tuning, quantization = config.pop("fine_tuning", {}), config.pop("quantization", [])
    task = kind(*leading, network=network, **config)
    apply_quantization(task, quantization)
    task.fine_tuning_rate = tuning.get("rate")
    task.has_new_head = tuning.get("new_head", False)
    task.checkpoint_origin.update(tuning.get("checkpoint") or {})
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
