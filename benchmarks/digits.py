"""Word error rates on spoken digits: of the default transcriber, and of Whisper.

    python benchmarks/digits.py RECORDINGS WORK_FOLDER
    python benchmarks/digits.py RECORDINGS WORK_FOLDER --from openai/whisper-tiny --train 120

RECORDINGS is that folder of https://github.com/Jakobovski/free-spoken-digit-dataset. Each speaker's
takes 0 to 4 are the test set. With --from, a checkpoint is scored, fine-tuned with LoRA on its
decoder, and scored again. A numeral in its transcripts counts as that digit's word.
"""

import argparse
import csv
import json
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import keras_xformer as kx

WORDS = "zero one two three four five six seven eight nine".split()
TEST_TAKES = 5

Examples = list[tuple[Path, str]]


def examples_in(folder: Path, is_test: bool, count: int | None) -> Examples:
    """The files are named like 7_theo_32.wav. With a `count`, each digit has a tenth of it."""
    paths = sorted(folder.resolve().glob("*.wav"))
    paths = [x for x in paths if (int(x.stem.split("_")[2]) < TEST_TAKES) == is_test]
    random.Random(0).shuffle(paths)
    by_digit = [[(x, word) for x in paths if x.name[0] == str(i)] for i, word in enumerate(WORDS)]
    return [example for own in by_digit for example in own[: count and count // len(WORDS)]]


def table_of(examples: Examples, path: Path) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "text"), *examples])
    return path


def run(*arguments: object) -> str:
    command = [sys.executable, "-m", "keras_xformer", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def from_scratch(train: Examples, test: Examples, work: Path) -> None:
    model, began = work / "digits.keras", time.monotonic()
    run("train", "transcribe", "--data", table_of(train, work / "train.csv"), "--output", model)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"training: {(time.monotonic() - began) / 60:.1f} minutes, "
        f"{(used.ru_utime + used.ru_stime) / 60:.1f} of CPU time, "
        f"peak memory {used.ru_maxrss * 1024 / 1e9:.2f} GB"
    )
    scores = run("evaluate", model, "--data", table_of(test, work / "test.csv"), "--json")
    print(f"word error rate on {len(test)} recordings: {json.loads(scores)['wer']:.2%}")


def fine_tune(name: str, train: Examples, test: Examples, epochs: int) -> None:
    import jiwer

    def report(when: str) -> None:
        found = model.transcribe([path for path, _ in test], timestamps=False, max_new_tokens=8)
        spelled = (re.sub(r"\d", lambda x: f" {WORDS[int(x[0])]} ", x.text) for x in found)
        texts = [re.sub(r"\W+", " ", text.lower()) for text in spelled]
        rate = jiwer.wer([word for _, word in test], texts)
        print(f"word error rate on {len(test)} recordings {when}: {rate:.1%}", flush=True)

    model = kx.from_pretrained(name, language="en")
    report("as it comes")
    model.freeze_encoder()
    model.enable_lora()
    model.compile()
    model.fit(*zip(*train, strict=True), batch_size=4, epochs=epochs, verbose=2)
    report(f"after {epochs} epochs on {len(train)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--from", dest="checkpoint")
    parser.add_argument("--train", type=int, help="Use only so many of the training set.")
    parser.add_argument("--test", type=int, help="Use only so many of the test set.")
    parser.add_argument("--epochs", type=int, default=1, help="With --from.")
    arguments = parser.parse_args()
    train = examples_in(arguments.recordings, False, arguments.train)
    test = examples_in(arguments.recordings, True, arguments.test)
    if arguments.checkpoint:
        fine_tune(arguments.checkpoint, train, test, arguments.epochs)
    else:
        arguments.work.mkdir(parents=True, exist_ok=True)
        from_scratch(train, test, arguments.work)


if __name__ == "__main__":
    main()
