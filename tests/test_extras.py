"""Without an extra, what needs it is refused at once, and all else works."""

import re
import sys
import tomllib

import numpy as np
import pytest
from servers import GOLDEN
from support import ROOT, command, spawned

import keras_xformer as kx
from keras_xformer._extras import EXTRAS
from keras_xformer.cli.fitting import _Report

PLOTS = ("matplotlib", "tensorboardX")
TRAIN = "train classify --data a.csv --num-layers 1 --width 8 --epochs 2 --output m.keras".split()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("red cat,cat\nbig dog,dog\nsmall cat,cat\nred dog,dog\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def hide(monkeypatch, *modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_error_names_an_extra_that_has_the_package_and_that_the_tests_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for extra, package in EXTRAS.values():
        (requirement,) = (x for x in extras[extra] if re.match(rf"{package}\b", x))
        assert requirement in extras["test"]
        assert not [x for x in project["dependencies"] if x.startswith(package)]


def test_a_picture_is_refused_before_any_work_and_a_page_is_written(folder, monkeypatch):
    hide(monkeypatch, *PLOTS, "ai_edge_litert")
    result = command("attention", "missing.keras", "red cat", "--output", "a.PNG")
    assert result.returncode == 1 and "keras-xformer[plots]" in result.stderr
    assert "keras-xformer[litert]" in command("export", "missing.keras", "m.tflite").stderr
    model = kx.load(GOLDEN / "3/translator.keras", compile=False)
    with pytest.raises(ImportError, match=r"keras-xformer\[plots\].* pip install matplotlib$"):
        kx.save_attention(model, None, "a.png")
    kx.save_attention(model, "red cat", "a.html")
    assert names_in(folder) == ["a.csv", "a.html"]


@pytest.mark.parametrize("missing", [(), PLOTS[:1], PLOTS[1:], PLOTS])
def test_each_log_needs_only_its_own_package(tmp_path, monkeypatch, capsys, missing):
    from keras_xformer.data.run_files import is_run_folder
    from keras_xformer.training.curves import Curves

    hide(monkeypatch, *missing)
    curves = Curves(tmp_path, [], [])
    assert is_run_folder(tmp_path)
    curves.add_loss(1, 0.7)
    curves.add_epoch([{"epoch": 1, "step": 2, "loss": 0.5}], [(1, 0.7)])
    curves.close()
    assert (tmp_path / "history.csv").read_text() == "epoch,step,loss\n1,2,0.5\n"
    assert (tmp_path / "curves.png").exists() == ("matplotlib" not in missing)
    assert (tmp_path / "tensorboard").exists() == ("tensorboardX" not in missing)
    assert capsys.readouterr().err.count("keras-xformer[plots]") == bool(missing)


@pytest.mark.slow
def test_a_run_resumes_whether_the_extra_came_or_went(folder, monkeypatch):
    def interrupt(self, epoch, logs=None, begin=_Report.on_epoch_begin):
        begin(self, epoch)
        if epoch:
            raise KeyboardInterrupt

    def train(*more, missing, stops=False):
        with monkeypatch.context() as patch:
            hide(patch, *missing)
            if stops:
                patch.setattr(_Report, "on_epoch_begin", interrupt)
            result = command(*TRAIN, *more)
        assert result.returncode == (130 if stops else 0), result.stderr
        return result.stderr

    run = folder / "m.run"
    train(missing=(), stops=True)  # Only its TensorBoard log marks the folder.
    (mine := run / "tensorboard/events.out.tfevents.1").write_text("mine")
    logs = names_in(run / "tensorboard")
    assert "Epoch 1/2" not in train("--resume", missing=PLOTS)
    assert names_in(run / "tensorboard") == logs
    expected = kx.load("m.keras").get_weights()

    train(missing=PLOTS, stops=True)  # A new run, which shows nothing of the last as its own.
    assert names_in(run / "tensorboard") == [mine.name] and not (run / "curves.png").exists()
    assert "Epoch 1/2" not in train("--resume", missing=())
    np.testing.assert_equal(kx.load("m.keras").get_weights(), expected)
    assert (run / "curves.png").exists() and mine.read_text() == "mine"


@pytest.mark.slow
def test_train_needs_nothing_that_the_extra_brings(folder):
    brought = "PIL contourpy cycler dateutil fontTools kiwisolver pyparsing"
    absent = f"{' '.join(PLOTS)} {brought} jax pandas scipy tensorboard torch"
    result = spawned(*TRAIN, cwd=folder, ABSENT_MODULES=absent)
    assert result.returncode == 0, result.stderr
    assert names_in(folder / "m.run") == ["finished", "history.csv", "run.keras_xformer"]
