"""Train an image classifier on Fashion-MNIST, with the command line's defaults.

    python benchmarks/fashion.py DATA_FOLDER WORK_FOLDER

DATA_FOLDER holds the four idx files. They are written as PNG files, and the commands run on those.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
from multi30k import run
from PIL import Image

CLOTHES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()


def write_clothes(data, stem, folder):
    images, labels = (
        np.frombuffer(gzip.decompress((data / f"{stem}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    for name in CLOTHES:
        (folder / name).mkdir(parents=True)
    for index, label in enumerate(labels[8:]):
        image = Image.fromarray(images[16:].reshape(-1, 28, 28)[index])
        image.save(folder / CLOTHES[label] / f"{index}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    train, test = (arguments.work / f"fashion/{name}" for name in ("train", "test"))
    for stem, folder in (("train", train), ("t10k", test)):
        if not folder.exists():
            write_clothes(arguments.data, stem, folder)
    model, began = arguments.work / "fashion.keras", time.monotonic()
    run("train", "classify-image", "--data", train, "--output", model)
    print(f"Trained in {(time.monotonic() - began) / 60:.1f} minutes.")
    run("export", model, model.with_suffix(".onnx"))
    print(run("evaluate", model.with_suffix(".onnx"), "--data", test))


if __name__ == "__main__":
    main()
