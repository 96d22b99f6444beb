"""`train`, ended by signals at chosen places and resumed, against a run that was left alone."""

import signal

import numpy as np
import pytest
from support import run, spawned, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.slow

TRAIN = (
    "train translate --data pairs.tsv --validation pairs.tsv --epochs 3 --average 2 --num-layers 1 "
    "--width 16 --batch-size 8 --gradient-accumulation-steps 2 --save-minutes 0"
).split()

# Runs the command, and sends itself a signal in a step or halfway through writing a checkpoint.
STOPPER = """
import os, signal, sys
import numpy as np
from keras_xformer.cli import main
from keras_xformer.cli.fitting import _Report

place, count, number = sys.argv[1], [int(sys.argv[2])], int(sys.argv[3])

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

def tick(*_, **__):
    count[0] -= 1
    if not count[0]:
        os.kill(os.getpid(), number)

def save_half(path, *arrays, save=np.savez, **more):
    path.write_bytes(b"PK half")
    tick()
    save(path, *arrays, **more)

if place == "save":
    np.savez = save_half
else:
    _Report.on_train_batch_begin = tick
main(sys.argv[4:])
"""


@pytest.mark.parametrize(
    "backend", ["tensorflow", pytest.param("jax", marks=pytest.mark.rehearsal)]
)
def test_a_stopped_run_ends_as_the_whole_one(tmp_path, backend):
    pairs = zip(*word_pairs(40), strict=True)
    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, pairs)), encoding="utf-8")
    options = {"cwd": tmp_path, "KERAS_BACKEND": backend}
    stops = [("step", 8, signal.SIGKILL), ("save", 6, signal.SIGKILL), ("step", 2, signal.SIGINT)]

    def train(name, place="step", count=0, number=0, *more):
        return run(
            "-c", STOPPER, place, count, int(number), *TRAIN, "--output", name, *more, **options
        )

    whole = train("whole.keras")
    assert whole.returncode == 0, whole.stderr
    for stop in stops if backend == "tensorflow" else stops[:1]:
        result = train("m.keras", *stop, "--resume")
        assert result.returncode == (130 if stop[2] == signal.SIGINT else -signal.SIGKILL)
        assert ("with --resume" in result.stderr) == (stop[2] == signal.SIGINT)
    assert not (tmp_path / "m.keras").exists()
    last = train("m.keras", "step", 0, 0, "--resume")
    assert last.returncode == 0, last.stderr
    assert "Epoch 1/3" not in last.stderr
    found, expected = (kx.load(tmp_path / name) for name in ("m.keras", "whole.keras"))
    np.testing.assert_equal(found.get_weights(), expected.get_weights())
    names = sorted(path.name for path in (tmp_path / "m.run").iterdir())
    assert names == ["best.keras", "curves.png", "finished", "history.csv", "tensorboard"]
    again = spawned(*TRAIN, "--output", "m.keras", "--resume", **options)
    assert "finished already" in again.stderr
