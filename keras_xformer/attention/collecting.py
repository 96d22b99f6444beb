"""Running a network on a text, and collecting the weights of its attention layers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer._context import set_to
from keras_xformer.attention.reading import Reading, Window
from keras_xformer.backend import Tensor
from keras_xformer.layers.multi_head import MultiHeadCrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.recording import _records

Weights: TypeAlias = NDArray[np.float32]  # (heads, queries, keys)
Kept = TypeVar("Kept")

MAX_WEIGHTS = 2_000_000_000  # 8 GB of float32.
_TOKENS_AT_ONCE = 1024


class View(NamedTuple, Generic[Kept]):
    """One kind of attention in one window, with what was kept of each layer's weights."""

    queries: list[str]
    keys: list[str]
    layers: list[Kept]


class Shape(NamedTuple):
    """That of one layer's weights in one window."""

    heads: int
    queries: int
    keys: int


def collect(reading: Reading, keep: Callable[[Weights], Kept]) -> list[dict[str, View[Kept]]]:
    """Each window's views, by their kind.

    `keep` gets a layer's weights before the next layer runs, since for a long text those of all
    layers would not fit in memory together.
    """
    views = [x for batch in _batches(reading.windows) for x in _run(reading, batch, keep)]
    if not views[0]:
        raise ValueError("The network has none of our attention layers over the text's tokens.")
    return views


def shapes(reading: Reading) -> list[Shape]:
    """Those of all that `collect` would see, found by a run on a few tokens."""
    inputs = [ids[:2] for ids in reading.windows[0].inputs]
    (views,) = collect(reading._replace(windows=[Window(inputs, inputs[-1])]), len)
    return [
        Shape(heads, *map(len, _axes(kind, window)))
        for window in reading.windows
        for kind, view in views.items()
        for heads in view.layers
    ]


def check_weight_count(count: int) -> None:
    """Refuse to hold more weights than that at once."""
    if count > MAX_WEIGHTS:
        raise ValueError(
            f"This input has {count:,} attention weights, but at most {MAX_WEIGHTS:,} are "
            "returned. Shorten it or, for a task's text, write a page with `save_attention`."
        )


def _batches(windows: list[Window]) -> Iterator[list[Window]]:
    """Only windows of one length run together, so that none needs padding."""
    for lengths, group in itertools.groupby(windows, lambda window: [*map(len, window.inputs)]):
        size = max(_TOKENS_AT_ONCE // max(lengths), 1)
        while batch := list(itertools.islice(group, size)):
            yield batch


def _run(
    reading: Reading, batch: list[Window], keep: Callable[[Weights], Kept]
) -> list[dict[str, View[Kept]]]:
    found: list[dict[str, View[Kept]]] = [{} for _ in batch]

    def take(layer: keras.Layer, weights: Tensor) -> None:
        kind = kind_of(layer)
        if kind is None or [*weights.shape[2:]] != [*map(len, _axes(kind, batch[0]))]:
            return
        for views, window, heads in zip(found, batch, ops.convert_to_numpy(weights), strict=False):
            if kind not in views:
                queries, keys = _axes(kind, window)
                views[kind] = View(reading.names(queries), reading.names(keys), [])
            views[kind].layers.append(keep(heads))

    inputs = [ops.array(rows) for rows in zip(*(window.inputs for window in batch), strict=True)]
    with passing_on(take):
        reading.network(inputs if len(inputs) > 1 else inputs[0], training=False)
    return found


@contextlib.contextmanager
def passing_on(take: Callable[[keras.Layer, Tensor], None]) -> Iterator[None]:
    """Give `take` each record as its layer makes it."""
    with set_to(_records, _PassedOn(take)):
        yield


class _PassedOn(list[Any]):
    """A recording that hands each record to a function, and holds none."""

    def __init__(self, take: Callable[[keras.Layer, Tensor], None]) -> None:
        self._take = take

    def append(self, record: tuple[keras.Layer, Tensor]) -> None:
        self._take(*record)


def kind_of(layer: keras.Layer) -> str | None:
    """The name of its view, if it is an attention layer."""
    if isinstance(layer, MultiHeadCrossAttention):
        return "cross"
    if isinstance(layer, MultiHeadSelfAttention):
        return "decoder" if layer.use_causal_mask else "encoder"
    return None


def _axes(kind: str, window: Window) -> tuple[list[int], list[int]]:
    """The ids that name the queries, and those that name the keys."""
    source, target = window.inputs[0], window.inputs[-1]
    if kind == "encoder":
        return source, source
    return window.written, source if kind == "cross" else target
