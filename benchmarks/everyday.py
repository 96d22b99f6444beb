"""Time everyday jobs beside what a user would pick instead, with default settings on both sides.

    python benchmarks/everyday.py DATA_FOLDER [ROW ...] [--kerashub-python PYTHON]

DATA_FOLDER holds banking77, multi30k, stsb and tinyshakespeare. A ROW is a name or its beginning,
such as `blocks`. Each side runs in a process of its own, and they take turns. "Cold" is the first
run, with importing and loading. Ratios are of speed, so above 1 we are the quicker.

KerasHub needs an environment of its own: `pip install tensorflow keras==3.15.1 keras-hub`.
To add a row, write a function for each side in `sides.py`, and name them in `ROWS`.
"""

import argparse
import contextlib
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from training import corpus_batches
from turns import in_turn, ratio


class Row(NamedTuple):
    """Our function in `sides.py`, the peer's, and what makes their job from the data folder."""

    ours: str
    peer: str
    job: Callable[[Path], dict]
    by_default: bool = True


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def banking(data, count=None):
    """A sample of the training texts, or all of them with the test set."""
    train, test = (table(data / f"banking77/{name}.csv")[1:] for name in ("train", "test"))
    job = {"labels": sorted({label for _, label in train})}
    if count:
        return job | {"train": random.Random(0).sample(train, count)}
    return job | {"train": train, "test": test}


def plays(data):
    text = (data / "tinyshakespeare/input.txt").read_text(encoding="utf-8")
    return {"text": text[:20_000], "rows": 4, "length": 128, "steps": 2}


def sentences(data, count):
    rows = random.Random(0).sample(table(data / "stsb/test.csv"), count)
    return {"texts": [row[0] for row in rows], "calls": 20 if count == 1 else 1}


def pairs(data, width, attention_dropout):
    batches = corpus_batches(data / "multi30k", 8000, steps=max(1024 // width, 2))
    sizes = {"layers": 3, "width": width, "heads": width // 32, "vocabulary": 8000}
    listed = [[side.tolist() for side in batch] for batch in batches]
    return sizes | {"attention_dropout": attention_dropout, "batches": listed}


ROWS = {
    "fine-tune": Row("fit_classifier", "transformers_classifier", partial(banking, count=640)),
    "accuracy": Row("fit_classifier", "transformers_classifier", banking, by_default=False),
    "lora": Row("fit_lora", "peft_lora", plays),
    "embed-many": Row("keras_embed", "sentence_transformers", partial(sentences, count=1000)),
    "embed-one": Row("keras_embed", "sentence_transformers", partial(sentences, count=1)),
    **{
        f"blocks-{width}-{name}": Row(
            "our_blocks", "kerashub_blocks", partial(pairs, width=width, attention_dropout=rate)
        )
        for width in (128, 192, 512)
        for name, rate in (("plain", 0.0), ("dropout", 0.1))
    },
}


def ask(process):
    print(file=process.stdin, flush=True)


def answer_of(side, process):
    if not (line := process.stdout.readline()):
        sys.exit(f"{side} ended with status {process.wait()}. Its error is above.")
    return json.loads(line)


def measure(row, arguments):
    """Each side's answers. The first is the cold one."""
    clock = "process_time" if arguments.cpu_time else "perf_counter"
    script = Path(__file__).with_name("sides.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job, processes = Path(folder, "job.json"), {}
        job.write_text(json.dumps(row.job(arguments.data)))
        for side in (row.ours, row.peer):
            python = arguments.kerashub_python if side.startswith("kerashub") else sys.executable
            command = [python, script, side, job, str(arguments.threads), clock]
            processes[side] = stack.enter_context(subprocess.Popen(command, **pipes))
        answers = {side: [] for side in processes}
        if arguments.warm_only:
            for process in processes.values():
                ask(process)
            answers = {side: [answer_of(side, process)] for side, process in processes.items()}
        for turn in range(arguments.rounds + (not arguments.warm_only)):
            for side, process in in_turn(processes, turn):
                ask(process)
                answers[side].append(answer_of(side, process))
    return answers[row.ours], answers[row.peer]


def report(name, row, ours, peers, has_cold):
    own, other = ([x["seconds"] for x in answers] for answers in (ours, peers))
    cells = [name, row.peer, "", "", "", ""]
    if has_cold:
        cells[2:4] = f"{own[0]:.1f} / {other[0]:.1f}", ratio(other[:1], own[:1])
    if own[1:]:
        medians = (f"{statistics.median(seconds[1:]):.2f}" for seconds in (own, other))
        cells[4:] = " / ".join(medians), ratio(other[1:], own[1:])
    facts = [
        f"{fact} " + " / ".join(f"{x[-1][fact]:.4g}" for x in (ours, peers) if fact in x[-1])
        for fact in ours[-1]
        if fact != "seconds"
    ]
    print(f"| {' | '.join(cells)} | {', '.join(facts)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--kerashub-python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3, help="after the cold one")
    parser.add_argument("--threads", type=int, default=0, help="by default, each library's choice")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--warm-only", action="store_true", help="both sides start at once")
    arguments = parser.parse_intermixed_args()
    if unknown := [x for x in arguments.rows if not any(name.startswith(x) for name in ROWS)]:
        parser.error(f"No row begins with {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    print("| Job | Peer | Cold seconds, ours / peer's | Ratio | Warm seconds | Ratio | Also |")
    print("|---|---|---|---|---|---|---|")
    for name, row in ROWS.items():
        if name.startswith(tuple(arguments.rows)) if arguments.rows else row.by_default:
            report(name, row, *measure(row, arguments), has_cold=not arguments.warm_only)


if __name__ == "__main__":
    main()
