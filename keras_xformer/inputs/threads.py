"""Preparing several inputs at once, on the cores that the model is not yet using."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keras_xformer._turns import is_taking_turns

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4  # Each may hold a whole photo.


def on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int | None
) -> list[Result]:
    """Each item's result, on at most so many threads, which by default is one for each core.

    A server's request keeps to its own thread, which can take turns.
    """
    threads = min(len(items), threads or os.cpu_count() or 1, MOST_THREADS)
    if threads < 2 or is_taking_turns():
        return [*map(function, items)]
    with ThreadPoolExecutor(threads) as pool:
        return [*pool.map(function, items)]
