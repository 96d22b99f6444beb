"""What the signatures of the tasks that write text by a search share."""

from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from keras_xformer.exporting.traced.signatures.base import Signature, TaskSignatures, Tensors
from keras_xformer.inputs.subwords import SPACES
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.methods import Arrays

# A SavedModel searches for its texts in pieces of so many beams or samples.
_SEQUENCES_AT_ONCE, _WIDTHS = 256, ("num_beams", "num_return_sequences")


class SearchSignatures(TaskSignatures):
    trial_options: ClassVar[dict[str, Any]] = {"do_sample": 0, "max_new_tokens": 6}

    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        search = self._search_of_strings(model, tokenizer, run)

        def with_options(inputs: Tensors) -> Tensors:
            return search(inputs.pop("text"), inputs)

        return {
            "serving_default": Signature(lambda inputs: {"text": with_options(inputs)["text"]}),
            "with_options": Signature(with_options, takes_options=True),
        }

    def _decoded(self, model: Any, tokenizer: Any, run: Any, rows: Any, sequences: Any) -> Any:
        """The strings that a search has found for these rows of ids."""
        return tokenizer.decode(sequences, self.tokenizer_needs == "continuing")

    def _search_of_strings(
        self, model: Any, tokenizer: Any, run: Any
    ) -> Callable[[Any, Tensors], Tensors]:
        """From strings and options to `text` and `scores`."""

        def search(text: Any, inputs: Tensors) -> Tensors:
            is_blank = tf.strings.regex_full_match(text, f"({SPACES})?")
            text = tf.where(is_blank, "", model.prefix + text)
            rows, chosen = tokenizer.encode(text), model.default_options()._asdict() | inputs
            width = tf.maximum(*(tf.cast(chosen[x], "int64") for x in _WIDTHS))
            step = tf.maximum(_SEQUENCES_AT_ONCE // tf.maximum(width, 1), 1)

            def add_piece(done: Any, texts: Any, scores: Any) -> Any:
                piece = rows[done : done + step]
                outputs = run(piece, **inputs | {"first_row": chosen["first_row"] + done})
                new = self._decoded(model, tokenizer, run, piece, outputs["sequences"])
                return (
                    done + step,
                    tf.concat([texts, new], 0),
                    tf.concat([scores, outputs["scores"]], 0),
                )

            _, texts, scores = tf.while_loop(
                lambda done, *_: done < rows.nrows(),
                add_piece,
                [tf.constant(0, "int64"), tf.zeros([0], "string"), tf.zeros([0])],
                [tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None])],
                parallel_iterations=1,
            )
            return {"text": texts, "scores": scores}

        return search

    def as_served(self, results: list[str]) -> Arrays:
        return {"text": np.array(results, object)}
