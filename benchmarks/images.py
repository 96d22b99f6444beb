"""Time ViT's ONNX file on JPEG files beside transformers' pipeline, or train on Fashion-MNIST.

    python benchmarks/images.py speed WORK_FOLDER [--photos FOLDER] [--rounds 5] [--threads 2]
    python benchmarks/images.py fashion WORK_FOLDER --data FOLDER

`speed` needs transformers. Without `--photos` it cuts some from scikit-learn's two. `fashion`
takes the folder of the four idx files, writes them as PNG files, and runs the commands on those.
"""

import argparse
import functools
import gzip
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from multi30k import run
from PIL import Image
from turns import in_turn, ratio

VIT = "google/vit-base-patch16-224"
BATCH_SIZE = 8
CLOTHES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()


def sample_photos(folder):
    from sklearn.datasets import load_sample_images

    folder.mkdir(exist_ok=True)
    photos = load_sample_images().images
    for index in range(BATCH_SIZE):  # At 500 by 375 pixels, which is usual in ImageNet.
        part = photos[index % 2][5 * index :, 15 * index :][:375, :500]
        Image.fromarray(part).save(folder / f"{index}.jpg", quality=90)
    return folder


@functools.cache
def classifier(engine, export, threads):
    """A function from paths and a batch size to each one's five best labels."""
    if engine != "transformers":
        import keras_xformer as kx

        model = kx.load(export, threads=threads)
        return lambda paths, size: [
            [x.label for x in row] for row in model.classify(paths, top_k=5, batch_size=size)
        ]
    import torch
    import transformers

    torch.set_num_threads(threads)
    pipeline = transformers.pipeline("image-classification", VIT, device="cpu")
    return lambda paths, size: [
        [x["label"] for x in row] for row in pipeline(paths, top_k=5, batch_size=size)
    ]


def timed(settings, paths, size):
    """Images a second, with a call for each batch, and their labels."""
    classify, labels, began = classifier(*settings), [], time.perf_counter()
    for start in range(0, len(paths), size):
        labels += classify(paths[start : start + size], size)
    return len(paths) / (time.perf_counter() - began), labels


def speed(arguments):
    export = arguments.work / "vit.onnx"
    if not export.exists():
        run("export", VIT, export)
    photos = arguments.photos or sample_photos(arguments.work / "photos")
    paths = sorted(str(x) for x in photos.iterdir() if x.suffix.lower() in (".jpg", ".jpeg"))
    context = multiprocessing.get_context("spawn")  # Each engine has a process of its own.
    engines = {name: ProcessPoolExecutor(1, context) for name in ("onnx", "transformers")}

    def call(name, paths, size):
        time.sleep(0.1)  # After a call, an engine's threads spin, and would take this one's cores.
        return engines[name].submit(timed, (name, export, arguments.threads), paths, size).result()

    print("| Images a second | onnx | transformers | Ratio |\n|---|---|---|---|")
    for title, size in (("One at a time", 1), (f"In batches of {BATCH_SIZE}", BATCH_SIZE)):
        ours, theirs = (call(name, paths[:size], size)[1] for name in engines)  # To warm up.
        assert ours == theirs, "The two give other labels."
        speeds = {name: [] for name in engines}
        for turn in range(arguments.rounds):
            for name, found in in_turn(speeds, turn):
                found.append(call(name, paths, size)[0])
        medians = " | ".join(f"{statistics.median(found):.2f}" for found in speeds.values())
        print(f"| {title} | {medians} | {ratio(*speeds.values())} |", flush=True)
    for engine in engines.values():
        engine.shutdown()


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


def fashion(arguments):
    train, test = (arguments.work / f"fashion/{name}" for name in ("train", "test"))
    for stem, folder in (("train", train), ("t10k", test)):
        if not folder.exists():
            write_clothes(arguments.data, stem, folder)
    model, began = arguments.work / "fashion.keras", time.monotonic()
    run("train", "classify-image", "--data", train, "--output", model)
    print(f"Trained in {(time.monotonic() - began) / 60:.1f} minutes.")
    run("export", model, model.with_suffix(".onnx"))
    print(run("evaluate", model.with_suffix(".onnx"), "--data", test))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["speed", "fashion"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.part == "fashion" and not arguments.data:
        parser.error("fashion needs --data")
    arguments.work.mkdir(parents=True, exist_ok=True)
    {"speed": speed, "fashion": fashion}[arguments.part](arguments)


if __name__ == "__main__":
    main()
