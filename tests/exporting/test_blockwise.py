"""Weights of eight and four bits in blocks."""

import re

import keras
import numpy as np
import onnx_ir as ir
import pytest
from support import assert_close, normal, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.exporting import ExportError
from keras_xformer.exporting.quantize import blockwise
from keras_xformer.exporting.quantize.rounding import block_levels, compensated_levels


def restored(levels, scales, block):
    return levels * np.repeat(scales, block, axis=0)[: len(levels)]


def test_rounding_is_off_by_half_a_step_at_most():
    matrix = normal(100, 9) * np.arange(100, dtype="float32")[:, None]
    levels, scales = block_levels(matrix, 8, 64)
    assert (
        np.abs(restored(levels, scales, 64) - matrix) <= restored(levels * 0 + 0.5001, scales, 64)
    ).all()
    assert not restored(*block_levels(matrix * 0, 4, 32), 32).any()


def test_compensation_halves_the_error_on_inputs_that_it_has_not_seen():
    matrix, x = normal(100, 40), normal(2000, 12) @ normal(12, 100) + 0.3 * normal(2000, 100)
    levels, scales = compensated_levels(matrix, x[:1000], 4, 32)
    assert (levels.min(), levels.max()) == (-8, 7)
    forms = (restored(levels, scales, 32), restored(*block_levels(matrix, 4, 32), 32))
    compensated, plain = (np.linalg.norm(x[1000:] @ (form - matrix)) for form in forms)
    assert compensated < plain / 2


@pytest.fixture(scope="module")
def any_model():
    layers = [
        keras.layers.Embedding(64, 128),
        keras.layers.Dense(600, "relu"),
        keras.layers.Dense(100),
    ]
    return randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), 0.1)


@pytest.mark.parametrize(("kind", "share", "tolerance"), [("int8", 0.3, 0.02), ("int4", 0.2, 0.2)])
def test_any_keras_model(any_model, kind, share, tolerance, tmp_path, capsys):
    ids = np.arange(64).reshape(4, 16)
    kx.export(any_model, tmp_path / "m.onnx", quantize=kind, sample=ids)
    exact, found = any_model.predict(ids, verbose=0), kx.load(tmp_path / "m.onnx").predict(ids)
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert error < tolerance
    said = capsys.readouterr().err
    assert f"off by {error:.1%}" in said
    size = (tmp_path / "m.onnx").stat().st_size / (4 * any_model.count_params())
    assert size < share
    assert int(re.search(r"(\d+)% of the size", said)[1]) == pytest.approx(100 * size, abs=1)
    assert {node.domain for node in ir.load(tmp_path / "m.onnx").graph.all_nodes()} == {""}


class LoudChannels(keras.Model):
    """Like GPT-2, it has a few large channels that say little. Matmuls get them three ways."""

    def __init__(self):
        super().__init__()
        self.table = keras.layers.ReversibleEmbedding(96, 128)
        self.norms = [keras.layers.LayerNormalization(), kx.RMSNorm(), kx.RMSNorm()]
        self.dense = [keras.layers.Dense(128), keras.layers.Dense(128)]

    def call(self, ids):
        x = self.table(ids)
        own, shared, last = (norm(x) for norm in self.norms)
        return {
            "own": self.dense[0](own),
            "shared": self.dense[1](shared) + shared[..., :1],
            "tied": self.table(last, reverse=True),
        }


def test_a_loud_channel_does_not_cost_the_others_their_precision(tmp_path, monkeypatch):
    model, ids = LoudChannels(), np.arange(96, dtype="int32").reshape(6, 16)
    model(ids)
    randomize(model, 0.1)
    loudness = np.where(np.arange(128) % 64 == 5, 200, 1).astype("float32")
    for norm in model.norms:
        norm.gamma.assign(loudness)
    for layer in model.dense:
        layer.kernel.assign(layer.kernel / loudness[:, None])
    table = model.table.embeddings
    table.assign(table / np.sqrt(loudness))
    exact = model.predict(ids[3:], verbose=0)

    def errors():
        kx.export(model, tmp_path / "m.onnx", quantize="int8", sample=ids[:3])
        found = kx.load(tmp_path / "m.onnx").predict(ids[3:])
        return np.array([np.std(found[name] - x) / np.std(x) for name, x in exact.items()])

    smoothed = errors()
    monkeypatch.setattr(blockwise, "spread_for", lambda *_: None)
    assert smoothed.max() < 0.02
    assert (smoothed < errors() / 2).all()


def test_a_broken_result_is_refused(any_model, tmp_path, monkeypatch):
    def flipped(*arguments):
        levels, scales = block_levels(*arguments)
        return levels[::-1], scales

    monkeypatch.setattr(blockwise, "block_levels", flipped)
    with pytest.raises(ExportError, match="In int8 the model is broken"):
        kx.export(any_model, tmp_path / "m.onnx", quantize="int8")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="need an `opset` of 21"):
        kx.export(any_model, tmp_path / "m.onnx", quantize="int4", opset=20)


@pytest.mark.slow
def test_the_report_says_when_nothing_was_quantised(tmp_path, capsys):
    for width in (63, 64):
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(width)])
        kx.export(model, tmp_path / "m.onnx", quantize="int8")
        assert ("no matmul or lookup" in capsys.readouterr().err) == (width == 63)


@pytest.mark.slow
def test_a_language_model_reports_its_perplexity(tmp_path, capsys):
    model, texts = kx.LanguageModel(tokenizer(), num_layers=2, width=64), word_pairs(20)[0]
    stages = []
    model.export(tmp_path / "m.onnx", quantize="int4", sample=texts, progress=stages.append)
    told = re.search(r"perplexity of the texts goes from (\S+) to (\S+)", capsys.readouterr().err)
    exported = kx.load(tmp_path / "m.onnx")
    measured = [x.score(texts)["perplexity"] for x in (model, exported)]
    assert [*map(float, told.groups())] == pytest.approx(measured, rel=1e-3)
    assert measured[1] == pytest.approx(measured[0], rel=0.05)
    assert "Rounding matrix 9 of 9" in stages
    ids = tokenizer().encode_batch(texts[:3])
    together, alone = (exported.generate_ids(x, max_new_tokens=4)[1] for x in (ids, ids[:1]))
    assert_close(together[:1], alone, 1e-2)
