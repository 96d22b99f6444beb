"""Driving a language model's ONNX file a few tokens at a time, with its cache kept by the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_xformer.lazy_numpy import Array

KNOWN, ALLOWED, WITH_LOGITS, WITH_CACHE = "known", "allowed", "with_logits", "with_cache"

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
        self.blocks = blocks
        self._names = [name for pair in past_names(blocks) for name in pair]
        self._parts = np.zeros((2 * blocks, rows, key_heads, 0, head_dim), np.float32)
        self._ids: list[list[int]] = [[] for _ in range(rows)]

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._parts.nbytes

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row holds."""
        return [*map(len, self._ids)]

    def select(self, rows: Sequence[int | None]) -> None:
        """Keep these rows, in this order. None adds an empty one."""
        self.gather([None if row is None else (self, row) for row in rows])

    def gather(self, rows: Sequence["tuple[KeyValueCache, int] | None"]) -> None:
        """Replace its rows by copies of these rows of any caches. None adds an empty one."""
        ids = [[] if row is None else row[0]._ids[row[1]] for row in rows]
        parts = self._with_room(len(rows), max(map(len, ids), default=0))
        for place, row in enumerate(rows):
            if row is not None:
                count = len(ids[place])
                parts[:, place, :, :count] = row[0].held(row[1], count)
        self._parts, self._ids = parts, ids

    def held(self, row: int, count: int) -> Array:
        """Those of a row's first tokens, as `(2 * blocks, key_heads, count, head_dim)`."""
        return self._parts[:, row, :, :count]

    def extend(self, row: int, text: list[int], new: Array) -> None:
        """Make a row hold `text`, whose last tokens have `new`, in the form of `held`."""
        self._reserve(len(text))
        self._parts[:, row, :, len(text) - new.shape[2] : len(text)] = new
        self._ids[row] = list(text)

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
        count, rows, key_heads, _, head_dim = self._parts.shape
        ends = np.cumsum(
            [max(size - 1, 0) - begin for size, begin in zip(prompts, known, strict=True)]
        )
        read, stepped = np.split(new, [ends[-1] * count * key_heads * head_dim])
        read = read.reshape(count // 2, ends[-1], key_heads, 2, head_dim).transpose(0, 3, 2, 1, 4)
        stepped = stepped.reshape(count, rows, key_heads, -1, head_dim)
        self._reserve(max(map(len, texts)))
        for row, (text, begin, size) in enumerate(zip(texts, known, prompts, strict=True)):
            self._ids[row] = text[:-1]
            if middle := max(size - 1, 0) - begin:
                own = read[:, :, :, ends[row] - middle : ends[row]]
                self._parts[0::2, row, :, begin : size - 1] = own[:, 0]
                self._parts[1::2, row, :, begin : size - 1] = own[:, 1]
            if steps := len(text) - size:
                self._parts[:, row, :, size - 1 : len(text) - 1] = stepped[:, row, :, :steps]

    def _reserve(self, length: int) -> None:
        if length > (capacity := self._parts.shape[3]):
            parts = self._with_room(len(self), length)
            parts[:, :, :, :capacity] = self._parts
            self._parts = parts

    def _with_room(self, rows: int, length: int) -> Array:
        count, _, key_heads, _, head_dim = self._parts.shape
        capacity = length + max(_LEAST_GROWTH, length // _GROWTH_SHARE)
        return np.zeros((count, rows, key_heads, capacity, head_dim), np.float32)
