"""Which tokens a language model sees, once its text has outgrown its context."""

from collections.abc import Callable
from typing import Any


def window_start(position: Any, context: int, maximum: Callable[[Any, int], Any] = max) -> Any:
    """The first token that the one at `position` sees. A full context drops its oldest quarter.

    So what the network sees depends on the position alone, however the text came. For a tensor,
    give its library's `maximum`.
    """
    hop = max(context // 4, 1)
    return maximum(position + (hop - context), 0) // hop * hop


def window_of(ids: list[int], context: int) -> list[int]:
    """The tokens from which the next one is chosen."""
    return ids[window_start(len(ids) - 1, context) :]
