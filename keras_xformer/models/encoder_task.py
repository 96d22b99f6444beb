"""What the tasks that read text with an encoder share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import keras
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, fill_padding
from keras_xformer.data.batching import BatchSize
from keras_xformer.models.task import Task
from keras_xformer.networks.sized import EncoderOnly
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, has_blank_side
from keras_xformer.text.inputs import as_rows, in_aligned_runs
from keras_xformer.training.datasets import Batches, Example

POOLINGS = ("mean", "max", "first")


class EncoderTask(Task):
    """A task whose network gives a vector for each token, and whose export is its `call`."""

    _tiny: ClassVar[dict[str, Any]] = {"num_layers": 2, "dropout": 0.2}

    def _new_network(self, **settings: Any) -> keras.Model:
        return EncoderOnly(len(self.tokenizer), token_dropout=0.1, **settings)

    def _check_outputs(self, shape: tuple[int, ...]) -> None:
        if self.tokenizer.pad_id is None:
            raise ValueError("This task needs a tokenizer that has a padding token.")
        if len(shape) != 3 or shape[:2] != (1, 2):
            raise ValueError(
                "`network(ids)` must return a vector for each token, of shape (batch, length, "
                f"width), here (1, 2, width), but gave {shape}."
            )
        self._vector_width = shape[2]

    def _dense(self, name: str, units: int, activation: str | None = None) -> keras.layers.Dense:
        dense = keras.layers.Dense(units, activation, dtype=self.dtype_policy, name=name)
        dense.build((None, self._vector_width))
        return dense

    def _add_text_head(self, units: int, pooling: str, hidden_activation: str | None) -> None:
        """For `_text_head`: pooling, a square layer if it has an activation, and `head`."""
        self.pooling = checked_pooling(pooling)
        self.hidden_activation = hidden_activation
        if hidden_activation:
            self.hidden = self._dense("hidden", self._vector_width, hidden_activation)
        self.head = self._dense("head", units)

    def _text_head(self, ids: Tensor, training: bool | None) -> Tensor:
        """`(batch, units)`."""
        x = self._pooled(ids, training, self.pooling)
        return self.head(self.hidden(x) if self.hidden_activation else x)

    def _encoder_parts(self) -> list[keras.Layer]:
        return [self.network]

    def _pooled(self, ids: Tensor, training: bool | None, pooling: str = "mean") -> Tensor:
        """One float32 vector for each text, to which padding adds nothing."""
        x = ops.cast(self.network(ids, training=training), "float32")
        if pooling == "first":
            return x[:, 0]
        real = ops.expand_dims(ops.cast(ops.not_equal(ids, self.tokenizer.pad_id), "float32"), 2)
        if pooling == "max":
            return ops.max(x + (1 - real) * IMPOSSIBLE, axis=1) * ops.max(real, axis=1)
        return ops.sum(x * real, axis=1) / ops.maximum(ops.sum(real, axis=1), 1.0)

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        (name,) = self.output_axes
        ids = fill_padding(ids, self.tokenizer.filler_id)
        return {name: ops.cast(self(ids, training=False), "float32")}


def text_or_pair_batches(
    model: TextOrPairMethods,
    targets: Callable[[list[Any]], Iterable[Any]],
    size: BatchSize,
    seed: int | None,
    **columns: Iterable[Any],
) -> Batches:
    """Of `(ids, target)`, from a column of texts or pairs and one that `targets` converts."""
    has_pairs = False

    def examples(texts: list[Text], labels: list[Any]) -> Iterator[Example | None]:
        nonlocal has_pairs
        rows = zip(texts, model._encode_texts(texts), targets(labels), strict=True)
        for text, ids, target in rows:
            has_pairs |= not isinstance(text, str) and len(text) > 1
            yield None if has_blank_side(text) else (ids, target)

    batches = Batches(in_aligned_runs(examples, **columns), size, seed, [model.tokenizer.filler_id])
    batches.facts["has_pairs"] = has_pairs
    return batches


def checked_pooling(pooling: str) -> str:
    """One of `POOLINGS`."""
    if pooling not in POOLINGS:
        raise ValueError(f"`pooling` must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
    return pooling


def distinct_labels(labels: Iterable[Any]) -> list[str]:
    """Each label once, as text, in the order given. A set is sorted."""
    if isinstance(labels, str):
        raise TypeError("`labels` must be a list, but is one string.")
    if not isinstance(labels, Iterable):
        raise TypeError(f"`labels` must be a list of names, but is {labels!r:.60}.")
    ordered = sorted(labels) if isinstance(labels, set) else list(as_rows(labels))
    if any(not isinstance(x, str) and str(x) in ("nan", "<NA>", "None") for x in ordered):
        raise ValueError("`labels` holds a missing value. Leave out the rows that have no label.")
    names = list(dict.fromkeys(map(str, ordered)))
    if not names or not all(name.strip() for name in names):
        raise ValueError("`labels` must hold at least one label, and no blank one.")
    return names
