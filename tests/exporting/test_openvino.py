"""ONNX files in OpenVINO, against onnxruntime."""

import sys

import numpy as np
import pytest
from support import TESTS, command

import keras_xformer as kx
from keras_xformer.data.batching import pad

pytestmark = pytest.mark.slow

GOLDEN = TESTS / "golden"
# Of different lengths, so that some rows leave a search before others.
TEXTS = ["red cat and big dog", "house", "猫 🐈 Größe", "small green house"]


@pytest.fixture
def core(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # It would report the import.
    import openvino

    return openvino.Core()


def assert_agrees(core, path, batches=(TEXTS, TEXTS[:1], TEXTS[1:])):
    ours = kx.load(path)
    theirs = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for texts in batches:
        ids = pad(ours.tokenizer.encode_batch(texts), value=-1).astype("int64")
        feeds = {"input_ids": np.maximum(ids, 0), "attention_mask": (ids >= 0).astype("int64")}
        found = theirs(feeds)
        for name, expected in ours.engine.run(feeds).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(("name", "beams"), [("translator", 3), ("llama", 1)])
@pytest.mark.rehearsal
def test_a_portable_search(core, name, beams, tmp_path):
    source, path = GOLDEN / f"2/{name}.keras", tmp_path / "m.onnx"
    result = command("export", source, path, "--portable", "--num-beams", beams)
    assert result.returncode == 0, result.stderr
    assert_agrees(core, path)
    if name == "llama":
        assert "".join(kx.load(path).chat("red cat", stream=True)) == "rot Katze"


@pytest.mark.parametrize("name", ["1/classifier", "1/sentence_encoder", "2/bert_tagger"])
def test_a_task_without_a_search(core, name, tmp_path):
    kx.load(GOLDEN / f"{name}.keras", compile=False).export(tmp_path / "m.onnx")
    assert_agrees(core, tmp_path / "m.onnx", [TEXTS, TEXTS * 500, TEXTS[:1]])  # Also in pieces.
