"""A SavedModel's signatures for filling masks."""

from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.fill import TOP_K, Filling, FillingMethods
from keras_xformer.tasks.methods import Arrays


class Signatures(TaskSignatures):
    def define(self, model: FillingMethods, tokenizer: Any, run: Any) -> dict[str, Signature]:
        spellings = [*map(model._spelling, range(len(model.tokenizer)))]

        def fill(inputs: Tensors) -> Tensors:
            rows = tokenizer.encode_masked(inputs["text"])
            scores, ids = tf.math.top_k(tf.nn.softmax(run(rows)["logits"]), TOP_K)
            counts = tf.reduce_sum(tf.cast(rows == model.tokenizer.mask_id, "int32"), axis=1)
            is_real = tf.sequence_mask(counts, tf.shape(ids)[1])[:, :, None]
            return {
                "text": tf.where(is_real, tf.gather(spellings, ids), ""),
                "scores": tf.where(is_real, scores, 0.0),
            }

        return {"serving_default": Signature(fill)}

    def as_served(self, results: list[list[list[Filling]]]) -> Arrays:
        most, empty = max(1, *map(len, results)), [Filling("", 0.0)] * TOP_K
        filled = np.array([masks + [empty] * (most - len(masks)) for masks in results], object)
        return {"text": filled[..., 0], "scores": filled[..., 1].astype(float)}
