"""The processes of `everyday.py`, one for each side. They are timed from outside, on Linux.

    python benchmarks/processes.py SIDE

A process reads its job from the first line of its input. It answers each further line, which is
a list of inputs or, for a side that trains or reads, null. All lines are JSON.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import sides
import task_sides

THREAD_SETTINGS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


class Process(contextlib.ExitStack):
    """It starts at its first round, so that round's time includes importing and loading."""

    def __init__(self, side, job, python=sys.executable):
        super().__init__()
        self.side, self._job, self._python, self._process = side, job, python, None

    def round(self, calls):
        """The seconds that these calls take, and other figures by name."""
        time.sleep(0.05)  # After a call, another side's threads spin, and would take the cores.
        began = self._clock()
        if not self._process:
            self._start()
        answers = [self._call(inputs) for inputs in calls]
        figures = {"seconds": self._clock() - began}
        if calls == [None]:
            figures |= answers[0] or {}
        elif self._job["options"]:  # A search. This shows whether both sides did the same work.
            figures["words"] = sum(len(text.split()) for texts in answers for text in texts)
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return figures | {"peak MB": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 // 10**6}

    def _clock(self):
        if not self._job["cpu_time"]:
            return time.perf_counter()
        # The id is what `clock_getcpuclockid` gives, which Python lacks.
        return time.clock_gettime(~self._process.pid << 3 | 2) if self._process else 0

    def _start(self):
        if self.side in ("node", "transformers_js"):
            self._launch("node", Path(__file__).with_name("task_sides.mjs"), self.side)
        else:
            self._launch(self._python, __file__, self.side)
        self._write(json.dumps(self._job))

    def _launch(self, *command):
        threads = self._job["threads"]
        settings = dict.fromkeys(THREAD_SETTINGS, str(threads)) if threads else {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        process = subprocess.Popen(command, env=os.environ | settings, **pipes)
        self._process = self.enter_context(process)

    def _call(self, inputs):
        self._write(json.dumps(inputs))
        return json.loads(self._read())

    def _write(self, text):
        print(text, file=self._process.stdin, flush=True)

    def _read(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.side} ended with status {self._process.wait()}. Its error is above.")
        return line


class Command(Process):
    """`keras-xformer predict`, kept open between calls. A call's lines must fit in a pipe."""

    def _start(self):
        options = self._job["options"] | {"threads": self._job["threads"]}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
        self._launch(self._python, "-m", "keras_xformer", "predict", self._job["path"], *flags)

    def _call(self, inputs):
        self._write("\n".join(x if isinstance(x, str) else "\t".join(x) for x in inputs))
        return [self._read() for _ in inputs]


def text_of(result):
    return result if isinstance(result, str) else getattr(result, "text", "")


def main():
    side, answers, job = sys.argv[1], sys.stdout, json.loads(sys.stdin.readline())
    sys.stdout = sys.stderr  # For what libraries print.
    run = getattr(sides if hasattr(sides, side) else task_sides, side)(job)
    for inputs in map(json.loads, sys.stdin):
        answer = [*map(text_of, run(inputs))] if inputs else run()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
