"""The sentence embedding task."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.data.lines import Stream
from keras_xformer.models.encoder_task import EncoderTask, checked_pooling
from keras_xformer.models.presets import TaskArguments
from keras_xformer.tasks.embed import EmbeddingMethods
from keras_xformer.tasks.text_or_pair import has_blank_side
from keras_xformer.text.coverage import counting_unspelled
from keras_xformer.text.inputs import InputError, as_texts, in_aligned_runs, peeked
from keras_xformer.text.keras_forms import holds_text
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training.datasets import Batches
from keras_xformer.training.losses import UNSCORED, PairLoss
from keras_xformer.training.stock import OutputKind


@register
class SentenceEncoder(EncoderTask, EmbeddingMethods):
    """Learns vectors whose cosine says how alike two texts are.

    Called on ids, it gives vectors, `(batch, width)`. Called on a pair of such inputs, as in
    training, it gives unit vectors, `(batch, 2, width)`.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        pooling: How the vectors of the real tokens become one: `"mean"`, `"max"` or `"first"`.
        normalize: Whether the vectors have length 1.
        **arguments: See `TaskArguments`. A `network` maps ids to a vector for each token.
            `max_length` is 1,024 by default.
    """

    _needs_labels = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self.pooling = checked_pooling(pooling)
        self.normalize = normalize
        self.build()

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        if isinstance(inputs, list):
            x = ops.stack([self._pooled(ids, training, self.pooling) for ids in inputs], axis=1)
        else:
            x = self._pooled(inputs, training, self.pooling)
            if not self.normalize:
                return x
        return x / ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-12))

    def _default_loss(self) -> keras.Loss:
        return PairLoss()

    def _output_kind(self) -> OutputKind:
        return "pairs"

    def _text_dataset(self, texts: Iterable[Any], labels: Any, **options: Any) -> Batches:
        """From pairs, with scores or without, or from the two columns of pairs that match."""
        if labels is not None:
            start, again = peeked(labels)
            labels = again if isinstance(labels, Iterator) else labels
            if holds_text(start):
                return self.dataset(texts, labels, **options)
        return self.dataset(*_sides_of(texts), labels, **options)

    @counting_unspelled()
    def dataset(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None = None,
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `((first_ids, second_ids), scores)`. Pairs with a blank side are left out.

        Args:
            first: One text of each pair.
            second: The other.
            scores: How alike each pair is, on any scale: the lowest is trained toward a cosine of
                0 and the highest toward 1. Without scores, each pair is a match, and the other
                texts of its batch are its negatives.
            batch_size: Pairs in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                pairs come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        columns: dict[str, Iterable[Any]] = {"first": first, "second": second}
        low = high = 0.0
        if scores is not None:
            # Their range takes a pass of its own, which an iterator would not last.
            columns = {
                k: list(x) if iter(x) is x else x for k, x in (columns | {"scores": scores}).items()
            }
            low, high = _range_of(in_aligned_runs(_kept_scores, **columns))

        def examples(first: list[str], second: list[str], scores: Any = None) -> Iterator[Any]:
            targets = np.full(len(first), UNSCORED, np.float32)
            if scores is not None:
                targets = np.clip((np.array(scores, np.float32) - low) / (high - low), 0, 1)
            for *pair, target in zip(
                self._encode(first), self._encode(second), targets, strict=True
            ):
                is_blank = any(map(self.tokenizer.frame.is_blank, pair))
                yield None if is_blank else (tuple(pair), target)

        size, padding = self._batch_size(batch_size, batch_tokens), [self.tokenizer.filler_id] * 2
        return Batches(in_aligned_runs(examples, **columns), size, seed, padding)


def _sides_of(pairs: Iterable[Any]) -> tuple[Iterable[str], Iterable[str]]:
    """The two columns. They can be read again if the pairs can, and need not be kept then."""

    def side(index: int, pairs: Iterable[Any]) -> Iterator[str]:
        return (pair[index] for pair in _checked_pairs(pairs))

    if isinstance(pairs, Iterator):
        for_first, for_second = itertools.tee(pairs)
        return side(0, for_first), side(1, for_second)
    return Stream(lambda: side(0, pairs)), Stream(lambda: side(1, pairs))


def _checked_pairs(pairs: Iterable[Any]) -> Iterator[Any]:
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2):
            problem = f"must be a pair of texts, which is what it learns from, but is {pair!r:.60}."
            raise InputError("Example", index, problem)
        yield pair


def _kept_scores(first: list[str], second: list[str], scores: list[float]) -> Iterator[Any]:
    rows = zip(as_texts(first), as_texts(second), np.array(scores, np.float32), strict=True)
    return (score for a, b, score in rows if not has_blank_side((a, b)))


def _range_of(scores: Iterable[Any]) -> tuple[Any, Any]:
    values = np.fromiter(scores, np.float32)
    if not values.size:
        raise ValueError("Every example is blank, or has a blank side.")
    if not (np.isfinite(values).all() and values.min() < values.max()):
        raise ValueError("`scores` must be finite numbers, and not all the same.")
    return values.min(), values.max()
