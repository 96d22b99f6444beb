"""LiteRT files, against the Keras models."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from support import SMALL, TESTS, assert_close, assert_same, command, small_translator, tokenizer

import keras_xformer as kx
from keras_xformer.exporting import ExportError

GOLDEN = TESTS / "golden"
FILE = GOLDEN / "3/classifier.tflite"
TEXTS = ["The red cat got fat, and so did the big dog.", "dog", "猫 🐈 Größe", " "]
CALLS = {
    "1/classifier": lambda model: model.classify(TEXTS),
    "1/sentence_encoder": lambda model: model.embed(TEXTS * 300, batch_size=1200),  # In pieces.
    "2/bert": lambda model: model.classify([(text, "red cat") for text in TEXTS]),
    "2/bert_tagger": lambda model: model.tag([*TEXTS, "big cat and the dog " * 40]),  # In windows.
    "3/question_answerer": lambda model: model.answer(["animal"] * 4, TEXTS),
    "3/masked_language_model": lambda model: model.fill(["red [MASK]", "[MASK] [MASK]", "cat"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_task_gives_keras_results(name, tmp_path):
    model = kx.load(GOLDEN / f"{name}.keras", compile=False)
    model.export(tmp_path / "any name", format="litert")
    assert_same(CALLS[name](kx.load(tmp_path / "any name")), CALLS[name](model))


@pytest.mark.slow
def test_the_command_writes_a_regressor_with_aligned_buffers(tmp_path):
    model = kx.Regressor(tokenizer(), **SMALL)
    model.save(tmp_path / "m.keras")
    assert command("export", "m.keras", "m.tflite", cwd=tmp_path).returncode == 0
    found = kx.load(tmp_path / "m.tflite").estimate(TEXTS)
    assert found == pytest.approx(model.estimate(TEXTS), abs=1e-4, nan_ok=True)
    assert np.isnan(found).tolist() == [not text.strip() for text in TEXTS]
    data = np.fromfile(tmp_path / "m.tflite", np.uint8)
    root = schema.Model.GetRootAs(data)
    buffers = [x for x in map(root.Buffers, range(root.BuffersLength())) if x.DataLength()]
    assert {(x.DataAsNumpy().ctypes.data - data.ctypes.data) % 16 for x in buffers} == {0}


@pytest.mark.slow
def test_any_model_and_an_operator_that_litert_lacks(tmp_path):
    model = keras.Sequential([keras.layers.Embedding(20, 8, mask_zero=True), kx.EncoderBlock(2, 8)])
    ids = np.array([[5, 6, 7, 8, 9], [3, 4, 0, 0, 0]])
    model(ids[:, :3])
    kx.export(model, path := tmp_path / "m.tflite")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(keras.ops.erfinv)])
    with pytest.raises(ExportError, match=r"LiteRT cannot convert these operators: tf\.Erfinv"):
        kx.export(model, path)
    assert kx.load(path).predict(ids).shape == (2, 5, 8)  # The earlier file is untouched.


def test_the_interpreter_alone_runs_it_and_refuses_an_unknown_id():
    run, ids = Interpreter(str(FILE)).get_signature_runner(), np.array([[5, 6, 7], [8, 0, 0]])
    logits = run(input_ids=ids, attention_mask=np.sign(ids))["logits"]
    assert_close(logits, kx.load(GOLDEN / "1/classifier.onnx").predict([[5, 6, 7], [8]]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(input_ids=ids * 1000, attention_mask=np.sign(ids))


def test_threads_and_a_pickle_share_it():
    model, texts = kx.load(FILE, threads=1), [["red cat " * n + "dog"] * n for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model.classify, texts * 5))
    assert_same(found, [*map(pickle.loads(pickle.dumps(model)).classify, texts * 5)])


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="cannot hold a search loop"):
        small_translator().export(tmp_path / "m.tflite")
    model = kx.Classifier(tokenizer(), 2, **SMALL)
    with pytest.raises(ValueError, match="apply to ONNX files only"):
        model.export(tmp_path / "m.tflite", quantize="int8")
    with pytest.raises(ValueError, match="`providers` applies to ONNX files only"):
        kx.load(FILE, providers=["CPUExecutionProvider"])
    (tmp_path / "cut.tflite").write_bytes(FILE.read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        kx.load(tmp_path / "cut.tflite")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    for attempt in (lambda: kx.load(FILE), lambda: model.export(tmp_path / "m.tflite")):
        with pytest.raises(ValueError, match="pip install ai-edge-litert"):
            attempt()
