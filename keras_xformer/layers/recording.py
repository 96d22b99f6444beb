"""Seeing inside any network that is built from our layers."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import keras

from keras_xformer._context import set_to
from keras_xformer.backend import Tensor

Records = list[tuple[keras.layers.Layer, Tensor]]

_records: ContextVar[Records | None] = ContextVar("records", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Records]:
    """Collect, in order, each attention layer's weights and each positional encoding's inputs."""
    records: Records = []
    with set_to(_records, records):
        yield records


def is_recording() -> bool:
    """Whether anyone looks at attention weights, so that they must be computed."""
    return _records.get() is not None


def record(layer: keras.layers.Layer, tensor: Tensor) -> None:
    """Add to the open recording, if there is one."""
    if (records := _records.get()) is not None:
        records.append((layer, tensor))
