"""The encoder families, against transformers."""

import json

import numpy as np
import pytest
import torch
from checkpoints import TEXTS, checkpoint, edited_copy, pipeline_entities
from marks import slow_except
from support import array, assert_close

import keras_xformer as kx

KINDS = ("bert", "distilbert", "roberta", "xlm-roberta")
TAGS = ("I-LOC", "O", "B-PER", "I-PER")  # In no usual order, and with no B-LOC.


def labelled(names):
    return {"id2label": dict(enumerate(names))}


def reloaded_and_exported(model, folder):
    model.save(folder / "m.keras")
    model.export(folder / "m.onnx")
    return kx.load(folder / "m.keras"), kx.load(folder / "m.onnx")


@pytest.mark.parametrize("kind", slow_except(["bert"], KINDS))
def test_classifiers(kind, tmp_path, capsys):
    folder, theirs, tokenizer = checkpoint(kind, "ForSequenceClassification", **labelled("abc"))
    model = kx.from_pretrained(folder)
    assert capsys.readouterr().err == ""
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = theirs(**inputs).logits
    assert_close(model(inputs.input_ids.numpy()), expected.numpy(), 1e-4)
    assert_close(model(np.array([model.tokenizer.encode(TEXTS[1])])), expected[1:2].numpy(), 1e-4)

    pairs = [("red cat", "big dog"), ("house", "and")]
    inputs = tokenizer(*zip(*pairs, strict=True), padding=True, return_tensors="pt")
    if kind == "distilbert":
        del inputs["token_type_ids"]
    best = torch.cat([expected, theirs(**inputs).logits]).softmax(1).max(1)
    for form in reloaded_and_exported(model, tmp_path):
        labels, scores = zip(*form.classify([*TEXTS, *pairs]), strict=True)
        assert labels == tuple("abc"[i] for i in best.indices)
        assert_close(np.array(scores), best.values.numpy(), 1e-4)


def test_one_label_is_a_sigmoid():
    folder, theirs, tokenizer = checkpoint("bert", "ForSequenceClassification", **labelled(["fit"]))
    expected = theirs(**tokenizer("red cat", return_tensors="pt")).logits.sigmoid().item()
    ((found,),) = kx.from_pretrained(folder).classify(["red cat"], top_k=1)
    assert found == ("fit", pytest.approx(expected, abs=1e-5))


@pytest.mark.slow
def test_a_tagger_finds_the_entities_of_the_pipeline(tmp_path):
    import tensorflow as tf

    folder, theirs, tokenizer = checkpoint("bert", "ForTokenClassification", **labelled(TAGS))
    model = kx.from_pretrained(folder)
    texts = [*TEXTS, "Katze 猫 and\tcats-dogs", "rot grün groß und klein"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    real = inputs.attention_mask.numpy() > 0
    logits = array(model(inputs.input_ids.numpy()))
    assert_close(logits[real], theirs(**inputs).logits.numpy()[real], 1e-4)

    expected = pipeline_entities(theirs, tokenizer, texts)
    assert {entity[2] for row in expected for entity in row} == {"PER", "LOC"}
    model.export(tmp_path / "saved")
    saved = kx.load(tmp_path / "saved")
    for form in (*reloaded_and_exported(model, tmp_path), saved):
        for found, wanted in zip(form.tag(texts), expected, strict=True):
            assert [(x.start, x.end, x.label) for x in found] == [x[:3] for x in wanted]
            assert [x.score for x in found] == pytest.approx([x[3] for x in wanted], abs=1e-4)
    spans = saved.engine.saved_model.serve(tf.constant(texts))["spans"].numpy().tolist()
    assert [[(a, b) for a, b in row if b] for row in spans] == [
        [x[:2] for x in row] for row in expected
    ]


def test_each_window_of_a_long_text_has_the_checkpoints_frame():
    folder, theirs, tokenizer = checkpoint("bert", "ForTokenClassification", **labelled(TAGS))
    model = kx.from_pretrained(folder, max_length=8)
    opening, closing = tokenizer.cls_token_id, tokenizer.sep_token_id
    ids = [opening, *range(10, 28), closing]
    window = torch.tensor([[opening, *ids[5:11], closing]])  # The second, which starts at 4.
    assert_close(model(np.array([ids]))[0, 6:10], theirs(window).logits[0, 2:6].numpy(), 1e-4)


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_words_leave_out_spaces_and_punctuation(kind):
    tokenizer = kx.from_pretrained(checkpoint(kind)[0]).tokenizer
    text = "  red\n\ncats,  big 🐈 dog."
    (words,) = tokenizer.split_words([text])
    assert [text[a:b] for a, b in words.spans] == ["red", "cats", ",", "big", "🐈", "dog", "."]
    assert words.ids == tokenizer.encode(text)


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoder_without_a_task_gives_mean_unit_vectors(kind, capsys):
    folder, theirs, tokenizer = checkpoint(kind, "ForMaskedLM")
    model = kx.from_pretrained(folder)
    assert "Left out" in capsys.readouterr().err
    ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    vectors = theirs.base_model(ids).last_hidden_state
    assert_close(model.network(ids.numpy()), vectors.numpy(), 1e-4)
    assert_close(model(ids.numpy()), torch.nn.functional.normalize(vectors.mean(1)).numpy(), 1e-4)


def with_modules(folder, destination, pooling, *kinds):
    edited_copy(folder, destination, "sentence_bert_config.json", max_seq_length=30)
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]
    (destination / "modules.json").write_text(json.dumps(modules))
    (destination / "1_Pooling").mkdir()
    (destination / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return destination


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "more", "expect"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [], lambda x: x[0]),
        ({"pooling_mode": "max"}, ["Normalize"], lambda x: x.max(0) / np.linalg.norm(x.max(0))),
    ],
)
def test_sentence_transformers_settings(tmp_path, pooling, more, expect):
    folder, theirs, tokenizer = checkpoint("xlm-roberta")
    model = kx.from_pretrained(with_modules(folder, tmp_path / "st", pooling, *more))
    assert model.max_length == 30
    states = [theirs(**tokenizer(text, return_tensors="pt"))[0][0].numpy() for text in TEXTS]
    model.export(tmp_path / "saved")  # It checks raw strings against `embed`.
    saved = kx.load(tmp_path / "saved")
    assert saved.manifest["takes_text"]
    assert_close(saved.embed(TEXTS), np.array([*map(expect, states)]), 1e-4)


@pytest.mark.parametrize(
    ("pooling", "more", "named"),
    [
        ({"pooling_mode_lasttoken": True}, [], "lasttoken"),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            [],
            "cls_token and max",
        ),
        ({"pooling_mode": "mean"}, ["Dense"], "Dense"),
    ],
)
def test_other_modules_are_named(tmp_path, pooling, more, named):
    with pytest.raises(ValueError, match=named):
        kx.from_pretrained(with_modules(checkpoint("bert")[0], tmp_path, pooling, *more))


@pytest.mark.slow
def test_byte_level_gives_a_saved_model_of_ids_and_says_so(tmp_path, capsys):
    model = kx.from_pretrained(checkpoint("roberta")[0])
    model.export(tmp_path / "saved")
    assert "takes token ids" in capsys.readouterr().err
    saved = kx.load(tmp_path / "saved")
    inputs = saved.engine.saved_model.signatures["serving_default"].structured_input_signature[1]
    assert set(inputs) == {"input_ids", "attention_mask"}
    assert_close(saved.embed(TEXTS), model.embed(TEXTS))
