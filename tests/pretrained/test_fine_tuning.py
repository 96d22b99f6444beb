"""New heads, rates, frozen encoders and LoRA."""

import json

import numpy as np
import pytest
from checkpoints import checkpoint
from support import (
    SMALL,
    array,
    assert_close,
    command,
    entities,
    randomize,
    task_files,
    tokenizer,
    word_pairs,
)

import keras_xformer as kx

SOURCES, TARGETS = word_pairs(16)
LABELS = ["cat" if "cat" in text else "other" for text in SOURCES]


def values(weights):
    return [array(weight).copy() for weight in weights]


def moved(weights, before):
    return [float(np.abs(a - b).max()) for a, b in zip(values(weights), before, strict=True)]


def test_a_new_head_is_reported_and_learns_faster_than_the_rest(capsys):
    folder = checkpoint("roberta", "ForSequenceClassification", id2label={0: "a", 1: "b"})[0]
    model = kx.Classifier.from_pretrained(folder, labels=["cat", "other"])
    left_out, new = capsys.readouterr().err.splitlines()
    assert "classifier.out_proj.weight" in left_out
    assert new.endswith("head/kernel, head/bias.")

    biases = [model.head.bias, model.network.entry.norm.beta]
    before = values(biases)
    model.compile(run_eagerly=True)
    model.fit(model.dataset(SOURCES[:1], LABELS[:1]), verbose=0)
    assert moved(biases, before) == pytest.approx(
        [3e-3, 0.0384 / 24], rel=0.01
    )  # Adam's first step.


@pytest.mark.slow
def test_a_frozen_encoder_stays_frozen_after_loading(tmp_path):
    model = kx.Tagger.from_pretrained(checkpoint("bert")[0], labels=["ANIMAL", "PLACE"])
    model.freeze_encoder()
    model.compile()
    model.save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    before = values(model.weights)
    model.fit(model.dataset(SOURCES, map(entities, SOURCES)), verbose=0)
    changed = [
        w.path for w, x in zip(model.weights, moved(model.weights, before), strict=True) if x
    ]
    assert changed == ["head/kernel", "head/bias"]
    with pytest.raises(ValueError, match="before `compile`"):
        model.enable_lora()

    model.network.trainable = True
    model.compile()
    model.save(tmp_path / "m.keras")
    assert len(kx.load(tmp_path / "m.keras").trainable_weights) == len(model.weights)


@pytest.mark.slow
def test_lora_trains_over_bfloat16_weights():
    model = kx.from_pretrained(checkpoint("llama")[0], dtype="bfloat16")
    model.enable_lora(2)
    model.compile(learning_rate=0.01, run_eagerly=True)
    losses = model.fit(model.dataset(SOURCES[:1]), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_translators_frozen_encoder_leaves_the_decoder():
    model = kx.from_pretrained(checkpoint("t5")[0])
    model.freeze_encoder()
    assert {*map(id, model.trainable_weights)} == {*map(id, model.network.decoder.weights)}
    with pytest.raises(ValueError, match="no encoder"):
        kx.from_pretrained(checkpoint("gpt2")[0]).freeze_encoder()


@pytest.mark.slow
def test_lora_goes_on_after_loading_as_if_it_had_not_stopped(tmp_path):
    folder = checkpoint("t5", dropout_rate=0.0)[0]
    model, ids = kx.from_pretrained(folder), [np.array([[5, 6, 1]]), np.array([[0, 7]])]
    original, base = array(model(ids)), list(model.weights)
    before = values(base)
    model.enable_lora(2)
    assert_close(model(ids), original, 0)
    assert all("lora" in weight.name for weight in model.trainable_weights)

    def train(model):
        model.fit(model.dataset(SOURCES[:1], TARGETS[:1]), verbose=0)
        return array(model(ids))

    model.compile(learning_rate=0.01, run_eagerly=True)
    once = train(model)
    model.save(tmp_path / "m.keras")
    loaded = kx.load(tmp_path / "m.keras")
    assert_close(loaded(ids), once, 0)
    twice = train(model)
    assert np.abs(twice - once).max() > 0.01
    assert_close(train(loaded), twice, 1e-5)
    assert not any(moved(base, before))


@pytest.mark.slow
def test_the_command_fine_tunes_and_uses_a_folder(tmp_path):
    data, output = task_files(tmp_path, 200) / "classes.csv", tmp_path / "m.keras"
    options = ["--data", data, "--from", checkpoint("distilbert")[0], "--output", output]
    result = command("train", "classify", *options, "--epochs", 30)
    assert result.returncode == 0, result.stderr
    assert "Newly initialised" in result.stderr
    assert kx.load(output).score(SOURCES, LABELS)["accuracy"] == 1

    folder = checkpoint("t5")[0]
    options = ["--prefix", "red ", "--max-new-tokens", 4, "--json"]
    result = command("predict", folder, *options, stdin="cat\n")
    (expected,) = kx.from_pretrained(folder).translate(
        ["red cat"], max_new_tokens=4, return_scores=True
    )
    assert json.loads(result.stdout) == pytest.approx(expected._asdict(), abs=1e-4)


def test_adapters_count_in_a_model_that_had_run_before_it_got_them():
    model = kx.SentenceEncoder(tokenizer(), **SMALL)
    before = model.embed(["red cat"])
    model.enable_lora(2)
    randomize(model.network)  # Only the adapters are trainable.
    assert abs(model.embed(["red cat"]) - before).max() > 0.01
