"""Going on with a trained head, whose labels keep their weights by name."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.models.task import Task
from keras_xformer.pretrained.weight_tables import Array
from keras_xformer.pretrained.weights import listed
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.label_columns import places_by_name

_log = logging.getLogger(__name__)

# How far a new label's logit starts from winning. A wider margin takes longer to unlearn.
_MARGIN = 1.0

# What a constructor takes for the parts of a head that a checkpoint does not name.
PLAIN_HEAD = {"hidden_activation": None, "hidden_norm_epsilon": None, "hidden_bias": True}


def arguments_to_keep_head(
    kind: type[Task], settings: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The `arguments` for `with_head_of`, or None if a head with these `settings` is of no use."""
    kept: dict[str, Any] | None = dict(arguments)
    if TASKS[kind.task].new_head_argument in arguments:
        kept = kind._on_known_labels(settings, arguments)
    if kept is None or TASKS[kind.task].shape != "encoder":
        return kept
    own = {**PLAIN_HEAD, **settings}
    of_head = [x for x in kind._model_settings if x in kept and x not in kind._input_settings]
    if changed := [x for x in of_head if kept[x] != own.get(x)]:
        _log.warning(f"The trained head is left out, because it has another `{changed[0]}`.")
        return None
    return kept


def settings_of(model: Task) -> dict[str, Any]:
    """The arguments that make a model like it, around a given network."""
    settings = model.stored_settings(*model._model_settings)
    settings.pop("tokenizer_settings", None)
    return settings


def on_inputs_of(
    source: Task, kind: type[Task], network: keras.Layer, arguments: Mapping[str, Any]
) -> Task:
    """A model on this network that prepares its inputs as `source` does."""
    tokenizer: list[Any] = [source.tokenizer] if source.has_tokenizer else []
    settings = {name: getattr(source, name) for name in source._input_settings}
    return kind(*tokenizer, network=network, **settings | dict(arguments))


def with_head_of(
    source: Task, kind: type[Task], network: keras.Layer, arguments: Mapping[str, Any]
) -> Task:
    """A model on this network, with the settings of `source` and the weights of its head."""
    model = on_inputs_of(source, kind, network, settings_of(source) | dict(arguments))
    values = head_values(source)
    model.has_new_head = source.has_new_head
    if TASKS[kind.task].new_head_argument in arguments:
        places = places_by_name(model.labels, source.labels)
        kernel, bias = map(id, source.head.weights)
        are_independent = model._output_kind() == "labels"
        values[kernel], values[bias] = _by_name(
            values[kernel], values[bias], places, are_independent
        )
        model.has_new_head |= None in places
        _announce(model.labels, source.labels, places)
    for weight, value in zip(_head_weights(model), values.values(), strict=True):
        weight.assign(value)
    return model


def head_values(model: Task) -> dict[int, Array]:
    """By `id`, the values in float32 of the weights outside its network."""
    return {id(x): ops.convert_to_numpy(ops.cast(x.value, "float32")) for x in _head_weights(model)}


def _head_weights(model: Task) -> list[keras.Variable]:
    inside = {id(weight) for weight in model.network.weights}
    return [weight for weight in model.weights if id(weight) not in inside]


def _by_name(
    kernel: Array, bias: Array, places: list[int | None], are_independent: bool
) -> tuple[Array, Array]:
    """The output layer for labels that had these places. A new label is given to no text.

    Under a softmax its logit is the mean of the known ones less a margin, so it is never the
    highest. A logit near 0 would be, wherever all known ones are negative.
    """
    known = [place for place in places if place is not None]
    if are_independent:
        new_kernel, new_bias = np.zeros(len(kernel)), -2 * _MARGIN
    else:
        new_kernel = kernel[:, known].mean(axis=1)
        new_bias = bias[known].mean() - _MARGIN - math.log(max(places.count(None), 1))
    kernel, bias = np.column_stack([kernel, new_kernel]), np.append(bias, new_bias)
    columns = [-1 if place is None else place for place in places]
    return kernel[:, columns].astype(np.float32), bias[columns].astype(np.float32)


def _announce(labels: list[str], known: list[str], places: list[int | None]) -> None:
    if new := [label for label, place in zip(labels, places, strict=True) if place is None]:
        _log.warning(
            f"New labels, yet to be trained: {listed(new)}. The others keep their weights."
        )
    if dropped := [label for place, label in enumerate(known) if place not in places]:
        _log.warning(f"Labels left out: {listed(dropped)}.")
