"""Attention as a PNG: a row of heat maps for each kind, one for each layer, averaged over heads."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from keras_xformer.attention.maps import AttentionMap


def write_picture(maps: Mapping[str, AttentionMap], path: Path) -> None:
    """Draw the maps."""
    columns = max(len(found.layers) for found in maps.values())
    tokens = max(len(found.queries) for found in maps.values())
    side = min(1.6 + 0.16 * tokens, 14.0)  # Inches.
    font = {"fontsize": min(8.0, 60 * side / tokens), "parse_math": False}
    figure = Figure((side * columns + 0.8, side * len(maps)), layout="constrained")
    grid = figure.subplots(len(maps), columns, squeeze=False)
    for row, (kind, found) in zip(grid, maps.items(), strict=True):
        for axes in row[len(found.layers) :]:
            axes.set_axis_off()
        for number, (axes, weights) in enumerate(zip(row, found.layers, strict=False), 1):
            image = axes.imshow(weights.mean(axis=0), cmap="Blues", vmin=0, vmax=1)
            axes.set_title(f"{kind.capitalize()}, layer {number}", fontsize=10)
            axes.set_xticks(range(len(found.keys)), found.keys, rotation=90, **font)
            axes.set_yticks(range(len(found.queries)), found.queries, **font)
    label = "Weight of a column's token for a row's, mean of heads"
    figure.colorbar(image, ax=grid, shrink=0.7).set_label(label, fontsize=8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        figure.savefig(path, format="png", dpi=110)
