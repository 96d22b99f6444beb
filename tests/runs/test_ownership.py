"""A run owns its output and its folder, and knows what its result came from."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from support import command, small_translator, spawned, word_pairs

import keras_xformer as kx
from keras_xformer.cli.fitting import _Report
from keras_xformer.cli.origin import Origin
from keras_xformer.cli.run_folder import new_run
from keras_xformer.data.output import staged
from keras_xformer.data.run_files import is_run_folder

TRAIN = "train classify --data a.csv --num-layers 1 --width 8 --epochs 2 --output".split()
ROWS = "red cat,cat\nbig dog,dog\nsmall cat,cat\nred dog,dog\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(ROWS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def refused(message, *arguments):
    result = command(*TRAIN, *arguments)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.slow
def test_a_second_run_is_refused_and_the_first_ends_as_it_does_alone(folder, monkeypatch):
    errors, begin = [], _Report.on_epoch_begin

    def intrude(self, epoch, logs=None):
        begin(self, epoch)
        for more in ("m.keras --seed 1", "m.keras --run-folder x", "o.keras --run-folder m.run"):
            errors.append(spawned(*TRAIN, *more.split(), "--resume", cwd=folder).stderr)

    assert command(*TRAIN, "alone.keras", "--average", 2).returncode == 0
    monkeypatch.setattr(_Report, "on_epoch_begin", intrude)
    assert command(*TRAIN, "m.keras", "--average", 2).returncode == 0
    assert len(errors) == 6
    assert all(error.startswith("Error: Another run is") for error in errors)
    np.testing.assert_equal(*(kx.load(x).get_weights() for x in ("m.keras", "alone.keras")))
    names = "a.csv alone.keras alone.run m.keras m.run".split()
    assert sorted(path.name for path in folder.iterdir()) == names


@pytest.mark.slow
def test_resuming_notices_what_has_changed(folder, monkeypatch):
    def interrupt(self, epoch, logs=None, begin=_Report.on_epoch_begin):
        begin(self, epoch)
        if epoch:
            raise KeyboardInterrupt

    (folder / "b.csv").write_text(ROWS.replace("big", "red"))
    again = ("m.keras", "--validation", "a.csv", "--resume")
    with monkeypatch.context() as patch:
        patch.setattr(_Report, "on_epoch_begin", interrupt)
        assert command(*TRAIN, *again).returncode == 130
    refused("another set of validation data", *again, "--validation", "b.csv")
    refused("another seed", *again, "--seed", 1)
    assert command(*TRAIN, *again).returncode == 0
    assert "finished already" in command(*TRAIN, *again).stderr

    model = (folder / "m.keras").read_bytes()
    refused("had other options", *again, "--dropout", 0)
    (folder / "a.csv").write_text(ROWS.replace("big", "red"))
    refused("a.csv has changed since", *again)
    (folder / "a.csv").write_text(ROWS)
    (folder / "m.keras").write_bytes(model[:-1])
    refused("m.keras has changed since", *again)

    (folder / "m.keras").write_bytes(model)  # Format 2 kept the options alone.
    record = json.loads((folder / "m.run/finished").read_text())["options"]
    del record["seed"]
    (folder / "m.run/finished").write_text(json.dumps(record))
    assert "finished already" in command(*TRAIN, *again).stderr
    os.utime("a.csv", (2**31, 2**31))
    refused("a.csv has changed since", *again)

    (folder / "m.keras").write_bytes(b"")
    assert "Saved m.keras" in command(*TRAIN, *again).stderr


def test_a_run_in_python_owns_its_folder_and_its_settings(tmp_path):
    pairs = word_pairs(4)

    def fit(*callbacks, model=None, **options):
        model = model or small_translator()
        model.compile(run_eagerly=True, **options)
        run = kx.TrainingRun(tmp_path, resume=True)
        model.fit(*pairs, callbacks=[*callbacks, run], verbose=0)

    def intrude(*_):
        with pytest.raises(OSError, match="Another run is using"):
            fit()

    fit(keras.callbacks.LambdaCallback(on_epoch_end=intrude))
    fit()
    for name, callbacks, options in (
        ("validation data", [kx.TaskScores(*pairs)], {}),
        (r"loss \(label_smoothing", [], {"loss": kx.TokenCrossentropy(0.3)}),
        (r"layer \(num_heads", [], {"model": small_translator(num_heads=4)}),
        (r"model \(max_length", [], {"model": small_translator(max_length=99)}),
    ):
        with pytest.raises(ValueError, match=f"had another .*{name}"):
            fit(*callbacks, **options)


def files_in(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def leave_a_run(folder, *names):
    (folder / "tensorboard").mkdir(parents=True, exist_ok=True)
    for name in ("tensorboard/events.1.keras_xformer", *names):
        (folder / name).write_bytes(os.urandom(8))
    return {name: x for name, x in files_in(folder).items() if "stopped" not in name.parts[0]}


def test_no_stopped_run_is_ever_deleted(folder):
    run, stopped = folder / "m.run", {}
    for aside in ("stopped", "stopped-2", "stopped-3"):
        stopped[aside] = leave_a_run(run, "checkpoint.npz", "best.keras", "epoch-2.npz")
        (run / "epoch-notes.npz").write_text("mine")
        stopped[aside].pop(Path("epoch-notes.npz"), None)
        new_run(run, folder / "m.keras")
    assert {aside: files_in(run / aside) for aside in stopped} == stopped
    assert (run / "epoch-notes.npz").read_text() == "mine"
    assert is_run_folder(run)  # Even if the last run was killed before it wrote anything.


def test_a_finished_run_goes_only_with_its_model(folder):
    run, output = folder / "m.run", folder / "m.keras"
    output.write_text("first")
    leave_a_run(run, "best.keras")
    (run / "finished").write_text(
        Origin({"start": None, "output": output, "seed": 0}).record(output)
    )
    new_run(run, folder / "other.keras")
    assert (run / "best.keras").exists()
    new_run(run, output)
    assert not (run / "best.keras").exists()


def test_a_run_in_python_replaces_no_earlier_result_and_no_file_of_the_users(tmp_path):
    model = small_translator()
    model.compile()
    dataset = model.dataset(*word_pairs(4))

    def start():
        with contextlib.closing(kx.TrainingRun(tmp_path, resume=True)) as run:
            run.open(model, dataset, 1)

    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"would replace .*history\.csv"):
        start()
    earlier = leave_a_run(tmp_path, "best.keras")
    start()
    assert files_in(tmp_path / "stopped") == earlier


KILLED = """
import os, signal, sys
from keras_xformer.data.output import staged
with staged(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_writers_stage_is_cleared_and_a_live_ones_is_not(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"]).returncode == -signal.SIGKILL
    )
    assert any(tmp_path.glob(".staging-*/new/a"))
    for name in (".staging-my_notes/x", ".staging-00000000/old/x", ".staging-00000000/new/d/x"):
        (tmp_path / name).mkdir(parents=True)
    with staged(tmp_path / "b") as live:
        live.write_text("b")
        with staged(tmp_path / "c") as temporary:
            temporary.write_text("c")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".staging-my_notes", "b", "c", "d"]


def test_on_a_disk_without_locks_no_stage_is_taken_for_stale(tmp_path, monkeypatch):
    def refuse(self):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with staged(tmp_path / "a") as live:
        live.write_text("a")
        with staged(tmp_path / "b") as temporary:
            temporary.write_text("b")
    assert (tmp_path / "a").read_text() == "a"


def test_only_a_checkpoints_own_files_decide_a_run(tmp_path):
    def digest_after(name):
        (tmp_path / name).write_text("{}")
        options = {"start": str(tmp_path), "output": tmp_path / "m.keras", "seed": 0}
        return Origin(options).for_checkpoint()

    assert digest_after("config.json") == digest_after("notes.txt") != digest_after("vocab.txt")
