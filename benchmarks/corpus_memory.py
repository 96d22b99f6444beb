"""The peak memory of `train` on a corpus, and on the same repeated ten times.

    python benchmarks/corpus_memory.py PAIRS.tsv

Each run reads the corpus, learns its vocabulary, tokenizes all of it, and trains until it is
stopped after some seconds. With `--whole`, it trains for an epoch. It needs Linux.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("pairs", type=Path)
parser.add_argument("--seconds", type=int, default=60)
parser.add_argument("--whole", action="store_true")
arguments = parser.parse_args()

for copies in (1, 10):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "pairs.tsv")
        with data.open("wb") as file:
            file.writelines([arguments.pairs.read_bytes()] * copies)
        options = ["--data", data, "--output", Path(folder, "m.keras"), "--epochs", "1"]
        command = [sys.executable, "-m", "keras_xformer", "train", "translate", *options]
        began, process = time.monotonic(), subprocess.Popen(command, stderr=subprocess.PIPE)
        for line in process.stderr:
            print(line.decode().rstrip(), f"({time.monotonic() - began:.0f} s)")
            if line.startswith(b"Training"):
                break
        if not arguments.whole:
            time.sleep(arguments.seconds)
            process.send_signal(signal.SIGTERM)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != (0 if arguments.whole else -signal.SIGTERM):
            sys.exit(process.stderr.read().decode())
        print(f"Peak: {usage.ru_maxrss / 1000:,.0f} MB", flush=True)
