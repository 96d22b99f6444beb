"""The examples of subclassed models train and export, on a little made-up data."""

import runpy
import sys

import keras
import numpy as np
import pytest
from support import ROOT, assert_close, run, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.rehearsal


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs one, and gives its variables, its export, and the figure on each of its last lines."""

    def example(name, *arguments):
        script, output = str(ROOT / f"examples/{name}.py"), tmp_path / "m.onnx"
        monkeypatch.setattr(sys, "argv", [script, str(output), *map(str, arguments)])
        variables = runpy.run_path(script, run_name="__main__")
        lines = [x for x in capsys.readouterr().out.splitlines() if x.startswith(("Test", "Mean"))]
        return variables, kx.load(output), [float(line.split()[-1]) for line in lines]

    return example


def test_vision_transformer(example, monkeypatch):
    labels = np.arange(256) % 2
    noise = np.random.default_rng(0).integers(0, 100, (256, 28, 28))
    images = (noise + 150 * labels[:, None, None]).astype("uint8")  # Dark ones and light ones.
    parts = (images[:140], labels[:140]), (images[140:], labels[140:])
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: parts)
    variables, exported, accuracies = example("vision_transformer", "--epochs", 12)
    assert accuracies == [1, 1]
    assert exported.manifest["input_shapes"] == {"input_0": ["batch", 28, 28, 1]}
    batch = variables["test_images"]
    assert_close(exported.predict(batch), variables["model"].predict(batch, 128, verbose=0), 1e-4)


def test_forecaster(example):
    variables, exported, errors = example("forecaster", "--days", 150)
    yesterday, last_week, in_keras, in_onnx = errors
    assert in_keras == in_onnx < min(yesterday, last_week)
    assert exported.manifest["input_shapes"] == {"input_0": ["batch", 168, 1]}
    past, future = variables["test"]
    assert np.abs(exported.predict(past) - future).mean() == pytest.approx(in_onnx, abs=1e-3)


def test_the_translator_and_its_client(monkeypatch, capsys, tmp_path):
    for seed, (part, count) in enumerate({"train": 1600, "val": 8, "test_2016_flickr": 20}.items()):
        for side, lines in zip(("en", "de"), word_pairs(count, seed), strict=True):
            (tmp_path / f"{part}.lc.norm.tok.{side}").write_text("\n".join(lines), "utf-8")
    script, folder = str(ROOT / "examples/own_translator.py"), str(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, folder, folder, "--num-layers", "1", "--epochs", "8"])
    runpy.run_path(script, run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 90
    sources = (tmp_path / "test_2016_flickr.lc.norm.tok.en").read_text()
    absent = "keras keras_xformer tensorflow tokenizers"
    client = run(ROOT / "export/sequence_client.py", folder, stdin=sources, ABSENT_MODULES=absent)
    assert client.stdout == (tmp_path / "test.de").read_text("utf-8")
