"""All that needs a GPU, in parts of under 9 minutes. Each writes OUTPUT_FOLDER/PART.json.

    python benchmarks/gpu.py DATA_FOLDER OUTPUT_FOLDER [PART...] [--small]

The parts are flash, tasks, base, memory, multi30k and shakespeare. They run on JAX, without
TensorFlow, and `base` also needs PyTorch. DATA_FOLDER holds `multi30k` and `tinyshakespeare`.
`--small` makes up its own data and runs anywhere, only to show that each part works.

The exit status is 1 if a part failed, and 3 if one ran out of time. Repeat that one with the same
OUTPUT_FOLDER: a recipe resumes from its checkpoint, and any part reuses what JAX has compiled.
"""

import argparse
import contextlib
import datetime
import json
import os
import platform
import subprocess
import sys
import threading
import time
import traceback
from importlib import metadata
from pathlib import Path

PARTS = ("flash", "tasks", "base", "memory", "multi30k", "shakespeare")
EXIT_STATUS = {"finished": 0, "failed": 1, "unfinished": 3}
PACKAGES = ("keras", "jax", "jaxlib", "torch", "numpy", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


class Report:
    """What a part fills in as it goes, so that a failure or a timeout keeps the figures so far."""

    def __init__(self, part, arguments):
        self.part, self.small = part, arguments.small
        self.data, self.output = arguments.data, arguments.output
        self.path = self.output / f"{part}.json"
        self.began = time.monotonic()
        self.deadline = self.began + 60 * arguments.minutes
        self.training_deadline = self.began + 60 * arguments.train_minutes
        self.machine, self.settings, self.figures, self.errors = {}, {}, {}, {}
        self.target = self.met = None

    @contextlib.contextmanager
    def case(self, name):
        """An error in here fails the part, but the other cases still run."""
        try:
            yield
        except TimeoutError:
            raise
        except Exception:
            traceback.print_exc()
            self.errors[name] = traceback.format_exc()[-4000:]

    def write(self, why_unfinished=None):
        """Write the JSON file, and return the exit status."""
        status = "failed" if self.errors else "unfinished" if why_unfinished else "finished"
        content = {
            "part": self.part,
            "small": self.small,
            "status": status,
            "note": why_unfinished and f"{why_unfinished} Repeat the command to go on.",
            "target": self.target,
            "met": self.met if status == "finished" and not self.small else None,
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self.began, 1),
            **self.machine,
            "settings": self.settings,
            "figures": self.figures,
            "errors": self.errors,
        }
        content = json.loads(json.dumps(content), parse_constant=str)  # JSON has no NaN.
        self.path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
        missed = ", and missed its target" if content["met"] is False else ""
        print(f"{self.part}: {status}{missed}. See {self.path}", flush=True)
        return EXIT_STATUS[status]


def use_jax(output):
    """Call it before anything imports Keras."""
    sys.modules["tensorflow"] = None
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(output.resolve() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def require_gpu():
    import jax

    if jax.default_backend() != "gpu":
        sys.exit('JAX finds no GPU. Install ".[jax-gpu]", or try the parts out with --small.')


def machine():
    import jax
    import keras

    import keras_xformer as kx

    versions = {"python": platform.python_version(), "keras-xformer": kx.__version__}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    device = jax.local_devices()[0]
    return {
        "device": {
            "platform": device.platform,
            "name": device.device_kind,
            "compute_capability": getattr(device, "compute_capability", None),
            "runtime": device.client.platform_version,
        },
        "backend": keras.config.backend(),
        "versions": versions,
    }


def run_here(part, arguments):
    """Run a part in this process, and return its exit status."""
    report = Report(part, arguments)
    if not arguments.small:
        require_gpu()
    report.path.unlink(missing_ok=True)  # After a crash, it would pass for this call's.

    def give_up():
        os._exit(report.write(f"It was cut off after {arguments.minutes:g} minutes."))

    # A thread, because a signal's handler would have to wait for XLA to finish compiling.
    watchdog = threading.Timer(report.deadline - time.monotonic(), give_up)
    watchdog.start()
    why_unfinished = None
    try:
        with report.case(part):
            import gpu_parts

            report.machine = machine()
            getattr(gpu_parts, part)(report)
    except TimeoutError as error:
        why_unfinished = str(error)
    finally:
        watchdog.cancel()
    return report.write(why_unfinished)


def run_apart(part, arguments):
    """In a process of its own, since JAX never gives memory back or forgets its peak."""
    command = [sys.executable, __file__, arguments.data, arguments.output, part]
    command += [f"--minutes={arguments.minutes}", f"--train-minutes={arguments.train_minutes}"]
    return subprocess.run(command).returncode


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("parts", nargs="*", help="by default all, one after another")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    parser.add_argument("--minutes", type=float, default=8.75, help="then a part is cut off")
    parser.add_argument(
        "--train-minutes", type=float, default=6.5, help="then a recipe begins no further epoch"
    )
    arguments = parser.parse_intermixed_args(argv)
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    parts = arguments.parts or PARTS

    use_jax(arguments.output)
    arguments.output.mkdir(parents=True, exist_ok=True)
    run = run_here
    if len(parts) > 1 and not arguments.small:
        require_gpu()
        run = run_apart
    statuses = {run(part, arguments) for part in parts}
    return 1 if statuses - {0, 3} else max(statuses)


if __name__ == "__main__":
    sys.exit(main())
