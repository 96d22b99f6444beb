"""Driving a language model's ONNX file a few tokens at a time, with its cache kept by the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_xformer.lazy_numpy import Array

KNOWN, ALLOWED = "known", "allowed"

# A step attends over the whole capacity, and growing copies it. So it grows by a small share.
_LEAST_GROWTH, _GROWTH_SHARE = 32, 16


def past_names(blocks: int) -> list[tuple[str, str]]:
    """The inputs that take each block's keys and values."""
    return [(f"past.{i}.keys", f"past.{i}.values") for i in range(blocks)]


class KeyValueCache:
    """The keys and values of a batch of texts, as `new_cache` returns it and `step` keeps it.

    It remembers which tokens it holds, so a row's text may be extended, cut or replaced between
    calls, and only what has changed is read. One thread may use it at a time.
    """

    def __init__(self, shape: Sequence[int], rows: int) -> None:
        blocks, key_heads, head_dim = shape
        self._names = [name for pair in past_names(blocks) for name in pair]
        self._parts = np.zeros((2 * blocks, rows, key_heads, 0, head_dim), np.float32)
        self._ids: list[list[int]] = [[] for _ in range(rows)]

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._parts.nbytes

    def select(self, rows: Sequence[int | None]) -> None:
        """Keep these rows, in this order. None adds an empty one."""
        self._ids = [[] if row is None else self._ids[row] for row in rows]
        self._resize(rows, max(map(len, self._ids), default=0))

    def count_known(self, rows: Sequence[list[int]]) -> list[int]:
        """How many of each text's first tokens it holds. The last token must always be read."""
        counts = []
        for held, row in zip(self._ids, rows, strict=True):
            count = max(min(len(held), len(row) - 1), 0)
            if held[:count] != row[:count]:
                count = next(i for i in range(count) if held[i] != row[i])
            counts.append(count)
        return counts

    def feeds(self, known: Sequence[int]) -> dict[str, Any]:
        """The file's inputs for it. They are views, which the runtime does not copy."""
        return {KNOWN: np.array(known), **dict(zip(self._names, self._parts, strict=True))}

    def store(
        self, texts: Sequence[list[int]], known: Sequence[int], prompts: Sequence[int], new: Array
    ) -> None:
        """Take in what the file has put after its scores.

        Args:
            texts: Each row's tokens, with those that were just written.
            known: As given to `feeds`.
            prompts: How many of each row's tokens were given.
            new: First those of all but the last given tokens, from `known` on, as
                `(blocks, tokens of all rows, key_heads, 2, head_dim)`. Then those of each step, as
                `(2 * blocks, rows, key_heads, steps, head_dim)`.
        """
        count, rows, key_heads, capacity, head_dim = self._parts.shape
        ends = np.cumsum(
            [max(size - 1, 0) - begin for size, begin in zip(prompts, known, strict=True)]
        )
        read, stepped = np.split(new, [ends[-1] * count * key_heads * head_dim])
        read = read.reshape(count // 2, ends[-1], key_heads, 2, head_dim).transpose(0, 3, 2, 1, 4)
        stepped = stepped.reshape(count, rows, key_heads, -1, head_dim)
        if (needed := max(map(len, texts))) > capacity:
            self._resize(range(rows), needed)
        for row, (text, begin, size) in enumerate(zip(texts, known, prompts, strict=True)):
            self._ids[row] = text[:-1]
            if middle := max(size - 1, 0) - begin:
                own = read[:, :, :, ends[row] - middle : ends[row]]
                self._parts[0::2, row, :, begin : size - 1] = own[:, 0]
                self._parts[1::2, row, :, begin : size - 1] = own[:, 1]
            if steps := len(text) - size:
                self._parts[:, row, :, size - 1 : len(text) - 1] = stepped[:, row, :, :steps]

    def _resize(self, rows: Sequence[int | None], length: int) -> None:
        count, _, key_heads, before, head_dim = self._parts.shape
        capacity = length + max(_LEAST_GROWTH, length // _GROWTH_SHARE)
        parts, kept = (
            np.zeros((count, len(rows), key_heads, capacity, head_dim), np.float32),
            min(length, before),
        )
        for place, row in enumerate(rows):
            if row is not None:
                parts[:, place, :, :kept] = self._parts[:, row, :, :kept]
        self._parts = parts
