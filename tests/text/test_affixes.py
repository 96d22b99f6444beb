"""Entities that begin or end inside a written word."""

import random
from collections import Counter

import pytest
import tensorflow as tf
from support import SMALL, TESTS, tokenizer

import keras_xformer as kx
from keras_xformer.exporting.traced.graph_text.affixes import trimmed_spans
from keras_xformer.inputs.affixes import SIDES, cut_of, learn_affixes, trimmed


def suffix_rules(*examples, earlier=None):
    """From words with a bar where the entity ends. Those without one are in no entity."""
    seen = Counter((x.replace("|", ""), len(x.partition("|")[2])) for x in examples if "|" in x)
    words = {x.replace("|", "") for x in examples}
    return learn_affixes({"prefixes": Counter(), "suffixes": seen}, earlier or {}, words)


def test_rules_carry_over_to_new_names_and_keep_their_exceptions():
    cut = ("Oslo|ssa", "Lima|ssa", "Lima|n", "Oslo|n")
    rules = suffix_rules(*cut, "Odessa|", "Oslo|", "Lima|", "kädessä", "edessa")
    cuts = {"Turkussa": 3, "Turkun": 1, "Turku": 0, "Odessa": 0, "ssa": 0, "n": 0}
    assert {word: cut_of(word, "suffixes", rules) for word in cuts} == cuts
    assert suffix_rules("Oslo|", "Lima|") == {}
    later = suffix_rules("Bonn|", "inn", earlier=rules)
    assert [cut_of(word, "suffixes", later) for word in ("Bonn", "Oslossa")] == [0, 3]


def test_one_word_teaches_no_rule():
    assert suffix_rules("Smith|s", "Smith|s", "Oslo|", "months") == {}
    assert suffix_rules("MRN4481923|x", "mrn4481923|x") == {}
    assert suffix_rules("Oslo|x", "Lima|x", "MRN4481923x|") == {"suffixes": {"x": 1}}


def test_held_out_texts_teach_no_rule_and_the_weights_carry_the_rest(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr("keras.Model.fit", lambda _, **arguments: given.update(arguments))
    texts = [f"{word}{letter}" for letter in "abcde" for word in ("red", "big")]
    model, other = (kx.Tagger(tokenizer(), ["X"], **SMALL) for _ in range(2))
    model.fit(texts, [[(0, 3, "X")]] * 10, validation_split=0.3)
    both_kept = given["x"].is_kept().reshape(5, 2).all(axis=1)
    assert [x in model.affixes["suffixes"] for x in "abcde"] == [*both_kept] != [True] * 5
    model.save_weights(tmp_path / "m.weights.h5")
    other.load_weights(tmp_path / "m.weights.h5")
    assert other.stored_settings()["affixes"] == model.stored_settings()["affixes"] != {}


def random_cuts(chance):
    words = {"".join(chance.choices("aб\U0001f408", k=chance.randint(1, 6))) for _ in range(40)}
    return Counter((word, chance.randrange(len(word))) for word in sorted(words))


@pytest.mark.parametrize("seed", range(5))
def test_each_affix_is_shared_and_the_graph_agrees(seed):
    chance = random.Random(seed)
    seen = {side: random_cuts(chance) for side in SIDES}
    vocabulary = {word for side in SIDES for word, _ in seen[side]}
    rules = learn_affixes(seen, {}, vocabulary)
    for side, has in zip(SIDES, (str.startswith, str.endswith), strict=True):
        for affix in rules[side]:
            assert sum(has(word, affix) for word in vocabulary - {affix}) >= 2
    rules["suffixes"][" aб"] = 1  # Format 3 has rules for whole words.

    words = [word for word, _ in random_cuts(chance)]
    texts = [f"б {a} {b}" for a, b in zip(words, words[::-1], strict=True)]
    first = [(2, 2 + len(word)) for word in words]
    last = [chance.choice([a, (a[1] + 1, len(x))]) for x, a in zip(texts, first, strict=True)]
    expected = [[*trimmed(*row, rules)] for row in zip(texts, first, last, strict=True)]
    tensors = (tf.constant(x, "int64") for x in (range(len(texts)), first, last))
    assert trimmed_spans(tf.constant(texts), *tensors, rules).numpy().tolist() == expected


def test_what_cannot_be_learned_is_counted(capsys, monkeypatch):
    monkeypatch.setattr("keras.Model.fit", lambda *_, **__: None)
    entities = [[(0, 3, "X")], [(0, 3, "X")], [(0, 4, "X")], [(0, 3, "X"), (3, 6, "X")]]
    model = kx.Tagger(tokenizer(), ["X"], **SMALL)
    model.fit(["reddog"] * 4 + ["bigdog"], [*entities, [(0, 3, "X")]])
    shared, unusual = capsys.readouterr().err.splitlines()
    assert model.affixes == {"suffixes": {"dog": 3}}
    assert "share a word" in shared and shared.endswith(": 1, as in 'reddog'.")
    assert "no shared prefix or suffix" in unusual and unusual.endswith(": 1, as in 'reddog'.")


@pytest.mark.slow
def test_a_tagger_learns_the_spans_given_in_every_form(tmp_path):
    texts, entities, _ = kx.read_entities(TESTS / "data/files/inside-word.jsonl")
    model = kx.Tagger(kx.Tokenizer.train(texts, lowercase=True), ["LOC"], **SMALL)
    model.compile(learning_rate=0.01)
    model.fit(texts, entities, epochs=40, verbose=0)
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "m.onnx")
    model.export(tmp_path / "m")
    for name in ("m.keras", "m.onnx", "m"):
        loaded = kx.load(tmp_path / name)
        assert [[(x.start, x.end, x.label) for x in row] for row in loaded.tag(texts)] == entities
    serve = loaded.engine.saved_model.serve
    assert serve(texts)["spans"].numpy().tolist() == [[[a, b]] for ((a, b, _),) in entities]
    assert serve(["", "만났다."])["spans"].shape[:2] == (2, 0)
