"""A SavedModel's signatures for question answering."""

import functools
from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors
from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.inputs.subwords import SPACES
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.answer import ANSWER_TOKENS, OVERLAP, Answer
from keras_xformer.tasks.methods import Arrays


class Signatures(TaskSignatures):
    tokenizer_needs = "words"

    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        answer = functools.partial(_answer_in_graph, model, tokenizer, run)
        return {"serving_default": Signature(answer, ("question", "context"))}

    def as_served(self, results: list[Answer]) -> Arrays:
        return {
            "text": np.array([x.text for x in results], object),
            "spans": np.array([(x.start, x.end) for x in results]),
            "scores": np.array([x.score for x in results]),
        }


def _answer_in_graph(model: Any, tokenizer: Any, run: Any, inputs: Tensors) -> Tensors:
    """`answer`, in TensorFlow. The windows of all questions are the rows of one batch."""
    frame, most = model.tokenizer.frame, model.max_length // 2
    questions = tokenizer.pieces(inputs["question"])
    contexts, spans = tokenizer.encode_with_spans(inputs["context"])
    asked, lengths = questions.row_lengths(), contexts.row_lengths()
    tf.debugging.Assert(tf.size(asked) == tf.size(lengths), ["Give a context for each question."])
    tf.debugging.Assert(tf.reduce_all(asked <= most), [f"A question may have {most} tokens."])
    offsets = len(frame.opening) + asked + len(frame.middle)
    room = model.max_length - offsets - len(frame.closing)
    overlap = tf.minimum(room // 2, OVERLAP)
    starts = tf.ragged.range(0 * room, tf.maximum(lengths - overlap, 1), room - overlap)
    owners = starts.value_rowids()
    firsts = tf.gather(contexts.row_starts(), owners) + starts.values  # Among all contexts' tokens.
    sizes = tf.minimum(tf.gather(room, owners), tf.gather(lengths, owners) - starts.values)
    parts = tf.gather(contexts.values, tf.ragged.range(firsts, firsts + sizes))
    logits = run(tokenizer.framed(tf.gather(questions, owners), parts))["logits"]

    columns, offsets = tf.range(tf.shape(logits, "int64")[1]), tf.gather(offsets, owners)
    places = columns - offsets[:, None]
    inside = ((places >= 0) & (places < sizes[:, None]))[:, :, None]
    chances = tf.nn.softmax(tf.where(inside | (columns == 0)[:, None], logits, IMPOSSIBLE), axis=1)
    by_start, by_end = tf.unstack(tf.where(inside, logits, IMPOSSIBLE), 2, axis=2)
    by_end = tf.pad(by_end, [[0, 0], [0, ANSWER_TOKENS]], constant_values=IMPOSSIBLE)
    reach = columns[:, None] + tf.range(ANSWER_TOKENS, dtype="int64")
    sums = by_start[:, :, None] + tf.gather(by_end, reach, axis=1)  # (windows, start, further)
    first = tf.argmax(tf.reduce_max(sums, axis=2), axis=1)
    last = first + tf.argmax(tf.gather(sums, first, batch_dims=1), axis=1)
    ends = tf.minimum(tf.stack([first, last], axis=1), tf.size(columns, "int64") - 1)
    span_chances = tf.gather(tf.transpose(chances, [0, 2, 1]), ends, batch_dims=2)
    tokens = tf.clip_by_value(ends + (firsts - offsets)[:, None], 0, tf.shape(spans, "int64")[0])
    bounds = tf.linalg.diag_part(tf.gather(tf.pad(spans, [[0, 1], [0, 0]]), tokens))

    def of_best_window(values: Any, *others: Any) -> list[Any]:
        by_question = starts.with_values(values).to_tensor(2 * IMPOSSIBLE)
        by_question = tf.pad(by_question, [[0, 0], [0, 1]], constant_values=2 * IMPOSSIBLE)
        best = starts.row_starts() + tf.argmax(by_question, axis=1)
        return [tf.gather(x, best) for x in (values, *others)]

    best, bounds, scores = of_best_window(
        tf.reduce_max(sums, axis=(1, 2)), bounds, tf.reduce_prod(span_chances, axis=1)
    )
    has_no_context = (lengths == 0) | tf.strings.regex_full_match(inputs["context"], SPACES)
    is_empty = is_unasked = has_no_context | tokenizer.reads_as_blank(inputs["question"], questions)
    if model.no_answer:
        doubt, empty_scores = of_best_window(
            -tf.reduce_sum(logits[:, 0], axis=1), tf.reduce_prod(chances[:, 0], axis=1)
        )
        is_empty = is_unasked | (best < -doubt)
        scores = tf.where(best < -doubt, empty_scores, scores)
    bounds = tf.where(is_empty[:, None], 0 * bounds, bounds)
    size = bounds[:, 1] - bounds[:, 0]
    return {
        "text": tf.strings.substr(inputs["context"], bounds[:, 0], size, unit="UTF8_CHAR"),
        "spans": bounds,
        "scores": tf.where(is_unasked, 0.0, scores),
    }
