"""A SavedModel's signatures for tagging."""

from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.methods import Arrays, padded_field
from keras_xformer.tasks.tag import OUTSIDE_THRESHOLD, Entity, TaggingMethods, TagScheme


class Signatures(TaskSignatures):
    tokenizer_needs = "words"

    def define(self, model: TaggingMethods, tokenizer: Any, run: Any) -> dict[str, Signature]:
        def tag(inputs: Tensors) -> Tensors:
            rows, firsts, spans = tokenizer.encode_words(inputs["text"])
            owners = firsts.value_rowids()  # From here on, the words of all texts are in one row.
            logits = tf.gather_nd(run(rows)["logits"], tf.stack([owners, firsts.values], 1))
            inside, continues, kinds = _read_tags(model, tf.nn.softmax(logits))
            is_first = tf.pad(owners, [[1, 0]], constant_values=-1)[:-1] != owners
            opens = inside & ~(tf.roll(inside, 1, 0) & continues & ~is_first)
            entity = tf.boolean_mask(tf.cumsum(tf.cast(opens, "int32")) - 1, inside)
            kinds = tf.math.segment_mean(tf.boolean_mask(kinds, inside), entity)
            last = tf.math.segment_max(tf.boolean_mask(spans, inside), entity)
            first, owners = tf.boolean_mask(spans, opens), tf.boolean_mask(owners, opens)
            found = {
                "labels": tf.gather(model.kinds, tf.argmax(kinds, axis=1)),
                "scores": tf.reduce_max(kinds, axis=1),
                "spans": tokenizer.trimmed_spans(
                    inputs["text"], owners, first, last, model.affixes
                ),
            }
            count = firsts.nrows()
            return {
                name: tf.RaggedTensor.from_value_rowids(x, owners, count).to_tensor()
                for name, x in found.items()
            }

        return {"serving_default": Signature(tag)}

    def as_served(self, results: list[list[Entity]]) -> Arrays:
        return {
            "labels": padded_field(results, "label", ""),
            "scores": padded_field(results, "score", 0),
            "spans": np.stack([padded_field(results, end, 0) for end in ("start", "end")], axis=2),
        }


def _read_tags(model: TaggingMethods, probabilities: Any) -> tuple[Any, Any, Any]:
    """In TensorFlow, for each word: is it in an entity, does it continue one, each kind's score."""
    if not model.exact_tags:  # As in `_find_entities`.
        begin, go_on = probabilities[:, 1::2], probabilities[:, 2::2]
        continues = tf.reduce_sum(go_on, 1) > tf.reduce_sum(begin, 1)
        return probabilities[:, 0] < OUTSIDE_THRESHOLD, continues, begin + go_on
    scheme, tags = TagScheme.of(model.labels), tf.argmax(probabilities, axis=1)
    kind, opens, closes = (tf.gather(column, tags) for column in scheme[1:])
    continues = (kind == tf.roll(kind, 1, 0)) & ~opens & ~tf.roll(closes, 1, 0)
    scores = tf.one_hot(kind, len(scheme.kinds)) * tf.reduce_max(probabilities, 1, True)
    return kind >= 0, continues, scores
