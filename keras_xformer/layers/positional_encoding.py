"""Absolute positions, added to embeddings."""

from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Shape, Tensor, checked, register
from keras_xformer.layers.base import Initializer, Regularizer, SequenceLayer, check_sizes, width_of
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.recording import Records, record

QUARTER_TURN = 0.25  # The phase that makes a sine a cosine.


def sines(positions: Tensor, rates: NDArray[Any], phases: NDArray[Any] | float = 0.0) -> Tensor:
    """`sin(position * rate + phase)`, as `(positions, rates)`. Phases are in whole turns.

    It is in float32, because half precision cannot tell large positions apart.
    """
    coarse, fine = split_turns(rates)
    positions = ops.expand_dims(ops.cast(positions, "float32"), 1)
    whole = positions * _constant(coarse)
    fraction = whole - ops.floor(whole) + positions * _constant(fine)
    return ops.sin((fraction + _constant(phases)) * (2 * np.pi))


def split_turns(rates: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Rates in turns, as a coarse part and a small remainder.

    A float32 product is 1e-4 off by position 2,000. That of the coarse part is exact, and so can
    shed its whole turns.
    """
    turns = rates / (2 * np.pi)
    coarse = np.round(turns * 2**12) / 2**12
    return coarse, turns - coarse


def _constant(values: NDArray[Any] | float) -> Tensor:
    return ops.convert_to_tensor(np.asarray(values, "float32"))


@register
class PositionalEncoding(SequenceLayer):
    """Returns `inputs * input_scale + positions`, for inputs of shape `(batch, length, width)`.

    Args:
        kind: `"sinusoidal"` (even channels sine, odd channels cosine) or `"learned"`.
        max_length: The most positions allowed. A learned table needs it.
        input_scale: The paper's square root of the width goes here, because multiplying an
            embedding by hand drops its mask.
        embeddings_initializer: For a learned table. By default normal, with a deviation of 0.02.
        embeddings_regularizer: For a learned table.
    """

    _config_values = (
        "kind",
        "max_length",
        "input_scale",
        "embeddings_initializer",
        "embeddings_regularizer",
    )

    def __init__(
        self,
        kind: str = "sinusoidal",
        *,
        max_length: int | None = None,
        input_scale: float = 1.0,
        embeddings_initializer: Initializer | None = None,
        embeddings_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if kind not in ("sinusoidal", "learned"):
            raise ValueError(f"`kind` must be 'sinusoidal' or 'learned', but is {kind!r}.")
        if kind == "learned" and max_length is None:
            raise ValueError("Learned positions need `max_length`, the size of their table.")
        if kind != "learned" and (embeddings_initializer or embeddings_regularizer):
            raise ValueError("Only learned positions have weights to initialize or regularize.")
        check_sizes(max_length=max_length)
        self.kind = kind
        self.max_length = max_length
        self.input_scale = float(input_scale)
        self.embeddings_initializer = embeddings_initializer
        self.embeddings_regularizer = embeddings_regularizer

    def build(self, input_shape: Shape) -> None:
        width = width_of(input_shape)
        if self.kind == "learned":
            self.table = self.add_weight(
                shape=(self.max_length, width),
                initializer=self.embeddings_initializer
                or keras.initializers.RandomNormal(stddev=0.02),
                regularizer=self.embeddings_regularizer,
                name="table",
            )

    @staticmethod
    def rates_and_phases(width: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Those of the sinusoids, for `sines`."""
        channels = np.arange(width)
        return 10000.0 ** (-(channels - channels % 2) / width), channels % 2 * QUARTER_TURN

    def call(self, inputs: Tensor, *, position: int | Tensor = 0) -> Tensor:
        """Add positions. `position` is that of the first token, for cached steps."""
        record(self, inputs)
        _, length, width = ops.shape(inputs)
        position = position + interceptor().position()

        def encode() -> Tensor:
            positions = ops.arange(length, dtype="int32") + position
            if self.kind == "learned":
                encoding = ops.take(self.table, positions, axis=0)
            else:
                encoding = sines(positions, *self.rates_and_phases(width))
            return inputs * self.input_scale + ops.cast(encoding, self.compute_dtype)

        if self.max_length is None:
            return encode()
        end = length + position
        message = f"'{self.name}' has max_length={self.max_length}, but the sequence is longer"
        if not isinstance(end, int):
            fits = end <= self.max_length
            return checked(fits, f"{message}.", encode, on_shapes=isinstance(position, int))
        if end > self.max_length:
            raise ValueError(f"{message}: {end} tokens.")
        return encode()


def position_limit(records: Records, length: int) -> int | None:
    """The least `max_length` of the recorded encodings that were given `length` tokens."""
    limits = [
        layer.max_length
        for layer, inputs in records
        if isinstance(layer, PositionalEncoding) and layer.max_length and inputs.shape[1] == length
    ]
    return min(limits, default=None)
