"""Positions that act inside self-attention, and depend only on the distance between tokens."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.base import Configured, check_sizes
from keras_xformer.layers.positional_encoding import QUARTER_TURN, sines


class RelativePositions(keras.layers.Layer):
    """What self-attention asks of its `positions`.

    It is built on the shape of the queries, `(batch, heads, length, head_dim)`. In both methods,
    `position` is that of the first new token.
    """

    def rotate(self, x: Tensor, position: int | Tensor) -> Tensor:
        """New queries or keys, as they enter their product."""
        return x

    def bias(
        self, length: int | Tensor, key_length: int | Tensor, position: int | Tensor
    ) -> Tensor | None:
        """What is added to the scores, `(1, heads, length, key_length)`."""
        return None


@register
class RotaryPositions(RelativePositions):
    """Turns channels `i` and `i + head_dim / 2` of each query and key by its position, as in Llama.

    Args:
        base: Pair `i` turns by `base ** (-2 * i / head_dim)` radians for each position.
        slowdown: For each pair, a number that divides that rate, to stretch the context.
    """

    def __init__(
        self, base: float = 10000.0, *, slowdown: Sequence[float] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not base > 0:
            raise ValueError(f"`base` must be positive, but is {base!r}.")
        self.base = float(base)
        self.slowdown = None if slowdown is None else tuple(map(float, slowdown))

    def build(self, input_shape: Shape) -> None:
        head_dim = input_shape[-1] or 0
        if head_dim % 2:
            raise ValueError(f"Rotary positions need an even `head_dim`, but it is {head_dim}.")
        if self.slowdown and len(self.slowdown) != head_dim // 2:
            raise ValueError(
                f"`slowdown` needs {head_dim // 2} numbers, but has {len(self.slowdown)}."
            )

    def rotate(self, x: Tensor, position: int | Tensor) -> Tensor:
        """`(x1, x2)` becomes `(x1 * cos - x2 * sin, x2 * cos + x1 * sin)`, for halves of `x`."""
        rates = self.rates(x.shape[-1])
        positions = ops.arange(ops.shape(x)[2], dtype="int32") + position
        cos = ops.cast(sines(positions, rates, QUARTER_TURN), x.dtype)  # (length, head_dim)
        sin = ops.cast(sines(positions, rates), x.dtype)
        x1, x2 = ops.split(x, 2, axis=3)
        return x * cos + ops.concatenate([x2, x1], axis=3) * sin

    def rates(self, head_dim: int) -> NDArray[Any]:
        """Each channel's radians for each position. The first half's sines take the minus sign."""
        half = head_dim // 2
        rates = self.base ** (-np.arange(half) / half) / np.array(self.slowdown or 1.0)
        return np.concatenate([-rates, rates])

    def get_config(self) -> dict[str, Any]:
        slowdown = self.slowdown and list(self.slowdown)
        return {**super().get_config(), "base": self.base, "slowdown": slowdown}


@register
class RelativePositionBias(Configured, RelativePositions):
    """Adds a learned number to each score, by head and by distance, as in T5.

    Give one instance to all blocks of a stack to share its table.

    Args:
        num_buckets: The rows of the table. In each direction, half of them are for one distance
            each, and the rest for ranges that widen geometrically.
        max_distance: From here on, all distances share a row.
        bidirectional: False spends all rows on earlier tokens, as suits a decoder.
    """

    _config_values = ("num_buckets", "max_distance", "bidirectional")

    def __init__(
        self,
        num_buckets: int = 32,
        max_distance: int = 128,
        *,
        bidirectional: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(num_buckets=num_buckets, max_distance=max_distance)
        if not 0 < num_buckets // (4 if bidirectional else 2) < max_distance:
            raise ValueError(f"{num_buckets} buckets cannot cover distances to {max_distance}.")
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.bidirectional = bidirectional

    def build(self, input_shape: Shape) -> None:
        self.table = self.add_weight((self.num_buckets, input_shape[1]), "zeros", name="table")

    def bias(
        self, length: int | Tensor, key_length: int | Tensor, position: int | Tensor
    ) -> Tensor:
        rows = ops.arange(length, dtype="int32") + position
        ahead = ops.arange(key_length, dtype="int32") - ops.expand_dims(rows, 1)
        reach = self.max_distance
        by_offset = ops.take(ops.transpose(self.table), self.buckets(), axis=1)
        places = ops.minimum(ops.maximum(ahead + reach, 0), 2 * reach)
        return ops.expand_dims(ops.take(by_offset, places, axis=1), 0)

    def buckets(self) -> NDArray[np.int32]:
        """The row for each offset of a key from its query, from `-max_distance` up."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count, distances = self.num_buckets, np.maximum(-ahead, 0)
        if self.bidirectional:
            count, distances = self.num_buckets // 2, np.abs(ahead)
        exact = count // 2
        share = np.log(np.maximum(distances, 1) / exact) / np.log(self.max_distance / exact)
        ranged = np.minimum(exact + np.floor(share * (count - exact) + 1e-9), count - 1)
        buckets = np.where(distances < exact, distances, ranged)
        if self.bidirectional:  # Later keys have the second half of the rows.
            buckets = np.where(ahead > 0, buckets + count, buckets)
        return np.array(buckets, np.int32)
