"""Attention as a PNG picture."""

import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer.attention.collecting import View, Weights

MAX_NAMED_TOKENS = 128  # More labels than this do not fit along a heat map.
MAX_CELLS = 400  # Along a heat map, so that each has a pixel.
DPI = 110
_LETTERS_PER_INCH = 11  # Of the title.


def notes_on(views: Mapping[str, View[Weights]]) -> list[str]:
    """What the picture of these views reduces, for the reader."""
    notes, tokens = [], _most_tokens(views)
    if tokens > MAX_NAMED_TOKENS:
        notes.append("Tokens are numbered, as their names do not fit. The scale is logarithmic.")
    if tokens > MAX_CELLS:
        notes.append(f"A cell shows the strongest weight of up to {_step(tokens)} tokens each way.")
    return notes


def heat_map(weights: Weights) -> Weights:
    """The mean of the heads, `(rows, columns)`. A long text's tokens share cells."""
    cells: Weights = weights.mean(axis=0)
    for axis, tokens in enumerate(cells.shape):
        cells = np.maximum.reduceat(cells, np.arange(0, tokens, _step(tokens)), axis=axis)
    return cells


def draw(views: Mapping[str, View[Weights]], notes: Sequence[str], path: Path, title: str) -> None:
    """A row of heat maps for each kind, with one for each layer."""
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.figure import Figure

    columns = max(len(view.layers) for view in views.values())
    tokens = max(len(view.queries) for view in views.values())
    is_named = _most_tokens(views) <= MAX_NAMED_TOKENS
    side = min(1.6 + 0.16 * tokens, 14.0) if is_named else 6.0  # Inches.
    faintest = 0.1 / _most_tokens(views)  # A tenth of what each gets if all get the same.
    scale = Normalize(0, 1) if is_named else LogNorm(faintest, 1, clip=True)
    font: dict[str, Any] = {"fontsize": min(8.0, 60 * side / tokens), "parse_math": False}
    figure = Figure((side * columns + 0.8, side * len(views)), layout="constrained")
    grid = figure.subplots(len(views), columns, squeeze=False)
    for row, (kind, view) in zip(grid, views.items(), strict=True):
        for axes in row[len(view.layers) :]:
            axes.set_axis_off()
        for number, (axes, cells) in enumerate(zip(row, view.layers, strict=False), 1):
            axes.set_title(f"{kind.capitalize()}, layer {number}", fontsize=10)
            if is_named:
                image = axes.imshow(cells, cmap="Blues", norm=scale)
                axes.set_xticks(range(len(view.keys)), view.keys, rotation=90, **font)
                axes.set_yticks(range(len(view.queries)), view.queries, **font)
            else:
                extent = (0.5, len(view.keys) + 0.5, len(view.queries) + 0.5, 0.5)
                options = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}
                image = axes.imshow(cells, cmap="Blues", norm=scale, **options)
    label = "Weight of a column's token\nfor a row's, mean of heads"
    figure.colorbar(image, ax=grid, shrink=0.7).set_label(label, fontsize=8)
    save_figure(figure, title, notes, path)


def save_figure(figure: Any, title: str, notes: Sequence[str], path: Path) -> None:
    """With the title above it, and the notes below."""
    # Matplotlib's own wrapping reads what stands between dollar signs as a formula.
    lines = textwrap.wrap(title, int(_LETTERS_PER_INCH * figure.get_figwidth()), max_lines=3)
    figure.suptitle("\n".join(lines), fontsize=10, parse_math=False)
    if notes:
        figure.supxlabel("\n".join(notes), fontsize=8, wrap=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        figure.savefig(path, format="png", dpi=DPI)


def _most_tokens(views: Mapping[str, View[Weights]]) -> int:
    return max(len(names) for view in views.values() for names in (view.queries, view.keys))


def _step(tokens: int) -> int:
    """How many of them share a cell."""
    return math.ceil(tokens / MAX_CELLS)
