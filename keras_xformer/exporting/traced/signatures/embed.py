"""A SavedModel's signatures for sentence embedding."""

import functools
from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors
from keras_xformer.inputs.prompts import E5_PROMPTS
from keras_xformer.tasks.embed import MAX_TEXT_LENGTH


class Signatures(TaskSignatures):
    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        embed = functools.partial(_embed_in_graph, model, tokenizer, run)
        return {"serving_default": Signature(embed)}


def _embed_in_graph(model: Any, tokenizer: Any, run: Any, inputs: Tensors) -> Tensors:
    """`embed`, in TensorFlow. The windows of all texts are the rows of one batch."""
    text, prompt, frame = inputs["text"], model._prompt_text(None), model.tokenizer.frame
    joined = prompt + text
    if prompt in (marks := E5_PROMPTS.values()):
        has_one = tf.strings.regex_full_match(text, f"(?s)({'|'.join(marks)}).*")
        joined = tf.where(has_one, text, joined)
    pieces = tokenizer.pieces(joined)
    is_blank = tokenizer.reads_as_blank(text, tokenizer.pieces(text) if prompt else pieces)
    most = MAX_TEXT_LENGTH - len(frame.opening) - len(frame.closing)
    message = f"A text is longer than the {MAX_TEXT_LENGTH} tokens that the model takes."
    tf.debugging.Assert(tf.reduce_all(pieces.row_lengths() <= most), [message])
    head, room = model._window_layout(prompt)
    head, room = head - len(frame.opening), room or most  # Then `run` refuses a long text.
    heads, bodies = pieces[:, :head], pieces[:, head:]
    lengths = bodies.row_lengths()
    starts = tf.ragged.range(0 * lengths, tf.maximum(lengths, 1), room)
    owners = starts.value_rowids()
    firsts = tf.gather(bodies.row_starts(), owners) + starts.values  # Among all texts' tokens.
    sizes = tf.minimum(tf.gather(lengths, owners) - starts.values, room)
    parts = tf.gather(bodies.values, tf.ragged.range(firsts, firsts + sizes))
    vectors = run(tokenizer.framed(tf.concat([tf.gather(heads, owners), parts], 1)))["embeddings"]

    shares = tf.maximum(sizes, 1) / tf.gather(tf.maximum(lengths, 1), owners)
    shares = tf.cast(shares, "float32")[:, None]
    means = tf.math.segment_sum(shares * vectors, owners)
    if model.normalize:
        norms = tf.math.segment_sum(shares * tf.norm(vectors, axis=1, keepdims=True), owners)
        means = tf.math.l2_normalize(means, axis=1) * norms
    return {"embeddings": tf.where(is_blank[:, None], 0.0, means)}
