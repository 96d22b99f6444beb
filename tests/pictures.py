"""Images for tests, and a tiny classifier of them."""

import io

import numpy as np
from PIL import Image

LABELS = ("across", "down")
TINY = {"image_size": 12, "num_layers": 1, "width": 16, "num_heads": 2, "intermediate_dim": 24}


def photo(height, width, seed=0):
    """Smooth colours, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def stripes(count, size=12, seed=0):
    """Noisy grey images whose stripes run across or down, and those two labels in turn."""
    random = np.random.default_rng(seed)
    bands = 160 * ((np.arange(size) * 6 // size + random.integers(2, size=(count, 1))) % 2)
    images = bands[:, :, None] + random.integers(90, size=(count, size, size))
    images[1::2] = images[1::2].transpose(0, 2, 1)
    return images.astype(np.uint8), [LABELS[i % 2] for i in range(count)]


def class_folders(folder, count, names=LABELS, seed=0):
    """Writes `stripes` into a folder for each class."""
    for index, image in enumerate(stripes(count, seed=seed)[0]):
        (folder / names[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[index % 2] / f"{index:02}.png")
    return folder
