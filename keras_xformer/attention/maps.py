"""Running a task on one text, and collecting the weights of its attention layers."""

from typing import Any, NamedTuple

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


def attention_maps(model: Task, text: str) -> dict[str, AttentionMap]:
    """The attention of any task whose network is built from our layers, on one text.

    The keys are those that apply of `"encoder"`, `"decoder"` (causal self-attention) and `"cross"`.
    A translator's decoder reads its own translation, and its queries are named after the token that
    each one goes on to write.
    """
    if not isinstance(model, Task):
        raise ValueError("Attention needs a task's Keras model: exports do not return its weights.")
    source, framing = model._attention_source(text), len(model._attention_source(""))
    limit = min(MAX_TOKENS, model.max_length)
    words, most = len(source) - framing, limit - framing
    if not 0 < words <= most:
        raise ValueError(f"The text has {words} tokens, but attention is shown for 1 to {most}.")
    target: list[Any]
    if (written := model._attention_target(source, limit)) is None:
        target = written = source
        inputs = ops.array([source])
    else:
        target = [model.tokenizer.start_id, *written[:-1]]
        inputs = [ops.array([source]), ops.array([target])]
    with recording() as records:
        model.network(inputs, training=False)

    sources, targets, steps = (_shown(model.tokenizer, ids) for ids in (source, target, written))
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


def _shown(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """A token that begins a word begins with a space. Each byte shows its whole character."""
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
