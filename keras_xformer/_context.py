"""Setting a context variable for the length of a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextlib.contextmanager
def set_to(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Afterwards it has its earlier value again."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
