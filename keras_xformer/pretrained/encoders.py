"""Starting a task from another of our models: from its encoder, or from all of it."""

import json
import logging
import os
import zipfile
from collections.abc import Callable
from typing import Any

import keras

from keras_xformer.backend.copying import rebuilt
from keras_xformer.layers.projection import merged_values, without_adapters
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.models.stored_sizes import check_stored_sizes
from keras_xformer.models.task import Task
from keras_xformer.networks.shapes import AssembledEncoder, AssembledEncoderDecoder, Network
from keras_xformer.pretrained.depth import check_depth, later_weights, shorten, shortened_config
from keras_xformer.pretrained.families import read_config
from keras_xformer.pretrained.heads import (
    arguments_to_keep_head,
    on_inputs_of,
    settings_of,
    with_head_of,
)
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.specs.base import TaskSpec

_log = logging.getLogger(__name__)

# The default peak rate on an encoder that was trained here, up to a width of 128.
_RATE, _WIDTH = 0.001, 128


def on_copy_of(source: Any, kind: type[Task] | None, arguments: dict[str, Any]) -> Task:
    """A model of this class, on a copy of the network of a model or of its file."""
    num_layers = arguments.pop("num_layers", None)
    if kind is None and num_layers is None:
        raise ValueError(
            "One of our own models opens with `kx.load`. To start a new task from its encoder, "
            "call that task's class, as in `kx.Classifier.from_pretrained`."
        )
    if isinstance(source, str | os.PathLike):
        source = _loaded(source)
    if not isinstance(source, Task):
        raise TypeError(
            f"Expected a checkpoint's name or a task's Keras model, not {source!r:.60}."
        )
    if quantization_of(source):
        raise ValueError("A quantised model cannot be trained further. Start from the original.")
    kind = kind or type(source)
    spec, is_asked_for = TASKS[kind.task], arguments.pop("transformers_head", False)
    if spec.reads != (reads := TASKS[source.task].reads):
        raise ValueError(
            f"A model for '{spec.name}' reads {spec.reads}, so it cannot start from one for "
            f"'{source.task}', which reads {reads}."
        )
    is_same_shape = spec.shape == TASKS[source.task].shape
    head = _head_arguments(source, spec, is_asked_for) if is_same_shape else {}
    kept = None
    if kind.task == source.task and (num_layers is not None or spec.new_head_argument in arguments):
        wanted = head | arguments if is_asked_for else arguments
        kept = arguments_to_keep_head(kind, settings_of(source), wanted)
    if kept is None:
        model = _on_encoder_of(source, kind, num_layers, head | arguments)
    else:
        network = _copy(source, num_layers, lambda: source.get_config()["network"])
        model = with_head_of(source, kind, network, kept)
    width = getattr(getattr(model.network, "embedding", None), "output_dim", _WIDTH)
    model.fine_tuning_rate = source.fine_tuning_rate or _RATE * min(1.0, _WIDTH / width)
    if is_same_shape:
        model.checkpoint_origin.update(source.checkpoint_origin)
        model.checkpoint_files.update(source.checkpoint_files)
    if num_layers and (config := model.checkpoint_files.get("config.json")):
        shortened = shortened_config(json.loads(config), num_layers)
        model.checkpoint_files["config.json"] = json.dumps(shortened, indent=2).encode()
    return model


def _loaded(path: str | os.PathLike[str]) -> Any:
    if zipfile.is_zipfile(path):  # Keras names any other fault.
        try:
            check_stored_sizes(path)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from error
    return keras.saving.load_model(path, compile=False, safe_mode=True)


def _on_encoder_of(
    source: Task, kind: type[Task], num_layers: int | None, arguments: dict[str, Any]
) -> Task:
    """With a new head."""
    spec, is_encoder = TASKS[kind.task], TASKS[source.task].shape == "encoder"
    if spec.shape != "encoder" and kind.task == source.task:
        raise ValueError(f"One of our own {kind.__name__} models opens with `kx.load`.")
    if spec.shape != "encoder":
        raise ValueError(f"A {kind.__name__} cannot start from another task's model. Use `load`.")
    if not (is_encoder or isinstance(source.network, AssembledEncoderDecoder)):
        raise ValueError(f"A model for '{source.task}' has no encoder to start from.")
    if (needed := spec.new_head_argument) and needed not in arguments:
        raise ValueError(f"A new {kind.__name__} needs `{needed}`.")
    if not is_encoder and num_layers is not None:
        check_depth(num_layers, [len(source.network.encoder.blocks)])
    network = _copy(source, num_layers, source._network_to_reuse)
    if not is_encoder:
        parts = (network.embedding, network.source_entry, network.encoder)
        network = AssembledEncoder(*parts, pad_id=network.pad_id)
    if isinstance(network, Network):
        network.mark_second_texts(source.tokenizer.frame if spec.reads_pairs else None)
    model = on_inputs_of(source, kind, network, arguments)
    model.has_new_head = spec.architecture is not None
    _log.info(f"Starting from the encoder of a model for '{source.task}', without its head.")
    return model


def _head_arguments(source: Task, spec: TaskSpec, is_asked_for: bool) -> dict[str, Any]:
    """Those that a new head would get on the checkpoint that the source began as, if any."""
    if "config.json" not in source.checkpoint_files:
        return {}
    family, config = read_config(json.loads(source.checkpoint_files["config.json"]))
    head = (family.as_encoder or family).heads(config).get(spec.architecture or "")
    return dict(head.arguments) if head and (head.is_default or is_asked_for) else {}


def _copy(source: Task, num_layers: int | None, describe: Callable[[], dict[str, Any]]) -> Any:
    """Of its network or of its first blocks, with any adapters merged, and with nothing frozen."""
    later = set() if num_layers is None else later_weights(source.network, num_layers)

    def serialize() -> dict[str, Any]:
        described = describe()
        if num_layers:
            shorten(described["config"], num_layers)
        return described

    copy = rebuilt(source.network, serialize)
    copy.trainable = False  # TensorFlow skips an assignment that changes nothing.
    copy.trainable = True
    copy(source._first_inputs())
    values = merged_values(source.network)
    kept = [weight for weight in without_adapters(source.network) if id(weight) not in later]
    for new, old in zip(copy.weights, kept, strict=True):
        new.assign(values[id(old)])
    return copy
