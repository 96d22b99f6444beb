"""The weights of a model's attention layers on one input, as arrays."""

import logging
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.attention.collecting import View, Weights, check_weight_count, collect, shapes
from keras_xformer.attention.frames import recording_views
from keras_xformer.attention.own_model import own_views
from keras_xformer.attention.patches import image_views
from keras_xformer.attention.reading import read
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.task import Task
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.specs.base import InputKind

_log = logging.getLogger(__name__)


class AttentionMap(NamedTuple):
    """The weights of one kind of attention.

    Attributes:
        queries: The tokens that attend. Patches, frames and the like are named by their positions.
        keys: The tokens attended to.
        layers: For each layer, `(heads, queries, keys)`.
    """

    queries: list[str]
    keys: list[str]
    layers: list[NDArray[np.float32]]


def attention_maps(
    model: keras.Model, text: Any, *, tokenizer: Tokenizer | None = None
) -> dict[str, AttentionMap]:
    """The attention of any Keras model that is built from our layers, on one text or example.

    The keys are those that apply of `"encoder"`, `"decoder"` (causal self-attention) and `"cross"`.
    If your own model attends at several sizes, the later ones are `"encoder_2"` and so on.
    A translator's decoder reads its own translation, and its queries are named after the token that
    each one goes on to write. Of a text that the task reads in windows, these are the first
    window's weights. A transcriber has its decoder's two views, with frames named by their time.

    Args:
        model: A task, or your own model.
        text: The text, or a pair with a tab between, such as a question and its context. For an
            image classifier or a transcriber, one image or recording in any form that it takes.
            For your own model also a text's ids, or an array such as one image. If it has several
            inputs, a list or a dictionary of them.
        tokenizer: For your own model: encodes a text, and names the tokens.
    """
    check_keras_model(model)
    views, notes = _views(model, text, tokenizer)
    for note in notes:
        _log.warning(note)
    return {kind: AttentionMap(*view) for kind, view in views.items()}


def check_keras_model(model: Any) -> None:
    """Refuse an export."""
    if not isinstance(model, keras.Layer):
        raise ValueError("Attention needs the Keras model: exports do not return its weights.")


def input_kind(model: keras.Layer) -> InputKind | None:
    """What a task reads. None for a model that is no task."""
    return TASKS[model.task].reads if isinstance(model, Task) else None


def _views(
    model: keras.Layer, given: Any, tokenizer: Tokenizer | None
) -> tuple[dict[str, View[Weights]], list[str]]:
    """All the weights of one window, and notes for the reader."""
    match input_kind(model):
        case "text":
            reading = read(model, given).first(1)
            check_weight_count(sum(map(math.prod, shapes(reading))))
            return collect(reading, lambda weights: weights)[0], reading.notes
        case "image":
            return image_views(model, given)[0], []
        case "audio":
            return recording_views(model, given)
    return own_views(model, given, tokenizer), []
