"""The weights of a model's attention layers on one text, as arrays."""

import logging
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.attention.collecting import collect, shapes
from keras_xformer.attention.own_model import own_views
from keras_xformer.attention.reading import read
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.task import Task

MAX_WEIGHTS = 2_000_000_000  # 8 GB of float32.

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
    window's weights.

    Args:
        model: A task, or your own model.
        text: The text, or a pair with a tab between, such as a question and its context. For your
            own model also its ids, or an array such as one image. If it has several inputs, a list
            or a dictionary of them.
        tokenizer: For your own model: encodes a text, and names the tokens.
    """
    check_keras_model(model)
    if isinstance(model, Task):
        reading = read(model, text).first(1)
        _check_size(sum(map(math.prod, shapes(reading))))
        for note in reading.notes:
            _log.warning(note)
        (views,) = collect(reading, lambda weights: weights)
    else:
        views = own_views(model, text, tokenizer, _check_size)
    return {kind: AttentionMap(*view) for kind, view in views.items()}


def check_keras_model(model: Any) -> None:
    """Refuse an export."""
    if not isinstance(model, keras.Layer):
        raise ValueError("Attention needs the Keras model: exports do not return its weights.")


def _check_size(count: int) -> None:
    if count > MAX_WEIGHTS:
        raise ValueError(
            f"This input has {count:,} attention weights, but at most {MAX_WEIGHTS:,} are "
            "returned. Shorten it or, for a task, write a page with `save_attention`."
        )
