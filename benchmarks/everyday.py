"""Time everyday jobs beside what a user would pick instead, with default settings on both sides.

    python benchmarks/everyday.py DATA_FOLDER [ROW ...] [--work WORK_FOLDER]

DATA_FOLDER holds banking77, multi30k, newstest2014, stsb, tinyshakespeare and xquad. Exports are
made once, in WORK_FOLDER, so delete them after a change to the exporter. A ROW is a name or its
beginning, and may have wildcards, as in `translate` or `*-onnx`.

Each side runs in a process of its own, and they take turns. "Cold" is from the process's start to
the end of a row's first round. A task's sizes share a process, so that includes the first round of
the smaller sizes. Ratios are of speed, so above 1 we are the quicker.

It needs Linux and the `benchmark` extra. Node's rows need `npm ci --prefix export/web` and
`npm install --prefix WORK_FOLDER @huggingface/transformers`. Speech is read out by `piper-tts`.
Two peers each need an environment of their own: `pip install tensorflow keras==3.15.1 keras-hub`,
and `pip install faster-whisper`.
"""

import argparse
import collections
import contextlib
import fnmatch
import itertools
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from everyday_tasks import FITS, SIZES, TASKS, file_of, rounds_of, table
from processes import Command, Process
from training import corpus_batches
from turns import in_turn, ratio

WAYS = ("keras", "onnx", "savedmodel", "cli", "node")

# The form of the model that a side opens, unless that is the checkpoint.
FORMS = {"onnx": "onnx", "cli": "onnx", "node": "onnx", "faster_whisper": "ctranslate2"}
FORMS |= {name: name for name in ("savedmodel", "ctranslate2", "transformers_js")}


class Row(NamedTuple):
    """Our function in `sides.py`, the peer's, and what makes their job from the two folders."""

    ours: str
    peer: str
    job: Callable[[Path, Path], dict]


def banking(data, work, count=None):
    """A sample of the training texts, or all of them with the test set."""
    train, test = (table(data / f"banking77/{name}.csv")[1:] for name in ("train", "test"))
    job = {"labels": sorted({label for _, label in train})}
    if count:
        return job | {"train": random.Random(0).sample(train, count)}
    return job | {"train": train, "test": test}


def plays(data, work):
    text = (data / "tinyshakespeare/input.txt").read_text(encoding="utf-8")
    return {"text": text[:20_000], "rows": 4, "length": 128, "steps": 2}


def pairs(data, work, width, attention_dropout):
    batches = corpus_batches(data / "multi30k", 8000, steps=max(1024 // width, 2))
    sizes = {"layers": 3, "width": width, "heads": width // 32, "vocabulary": 8000}
    listed = [[side.tolist() for side in batch] for batch in batches]
    return sizes | {"attention_dropout": attention_dropout, "batches": listed}


def examples(data, work, task):
    make, size, steps = FITS[task]
    chosen = random.Random(0).sample(list(make(data)), size * steps)
    path = file_of(task, "checkpoint", work)
    return {"task": task, "path": str(path), "examples": chosen, "batch_size": size}


def large_table(data, work):
    """banking77's 10,003 rows, 20 times."""
    header, rows = (data / "banking77/train.csv").read_bytes().split(b"\n", 1)
    (path := work / "classes.csv").write_bytes(header + b"\n" + rows * 20)
    return {"path": str(path)}


ROWS = {
    "read-classes": Row("read_classes", "pandas", large_table),
    "fine-tune": Row("fit_classifier", "transformers_classifier", partial(banking, count=640)),
    "accuracy": Row("fit_classifier", "transformers_classifier", banking),
    "lora": Row("fit_lora", "peft_lora", plays),
    **{
        f"fit-{task}": Row(
            "fit_task",
            "sentence_transformers_task" if task == "embed" else "transformers_task",
            partial(examples, task=task),
        )
        for task in FITS
    },
    **{
        f"blocks-{width}-{name}": Row(
            "our_blocks", "kerashub_blocks", partial(pairs, width=width, attention_dropout=rate)
        )
        for width in (128, 192, 512)
        for name, rate in (("plain", 0.0), ("dropout", 0.1))
    },
}

# The rows that run a task. Those of the Keras model have no way in their names.
TASK_ROWS = {
    f"{task}-{way}-{size}".replace("-keras", ""): (task, way, size)
    for task in TASKS
    for size in SIZES[: len(TASKS[task].counts)]
    for way in WAYS
    if not (way == "node" and TASKS[task].reads_files)
}


def peer_of(task, way):
    """Of these checkpoints, transformers.js is given the one that is published as ONNX."""
    return "transformers_js" if (task, way) == ("embed", "node") else TASKS[task].peer


def settings(arguments):
    return {"threads": arguments.threads, "cpu_time": arguments.cpu_time}


def python_of(side, arguments):
    own = {"kerashub_blocks": arguments.kerashub_python, "faster_whisper": arguments.whisper_python}
    return own.get(side) or sys.executable


def take_turns(processes, rounds, arguments):
    """Each side's figures for each round. The first is the cold one."""
    figures = collections.defaultdict(list)
    for turn, calls in enumerate(itertools.islice(rounds, 1 + arguments.rounds)):
        for side, process in in_turn(processes, turn):
            figures[side].append(process.round(calls))
    return figures


def time_row(name, arguments):
    row = ROWS[name]
    job = row.job(arguments.data, arguments.work) | settings(arguments)
    python = python_of(row.peer, arguments)
    with Process(row.ours, job) as ours, Process(row.peer, job, python) as peer:
        figures = take_turns({"ours": ours, "peer": peer}, itertools.repeat([None]), arguments)
    report(name, row.peer, figures["ours"], figures["peer"])


def task_process(task, side, arguments):
    path = file_of(task, FORMS.get(side, "checkpoint"), arguments.work)
    job = {name: getattr(TASKS[task], name) for name in ("model", "method", "options")}
    job |= {"task": task, "path": str(path), "work": str(arguments.work)} | settings(arguments)
    return (Command if side == "cli" else Process)(side, job, python_of(side, arguments))


def time_task(task, names, arguments):
    """Each side has one process, which serves all of these rows that it takes part in."""
    rows = {name: TASK_ROWS[name][1:] for name in names}
    sides = dict.fromkeys(x for way, _ in rows.values() for x in (way, peer_of(task, way)))
    cold = collections.Counter()
    with contextlib.ExitStack() as stack:
        processes = {x: stack.enter_context(task_process(task, x, arguments)) for x in sides}
        for size in dict.fromkeys(size for _, size in rows.values()):
            rounds = rounds_of(task, size, arguments.data, arguments.work)
            figures = take_turns(processes, rounds, arguments)
            for side, (first, *_) in figures.items():
                cold[side] = first["seconds"] = cold[side] + first["seconds"]
            for name, (way, own_size) in rows.items():
                if own_size == size:
                    peer = peer_of(task, way)
                    report(name, peer, figures[way], figures[peer])


def report(name, peer, ours, peers):
    own, other = ([x["seconds"] for x in figures] for figures in (ours, peers))
    cells = [name, peer, f"{own[0]:.1f} / {other[0]:.1f}", ratio(other[:1], own[:1]), "", ""]
    if own[1:]:
        medians = (f"{statistics.median(seconds[1:]):.2f}" for seconds in (own, other))
        cells[4:] = " / ".join(medians), ratio(other[1:], own[1:])
    facts = [
        f"{fact} "
        + " / ".join(f"{round(x[-1][fact], 3):,}" for x in (ours, peers) if fact in x[-1])
        for fact in ours[-1]
        if fact != "seconds"
    ]
    print(f"| {' | '.join(cells)} | {', '.join(facts)} |", flush=True)


def chosen_rows(parser, arguments):
    names = [*TASK_ROWS, *ROWS]
    if not arguments.rows:
        pythons = {"blocks": arguments.kerashub_python, "transcribe": arguments.whisper_python}
        left_out = ("accuracy", *(name for name, python in pythons.items() if not python))
        return [name for name in names if not name.startswith(left_out)]
    found = {pattern: fnmatch.filter(names, f"{pattern}*") for pattern in arguments.rows}
    if unknown := [pattern for pattern in found if not found[pattern]]:
        parser.error(f"No row begins with {unknown[0]!r}. Choose from {', '.join(names)}.")
    return [name for name in names if any(name in matches for matches in found.values())]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=", ".join([*TASK_ROWS, *ROWS]))
    parser.add_argument("--work", type=lambda name: Path(name).absolute(), default="build/everyday")
    parser.add_argument("--kerashub-python", help="with it, the usual rows include `blocks`")
    parser.add_argument("--whisper-python", help="faster-whisper's, for the rows `transcribe`")
    parser.add_argument("--rounds", type=int, default=2, help="after the cold one")
    parser.add_argument("--threads", type=int, default=0, help="not for our package in Node")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_intermixed_args()
    names = chosen_rows(parser, arguments)
    arguments.work.mkdir(parents=True, exist_ok=True)
    print("| Job | Peer | Cold seconds, ours / peer's | Ratio | Warm seconds | Ratio | Also |")
    print("|---|---|---|---|---|---|---|")
    for task in TASKS:
        if own := [name for name in names if name in TASK_ROWS and TASK_ROWS[name][0] == task]:
            time_task(task, own, arguments)
    for name in names:
        if name in ROWS:
            time_row(name, arguments)


if __name__ == "__main__":
    main()
