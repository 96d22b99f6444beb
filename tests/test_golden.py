"""Files written at each format version still open and give their answers."""

import pytest
from support import TESTS

import keras_xformer as kx


@pytest.mark.parametrize("name", ["translator.keras", "translator.onnx"])
def test_a_translator_of_version_1(name):
    model = kx.load(TESTS / "golden/1" / name)
    assert model.translate(["red cat", "big dog and house"], return_scores=True) == [
        ("rot Katze", pytest.approx(-0.105113, abs=1e-4)),
        ("groß Hund und Haus", pytest.approx(-0.107382, abs=1e-4)),
    ]
