"""What the tasks that read text with an encoder share."""

import array
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, fill_padding, kernels
from keras_xformer.backend.pieces import in_pieces
from keras_xformer.data.batching import BatchSize
from keras_xformer.data.in_memory import as_rows
from keras_xformer.data.lines import Stream
from keras_xformer.inputs.texts import InputError, in_aligned_runs
from keras_xformer.layers.feed_forward import approximate_gelu, exact_gelu
from keras_xformer.layers.interception import intercepted_by, interceptor
from keras_xformer.layers.packing import SkipPadding
from keras_xformer.models.text_task import TextTask
from keras_xformer.networks.shapes import AssembledEncoder
from keras_xformer.networks.sized import EncoderOnly
from keras_xformer.tasks.text_methods import EFFICIENT_PACKED_TOKENS
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods
from keras_xformer.training.datasets import Batches, Example

POOLINGS = ("mean", "max", "first", "last")

_ACTIVATIONS = {"gelu": exact_gelu, "approximate_gelu": approximate_gelu}


class Dense(NamedTuple):
    """The settings of a layer after the pooling."""

    units: int
    activation: str = "tanh"
    use_bias: bool = True


class EncoderTask(TextTask):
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

    def _dense(
        self,
        name: str,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        width: int | None = None,
    ) -> keras.layers.Dense:
        """A built layer for inputs of this width, or for the network's vectors."""
        function = _ACTIVATIONS.get(activation or "", activation)
        dense = keras.layers.Dense(units, function, use_bias, dtype=self.dtype_policy, name=name)
        dense.build((None, width or self._vector_width))
        return dense

    def _encoder_parts(self) -> list[keras.Layer]:
        return [self.network]

    def _can_skip_padding(self) -> bool:
        return type(self.network) in (AssembledEncoder, EncoderOnly)

    def _use_pooling(self, pooling: str) -> None:
        if pooling not in POOLINGS:
            raise ValueError(f"`pooling` must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
        self.pooling = pooling
        if self._can_skip_padding() and kernels.is_unfused():
            self._efficient_tokens = EFFICIENT_PACKED_TOKENS

    def _pooled(self, ids: Tensor, training: bool | None, pooling: str = "mean") -> Tensor:
        """One float32 vector for each text, to which padding adds nothing."""
        skips_padding = self._can_skip_padding() and kernels.takes_shortcuts(training)
        with intercepted_by(SkipPadding() if skips_padding else interceptor()):
            x = ops.cast(self.network(ids, training=training), "float32")
        if pooling == "first":
            return x[:, 0]
        real = ops.expand_dims(ops.cast(ops.not_equal(ids, self.tokenizer.pad_id), "float32"), 2)
        if pooling == "last":
            is_last = ops.equal(ops.cumsum(real, axis=1), ops.sum(real, axis=1, keepdims=True))
            real = real * ops.cast(is_last, "float32")
        if pooling == "max":
            return ops.max(x + (1 - real) * IMPOSSIBLE, axis=1) * ops.max(real, axis=1)
        return ops.sum(x * real, axis=1) / ops.maximum(ops.sum(real, axis=1), 1.0)

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        (name,) = self.output_axes
        ids = fill_padding(ids, self.tokenizer.filler_id)
        return {name: ops.cast(self(ids, training=False), "float32")}

    def _infer_tokens(self, ids: Tensor, head: Callable[[Tensor], Tensor], units: int) -> Tensor:
        """`(batch, length, units)` in float32: `head` on each token, a few rows at a time."""

        def by_token(rows: Tensor) -> Tensor:
            outputs = head(self.network(rows, training=False))
            return ops.cast(ops.reshape(outputs, (-1, units)), "float32")

        ids = fill_padding(ids, self.tokenizer.filler_id)
        return ops.reshape(in_pieces(by_token, ids, units), (*ops.shape(ids), units))


def columns_of(rows: Iterable[Any], count: int, what: str) -> list[Iterable[Any]]:
    """So many columns. They can be read again if the rows can, and need not be kept then."""

    def column(place: int, rows: Iterable[Any]) -> Iterator[Any]:
        for index, row in enumerate(rows):
            if not (isinstance(row, list | tuple | np.ndarray) and len(row) == count):
                problem = f"must be {what}, which is what it learns from, but is {row!r:.60}."
                raise InputError("Example", index, problem)
            yield row[place]

    if isinstance(rows, Iterator):
        return [column(place, copy) for place, copy in enumerate(itertools.tee(rows, count))]
    return [Stream(functools.partial(column, place, rows)) for place in range(count)]


def text_or_pair_batches(
    model: TextOrPairMethods,
    targets: Callable[[list[Any]], Iterable[Any]],
    size: BatchSize,
    seed: int | None,
    by_query: bool = False,
    **columns: Iterable[Any],
) -> Batches:
    """Of `(ids, target)`, from a column of texts or pairs and one that `targets` converts."""
    has_pairs, keys = False, array.array("q")

    def examples(texts: list[Text], labels: list[Any]) -> Iterator[Example | None]:
        nonlocal has_pairs
        rows = zip(texts, model._encode_texts(texts), targets(labels), strict=True)
        for text, ids, target in rows:
            has_two = not isinstance(text, str) and len(text) > 1
            has_pairs |= has_two
            keys.append(pair_key(text, by_query) if has_two else hash(tuple(ids)))
            yield (ids, target) if ids else None

    batches = Batches(in_aligned_runs(examples, **columns), size, seed, [model.tokenizer.filler_id])
    batches.facts["has_pairs"], batches.split_keys = has_pairs, keys
    return batches


def pair_key(pair: Sequence[str], by_query: bool) -> int:
    """For `split_keys`: the same for the pairs of one query, or else for a pair in either order."""
    return hash(pair[0] if by_query else frozenset(pair))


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
