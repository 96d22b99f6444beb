"""Running a task on one text, and collecting the weights of its attention layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.layers.multi_head import CrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.recording import recording
from keras_xformer.models.task import Task
from keras_xformer.text.subwords import BYTE_PIECES, WORD_MARK, character_size
from keras_xformer.text.tokenizer import Tokenizer

MAX_TOKENS = 128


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
    each one goes on to write.

    Args:
        model: A task, or your own model that takes token ids.
        text: The text. For your own model also its ids or, if it has two inputs, both of them.
        tokenizer: For your own model: encodes a text, and names the tokens.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError("Attention needs the Keras model: exports do not return its weights.")
    if isinstance(model, Task):
        if not isinstance(text, str):
            raise TypeError(f"A task takes one string here, but got {text!r:.60}.")
        network, tokenizer = model.network, model.tokenizer
        rows, written = _task_inputs(model, text)
    else:
        network, rows = model, _own_inputs(text, tokenizer)
        written = rows[-1]
    inputs = [ops.array([ids]) for ids in rows]
    with recording() as records:
        network(inputs if len(inputs) > 1 else inputs[0], training=False)

    sources, targets, steps = (_shown(tokenizer, ids) for ids in (rows[0], rows[-1], written))
    maps: dict[str, AttentionMap] = {}
    for layer, weights in records:
        if isinstance(layer, CrossAttention):
            kind, queries, keys = "cross", steps, sources
        elif not isinstance(layer, MultiHeadSelfAttention):
            continue
        elif layer.use_causal_mask:
            kind, queries, keys = "decoder", steps, targets
        else:
            kind, queries, keys = "encoder", sources, sources
        if tuple(weights.shape[2:]) == (len(queries), len(keys)):
            found = maps.setdefault(kind, AttentionMap(queries, keys, []))
            found.layers.append(ops.convert_to_numpy(weights)[0])
    if not maps:
        raise ValueError("The network has none of our attention layers over the text's tokens.")
    return maps


def _task_inputs(model: Task, text: str) -> tuple[list[list[Any]], list[int]]:
    """The ids of each of its network's inputs, and those that name the last one's queries."""
    source, framing = model._attention_source(text), len(model._attention_source(""))
    limit = min(MAX_TOKENS, model.max_length)
    _check_count(len(source) - framing, limit - framing)
    if (written := model._attention_target(source, limit)) is None:
        return [source], source
    return [source, [model.tokenizer.start_id, *written[:-1]]], written


def _own_inputs(text: Any, tokenizer: Tokenizer | None) -> list[list[int]]:
    is_one = (
        isinstance(text, str) or not len(text) or not (isinstance(text[0], str) or np.ndim(text[0]))
    )
    rows = []
    for given in [text] if is_one else text:
        if isinstance(given, str):
            if tokenizer is None:
                raise ValueError("For your own model, give `tokenizer` too, or the text's ids.")
            given = tokenizer.encode(given)
        rows.append([*map(int, np.ravel(given))])
        _check_count(len(rows[-1]), MAX_TOKENS)
    return rows


def _check_count(tokens: int, most: int) -> None:
    if not 0 < tokens <= most:
        raise ValueError(f"The text has {tokens} tokens, but attention is shown for 1 to {most}.")


def _shown(tokenizer: Tokenizer | None, ids: list[int]) -> list[str]:
    """A token that begins a word begins with a space. Each byte shows its whole character."""
    if tokenizer is None:
        return [*map(str, ids)]
    names: list[str] = []
    while len(names) < len(ids):
        piece = tokenizer.piece(ids[len(names)])
        group = ids[len(names) :][: max(character_size(piece), 1)]
        name = tokenizer.decode(group) if piece in BYTE_PIECES else piece
        if tokenizer.is_pretrained and piece not in BYTE_PIECES:  # Its pieces may be in a code.
            name = tokenizer.continuation(group) or piece
        names += [name.replace(WORD_MARK, " ").replace("\n", "\\n").replace("\t", "\\t")] * len(
            group
        )
    return names
