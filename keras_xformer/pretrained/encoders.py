"""Starting a task from the encoder of another of our models."""

import json
import logging
import os
from typing import Any

import keras

from keras_xformer.backend.private import layers_of
from keras_xformer.layers.projection import merged_values, without_adapters
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.models.task import Task
from keras_xformer.networks.shapes import AssembledEncoder, AssembledEncoderDecoder, Network
from keras_xformer.pretrained.families import read_config
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.spec import TaskSpec

_log = logging.getLogger(__name__)

# The default peak rate on an encoder that was trained here, up to a width of 128.
_RATE, _WIDTH = 0.001, 128


def on_encoder_of(source: Any, kind: type[Task] | None, arguments: dict[str, Any]) -> Task:
    """A model of this class with a new head, on a copy of the encoder of a model or of its file."""
    if kind is None:
        raise ValueError(
            "One of our own models opens with `kx.load`. To start a new task from its encoder, "
            "call that task's class, as in `kx.Classifier.from_pretrained`."
        )
    if isinstance(source, str | os.PathLike):
        source = keras.saving.load_model(source, compile=False, safe_mode=True)
    if not isinstance(source, Task):
        raise TypeError(
            f"Expected a checkpoint's name or a task's Keras model, not {source!r:.60}."
        )
    spec, is_encoder = TASKS[kind.task], TASKS[source.task].shape == "encoder"
    if spec.shape != "encoder":
        raise ValueError(f"A {kind.__name__} cannot start from another task's model. Use `load`.")
    if not (is_encoder or isinstance(source.network, AssembledEncoderDecoder)):
        raise ValueError(f"A model for '{source.task}' has no encoder to start from.")
    if quantization_of(source):
        raise ValueError("A quantised model cannot be trained further. Start from the original.")
    if (needed := spec.new_head_argument) and needed not in arguments:
        raise ValueError(f"A new {kind.__name__} needs `{needed}`.")
    network = _copy(source)
    if not is_encoder:
        parts = (network.embedding, network.source_entry, network.encoder)
        network = AssembledEncoder(*parts, pad_id=network.pad_id)
    if isinstance(network, Network):
        network.mark_second_texts(source.tokenizer.frame if spec.reads_pairs else None)
    is_asked_for = arguments.pop("transformers_head", False)
    settings = _head_arguments(source, spec, is_asked_for) if is_encoder else {}
    model = kind(source.tokenizer, network=network, **settings | arguments)
    width = getattr(getattr(network, "embedding", None), "output_dim", _WIDTH)
    model.fine_tuning_rate = source.fine_tuning_rate or _RATE * min(1.0, _WIDTH / width)
    model.has_new_head = spec.architecture is not None
    if is_encoder:
        model.checkpoint_files.update(source.checkpoint_files)
    _log.info(f"Starting from the encoder of a model for '{source.task}', without its head.")
    return model


def _head_arguments(source: Task, spec: TaskSpec, is_asked_for: bool) -> dict[str, Any]:
    """Those that a new head would get on the checkpoint that the source began as, if any."""
    if "config.json" not in source.checkpoint_files:
        return {}
    family, config = read_config(json.loads(source.checkpoint_files["config.json"]))
    head = (family.as_encoder or family).heads(config).get(spec.architecture or "")
    return dict(head.arguments) if head and (head.is_default or is_asked_for) else {}


def _copy(source: Task) -> Any:
    """Of its network, with any adapters merged, and with nothing frozen."""
    own_classes = {type(layer).__name__: type(layer) for layer in layers_of(source.network)}
    with keras.saving.custom_object_scope(own_classes):
        copy = keras.saving.deserialize_keras_object(source._network_to_reuse())
    copy.trainable = False  # TensorFlow skips an assignment that changes nothing.
    copy.trainable = True
    ids = [keras.ops.ones((1, length), "int32") for length in source._probe_lengths]
    copy(ids if len(ids) > 1 else ids[0])
    values = merged_values(source.network)
    for new, old in zip(copy.weights, without_adapters(source.network), strict=True):
        new.assign(values[id(old)])
    return copy
