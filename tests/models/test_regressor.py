"""A number for a text or a pair."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from support import SMALL, tokenizer, word_pairs

import keras_xformer as kx

TEXTS = word_pairs(256)[0]
COUNTS = np.array([len(text.split()) + 3 * ("cat" in text) for text in TEXTS], float)


def trained(values, epochs):
    model = kx.Regressor(tokenizer(), **SMALL)
    model.compile(learning_rate=0.01)
    model.fit(model.dataset(TEXTS, values, 32), epochs=epochs, verbose=0)
    return model


@pytest.fixture(scope="module")
def model():
    return trained(250_000 + 1000 * COUNTS, epochs=15)


def test_it_learns_values_far_from_zero_and_scores_them(model):
    values, found = 250_000 + 1000 * COUNTS, model.estimate(TEXTS)
    assert (found.shape, found.dtype) == ((256,), np.float32)
    rmse = np.sqrt(np.mean((found - values) ** 2))
    assert rmse < 0.4 * values.std()
    expected = {"spearman": spearmanr(found, values).statistic, "rmse": rmse}
    assert model.score([*TEXTS, " "], [*values, 0]) == pytest.approx(expected, rel=1e-3)
    logs = model.evaluate(model.dataset(TEXTS, values), verbose=0, return_dict=True)
    assert logs == pytest.approx({"rmse": rmse, "loss": (rmse / values.std()) ** 2}, rel=0.01)


def test_a_text_gets_its_value_in_any_batch(model):
    alone = [model.estimate([text])[0] for text in TEXTS[:3]]
    assert model.estimate(TEXTS)[:3] == pytest.approx(alone, rel=1e-6)
    assert model.estimate([]).shape == (0,)
    assert model.score(TEXTS[:1], alone[:1]) == {"rmse": pytest.approx(0, abs=0.1)}


def test_a_blank_text_has_no_value(model):
    texts = ["", "cat", "猫"]
    for values in (
        model.estimate(texts),
        model.predict(model.dataset(texts, [1, 2, 3]), verbose=0),
    ):
        assert np.isnan(values).ravel().tolist() == [True, False, True]
    assert model.rank("cat", texts[:2])[1] == (0, -np.inf, "")


@pytest.mark.slow
def test_the_scale_is_stored_and_a_later_fit_keeps_it(model, tmp_path):
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    loaded, fresh = kx.load(tmp_path / "m.keras"), kx.Regressor(tokenizer(), **SMALL)
    fresh.load_weights(tmp_path / "m.weights.h5")
    for twin in (loaded, fresh):
        assert twin.estimate(TEXTS[:4]) == pytest.approx(model.estimate(TEXTS[:4]), rel=1e-6)
    loaded.fit(loaded.dataset([("red", "cat"), ("", "dog")], [1, 2]), verbose=0)
    assert loaded.moments.numpy() == pytest.approx(model.moments.numpy())
    assert (model.pairs, loaded.pairs) == (False, True)


@pytest.mark.parametrize("value", [float("nan"), 1e30, "3", None, [1, 2]])
def test_a_value_that_is_no_number_is_named(model, value):
    with pytest.raises(kx.InputError, match="Value 2 must be a number") as caught:
        model.dataset(["red", "cat"], [1, value])
    assert caught.value.index == 1
