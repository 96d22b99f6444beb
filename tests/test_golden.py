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


def golden(name):
    model = kx.load(TESTS / "golden/1" / name)
    if name.endswith(".keras"):
        assert model.optimizer.iterations.numpy() in (156, 192)
    return model


@pytest.mark.parametrize("suffix", [".keras", ".onnx"])
def test_the_other_tasks_of_version_1(suffix):
    found = golden(f"tagger{suffix}").tag(["red cat"])
    assert found == [[(4, 7, "cat", "ANIMAL", pytest.approx(0.998223, abs=1e-4))]]
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 1}
    assert golden(f"language_model{suffix}").generate(["the cat"], **options) == [" fat got got"]
    vector = golden(f"sentence_encoder{suffix}").embed(["red cat"])[0]
    assert vector[:3] == pytest.approx([-0.235514, 0.333246, -0.237433], abs=1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ""])
def test_a_classifier_of_version_1(suffix):
    found = golden(f"classifier{suffix}").classify(["red cat"])
    assert found == [("cat", pytest.approx(0.944776, abs=1e-4))]


@pytest.mark.parametrize("suffix", [".keras", ".onnx"])
def test_checkpoints_of_version_2(suffix):
    """They are small random ones. The assistant was taught its answer with LoRA."""
    t5, llama, bert = (kx.load(TESTS / f"golden/2/{x}{suffix}") for x in ("t5", "llama", "bert"))
    found = t5.translate(["cat"], max_new_tokens=5, return_scores=True)
    assert found == [("anKuy rot", pytest.approx(-2.120206, abs=1e-4))]
    assert "".join(llama.chat("red cat", stream=True)) == "rot Katze"
    assert bert.classify([("red cat", "dog")]) == [("LABEL_0", pytest.approx(0.587690, abs=1e-4))]
    if suffix == ".keras":
        assert (llama.lora_rank, llama.optimizer.iterations.numpy()) == (2, 80)
        bart = kx.load(TESTS / "golden/2/bart.keras")
        ((_, score),) = bart.translate(["cat"], max_new_tokens=5, return_scores=True)
        assert score == pytest.approx(-1.989895, abs=1e-4)
