"""Which examples a `validation_split` holds out, so that training sees none of them."""

import numpy as np
from numpy.typing import NDArray


def held_out_count(total: int, share: float, noun: str, least: int = 1) -> int:
    """How many of `total` a `validation_split` takes. It rounds up, as Keras does."""
    if not 0 < share < 1:
        raise ValueError(f"`validation_split` must be between 0 and 1, but is {share!r}.")
    count = total - int(total * (1 - share))
    if min(count, total - count) < least:
        raise ValueError(
            f"{total:,} {noun} are too few for a `validation_split` of {share}: one side would "
            "have nothing to learn from or to measure."
        )
    return count


def held_out(
    is_kept: NDArray[np.bool_], keys: NDArray[np.int64], share: float
) -> NDArray[np.bool_]:
    """Which of the kept examples are held out. Those with one key are a group, and go together.

    Groups of each size give their share, the largest first, and the next size makes up for the
    rounding. One is drawn from each stretch of neighbours, so that examples that come sorted by
    label, source or length are held out in proportion.
    """
    numbers = np.flatnonzero(is_kept)
    wanted = held_out_count(len(numbers), share, "examples")
    firsts = first_places(keys[numbers])
    groups, sizes = np.unique(firsts, return_counts=True)
    if len(groups) == 1:
        raise ValueError(
            f"All {len(numbers):,} examples have the same text, query or context, so a "
            "`validation_split` would measure what was trained on. Give `validation_data`."
        )
    random, drawn = np.random.default_rng(0), []
    passed = taken = 0  # Examples.
    for size in np.unique(sizes)[::-1].tolist():
        own = groups[sizes == size]
        passed += size * len(own)
        due = round((wanted * passed / len(numbers) - taken) / size)
        count = min(due, (wanted - taken) // size, len(own))
        if passed == len(numbers) and not taken:
            count = max(count, 1)
        if count > 0:
            edges = np.arange(count + 1) * len(own) // count
            drawn.append(own[random.integers(edges[:-1], edges[1:])])
            taken += size * count
    is_held_out = np.zeros(len(is_kept), bool)
    is_held_out[numbers] = np.isin(firsts, np.concatenate(drawn))
    return is_held_out


def first_places(keys: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each key, the index at which it first occurs. So the keys' own values decide nothing."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[groups]


def keys_of_rows(ids: NDArray[np.integer], padding: int) -> NDArray[np.int64]:
    """A hash of each row, which padding does not change."""
    factors = np.random.default_rng(0).integers(2**63, size=ids.shape[1]) | 1
    return (ids.astype(np.int64) - padding) @ factors
