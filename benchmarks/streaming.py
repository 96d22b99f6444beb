"""Time `predict` from a cold start, and on ten times the lines.

    python benchmarks/streaming.py MODEL.onnx TEXT_FILE

Peak memory is read as Linux reports it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def predict(model: str, path: Path) -> tuple[float, float, float]:
    """The seconds to the first line and to the last, and the peak in megabytes."""
    command = [sys.executable, "-m", "keras_xformer", "predict", model, "--input", path]
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    times = [time.monotonic() - began for _ in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("predict failed.")
    return times[0], times[-1], usage.ru_maxrss / 1000


def main() -> None:
    model, text = sys.argv[1], Path(sys.argv[2]).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        for copies, runs in ((1, 3), (10, 1)):
            path = Path(folder, "input.txt")
            path.write_bytes(text * copies)
            results = [predict(model, path) for _ in range(runs)]
            first, last, peak = map(statistics.median, zip(*results, strict=True))
            lines = text.count(b"\n") * copies
            print(f"{lines:,} lines: first at {first:.2f} s, last at {last:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main()
