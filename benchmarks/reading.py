"""How fast tables are read, beside pandas.

    python benchmarks/reading.py WORK_FOLDER [NAME ...] [--rows 200000]

The files are made up. Both sides have their default settings and take turns. A time is the least
wall time of the rounds, and a ratio is our speed over pandas's. pandas reads a large CSV file on
several threads and keeps its strings in Arrow's arrays. So two more ratios follow: in processor
time, and in wall time with pandas going on to lists of strings, as we give.
The last line is a new process that imports either package and reads 100 rows.
"""

import argparse
import csv
import functools
import logging
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import keras_xformer as kx

WORDS = "the cat dog house river green small walks sees under bridge Oslo Lima café and".split()
MARKED = [*WORDS * 4, "well,", '"no"', "end.\n", "naïve", "река", "東京"]  # These need quoting.


class Case(NamedTuple):
    read: Callable[[Path], Any]
    columns: dict[str, str]  # For each title, the column of `made_up`.
    options: dict[str, Any] = {}  # noqa: RUF012 Those of pandas's `to_csv`.


CLASSES = {"text": "first", "label": "class"}
PAIRS = {"source": "first", "target": "second"}
CASES = {
    "classes.csv": Case(kx.read_classes, CLASSES),
    "short.csv": Case(kx.read_classes, {"text": "word", "label": "digit"}),
    "long.csv": Case(kx.read_classes, {"text": "paragraph", "label": "class"}),
    "quoted.csv": Case(kx.read_classes, {"text": "marked", "label": "class"}),
    "wide.csv": Case(
        kx.read_classes,
        {"id": "id", "text": "first", "score": "score", "label": "digit", "note": "second"},
        {"sep": ";", "quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\r\n"},
    ),
    "headless.csv": Case(kx.read_classes, CLASSES, {"header": False}),
    "ids.csv": Case(kx.read_classes, {"id": "id", **CLASSES}, {"header": False}),
    "news.csv": Case(
        kx.read_classes,
        {"label": "digit", "title": "second", "text": "first"},
        {"header": False, "quoting": csv.QUOTE_ALL},
    ),
    "labels.csv": Case(kx.read_classes, {"text": "first", "labels": "classes"}),
    "classes.jsonl": Case(kx.read_classes, CLASSES),
    "pairs.tsv": Case(kx.read_pairs, PAIRS, {"sep": "\t"}),
    "pairs.parquet": Case(kx.read_pairs, PAIRS),
    "scored.csv": Case(
        kx.read_scored_pairs, {"text1": "first", "text2": "second", "score": "score"}
    ),
    "triplets.csv": Case(kx.read_triplets, {"query": "first", "pos": "second", "neg": "marked"}),
    "questions.csv": Case(
        kx.read_questions, {"question": "first", "context": "second", "answer": "word"}
    ),
}


def made_up(count: int) -> pd.DataFrame:
    chance = random.Random(0)

    def sentences(words: list[str]) -> list[str]:
        return [" ".join(chance.choices(words, k=chance.randint(4, 16))) for _ in range(count)]

    digits, second = chance.choices(range(10), k=count), sentences(WORDS)
    return pd.DataFrame(
        {
            "id": range(count),
            "first": sentences(WORDS),
            "second": second,
            "marked": sentences(MARKED),
            "paragraph": [", ".join([text] * 8) for text in second],
            "word": [text.partition(" ")[0] for text in second],
            "digit": digits,
            "class": [f"class{digit}" for digit in digits],
            "classes": [str(WORDS[digit : digit + digit % 3]) for digit in digits],
            "score": [chance.randrange(500) / 100 for _ in digits],
        }
    )


def write(path: Path, case: Case, table: pd.DataFrame) -> Callable[[], pd.DataFrame]:
    """Returns how pandas reads the file."""
    table = pd.DataFrame({title: table[name] for title, name in case.columns.items()})
    if path.suffix == ".parquet":
        table.to_parquet(path)
        return functools.partial(pd.read_parquet, path)
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
        return functools.partial(pd.read_json, path, lines=True)
    table.to_csv(path, index=False, **case.options)
    header = 0 if case.options.get("header", True) else None
    return functools.partial(pd.read_csv, path, sep=case.options.get("sep", ","), header=header)


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """The result, the wall time and the processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    result = call(*arguments)
    return result, time.perf_counter() - wall, time.process_time() - processor


def seconds(path: Path, case: Case, read_frame: Callable[[], pd.DataFrame]) -> list[float]:
    """Ours and pandas's in wall time, the same in processor time, and pandas's to lists."""
    frame, theirs, their_work = timed(read_frame)
    lists, listing, _ = timed(lambda: [column.tolist() for _, column in frame.items()])
    found, ours, our_work = timed(case.read, path)
    assert found[0] in lists or found[0] == [*zip(*lists[1:], strict=True)]
    return [ours, theirs, our_work, their_work, theirs + listing]


def process_seconds(code: str) -> float:
    return timed(subprocess.check_call, [sys.executable, "-c", code])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    logging.getLogger("keras_xformer").setLevel(logging.WARNING)
    table = made_up(arguments.rows)
    print(f"{'':14}{'ours':>8}{'pandas':>11}{'ratio':>7}{'processor':>11}{'to lists':>10}")
    for name in arguments.names or CASES:
        path, case = arguments.work / name, CASES[name]
        read_frame = write(path, case, table)
        rounds = [seconds(path, case, read_frame) for _ in range(arguments.rounds)]
        ours, theirs, our_work, their_work, lists = map(min, zip(*rounds, strict=True))
        ratios = f"{theirs / ours:7.2f}{their_work / our_work:11.2f}{lists / ours:10.2f}"
        print(f"{name:14}{ours:6.3f} s{theirs:9.3f} s{ratios}", flush=True)
        path.unlink()
    write(path := arguments.work / "small.csv", CASES["classes.csv"], table[:100])
    ours = process_seconds(f"import keras_xformer as kx; kx.read_classes({str(path)!r})")
    frame = process_seconds(f"import pandas as pd; pd.read_csv({str(path)!r})")
    print(f"{'cold start':14}{ours:6.3f} s{frame:9.3f} s{frame / ours:7.2f}")
    path.unlink()


if __name__ == "__main__":
    main()
