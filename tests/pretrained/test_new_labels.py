"""More, fewer or reordered labels on a trained head, against transformers' logits."""

import json

import numpy as np
import pytest
import torch
from checkpoints import TEXTS, checkpoint, pipeline_entities
from marks import slow_except
from support import SMALL, assert_close, command, entities, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.tasks.label_columns import places_by_name

HEAD = "ForSequenceClassification"
KNOWN = {0: "a", 1: "b", 2: "C"}
MANY = word_pairs(40)[0]
IDS = np.array([[2, 9, 5, 7, 3]])


def logits(model, texts=MANY):
    return model._logits(texts, 64, None)


def given_labels(model):
    rows = model.classify(MANY)
    return [{x.label for x in row} if model.multi_label else row.label for row in rows]


def test_names_match_in_another_case_unless_that_is_ambiguous():
    assert places_by_name(["b", "A", "c"], ["a", "b"]) == [1, 0, None]
    assert places_by_name(["a", "A"], ["a"]) == [0, None]
    assert places_by_name(["ab", "Ab"], ["AB"]) == [None, None]
    assert places_by_name(["ab"], ["AB", "Ab"]) == [None]


@pytest.mark.parametrize("kind", slow_except(["bert"], ["bert", "roberta", "modernbert", "bart"]))
def test_a_checkpoints_labels(kind, capsys):
    folder, theirs, their_tokenizer = checkpoint(kind, HEAD, id2label=KNOWN)
    expected = theirs(**their_tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.numpy()
    model = kx.Classifier.from_pretrained(folder, labels=iter(["c", "new", "a"]), max_length=40)
    assert (list(model.labels), model.max_length) == (["c", "new", "a"], 40)
    assert_close(logits(model, TEXTS)[:, [2, 0]], expected[:, [0, 2]], 1e-4)
    assert_close(logits(model, TEXTS)[:, 1], expected[:, [0, 2]].mean(1) - 1, 1e-4)
    assert capsys.readouterr().err.splitlines() == [
        "New labels, yet to be trained: new. The others keep their weights.",
        "Labels left out: b.",
    ]


@pytest.mark.parametrize("multi_label", [False, True])
def test_one_of_our_own_models(multi_label, tmp_path):
    options = {"multi_label": multi_label, "pooling": "max", "hidden_activation": "tanh"}
    source = kx.Classifier(tokenizer(), ["a", "b", "c"], max_length=99, **options, **SMALL)
    source.enable_lora(2)
    randomize(source)
    if not multi_label:  # A new logit near 0 would win everywhere.
        source.head.bias.assign_sub(np.full(3, 20, "float32"))
    source.save(tmp_path / "m.keras")
    for given in (source, tmp_path / "m.keras"):
        model = kx.Classifier.from_pretrained(given, labels=["x", "c", "a", "b", "y"])
        assert (model.multi_label, model.max_length) == (multi_label, 99)
        assert_close(logits(model)[:, [2, 3, 1]], logits(source), 1e-4)
        assert given_labels(model) == given_labels(source)
    assert len(model.trainable_weights) == len(model.weights)


def test_when_the_head_is_new(capsys):
    source = kx.Classifier(tokenizer(), ["a", "b"], **SMALL)
    kx.Classifier.from_pretrained(source, labels=["x", "y"])
    assert "without its head" in capsys.readouterr().err
    kx.Classifier.from_pretrained(source, labels=["a", "b"], pooling="max")
    assert "has another `pooling`" in capsys.readouterr().err
    reranker = kx.Classifier(tokenizer(), 1, **SMALL)
    assert not kx.Classifier.from_pretrained(reranker, labels=["relevant", "not"]).multi_label
    assert_close(logits(kx.Classifier.from_pretrained(reranker, labels=1)), logits(reranker))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_what_we_saved_from_a_checkpoint(kind, tmp_path):
    """BERT's head is among sentence-transformers' modules. MPNet's blocks share a weight."""
    source = kx.Classifier.from_pretrained(checkpoint(kind)[0], labels=["a", "b"])
    source.enable_lora(2)
    source.save(tmp_path / "m.keras")
    source.save_pretrained(tmp_path / "whole")
    source.save_adapter(tmp_path / "adapter")
    for name in ("m.keras", "whole", "adapter"):
        model = kx.Classifier.from_pretrained(tmp_path / name, labels=["b", "c", "a"])
        assert_close(logits(model, TEXTS)[:, [2, 0]], logits(source, TEXTS))
        model.save_pretrained(tmp_path / "again")
        assert list(kx.from_pretrained(tmp_path / "again").labels) == ["b", "c", "a"]


def test_a_tagger_finds_a_checkpoints_entities_as_before():
    tags = dict(enumerate(["B-LOC", "I-LOC", "O", "I-PER", "B-PER"]))
    folder, theirs, their_tokenizer = checkpoint("bert", "ForTokenClassification", id2label=tags)
    model = kx.Tagger.from_pretrained(folder, labels=["PER", "DRUG", "LOC"])
    assert list(model.labels) == "O B-PER I-PER B-DRUG I-DRUG B-LOC I-LOC".split()
    expected = pipeline_entities(theirs, their_tokenizer, TEXTS)
    assert any(expected)
    found = [[(x.start, x.end, x.label) for x in row] for row in model.tag(TEXTS)]
    assert found == [[x[:3] for x in row] for row in expected]


@pytest.mark.slow
def test_tags_of_another_scheme_stay():
    tags = dict(enumerate(["O", "S-PER", "B-PER", "E-PER", "I-LOC"]))
    folder, theirs, _ = checkpoint("bert", "ForTokenClassification", id2label=tags)
    model = kx.Tagger.from_pretrained(folder, labels=["per"])
    assert list(model.labels) == ["O", "B-per", "I-per", "S-per", "E-per"]
    expected = theirs(torch.tensor(IDS)).logits.numpy()[:, :, :4]
    assert_close(np.take(model.predict_on_batch(IDS), [0, 3, 1, 4], 2), expected, 1e-4)
    model.dataset(["red cat"], [[(0, 7, "per")]])


def test_one_of_our_own_taggers():
    affixes = {"suffixes": {"s": 1}}
    source = kx.Tagger(tokenizer(), ["ANIMAL", "PLACE"], affixes=affixes, **SMALL)
    model = kx.Tagger.from_pretrained(source, labels=["COLOUR", "PLACE", "ANIMAL"])
    assert (model.affixes, model.exact_tags) == (affixes, False)
    assert_close(np.take(model.predict_on_batch(IDS), [0, 5, 6, 3, 4], 2), source(IDS))
    assert "COLOUR" not in {x.label for row in model.tag(MANY) for x in row}


@pytest.mark.slow
def test_a_new_label_is_learned_beside_the_old_ones(tmp_path):
    def write(name, words):
        rows = [f"{a} {b},{b}" for a in ("red", "big", "small") for b in words]
        (tmp_path / name).write_text("\n".join(["text,label", *rows * 40]))

    def train(*options):
        result = command("train", "classify", *options, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return kx.load(tmp_path / options[-1])

    write("old.csv", ["cat", "dog", "green house"])
    write("new.csv", ["house", "dog", "cat"])
    train(*"--data old.csv --num-layers 2 --width 16 --epochs 10 --output old.keras".split())
    options = "--data new.csv --from old.keras --num-layers 1 --learning-rate".split()
    untrained = train(*options, 1e-9, "--epochs", 1, "--output", "same.keras")
    assert list(untrained.labels) == ["cat", "dog", "green house", "house"]
    assert len(untrained.network.encoder.blocks) == 1
    assert [x.label for x in untrained.classify(["red cat", "big dog"])] == ["cat", "dog"]
    model = train(*options, 0.01, "--epochs", 10, "--output", "new.keras")
    assert [x.label for x in model.classify(["red cat", "big house"])] == ["cat", "house"]


@pytest.mark.slow
def test_the_command_adds_a_kind_of_entity(tmp_path):
    rows = [json.dumps({"text": text, "entities": entities(text)}) for text in MANY]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    tags = dict(enumerate(["O", "B-ANIMAL", "I-ANIMAL"]))
    folder, theirs, _ = checkpoint("bert", "ForTokenClassification", id2label=tags)
    source = kx.from_pretrained(folder)
    source.freeze_encoder()
    source.save(tmp_path / "source.keras")
    for start in (folder, "source.keras"):
        line = f"train tag --data a.jsonl --from {start} --epochs 1 --learning-rate 1e-9"
        result = command(*line.split(), "--output", "m.keras", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        model = kx.load(tmp_path / "m.keras")
        assert (model.kinds, model.encoder_frozen) == (["ANIMAL", "PLACE"], start != folder)
        expected = theirs(torch.tensor(IDS)).logits.numpy()
        assert_close(model.predict_on_batch(IDS)[:, :, :3], expected, 1e-4)
