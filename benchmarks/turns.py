"""Engines in processes of their own, which take turns, and tables of their figures as ratios."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from model_files import convert

UNSPECULATED = ", no speculation"

# For each engine, those to which a table gives its ratio, if they took part.
RIVALS = {
    "onnx": ("baseline", "genai", "llama.cpp-f32", "ctranslate2", "transformers", "published"),
    "onnx-portable": ("baseline",),
    "onnx-int8": (
        *("llama.cpp-q8_0", "llama.cpp+lookup-q8_0", "genai-int8", "baseline-int8"),
        *("ctranslate2", "ctranslate2-int8", "published"),
    ),
    "onnx-int4": ("llama.cpp-q4_0", "genai-int4", "baseline-int4"),
    "llama.cpp+lookup-q8_0": ("llama.cpp-q8_0",),
    "keras": ("transformers",),
}


class Engine:
    """A process of `engines.py`. Call it with a request."""

    def __init__(self, name, process, path):
        self.name, self._process, self.path = name, process, path

    def __call__(self, request):
        if not self.name.startswith(("onnx", "keras")):
            request = {key: value for key, value in request.items() if key != "speculate"}
        time.sleep(0.05)  # After a call, an engine's threads spin, and would take this one's cores.
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"{self.name} failed.")
        return json.loads(answer)


@contextlib.contextmanager
def running(names, model, first_request, arguments):
    """The engines by name. Each opens alone, and its `opening` includes its first request."""
    pythons = {x: arguments.baseline if x.startswith("baseline") else sys.executable for x in names}
    paths = {x: convert(x, model, arguments.work, pythons[x], arguments.llama_cpp) for x in names}
    script = Path(__file__).with_name("engines.py")
    settings = (str(arguments.threads), "process_time" if arguments.cpu_time else "perf_counter")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, path in paths.items():
            command = [pythons[name], script, name, model, path, *settings]
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            engines[name] = engine = Engine(name, process, path)
            answer = engine(first_request)
            engine.opening = answer["opening"] + answer["seconds"]
        yield engines


def in_turn(players, turn):
    """The items of a dict, backwards in every other turn, since the order can favour one."""
    return list(players.items())[:: -1 if turn % 2 else 1]


def ratio(own, peer):
    """The median of the rounds' ratios, and their range."""
    ratios = np.divide(own, peer)
    if len(ratios) == 1:
        return f"{ratios[0]:.3f}"
    return f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def report(title, columns, digits=1):
    """`columns[heading][engine]` is a figure for each round."""
    names = list(next(iter(columns.values())))
    rows = [[title, *columns], ["---"] * (1 + len(columns))]
    for name in names:
        rows.append(
            [name, *(f"{statistics.median(x[name]):,.{digits}f}" for x in columns.values())]
        )
    for name in names:
        for rival in (*RIVALS.get(name, ()), name + UNSPECULATED):
            if rival in names:
                ratios = (ratio(x[name], x[rival]) for x in columns.values())
                rows.append([f"{name}, to {rival}", *ratios])
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
