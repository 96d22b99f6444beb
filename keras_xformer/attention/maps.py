"""The weights of a model's attention layers on one text, as arrays."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.attention.collecting import collect, shapes
from keras_xformer.attention.reading import read
from keras_xformer.models.task import Task
from keras_xformer.text.tokenizer import Tokenizer

MAX_WEIGHTS = 2_000_000_000  # 8 GB of float32.

_log = logging.getLogger(__name__)


class AttentionMap(NamedTuple):
    """The weights of one kind of attention.

    Attributes:
        queries: The tokens that attend.
        keys: The tokens attended to.
        layers: For each layer, `(heads, queries, keys)`.
    """

    queries: list[str]
    keys: list[str]
    layers: list[NDArray[np.float32]]


def attention_maps(
    model: keras.Model, text: str | Sequence[Any], *, tokenizer: Tokenizer | None = None
) -> dict[str, AttentionMap]:
    """The attention of any Keras model that is built from our layers, on one text.

    The keys are those that apply of `"encoder"`, `"decoder"` (causal self-attention) and `"cross"`.
    A translator's decoder reads its own translation, and its queries are named after the token that
    each one goes on to write. Of a text that the task reads in windows, these are the first
    window's weights.

    Args:
        model: A task, or your own model that takes token ids.
        text: The text, or a pair with a tab between, such as a question and its context. For your
            own model also its ids or, if it has two inputs, both of them.
        tokenizer: For your own model: encodes a text, and names the tokens.
    """
    reading = read(model, text, tokenizer).first(1)
    # Your own model may take one length only, so it cannot be tried on a few tokens.
    if isinstance(model, Task) and (count := sum(map(math.prod, shapes(reading)))) > MAX_WEIGHTS:
        raise ValueError(
            f"This text has {count:,} attention weights, but at most {MAX_WEIGHTS:,} are returned. "
            "Shorten it, or write a page with `keras-xformer attention`."
        )
    for note in reading.notes:
        _log.warning(note)
    (views,) = collect(reading, lambda weights: weights)
    return {kind: AttentionMap(*view) for kind, view in views.items()}
