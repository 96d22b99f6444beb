"""Random changes to the images of a training batch."""

from collections.abc import Iterable, Sequence

import keras
from keras import ops

from keras_xformer.backend import Tensor

AUGMENTATIONS = ("shift", "zoom", "light", "flip")

# The most that each changes: as a share of the side, of the size, and of the range of a pixel.
_SHIFT, _ZOOM, _LIGHT = 0.04, 0.15, 0.2


def checked_augmentations(given: Iterable[str] | str | None) -> list[str]:
    """Their names, from a list of them or from a text such as `"shift,flip"` or `"none"`."""
    if isinstance(given, str):
        given = [] if given == "none" else [name.strip() for name in given.split(",")]
    names = list(given) if isinstance(given, Iterable) else []
    if not {*names} <= {*AUGMENTATIONS} or (given and not names):
        raise ValueError(
            f"`augment` must list some of {', '.join(AUGMENTATIONS)}, but is {given!r:.60}."
        )
    return [name for name in AUGMENTATIONS if name in names]


def augmented(pixels: Tensor, names: Sequence[str], seeds: keras.random.SeedGenerator) -> Tensor:
    """Each image changed in its own way. Pixels are float32, from 0 to 255.

    Whole rows and columns are moved, so no image is blurred. Those at the edge fill any gap.
    """
    draws = keras.random.uniform((ops.shape(pixels)[0], 6, 1), -1, 1, "float32", seeds)
    down, across, zoom, mirror, brightness, contrast = ops.unstack(draws, axis=1)
    steps = 1 + _ZOOM * zoom * ("zoom" in names)  # (batch, 1)
    sideways = ops.where(mirror < 0, -steps, steps) if "flip" in names else steps
    reach = _SHIFT * ("shift" in names)
    pixels = _moved(_moved(pixels, 1, steps, reach * down), 2, sideways, reach * across)
    if "light" not in names:
        return pixels
    gain, lift = (ops.reshape(_LIGHT * x, (-1, 1, 1, 1)) for x in (contrast, brightness))
    return ops.clip((pixels - 127.5) * (1 + gain) + 127.5 * (1 + lift), 0, 255)


def _moved(pixels: Tensor, axis: int, step: Tensor, shift: Tensor) -> Tensor:
    """Along an axis, read from the middle plus `shift` of its size, in steps of this length."""
    batch, size = ops.shape(pixels)[0], pixels.shape[axis]
    middle = (size - 1) / 2
    places = middle + (ops.arange(size, dtype="float32") - middle) * step + shift * size
    places = ops.cast(ops.clip(ops.round(places), 0, size - 1), "int32")  # (batch, size)
    # One lookup of whole lines is far quicker than one for each pixel.
    lines = ops.swapaxes(pixels, 1, axis)
    firsts = ops.expand_dims(ops.arange(batch, dtype="int32") * size, 1)
    found = ops.take(ops.reshape(lines, (-1, *lines.shape[2:])), firsts + places, axis=0)
    return ops.swapaxes(found, 1, axis)
