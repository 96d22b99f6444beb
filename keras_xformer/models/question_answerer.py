"""The question answering task."""

import array
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, register
from keras_xformer.backend.private import set_direction
from keras_xformer.data.batching import is_token
from keras_xformer.data.questions import TrueAnswer
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import InputError, as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.encoder_task import columns_of
from keras_xformer.models.head_task import HeadArguments, HeadTask
from keras_xformer.tasks.answer import AnsweringMethods, Window, true_answers
from keras_xformer.training.datasets import Batches, Example
from keras_xformer.training.pieces import Pieces

_log = logging.getLogger(__name__)

_LEAST_LENGTH = 16


@register
class SpanCrossentropy(keras.losses.Loss):
    """The mean cross-entropy of `(batch, length, 2)` logits, for a span's two ends."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name, reduction="mean_with_sample_weight", dtype="float32")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        places = ops.reshape(ops.arange(ops.shape(y_pred)[1], dtype="int32"), (1, -1, 1))
        is_true = ops.equal(places, ops.expand_dims(ops.cast(y_true, "int32"), 1))
        chosen = ops.sum(ops.where(is_true, y_pred, 0.0), axis=1)
        return ops.mean(ops.logsumexp(y_pred, axis=1) - chosen, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


@register
class SpanAccuracy(keras.metrics.Mean):
    """The share of windows in which both ends have the highest logit."""

    def __init__(self, name: str = "accuracy", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        set_direction(self, "up")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        hits = ops.equal(ops.cast(ops.argmax(y_pred, axis=1), "int32"), ops.cast(y_true, "int32"))
        super().update_state(ops.cast(ops.all(hits, axis=1), self.dtype), sample_weight)


@register
class QuestionAnswerer(HeadTask, AnsweringMethods):
    """Learns to find the span of a context that answers a question.

    Called on the ids of a question and its context, it gives `(batch, length, 2)` logits: that the
    answer starts at each token, and that it ends there. The first token stands for "no answer".

    Args:
        tokenizer: The model keeps its `splitting_words()` form. With one that `Tokenizer.train`
            made, an answer is whole words.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        no_answer: Whether `answer` may find that a context has none. While it is None, `fit` turns
            it on if a question has no answer.
        hidden_activation: That of a square layer, `hidden`, before the head. By default none.
        **arguments: See `HeadArguments`. A `network` maps ids to a vector for each token.
            `max_length`, 384 by default, is the size of a window with its question.
    """

    _default_max_length = 384
    _batch_sizes = (64, 64)  # Rows of 384 tokens then come 10 at a time.

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        no_answer: bool | None = None,
        hidden_activation: str | None = None,
        **arguments: Unpack[HeadArguments],
    ) -> None:
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.splitting_words()
        super().__init__(tokenizer, preset, hidden_activation=hidden_activation, **arguments)
        if self.max_length < _LEAST_LENGTH:
            raise ValueError(f"`max_length` must be at least {_LEAST_LENGTH}, for two texts.")
        self.no_answer = no_answer
        self.head = self._dense("head", 2)
        self.build()

    def _compute(self, ids: Tensor, training: bool | None) -> Tensor:
        logits = ops.cast(self._through_head(self.network(ids, training=training)), "float32")
        return ops.where(
            ops.expand_dims(ops.equal(ids, self.tokenizer.pad_id), 2), IMPOSSIBLE, logits
        )

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        logits = self._infer_tokens(ids, self._through_head, 2)
        return {"logits": logits * ops.expand_dims(ops.cast(is_token(ids), "float32"), 2)}

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        question, _, context = text.partition("\t")
        if context.strip() and (windows := self._windows([question], [context])[0]):
            return [window.ids for window in windows], ""
        if len(ids := self.tokenizer.encode(text)) > self.max_length:
            raise ValueError("Give a question, a tab and a context.")
        return [ids], "The text is read alone. To ask, give a question, a tab and a context."

    def _default_loss(self) -> keras.Loss:
        return SpanCrossentropy()

    def _default_metrics(self) -> list[Any]:
        return [SpanAccuracy()]

    def _dataset_of(self, texts: Iterable[Any], labels: Any, **options: Any) -> Batches:
        if labels is None:
            raise ValueError("Give the answers too: `fit((questions, contexts), answers)`.")
        questions, contexts = columns_of(texts, 2, "a question and its context")
        return self.dataset(questions, contexts, labels, **options)

    def _learn_from(self, x: Any, y: Any) -> None:
        if self.no_answer is None and isinstance(x, Batches) and x.facts["has_unanswered"]:
            self.no_answer = True

    @counting_unspelled()
    def dataset(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        answers: Iterable[Any],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(ids, ends)`: windows, and the indices of each answer's first and last token.

        A window that lacks the whole answer has 0 for both.

        Args:
            questions: Those that are blank, or whose context is, are left out and counted.
            contexts: One for each question, of any length.
            answers: For each question, its answer's text, `(start, end)`, or SQuAD's `text` and
                `answer_start`. Of a list, the first is learned. None or `""` means no answer.
            batch_size: Windows of 64 tokens in a batch: 64. Longer ones come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        seen, keys = Counter[str](), array.array("q")

        def examples(questions: Any, contexts: Any, answers: Any) -> Iterator[list[Example]]:
            contexts = as_texts(contexts)
            keys.extend(map(hash, contexts))
            by_question = self._windows(as_texts(questions), contexts)
            rows = zip(by_question, contexts, true_answers(answers, contexts), strict=True)
            for index, (windows, context, true) in enumerate(rows):
                span = _span_of(index, true[0], context, seen) if true and windows else None
                ends = [_ends_in(window, span) for window in windows]
                seen["unanswered"] += bool(windows) and not true
                seen["split"] += bool(span) and not np.any(ends)
                yield [(window.ids, own) for window, own in zip(windows, ends, strict=True)]

        pieces = in_aligned_runs(examples, questions=questions, contexts=contexts, answers=answers)
        size = self._batch_size(batch_size, batch_tokens)
        batches = Pieces(pieces, size, seed, [self.tokenizer.filler_id])
        batches.facts["has_unanswered"], batches.split_keys = bool(seen["unanswered"]), keys
        if count := seen["repeated"]:
            _log.warning(
                f"Answers with no start that occur again in their context: {count:,}. The first "
                "place is taken."
            )
        if count := seen["split"]:
            _log.warning(f"Answers that fit in no window, and so cannot be learned: {count:,}.")
        return batches


def _span_of(index: int, answer: TrueAnswer, context: str, seen: Counter[str]) -> tuple[int, int]:
    """Without white space at its ends."""
    text, start = answer
    if start is None:
        start = _find(text := text.strip(), context)
        seen["repeated"] += context.count(text) > 1
    if start < 0 or not context.startswith(text, start):
        place = "in its context" if answer.start is None else f"at {answer.start} in its context"
        raise InputError("Question", index, f"has the answer {text!r:.60}, which is not {place}.")
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())


def _find(text: str, context: str) -> int:
    """Its first place as whole words, or else its first place at all, or -1."""
    found = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
    return found.start() if found else context.find(text)


def _ends_in(window: Window, span: tuple[int, int] | None) -> Any:
    spans, (start, end) = window.spans, span or (0, 0)
    inside = [i for i, (a, b) in enumerate(spans) if max(a, start) < min(b, end)]
    if inside and spans[0][0] <= start and end <= spans[-1][1]:
        return np.array([inside[0], inside[-1]], np.int32) + window.offset
    return np.zeros(2, np.int32)
