"""Fitting attention weights into a page of limited size."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_xformer.attention.collecting import Shape, Weights
from keras_xformer.tasks.methods import check_finite

MAX_BYTES = 12 * 2**20  # Base64 makes them 17 MB.
_WEIGHT_BYTES, _COLUMN_BYTES = 2, 2
_FEWEST_OF_A_HEAD = 5


class Plan(NamedTuple):
    """How many of each query's strongest weights are kept. `None` stands for all of them."""

    of_mean: int | None = None
    of_head: int | None = None

    @classmethod
    def fitting(cls, shapes: Sequence[Shape], room: int = MAX_BYTES) -> "Plan":
        """The most detail that fits in so many bytes. The mean of the heads may take half."""
        means = [shape._replace(heads=1) for shape in shapes]
        if _size([*means, *shapes], None) <= room:
            return cls()
        of_mean = _most_kept(means, room // 2)
        of_head = _most_kept(shapes, room - _size(means, of_mean))
        if of_head is not None and of_head < _FEWEST_OF_A_HEAD:
            return cls(_most_kept(means, room), 0)
        return cls(of_mean, of_head)

    def notes(self, smaller: str = "A shorter text") -> list[str]:
        """What it leaves out, for the reader. `smaller` is an input that would lose less."""
        losses = []
        if self.of_mean is not None:
            losses.append(f"each token's {self.of_mean:,} strongest weights in the mean of heads")
        if self.of_head:
            losses.append(f"each token's {self.of_head:,} strongest weights in each head")
        notes = [f"To stay small, the page keeps only {', and '.join(losses)}."] if losses else []
        if self.of_head == 0:
            notes.append(f"Single heads are left out for size. {smaller} shows them.")
        return notes

    def pack(self, weights: Weights) -> list[dict[str, Any]]:
        """One layer as the page reads it: the mean of its heads, and then each head."""
        mean = _packed(check_finite(weights.mean(axis=0)), self.of_mean)
        if self.of_head == 0:
            return [mean]
        return [mean, *(_packed(head, self.of_head) for head in weights)]


def _is_whole(keys: int, kept: int | None) -> bool:
    """Whether a whole row is no larger than its strongest weights with their columns."""
    return kept is None or keys * _WEIGHT_BYTES <= kept * (_WEIGHT_BYTES + _COLUMN_BYTES)


def _size(shapes: Sequence[Shape], kept: int | None) -> int:
    def row_size(keys: int) -> int:
        if kept is None or _is_whole(keys, kept):
            return keys * _WEIGHT_BYTES
        return kept * (_WEIGHT_BYTES + _COLUMN_BYTES)

    return sum(heads * queries * row_size(keys) for heads, queries, keys in shapes)


def _most_kept(shapes: Sequence[Shape], room: int) -> int | None:
    if _size(shapes, None) <= room:
        return None
    rows = sum(shape.heads * shape.queries for shape in shapes)
    return max(room // (rows * (_WEIGHT_BYTES + _COLUMN_BYTES)), 1)


def _packed(matrix: Any, kept: int | None) -> dict[str, Any]:
    """`(queries, keys)`, row by row. Without `columns`, each row is whole."""
    packed = {}
    if kept is not None and not _is_whole(matrix.shape[1], kept):
        columns = np.argpartition(matrix, -kept)[:, -kept:]
        matrix = np.take_along_axis(matrix, columns, axis=1)
        packed["columns"] = _base64(columns)
    # As a square root in 16 bits, a weight of 0.00001 is still right to two digits.
    return {**packed, "roots": _base64(np.rint(np.sqrt(matrix) * 65535))}


def _base64(numbers: Any) -> str:
    return base64.b64encode(numbers.astype("<u2").tobytes()).decode()
