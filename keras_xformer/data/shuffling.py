"""A random order of any number of items that takes no memory, and can be entered anywhere."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.


def permuted(places: ArrayLike, size: int, key: Sequence[int]) -> NDArray[np.int64]:
    """The items at these places in the order of `range(size)` that `key` stands for.

    A Feistel network permutes all numbers of so many bits. One that falls past `size` goes through
    it again, until it falls within.
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 4) // 2)
    keys = np.random.SeedSequence(list(key)).generate_state(_ROUNDS, np.uint64)
    items = np.array(places, np.uint64, ndmin=1)
    outside = np.ones(len(items), bool)
    while outside.any():
        left, right = np.divmod(items[outside], np.uint64(1) << half)
        for round_key in keys:
            mixed = (right + round_key) * _MULTIPLIER
            mixed = (mixed ^ (mixed >> np.uint64(32))) * _MULTIPLIER
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        items[outside] = (left << half) | right
        outside = items >= size
    return items.astype(np.int64)
