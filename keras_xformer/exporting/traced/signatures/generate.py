"""A SavedModel's signatures for generation."""

from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature
from keras_xformer.exporting.traced.signatures.searching import SearchSignatures


class Signatures(SearchSignatures):
    tokenizer_needs = "continuing"

    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        most = model.max_length + len(model.tokenizer.frame.closing)
        message = f"A prompt is longer than the {model.max_length} tokens that the model takes."

        def run_if_fitting(rows: Any, **options: Any) -> Any:
            fits = tf.debugging.Assert(tf.reduce_all(rows.row_lengths() <= most), [message])
            with tf.control_dependencies([fits]):
                return run(rows, **options)

        return super().define(model, tokenizer, run_if_fitting)
