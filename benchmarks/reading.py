"""How the time to read a file grows from 100,000 rows to ten times as many.

    python benchmarks/reading.py WORK_FOLDER [NAME ...]

The files are made up. Each is opened and gone through once, as `train` does it, in turns with its
larger twin. A figure is the least processor time of the rounds.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from keras_xformer.tasks import TASKS

WORDS = "the cat dog house river green small walks sees under bridge Oslo Lima café and".split()


def sentences(count: int) -> Iterator[tuple[str, str, int]]:
    chance = random.Random(0)
    for _ in range(count):
        first, second = (" ".join(chance.choices(WORDS, k=8)) for _ in range(2))
        yield first, second, chance.randrange(5)


def conll(text: str, *_: Any) -> str:
    return "".join(f"{word}\t{'B-LOC' if word.istitle() else 'O'}\n" for word in text.split()[:4])


def chat(question: str, reply: str, _: int) -> str:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return json.dumps({"messages": turns})


# For each file: the task that reads it, and how a line is written.
FILES: dict[str, tuple[str, Callable[..., str]]] = {
    "pairs.tsv": ("translate", lambda a, b, n: f"{a}\t{b}"),
    "pairs.parquet": ("translate", str),
    "classes.csv": ("classify", lambda a, b, n: f"{a},class{n}"),
    "classes.jsonl": ("classify", lambda a, b, n: json.dumps({"text": a, "label": n})),
    "scored.tsv": ("embed", lambda a, b, n: f"{a}\t{b}\t{n}"),
    "values.csv": ("regress", lambda a, b, n: f"{a},{n / 2}"),
    "entities.conll": ("tag", conll),
    "chats.jsonl": ("generate", chat),
}


def write(path: Path, line: Callable[..., str], count: int) -> None:
    if path.suffix == ".parquet":
        rows = [{"source": a, "target": b} for a, b, _ in sentences(count)]
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line(*row)}\n" for row in sentences(count))


def seconds_to_read(task: str, path: Path, count: int) -> float:
    began = time.process_time()
    columns = TASKS[task].examples.read(
        path, None, None, **({"chats": True} if task == "generate" else {})
    )
    assert sum(1 for _ in columns[0]) == count
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(FILES)}")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or FILES:
        task, line = FILES[name]
        paths = {n: arguments.work / f"{n}-{name}" for n in (arguments.rows, 10 * arguments.rows)}
        for count, path in paths.items():
            write(path, line, count)
        rounds = [
            [seconds_to_read(task, path, count) for count, path in paths.items()]
            for _ in range(arguments.rounds)
        ]
        small, large = map(min, zip(*rounds, strict=True))
        print(f"{name}: {small:.2f} s and {large:.1f} s, {large / small:.1f} times", flush=True)
        for path in paths.values():
            path.unlink()


if __name__ == "__main__":
    main()
