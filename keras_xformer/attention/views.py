"""Attention as one HTML page that needs no other file and no network, or as a picture."""

import base64
import json
import warnings
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import numpy as np

from keras_xformer.attention.maps import AttentionMap


def write_page(maps: Mapping[str, AttentionMap], text: str, path: Path) -> None:
    """Write the page. Weights are stored as one byte each."""
    kinds = {
        kind: {
            "queries": found.queries,
            "keys": found.keys,
            "layers": [
                [
                    base64.b64encode(np.rint(head * 255).astype(np.uint8).tobytes()).decode()
                    for head in layer
                ]
                for layer in found.layers
            ],
        }
        for kind, found in maps.items()
    }
    # With no "<" left in it, the data cannot end its script element.
    data = json.dumps({"text": text, "kinds": kinds}).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    path.write_text(template.replace("@DATA@", data), encoding="utf-8")


def write_picture(maps: Mapping[str, AttentionMap], path: Path) -> None:
    """A PNG with a row of heat maps for each kind, one for each layer, averaged over heads."""
    from matplotlib.figure import Figure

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
