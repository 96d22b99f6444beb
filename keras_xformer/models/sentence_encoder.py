"""The sentence embedding task."""

import array
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, larger, register
from keras_xformer.data.in_memory import peeked
from keras_xformer.data.keras_forms import holds_text
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.prompts import prompted
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError, as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.base import check_sizes
from keras_xformer.models.encoder_task import (
    Dense,
    EncoderTask,
    columns_of,
    pair_key,
)
from keras_xformer.models.presets import TaskArguments
from keras_xformer.tasks.embed import SIMILARITIES, EmbeddingMethods, as_negatives
from keras_xformer.tasks.text_or_pair import has_blank_side
from keras_xformer.training.datasets import Batches
from keras_xformer.training.keras_losses_and_metrics import OutputKind
from keras_xformer.training.losses import UNSCORED, PairLoss

MAX_NEGATIVES = 100  # For one query.


@register
class SentenceEncoder(EncoderTask, EmbeddingMethods):
    """Learns vectors whose cosine says how alike two texts are.

    Called on ids, it gives vectors, `(batch, width)`. Called on a pair of such inputs, as in
    training, it gives unit vectors, `(batch, 2, width)`. Further inputs are hard negatives.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        pooling: `"mean"`, `"max"`, `"first"` or `"last"`, of the vectors of the real tokens.
        dense: Layers after the pooling, each as `(units, activation, use_bias)`. The last two are
            by default `"tanh"` and true.
        normalize: Whether the vectors have length 1.
        truncate_dim: Keep so many of each vector's first numbers. As in sentence-transformers,
            that comes last, so the vectors are then shorter than 1.
        prompts: Texts to put first, by name. `rank` and training on matches use `"query"` and
            `"document"`.
        default_prompt: The name of the one to use where none is asked for.
        similarity: For `rank` and `score`: `"cosine"`, `"dot"`, `"euclidean"` or `"manhattan"`.
        **arguments: See `TaskArguments`. A `network` maps ids to a vector for each token.
            `max_length` is 1,024 by default.
    """

    _model_settings = ("dense", "truncate_dim")
    _needs_labels = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        pooling: str = "mean",
        dense: Sequence[Sequence[Any]] = (),
        normalize: bool = True,
        truncate_dim: int | None = None,
        prompts: Mapping[str, str] | None = None,
        default_prompt: str | None = None,
        similarity: str = "cosine",
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self._use_pooling(pooling)
        self.normalize = normalize
        check_sizes(truncate_dim=truncate_dim)
        self.truncate_dim = truncate_dim
        self.prompts = dict(zip(prompts or {}, as_texts((prompts or {}).values()), strict=True))
        if default_prompt is not None and default_prompt not in self.prompts:
            raise ValueError(f"`default_prompt` is {default_prompt!r}, which is not in `prompts`.")
        self.default_prompt = default_prompt
        if similarity not in SIMILARITIES:
            raise ValueError(f"`similarity` must be one of {', '.join(SIMILARITIES)}.")
        self.similarity = similarity
        self.__dict__["dense"] = [tuple(Dense(*x)) for x in dense]  # Plain, and not tracked.
        if dense:
            self.dense_layers, width = [], self._vector_width
            for index, (units, activation, use_bias) in enumerate(self.dense):
                layer = self._dense(f"dense_{index}", units, activation, use_bias, width)
                self.dense_layers.append(layer)
                width = units
        self.build()

    def _after_pooling(self) -> dict[str, str]:
        return {f"dense_layers.{index}": layer[1] for index, layer in enumerate(self.dense)}

    def _unscaled(self, ids: Tensor, training: bool | None) -> Tensor:
        x = self._pooled(ids, training, self.pooling)
        for layer in self.dense_layers if self.dense else ():
            x = layer(x)
        return ops.cast(x, "float32")

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        kept = slice(self.truncate_dim)
        if not isinstance(inputs, list):
            x = self._unscaled(inputs, training)
            x = _unit(x) if self.normalize else x
            return x[:, kept] if self.truncate_dim else x
        x = ops.stack([self._unscaled(ids, training) for ids in inputs[:2]], axis=1)
        if inputs[2:]:
            x = ops.concatenate([x, self._negatives(inputs[2:], training)], axis=1)
        return _unit(x[:, :, kept] if self.truncate_dim else x)

    def _negatives(self, inputs: list[Tensor], training: bool | None) -> Tensor:
        """`(batch, negatives, width)`, from one pass. A row of padding gives zeros."""
        pad_id, lengths = self.tokenizer.pad_id, [ops.shape(ids)[1] for ids in inputs]
        longest = functools.reduce(larger, lengths)
        padded = [
            ops.pad(ids, ((0, 0), (0, longest - length)), constant_values=pad_id)
            for ids, length in zip(inputs, lengths, strict=True)
        ]
        ids = ops.concatenate(padded, axis=0)
        is_real = ops.any(ops.not_equal(ids, pad_id), axis=1, keepdims=True)
        x = self._unscaled(ids, training) * ops.cast(is_real, "float32")
        return ops.transpose(ops.reshape(x, (len(inputs), -1, x.shape[-1])), (1, 0, 2))

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        return super()._attention_source(prompted(self._prompt_text(None), text) if text else text)

    def _default_loss(self) -> keras.Loss:
        return PairLoss()

    def _output_kind(self) -> OutputKind:
        return "pairs"

    def _dataset_of(self, texts: Iterable[Any], labels: Any, **options: Any) -> Batches:
        """From pairs, with scores or without, from triplets, or from the columns of either."""
        if labels is not None:
            start, again = peeked(labels)
            labels = again if isinstance(labels, Iterator) else labels
            if holds_text(start):
                return self.dataset(texts, labels, **options)
        if not (columns := _as_three_columns(texts)):
            start, again = peeked(texts)
            texts = again if isinstance(texts, Iterator) else texts
            if not (start and isinstance(start[0], list | tuple) and len(start[0]) == 3):
                first, second = columns_of(texts, 2, "a pair of texts")
                return self.dataset(first, second, labels, **options)
            columns = columns_of(texts, 3, "a query, a positive and its negatives")
        return self.dataset(columns[0], columns[1], labels, negatives=columns[2], **options)

    @counting_unspelled()
    def dataset(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None = None,
        batch_size: int | None = None,
        *,
        negatives: Iterable[Any] | None = None,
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
            negatives: For each match, a text or a list of texts that do not match its first text.
                Their ids follow the pair's, and are all padding where a list is shorter.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        columns: dict[str, Iterable[Any]] = {"first": first, "second": second}
        if scores is not None and negatives is not None:
            raise ValueError("`negatives` go with pairs that match, and so without `scores`.")
        low = high = most = 0
        keys = array.array("q")
        prompts = [self.query_prompt, self.document_prompt]
        if scores is not None:
            columns = _rereadable(columns | {"scores": scores})
            low, high = _range_of(in_aligned_runs(_kept_scores, **columns))
            prompts = [self._prompt_text(None)] * 2
        elif negatives is not None:
            columns = _rereadable(columns | {"negatives": negatives})
            most = max(in_aligned_runs(_count_negatives, negatives=columns["negatives"]))

        def encode(prompt: str, texts: list[str]) -> list[list[int]]:
            return self._encode(
                ["" if is_blank(x) else prompted(prompt, x) for x in as_texts(texts)]
            )

        def examples(first: list[str], second: list[str], third: Any = None) -> Iterator[Any]:
            targets = np.full(len(first), UNSCORED, np.float32)
            if scores is not None:
                targets = np.clip((np.array(third, np.float32) - low) / (high - low), 0, 1)
            sides = [encode(prompts[0], first), encode(prompts[1], second)]
            keys.extend(pair_key(x, scores is None) for x in zip(first, second, strict=True))
            lists = [*map(as_negatives, third)] if most else []
            for place in range(most):
                rows = encode(prompts[1], ["".join(own[place : place + 1]) for own in lists])
                absent = [self.tokenizer.filler_id]
                sides.append([absent if self.tokenizer.frame.is_blank(x) else x for x in rows])
            for *texts, target in zip(*sides, targets, strict=True):
                lacks_a_side = any(map(self.tokenizer.frame.is_blank, texts[:2]))
                yield None if lacks_a_side else (tuple(texts), target)

        size, padding = self._batch_size(batch_size, batch_tokens), [self.tokenizer.filler_id]
        batches = Batches(in_aligned_runs(examples, **columns), size, seed, padding * (2 + most))
        batches.split_keys = keys
        return batches


def _unit(x: Tensor) -> Tensor:
    return x / ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-12))


def _rereadable(columns: dict[str, Iterable[Any]]) -> dict[str, Iterable[Any]]:
    """A first pass, for a range or a count, would use up an iterator."""
    return {name: list(x) if iter(x) is x else x for name, x in columns.items()}


def _count_negatives(rows: list[Any]) -> Iterator[int]:
    for index, row in enumerate(rows):
        if (count := len(as_negatives(row))) > MAX_NEGATIVES:
            problem = f"has {count:,} negatives. Keep its hardest {MAX_NEGATIVES} or fewer."
            raise InputError("Example", index, problem)
        yield count


def _as_three_columns(texts: Any) -> list[Iterable[Any]] | None:
    """`texts`, if it is a column of queries, one of positives and one of negatives."""
    if (
        isinstance(texts, list | tuple)
        and len(texts) == 3
        and not isinstance(texts[0], str | tuple)
    ):
        # Three lists of three texts are columns only in a tuple, as two lists of two are.
        sizes = {len(column) for column in texts}
        if max(sizes) > 3 or (isinstance(texts, tuple) and sizes != {2}):
            return list(texts)
    return None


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
