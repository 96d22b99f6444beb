"""What the tasks that read text with an encoder share."""

from collections.abc import Iterable
from typing import Any, ClassVar

import keras
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor
from keras_xformer.data.batching import PADDING
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import recording
from keras_xformer.models.networks import EncoderOnly
from keras_xformer.models.task import Task

POOLINGS = ("mean", "max", "first")


class Reader(Task):
    """A task whose network gives a vector for each token, and whose export is its `call`."""

    _tiny: ClassVar[dict[str, Any]] = {"num_layers": 2, "dropout": 0.2}

    def _new_network(self, **settings: Any) -> keras.Model:
        return EncoderOnly(len(self.tokenizer), token_dropout=0.1, **settings)

    def _inspect(self, network: keras.Model) -> int | None:
        if self.tokenizer.pad_id is None:
            raise ValueError("This task needs a tokenizer that has a padding token.")
        with recording() as records:
            vectors = network(ops.ones((1, 2), "int32"), training=False)
        shape = tuple(getattr(vectors, "shape", ()))
        if len(shape) != 3 or shape[:2] != (1, 2):
            raise ValueError(
                "`network(ids)` must return a vector for each token, of shape (batch, length, "
                f"width), here (1, 2, width), but gave {shape}."
            )
        self._vector_width = shape[2]
        return position_limit(records, 2)

    def _new_head(self, units: int) -> keras.layers.Dense:
        head = keras.layers.Dense(units, dtype=self.dtype_policy, name="head")
        head.build((None, self._vector_width))
        return head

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
        ids = ops.where(ops.equal(ids, PADDING), self.tokenizer.pad_id, ids)
        return {name: ops.cast(self(ids, training=False), "float32")}


def checked_pooling(pooling: str) -> str:
    """One of `POOLINGS`."""
    if pooling not in POOLINGS:
        raise ValueError(f"`pooling` must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
    return pooling


def distinct_labels(labels: Iterable[Any]) -> list[str]:
    """Each label once, as text, in the order given. A set is sorted."""
    if isinstance(labels, str):
        raise TypeError("`labels` must be a list, but is one string.")
    names = list(dict.fromkeys(map(str, sorted(labels) if isinstance(labels, set) else labels)))
    if not names or not all(name.strip() for name in names):
        raise ValueError("`labels` must hold at least one label, and no blank one.")
    return names
