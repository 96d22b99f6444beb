"""The SavedModel signatures that take raw strings: each task's text method as TensorFlow operators.

Strings cannot enter `keras.ops`, so these restate what `runtime/` does around the network.
`verify_text` holds the two against each other in every export.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.graph_text import GraphTokenizer
from keras_xformer.exporting.program import ExportError, Input, compare
from keras_xformer.runtime.classification import THRESHOLD
from keras_xformer.runtime.tagging import OUTSIDE_THRESHOLD, TagScheme
from keras_xformer.text.subwords import SPACES

Tensors = dict[str, Tensor]
Signatures = dict[str, tuple[Callable[[Tensors], Tensors], list[Input]]]

TEXT = Input("text", "string", ("batch",))

_TRIAL_TEXTS = [
    "The cat got fat.",
    "Anna Smith's firm, in New York?",
    " ",
    " Zwo\u0308lf\tBoxka\u0308mpfer, 12 \u732b \U0001f408 </s> ",
]


class TextSignatures:
    """Has one method for each task, named after it, which returns that task's signatures.

    Args:
        model: The task.
        tokenizer: Its tokenizer.
        run: The exported program. Options that are not passed to it take their defaults.
        options: The program's optional inputs.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: GraphTokenizer,
        run: Callable[[Tensors], Tensors],
        options: list[Input],
    ) -> None:
        self._model, self._tokenizer, self._program, self._options = model, tokenizer, run, options

    def _run(self, rows: Tensor, **options: Tensor) -> Tensors:
        """The outputs for ragged ids."""
        ids, any_rows = rows.to_tensor(), tf.sign(rows.nrows("int32"))
        mask = tf.sequence_mask(rows.row_lengths(), dtype="int64")
        # It cannot run on nothing.
        ids, mask = (tf.pad(x, [[0, 1 - any_rows], [0, 1 - any_rows]]) for x in (ids, mask))
        limit = self._model.max_input_length
        message = f"A text is longer than the {limit:,} tokens that the model takes."
        tf.debugging.Assert(tf.shape(ids)[1] <= limit, [message])
        outputs = self._program({"input_ids": ids, "attention_mask": mask, **options})
        return {name: x[: any_rows * tf.shape(x)[0]] for name, x in outputs.items()}

    def translate(self) -> Signatures:
        return self._searching(self._model.prefix, continuing=False)

    def generate(self) -> Signatures:
        return self._searching("", continuing=True)

    def _searching(self, prefix: str, continuing: bool) -> Signatures:
        def search(inputs: Tensors) -> Tensors:
            text = inputs.pop("text")
            text = tf.where(tf.strings.regex_full_match(text, f"({SPACES})?"), "", prefix + text)
            outputs = self._run(self._tokenizer.encode(text), **inputs)
            text = self._tokenizer.decode(outputs["sequences"], continuing)
            return {"text": text, "scores": outputs["scores"]}

        return {
            "serving_default": (lambda inputs: {"text": search(inputs)["text"]}, [TEXT]),
            "with_options": (search, [TEXT, *self._options]),
        }

    def embed(self) -> Signatures:
        return {"serving_default": (lambda x: self._run(self._tokenizer.encode(x["text"])), [TEXT])}

    def classify(self) -> Signatures:
        def classify(inputs: Tensors) -> Tensors:
            rows = self._tokenizer.encode(**inputs)
            logits, names = self._run(rows)["logits"], list(self._model.labels)
            if not self._model.multi_label:
                labels = tf.gather(names, tf.argmax(logits, axis=1))
                return {"labels": labels, "scores": tf.reduce_max(tf.nn.softmax(logits), axis=1)}
            ranked, order = tf.math.top_k(logits, len(names))
            scores = tf.sigmoid(ranked)
            kept = scores >= THRESHOLD
            return {
                "labels": tf.ragged.boolean_mask(tf.gather(names, order), kept).to_tensor(),
                "scores": tf.ragged.boolean_mask(scores, kept).to_tensor(),
            }

        pair = [TEXT, TEXT._replace(name="text_pair")]
        return {"serving_default": (classify, [TEXT]), "with_pairs": (classify, pair)}

    def tag(self) -> Signatures:
        def tag(inputs: Tensors) -> Tensors:
            rows, firsts, spans = self._tokenizer.encode_words(inputs["text"])
            owners = firsts.value_rowids()  # From here on, the words of all texts are in one row.
            logits = tf.gather_nd(self._run(rows)["logits"], tf.stack([owners, firsts.values], 1))
            read = self._exact_tags if self._model.exact_tags else _summed_tags
            inside, continues, kinds = read(tf.nn.softmax(logits))
            is_first = tf.pad(owners, [[1, 0]], constant_values=-1)[:-1] != owners
            opens = inside & ~(tf.roll(inside, 1, 0) & continues & ~is_first)
            entity = tf.boolean_mask(tf.cumsum(tf.cast(opens, "int32")) - 1, inside)
            kinds = tf.math.segment_mean(tf.boolean_mask(kinds, inside), entity)
            ends = tf.math.segment_max(tf.boolean_mask(spans[:, 1], inside), entity)
            found = {
                "labels": tf.gather(self._model.kinds, tf.argmax(kinds, axis=1)),
                "scores": tf.reduce_max(kinds, axis=1),
                "spans": tf.stack([tf.boolean_mask(spans[:, 0], opens), ends], axis=1),
            }
            owners, count = tf.boolean_mask(owners, opens), firsts.nrows()
            return {
                name: tf.RaggedTensor.from_value_rowids(x, owners, count).to_tensor()
                for name, x in found.items()
            }

        return {"serving_default": (tag, [TEXT])}

    def _exact_tags(self, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_summed_tags`, from each word's likeliest tag alone."""
        scheme, tags = TagScheme.of(self._model.labels), tf.argmax(probabilities, axis=1)
        kind, opens, closes = (tf.gather(column, tags) for column in scheme[1:])
        continues = (kind == tf.roll(kind, 1, 0)) & ~opens & ~tf.roll(closes, 1, 0)
        scores = tf.one_hot(kind, len(scheme.kinds)) * tf.reduce_max(probabilities, 1, True)
        return kind >= 0, continues, scores


def _summed_tags(probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each word: is it in an entity, does it continue one, and each kind's score."""
    begin, go_on = probabilities[:, 1::2], probabilities[:, 2::2]
    continues = tf.reduce_sum(go_on, 1) > tf.reduce_sum(begin, 1)
    return probabilities[:, 0] < OUTSIDE_THRESHOLD, continues, begin + go_on


def verify_text(exported: Any) -> None:
    """Compare what the SavedModel makes of raw strings with what the task's text method does."""
    limit = exported.max_input_length
    texts = [text for text in _TRIAL_TEXTS if len(exported.tokenizer.encode(text)) <= limit]
    saved = exported.engine.saved_model
    if "sequences" in exported.output_axes:
        results = getattr(exported, exported.task)(texts, max_new_tokens=6, do_sample=False)
        served = saved.with_options(tf.constant(texts), max_new_tokens=6, do_sample=0)
        expected = {"text": np.array(results, object)}
    else:
        served, results = saved.serve(tf.constant(texts)), getattr(exported, exported.task)(texts)
        expected = {"embeddings": results} if "embeddings" in served else _as_served(results)
    for name, wanted in expected.items():
        got = served[name].numpy()
        if got.dtype != object:
            compare(name, got, wanted.reshape(got.shape))
        elif [text.decode() for text in got.ravel()] != wanted.ravel().tolist():
            raise ExportError(f"For raw text the SavedModel gives {got}, not {wanted}.")


def _as_served(results: list[Any]) -> dict[str, Any]:
    """Predictions or entities as padded arrays."""
    rows = [result if isinstance(result, list) else [result] for result in results]
    width = max(map(len, rows))

    def padded(read: Callable[[Any], Any], filler: Any, dtype: Any) -> Any:
        return np.array([[*map(read, row), *[filler] * (width - len(row))] for row in rows], dtype)

    arrays = {
        "labels": padded(lambda found: found.label, "", object),
        "scores": padded(lambda found: found.score, 0, float),
    }
    if any(hasattr(found, "start") for row in rows for found in row):
        arrays["spans"] = padded(lambda found: found[:2], (0, 0), int)
    return arrays
