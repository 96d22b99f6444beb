"""The encoder families, against transformers."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checkpoints import TEXTS, checkpoint, edited_copy, pipeline_entities
from marks import slow_except
from support import array, assert_close, export_and_load

import keras_xformer as kx

KINDS = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")
TAGS = ("I-LOC", "O", "B-PER", "I-PER")  # In no usual order, and with no B-LOC.


def labelled(names):
    return {"id2label": dict(enumerate(names))}


def reloaded_and_exported(model, folder):
    model.save(folder / "m.keras")
    model.export(folder / "m.onnx")
    return kx.load(folder / "m.keras"), kx.load(folder / "m.onnx")


@pytest.mark.parametrize("kind", slow_except(["bert"], [*KINDS, "bart"]))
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
    saved = export_and_load(model, tmp_path / "saved")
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


@pytest.mark.parametrize("kind", slow_except(["bert"], KINDS))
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
    saved = export_and_load(model, tmp_path / "saved")  # It checks raw strings against `embed`.
    assert saved.manifest["takes_text"]
    assert_close(saved.embed(TEXTS), np.array([*map(expect, states)]), 1e-4)


@pytest.mark.parametrize(
    ("pooling", "more", "named"),
    [
        ({"pooling_mode_weightedmean_tokens": True}, [], "weightedmean"),
        ({"pooling_mode": "mean", "include_prompt": False}, [], "include_prompt"),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            [],
            "cls_token and max",
        ),
        ({"pooling_mode": "mean"}, ["Dense"], "Dense"),
        ({"pooling_mode": "mean"}, ["LSTM"], "LSTM"),
    ],
)
def test_other_modules_are_named(tmp_path, pooling, more, named):
    with pytest.raises(ValueError, match=named):
        kx.from_pretrained(with_modules(checkpoint("bert")[0], tmp_path, pooling, *more))


@pytest.mark.slow
def test_byte_level_gives_a_saved_model_of_ids_and_says_so(tmp_path, capsys):
    model = kx.from_pretrained(checkpoint("roberta")[0])
    saved = export_and_load(model, tmp_path / "saved")
    assert "takes token ids" in capsys.readouterr().err
    inputs = saved.engine.saved_model.signatures["serving_default"].structured_input_signature[1]
    assert set(inputs) == {"input_ids", "attention_mask"}
    assert_close(saved.embed(TEXTS), model.embed(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_tokens_far_apart(kind):
    """Past ModernBERT's sliding window, and past the last of MPNet's buckets."""
    folder, theirs, tokenizer = checkpoint(kind, "ForTokenClassification", **labelled(TAGS))
    inputs = tokenizer([" ".join(TEXTS * 7), TEXTS[0]], padding=True, return_tensors="pt")
    ids, real = inputs.input_ids[:, :150], inputs.attention_mask[:, :150]
    assert ids.shape[1] > 130
    expected = theirs(ids, attention_mask=real).logits[real > 0]
    assert_close(array(kx.from_pretrained(folder)(ids.numpy()))[real > 0], expected.numpy(), 1e-4)


@pytest.mark.parametrize("kind", slow_except(["bert"], [x for x in KINDS if x != "xlm-roberta"]))
def test_masks_get_the_tokens_of_transformers(kind, capsys):
    folder, theirs, tokenizer = checkpoint(kind, "ForMaskedLM")
    model = kx.MaskedLanguageModel.from_pretrained(folder)
    assert (capsys.readouterr().err, model.mask_rate) == ("", 0.15)
    texts = ["The [MASK] cat, and the [MASK]!", f"big {tokenizer.mask_token}"]
    for text, masks in zip(texts, model.fill(texts, top_k=3), strict=True):
        ids = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt").input_ids
        logits = theirs(ids).logits
        assert_close(model(ids.numpy()), logits.numpy(), 1e-4)
        best = logits[ids == tokenizer.mask_token_id].softmax(1).topk(3)
        assert_close(np.array(masks)[:, :, 1].astype(float), best.values.numpy(), 1e-4)
        spelled = [tokenizer.decode(i).strip().removeprefix("##") for i in best.indices[:, 0]]
        assert [mask[0].text for mask in masks] == spelled


def best_answer(theirs, tokenizer, question, context, length):
    """By trying every span in transformers' windows. Also whether no answer is likelier."""
    engine = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    engine.no_padding()
    whole = engine.encode(question, context)
    own = [i for i, side in enumerate(whole.sequence_ids) if side == 1]
    room = length - (len(whole) - len(own))
    spans, empty = [], []
    for first in range(0, len(own), room - room // 2):
        kept = [i for i in range(len(whole)) if i not in own or i in own[first : first + room]]
        inputs = {"input_ids": whole.ids}
        if theirs.config.model_type == "bert":
            inputs["token_type_ids"] = whole.type_ids
        outputs = theirs(**{name: torch.tensor([x])[:, kept] for name, x in inputs.items()})
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        empty.append(starts[0] + ends[0])
        inside = [(k, *whole.offsets[i]) for k, i in enumerate(kept) if i in own]
        inside = [(k, a, b) for k, a, b in inside if context[a:b].strip()]
        spans += [
            (starts[k] + ends[m], a, b)
            for k, a, _ in inside
            for m, _, b in inside
            if 0 <= m - k < 30
        ]
        if first + room >= len(own):
            break
    total, start, end = max(spans)
    return context[start:end].strip(), min(empty) > total


@pytest.mark.parametrize("kind", slow_except(["bert"], ["bert", "roberta", "modernbert"]))
def test_answers_are_the_best_spans_of_transformers(kind):
    folder, theirs, tokenizer = checkpoint(kind, "ForQuestionAnswering")
    model = kx.from_pretrained(folder, max_length=32)
    contexts = [*TEXTS, " ".join(TEXTS * 4), "rot grün groß und klein " * 9]
    pairs = [(question, context) for question in ("cat?", "big dog") for context in contexts]
    expected = [best_answer(theirs, tokenizer, *pair, 32) for pair in pairs]
    answers = model.answer(*zip(*pairs, strict=True))
    assert [x.text for x in answers] == [text for text, _ in expected]
    assert [context[x.start : x.end] for (_, context), x in zip(pairs, answers, strict=True)] == [
        x.text for x in answers
    ]
    assert [not x.text for x in model.answer(pairs, no_answer=True)] == [x for _, x in expected]


@pytest.mark.parametrize("kind", slow_except(["bert"], ["bert", "bart"]))
def test_zero_shot_equals_the_pipeline(kind):
    names = ["contradiction", "neutral", "entailment"]
    numbers = {"label2id": {name: i for i, name in enumerate(names)}}
    folder, theirs, tokenizer = checkpoint(
        kind, "ForSequenceClassification", **labelled(names), **numbers
    )
    model, candidates = kx.from_pretrained(folder), ["red", "big dog", "house"]
    pipeline = transformers.pipeline("zero-shot-classification", theirs, tokenizer=tokenizer)
    for independent in (False, True):
        options = {"candidates": candidates, "template": "The {}.", "independent": independent}
        expected = pipeline(
            TEXTS, candidates, hypothesis_template="The {}.", multi_label=independent
        )
        for found, wanted in zip(model.classify(TEXTS, top_k=3, **options), expected, strict=True):
            assert [x.label for x in found] == wanted["labels"]
            assert [x.score for x in found] == pytest.approx(wanted["scores"], abs=1e-4)
    (wanted,) = pipeline(["cat"], candidates)
    assert model.classify(["cat"], candidates=candidates)[0].label == wanted["labels"][0]
    with pytest.raises(kx.InputError, match=r"^Text 2 has"):
        model.classify(["cat", "dog " * 99], candidates=candidates)
    other = kx.from_pretrained(
        checkpoint("bert", "ForSequenceClassification", **labelled("abc"))[0]
    )
    with pytest.raises(ValueError, match="trained on entailment"):
        other.classify(["cat"], candidates=candidates)
