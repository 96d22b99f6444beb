"""Cutting texts that are too long, which happens only on request and is counted."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar


@dataclasses.dataclass
class Truncation:
    """`count` is how many texts have been cut so far."""

    count: int = 0


_current: ContextVar[Truncation | None] = ContextVar("truncation", default=None)


@contextlib.contextmanager
def truncating(enabled: bool = True) -> Iterator[Truncation]:
    """Inside, on this thread, text methods and `dataset` cut a long text and do not refuse it.

    A text loses its end, and a prompt its beginning. Of a pair, the longer text is cut first.
    It yields an object whose `count` says how many were cut.
    """
    truncation = Truncation()
    token = _current.set(truncation if enabled else None)
    try:
        yield truncation
    finally:
        _current.reset(token)


def current_truncation() -> Truncation | None:
    """That of the open `truncating`, if there is one."""
    return _current.get()
