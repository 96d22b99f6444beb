"""Attention as heat maps over the picture that a model read: in a PNG file, and on the page."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer.attention.collecting import Shape
from keras_xformer.attention.packing import Plan
from keras_xformer.attention.patches import PatchAttention
from keras_xformer.attention.picture import DPI, save_figure
from keras_xformer.inputs.images import pillow
from keras_xformer.lazy_numpy import Array
from keras_xformer.tasks.methods import check_finite

# The colours from no weight to the strongest, which grow brighter all the way.
RAMP = [(10, 10, 50), (110, 30, 130), (225, 80, 70), (250, 170, 40), (255, 250, 170)]
_OPACITY = 0.65
_TILE, _GAP = 112, 4  # Pixels.


def page_data(shown: PatchAttention) -> tuple[dict[str, Any], list[str]]:
    """What `patches.js` reads, and notes on what it leaves out. The overall maps stay whole."""
    plan = Plan.fitting([Shape(*weights.shape) for weights in shown.layers])
    layers = [
        {"overall": Plan().pack(shown.overall(weights)), "by_token": plan.pack(weights)}
        for weights in shown.layers
    ]
    file = io.BytesIO()
    _as_image(shown.pixels).save(file, "PNG")
    data = {
        **shown.grid._asdict(),
        "tokens": shown.grid.names(),
        "overall": shown.overall_name,
        "layers": layers,
        "picture": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "ramp": RAMP,
    }
    return data, plan.notes("A smaller picture")


def tiles(shown: PatchAttention) -> list[list[Array]]:
    """For each layer: the picture, and then the map of the mean of its heads and of each head."""
    (height, width), (rows, columns, others, _) = shown.pixels.shape[:2], shown.grid
    height, width = (max(round(_TILE * x / max(height, width)), 1) for x in (height, width))
    image = _as_image(shown.pixels).resize((width, height))
    grey = np.asarray(image.convert("L"))[..., None]
    down, across = np.arange(height) * rows // height, np.arange(width) * columns // width

    def tile(weights: Array) -> Array:
        patches = weights[others:].reshape(rows, columns)
        levels = np.sqrt(patches / (patches.max() or 1))[down][:, across] * (len(RAMP) - 1)
        heat = [np.interp(levels, range(len(RAMP)), channel) for channel in np.transpose(RAMP)]
        return np.asarray(_OPACITY * np.stack(heat, axis=-1) + (1 - _OPACITY) * grey, np.uint8)

    by_layer = (check_finite(shown.overall(weights))[:, 0] for weights in shown.layers)
    return [[np.asarray(image), *map(tile, [x.mean(axis=0), *x])] for x in by_layer]


def draw(shown: PatchAttention, path: Path, title: str) -> None:
    """A row of maps for each layer. They are one image, since hundreds of axes take long."""
    from matplotlib.figure import Figure

    by_layer = tiles(shown)
    rows, columns = len(by_layer), max(map(len, by_layer))
    height, width = (side + _GAP for side in by_layer[0][0].shape[:2])
    sheet = np.full((rows, height, columns, width, 3), 255, np.uint8)
    for row, own in enumerate(by_layer):
        for column, tile in enumerate(own):
            sheet[row, :-_GAP, column, :-_GAP] = tile

    inches = max(columns * width / DPI + 0.8, 6), rows * height / DPI + 1.3
    figure = Figure(inches, layout="constrained")
    axes = figure.subplots()
    axes.imshow(sheet.reshape(rows * height, -1, 3), interpolation="nearest")
    names = ["Picture", "Mean", *(f"Head {head}" for head in range(1, columns - 1))]
    axes.set_xticks((np.arange(columns) + 0.5) * width, names)
    axes.set_yticks((np.arange(rows) + 0.5) * height, [f"Layer {x + 1}" for x in range(rows)])
    axes.tick_params(length=0, labelsize=8, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    about = f"What {shown.overall_name.lower()} attends to. In each map, the most is brightest."
    save_figure(figure, title, [about], path)


def _as_image(pixels: Array) -> Any:
    return pillow().fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))))
