"""What a translator does about the letters, signs and lines that its checkpoint lacks."""

import numpy as np
import pytest
import torch
from checkpoints import checkpoint

import keras_xformer as kx
from keras_xformer.generation.options import SearchOptions
from keras_xformer.tasks.capitals import small_letters, with_capitals


@pytest.fixture(scope="module")
def t5():
    return kx.from_pretrained(checkpoint("t5")[0])


def test_an_unknown_token_shows(t5):
    tokenizer = t5.tokenizer
    ids = tokenizer.encode("cat Öl")
    assert (tokenizer.decode(ids), tokenizer.spell(ids)) == ("cat l", "cat �l")


def test_a_missing_capital_is_the_letter_that_transformers_expects(t5):
    _, reference, _ = checkpoint("t5")
    tokenizer, groups = t5.tokenizer, small_letters(t5.tokenizer)
    assert "ö" in groups and "g" not in groups
    groups = vars(t5)["_small_letters"] = {x: groups[x] for x in "öül"}  # So that some are likely.
    texts = ["red cat", "big dog and house", "small", "green cat and red dog", "dog", "and", "big"]
    written = ["Öl", "rot Öl", "und klein Öl", "Haus Öl", "Hund Öl", "rot und Öl", "groß Öl"]
    results, expected = [], []
    for source in tokenizer.encode_batch(texts):
        for target in (row[:-1] for row in tokenizer.encode_batch(written)):
            before = [tokenizer.start_id, *target[: target.index(tokenizer.unknown_id)]]
            logits = reference(torch.tensor([source]), decoder_input_ids=torch.tensor([before]))
            odds = logits.logits[0, -1].exp()
            mass = {letter: float(odds[ids].sum()) for letter, ids in groups.items()}
            best = max(mass, key=mass.get)
            letter = best.upper() if 2 * mass[best] > sum(mass.values()) else "�"
            results.append((tokenizer.spell(target), source, target))
            expected.append(results[-1][0].replace("�", letter))
    assert 0 < sum("�" in text for text in expected) < len(expected)
    assert with_capitals(t5, results, 0, batch_size=64) == expected


def test_a_summariser_reads_stand_ins_and_gets_back_those_that_it_writes(t5, monkeypatch):
    def search(sources, *_):
        return [[kx.Translation(" ".join(x.split()[-2:]), 0)] for x in sources]

    monkeypatch.setattr(t5, "_search_sources", search)
    assert t5.translate(["😀 red cat ≥ Łódź"]) == ["≥ Łódź"]


def test_fine_tuning_teaches_it_to_copy_them(t5):
    model = kx.Translator(t5.tokenizer, network=t5.network)
    model._encode = lambda texts, *_: [seen.append(x) or [5, 1] for x in texts]
    seen = []
    model.dataset(["cat ≥ dog"], ["Hund ≥ Katze"])
    assert seen == ["cat X1 dog", "Hund X1 Katze"]


@pytest.mark.parametrize(
    ("target", "message"),
    [("rot\nKatze", "Target 1 has a line break"), ("{rot}", "could never write them: '{', '}'")],
)
def test_targets_that_it_could_never_write_are_refused(t5, target, message):
    with pytest.raises(ValueError, match=message):
        t5.dataset(["red cat"], [target])


def test_a_checkpoints_lengths_follow_the_targets_and_a_forced_end_is_a_cut():
    folder, _, _ = checkpoint("bart", generation={"min_length": 5, "max_length": 8})
    model = kx.from_pretrained(folder)
    assert model.forces_end and model._manner("A cat. A dog.").by_sentence is False
    source, end = model.tokenizer.encode("cat"), model.tokenizer.end_id
    options = SearchOptions(max_new_tokens=3)
    assert [model._is_cut(source, [7] * n + [end], options) for n in (1, 2)] == [False, True]

    targets = ["rot", "rot\nKatze " * 4]
    model._learn_from(model.dataset(["red", "red cat"], targets), None)
    shortest, longest = np.sort([*map(len, model.tokenizer.encode_batch(targets))])
    options = model.default_options()
    assert options.min_new_tokens < shortest and options.max_new_tokens >= longest


@pytest.mark.parametrize("kind", ["marian", "m2m_100"])
def test_models_made_for_sentences_are_split_also_from_older_files(kind):
    model = kx.from_pretrained(checkpoint(kind)[0])
    assert model.by_sentence is True
    model.by_sentence = None
    assert model._manner(">>de<< A cat. A dog.")[:2] == (">>de<< ", True)
    assert model._manner("A cat. A dog.").by_sentence is True
