"""A SavedModel's signatures for classification."""

from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Tensors
from keras_xformer.exporting.traced.signatures.text_or_pair import TextOrPairSignatures
from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.tasks.classify import ClassificationMethods
from keras_xformer.tasks.labels import THRESHOLD
from keras_xformer.tasks.methods import Arrays, padded_field


class Signatures(TextOrPairSignatures):
    def served_outputs(self, model: ClassificationMethods, outputs: Tensors) -> Tensors:
        logits, names = outputs["logits"], list(model.labels)
        if not model.multi_label:
            labels = tf.gather(names, tf.argmax(logits, axis=1))
            scores = tf.reduce_max(tf.nn.softmax(logits), axis=1)
            is_blank = logits[:, 0] == IMPOSSIBLE
            return {
                "labels": tf.where(is_blank, "", labels),
                "scores": tf.where(is_blank, 0.0, scores),
            }
        ranked, order = tf.math.top_k(logits, len(names))
        scores = tf.sigmoid(ranked)
        kept = scores >= THRESHOLD
        return {
            "labels": tf.ragged.boolean_mask(tf.gather(names, order), kept).to_tensor(),
            "scores": tf.ragged.boolean_mask(scores, kept).to_tensor(),
        }

    def as_served(self, results: list[Any]) -> Arrays:
        rows = [result if isinstance(result, list) else [result] for result in results]
        rows = [[x._replace(label=x.label or "") for x in row] for row in rows]
        return {"labels": padded_field(rows, "label", ""), "scores": padded_field(rows, "score", 0)}
