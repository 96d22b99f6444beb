"""Train the default translator on Multi30k, score it, and compare it with its two exports.

    python benchmarks/multi30k.py DATA_FOLDER WORK_FOLDER

DATA_FOLDER holds train.en, train.de, test_2016_flickr.en and test_2016_flickr.de, from
https://github.com/multi30k/dataset. A model that is already in WORK_FOLDER is not trained again.
Peak memory is read as Linux reports it.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path


def run(*arguments: object) -> str:
    command = [sys.executable, "-m", "keras_xformer", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    data, work = arguments.data, arguments.work
    model, exports = work / "en-de.keras", [work / "en-de.onnx", work / "en-de"]
    source, target = data / "test_2016_flickr.en", data / "test_2016_flickr.de"

    if not model.exists():
        began = time.monotonic()
        pairs = ["--source", data / "train.en", "--target", data / "train.de"]
        run("train", "translate", *pairs, "--epochs", 10, "--output", model)
        minutes = (time.monotonic() - began) / 60
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        print(f"training: {minutes:.1f} minutes, peak memory {peak:.2f} GB", flush=True)
    for export in exports:
        run("export", model, export)
    print(f"ONNX file: {exports[0].stat().st_size / 1e6:.1f} MB")

    for beams in (1, 4):
        option = ["--num-beams", beams]
        pairs = ["--source", source, "--target", target]
        scores = json.loads(run("evaluate", model, *pairs, "--json", *option))
        print(f"{beams} beams: BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}")
        expected = run("predict", model, "--input", source, *option).splitlines()
        for export in exports:
            lines = run("predict", export, "--input", source, *option).splitlines()
            different = sum(a != b for a, b in zip(lines, expected, strict=True))
            print(f"  {export.name}: {different} of {len(lines)} translations differ", flush=True)


if __name__ == "__main__":
    main()
