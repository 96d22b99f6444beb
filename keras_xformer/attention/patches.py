"""The attention of a model that reads images, with each token's place in the picture."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_xformer.attention.collecting import View, Weights
from keras_xformer.attention.own_model import numbered_views
from keras_xformer.lazy_numpy import Array
from keras_xformer.networks.image_encoder import ImageEmbedding

CLASS_TOKEN = "[CLS]"


class Grid(NamedTuple):
    """The patches come row by row, after so many `others`: 1 for a class token, or 0."""

    rows: int
    columns: int
    others: int
    patch_size: int

    def names(self) -> list[str]:
        """One for each token."""
        rows, columns = range(1, self.rows + 1), range(1, self.columns + 1)
        patches = [f"row {row}, column {column}" for row in rows for column in columns]
        return [CLASS_TOKEN] * self.others + patches


class PatchAttention(NamedTuple):
    """One view over a picture, whose `pixels` are those that its patches cover."""

    pixels: Array
    grid: Grid
    layers: list[Weights]

    @property
    def overall_name(self) -> str:
        """Who attends in `overall`."""
        return "The class token" if self.grid.others else "The average patch"

    def overall(self, weights: Weights) -> Weights:
        """One query that stands for the whole picture: `(heads, 1, keys)`."""
        return weights[:, :1] if self.grid.others else weights.mean(axis=1, keepdims=True)


def image_views(model: Any, image: Any) -> tuple[dict[str, View[Weights]], PatchAttention | None]:
    """All of them, and the first whose tokens are known to be the picture's patches."""
    (pixels,) = model.processor.encode([image])
    views, shown = _numbered(model, pixels), None
    for kind, (queries, keys, layers) in views.items():
        is_whole = queries == keys and layers[0].ndim == 3  # Or else it attends within windows.
        if is_whole and (grid := _grid(model, pixels, kind, layers[0])):
            views[kind] = View(grid.names(), grid.names(), layers)
            covered = pixels[: grid.rows * grid.patch_size, : grid.columns * grid.patch_size]
            shown = shown or PatchAttention(covered, grid, layers)
    return views, shown


def _numbered(model: Any, pixels: Array) -> dict[str, View[Weights]]:
    return numbered_views(model, ops.convert_to_tensor(pixels[None]))


def _grid(model: Any, pixels: Array, kind: str, weights: Weights) -> Grid | None:
    """That of the view whose first layer has these weights.

    A user's network does not say. Its number of tokens suggests a grid, which is then tried: a
    change to one patch must show in that patch's token.
    """
    if isinstance(embedding := getattr(model.network, "embedding", None), ImageEmbedding):
        return Grid(*embedding.grid, embedding.leading_tokens, embedding.patch_size)
    if not (grid := _likeliest_grid(pixels.shape[0], pixels.shape[1], weights.shape[-1])):
        return None
    row, column, size = (grid.rows - 1) // 2, grid.columns // 2, grid.patch_size
    changed = pixels.copy()
    changed[row * size : (row + 1) * size, column * size : (column + 1) * size] ^= 128
    gaps = np.abs(_numbered(model, changed)[kind].layers[0] - weights).sum(axis=0)
    by_token = gaps.sum(axis=0) + gaps.sum(axis=1)
    is_seen = by_token[grid.others + row * grid.columns + column] > 0.75 * by_token.max()
    return grid if is_seen else None


def _likeliest_grid(height: int, width: int, tokens: int) -> Grid | None:
    """Of square patches, which cover the picture as closely as they can."""
    grids = (
        Grid(rounded(height / size), rounded(width / size), others, size)
        for others in (0, 1)
        for size in range(1, min(height, width) + 1)
        for rounded in (math.floor, math.ceil)
    )
    fitting = (grid for grid in grids if grid.rows * grid.columns + grid.others == tokens)
    return min(fitting, key=lambda grid: abs(grid.rows * grid.patch_size - height), default=None)
