"""A regressor from a checkpoint, and its exports."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from checkpoints import TEXTS, checkpoint
from support import assert_close, export_and_load

import keras_xformer as kx

PAIRS = [("red cat", "big dog"), ("house", "and")]
HEAD = "ForSequenceClassification"


@pytest.mark.slow
def test_its_own_head_gives_the_values_of_transformers(tmp_path, capsys):
    folder, theirs, tokenizer = checkpoint("bert", HEAD, num_labels=1, problem_type="regression")
    model = kx.from_pretrained(folder)
    assert (type(model), capsys.readouterr().err) == (kx.Regressor, "")
    singles, pairs = (
        theirs(**tokenizer(*texts, padding=True, return_tensors="pt")).logits[:, 0].numpy()
        for texts in ([TEXTS], zip(*PAIRS, strict=True))
    )
    exports = [export_and_load(model, tmp_path / name) for name in ("m.onnx", "m")]
    for form in (model, *exports):
        assert_close(form.estimate([*TEXTS, *PAIRS]), np.append(singles, pairs), 1e-4)
    served = exports[1].engine.saved_model
    assert_close(served.serve(tf.constant(TEXTS))["values"], singles, 1e-4)
    sides = map(tf.constant, zip(*PAIRS, strict=True))
    assert_close(served.with_pairs(*sides)["values"], pairs, 1e-4)


def test_which_heads_it_takes():
    one_label = checkpoint("bert", HEAD, num_labels=1)[0]
    assert type(kx.from_pretrained(one_label)) is kx.Classifier
    assert not kx.Regressor.from_pretrained(one_label).has_new_head
    several = checkpoint("bert", HEAD, num_labels=3, problem_type="regression")[0]
    with pytest.raises(ValueError, match="problem_type 'regression', is not supported"):
        kx.from_pretrained(several)
    with pytest.raises(ValueError, match="`labels` are for"):
        kx.Regressor.from_pretrained(one_label, labels=["a", "b"])
    with pytest.raises(ValueError, match="`dropout` is for a network that the task makes itself"):
        kx.Regressor.from_pretrained(one_label, dropout=0.0)


@pytest.mark.slow
def test_a_new_head_learns_with_lora_and_exports_in_int8(tmp_path, capsys):
    without_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    folder = checkpoint("bert", intermediate_size=192, **without_dropout)[0]
    keras.utils.set_random_seed(0)  # Whatever making the checkpoint has drawn.
    model = kx.Regressor.from_pretrained(folder)
    assert "head/kernel" in capsys.readouterr().err
    model.enable_lora(2)
    model.compile(learning_rate=0.01)
    texts, values = ["red cat", "big dog", "house"], [-40.0, 10.0, 90.0]
    model.fit(model.dataset(texts * 8, values * 8, 4), epochs=25, verbose=0)
    model.export(tmp_path / "m.onnx", quantize="int8", sample=texts)
    assert "at worst" in (report := capsys.readouterr().err) and "large enough" not in report
    assert kx.load(tmp_path / "m.onnx").estimate(texts) == pytest.approx(values, abs=2)
