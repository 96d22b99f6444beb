"""Telling the user how a file was read."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from keras_xformer._context import set_to

_log = logging.getLogger(__name__)
_explaining = ContextVar("explaining", default=False)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Inside, a reader says how it read each file. Outside, only if it chose by the content."""
    with set_to(_explaining, True):
        yield


def explain(account: str, always: bool = False) -> None:
    """Give an account of how a file was read."""
    if always or _explaining.get():
        _log.info(account)
