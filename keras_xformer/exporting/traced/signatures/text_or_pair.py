"""What the signatures of the tasks that read a text or a pair share."""

from typing import Any

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors


class TextOrPairSignatures(TaskSignatures):
    def served_outputs(self, model: Any, outputs: Tensors) -> Tensors:
        """What the signatures make of the model's outputs."""
        return outputs

    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        def serve(inputs: Tensors) -> Tensors:
            texts = [inputs[name] for name in pair if name in inputs]
            sides = [*map(tokenizer.pieces, texts)]
            is_blank = tf.reduce_any([*map(tokenizer.reads_as_blank, texts, sides)], axis=0)
            ((name, found),) = run(tokenizer.framed(*sides)).items()
            if len(model.output_axes[name]) > 1:
                is_blank = is_blank[:, None]
            return self.served_outputs(model, {name: tf.where(is_blank, model.blank_output, found)})

        pair = ("text", "text_pair")
        return {"serving_default": Signature(serve), "with_pairs": Signature(serve, pair)}
