"""Masks, pretraining, and starting another task from its encoder."""

import numpy as np
import pytest
from networks import PlainEncoder
from support import SMALL, array, assert_close, randomize, small_translator, tokenizer

import keras_xformer as kx


@pytest.fixture(scope="module")
def model():
    return randomize(kx.MaskedLanguageModel(tokenizer(), max_length=32, **SMALL))


@pytest.mark.parametrize("style", [{}, {"keep_spaces": True}, {"lowercase": True}])
@pytest.mark.parametrize("size", [60, 600])
def test_a_mask_stands_for_one_token_wherever_it_is(style, size):
    own = kx.Tokenizer.train(["the cat, the dog. the cats"] * 9, size, **style)
    cat, mask = own.encode("the cat")[-2], own.mask_id
    expected = [mask if i == cat else i for i in own.encode("the cat, the cat dog cat")]
    assert own.encode_masked(["the [MASK], the [MASK] dog [MASK]"]) == [expected]


@pytest.mark.every_backend
def test_each_mask_gets_the_softmax_of_its_own_position(model, capsys):
    texts = ["[MASK] cat and [MASK]", "red [MASK]", "dog", ""]
    found = model.fill(texts, top_k=3)
    assert ([*map(len, found)], capsys.readouterr().err.count("has no [MASK]")) == ([2, 1, 0, 0], 1)
    ids = np.array(model.tokenizer.encode_masked(texts[:1]))
    for logits, fillings in zip(array(model(ids))[ids == 1], found[0], strict=True):
        best = np.argsort(-logits)[:3]
        assert [x.score for x in fillings] == pytest.approx(
            np.exp(logits[best]) / np.exp(logits).sum(), abs=1e-5
        )
        assert fillings[0].text == (
            model.tokenizer.decode(best[:1]) or model.tokenizer.piece(best[0])
        )


def test_masks_are_fresh_in_each_epoch_and_follow_from_the_seed(model):
    text = "red cat and big dog and small green house and"
    ids = np.array(model.tokenizer.encode(text))
    dataset = model.dataset([text] * 2000, 2000, seed=1)
    (shown, positions), true, weights = first = dataset[0]
    assert (weights.sum(1) == 3).all()
    assert (true == ids[positions]).all()
    assert positions[weights > 0].max() == len(ids) - 2  # Never the end token.
    seen = np.take_along_axis(shown, positions, 1)[weights > 0]
    assert (shown != ids).sum() == (seen != true[weights > 0]).sum()
    assert np.mean(seen == 1) == pytest.approx(0.8, abs=0.02)
    assert np.mean(seen == true[weights > 0]) == pytest.approx(0.1, abs=0.02)
    dataset.on_epoch_end()
    assert (dataset[0][0][0] != shown).any(1).mean() > 0.9
    dataset.seek(0)
    assert (dataset[0][0][0] == first[0][0]).all()


def test_a_long_text_is_cut_into_pieces_and_loses_nothing(model):
    dataset = model.dataset(["cat " * 100, " "])
    assert (dataset.num_examples, dataset.num_dropped) == (4, 1)
    assert (dataset[0][0][0] != 0).sum() == 100 + 4


@pytest.mark.slow
@pytest.mark.parametrize("is_own", [False, True])
def test_it_learns_what_belongs_together(is_own):
    texts = ["red cat", "big dog", "green house"] * 64
    options = {"network": PlainEncoder(len(tokenizer()))} if is_own else SMALL
    model = kx.MaskedLanguageModel(tokenizer(), **options)
    model.compile(learning_rate=0.01)
    history = model.fit(texts, epochs=20, validation_data=texts[:39], verbose=0).history
    assert history["val_perplexity"][-1] < 1.5
    assert [x[0][0].text for x in model.fill(["red [MASK]", "[MASK] dog"])] == ["cat", "big"]
    assert model.score(texts)["accuracy"] == 1


def test_other_tasks_start_from_a_copy_of_the_encoder(tmp_path):
    source = kx.MaskedLanguageModel(tokenizer(), **SMALL)
    source.enable_lora(2)
    randomize(source).save(tmp_path / "m.keras")
    ids = np.array([tokenizer().encode("red cat")])
    classifier = kx.Classifier.from_pretrained(tmp_path / "m.keras", labels=["a", "b"])
    assert (source.network.dropout, classifier.network.dropout) == (0, 0.2)
    classifier.freeze_encoder()
    tagger = kx.Tagger.from_pretrained(classifier, labels=["A"])
    assert_close(tagger.network(ids), source.network(ids))
    assert tagger.network.embedding is not classifier.network.embedding
    assert len(tagger.trainable_weights) == len(tagger.weights)
    assert (tagger.fine_tuning_rate, tagger.has_new_head) == (0.001, True)
    with pytest.raises(ValueError, match="needs `labels`"):
        kx.Tagger.from_pretrained(source)
    with pytest.raises(ValueError, match="has no encoder"):
        kx.Regressor.from_pretrained(kx.LanguageModel(tokenizer(), **SMALL))

    translator = small_translator()
    kx.SentenceEncoder.from_pretrained(translator).save(tmp_path / "e.keras")
    expected = translator.network._encode(ids, False)[0]
    assert_close(kx.load(tmp_path / "e.keras").network(ids), expected)
