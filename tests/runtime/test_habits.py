"""What users try with a saved or exported model, because it works so elsewhere."""

import json

import numpy as np
import pytest
from support import SMALL, TESTS, assert_close, command, tokenizer

import keras_xformer as kx

GOLDEN = TESTS / "golden"


@pytest.mark.parametrize("name", ["m.mlmodel", "m.H5", "m.gguf"])
def test_a_name_of_another_format_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="not a format that can be exported"):
        kx.export(kx.Classifier(tokenizer(), 2, **SMALL), tmp_path / name)
    result = command("export", GOLDEN / "1/classifier.keras", tmp_path / name)
    assert "not a format that can be exported" in result.stderr
    assert not list(tmp_path.iterdir())


def test_predict_searches_with_the_defaults_in_both_exports():
    onnx, saved = (kx.load(GOLDEN / f"2/translator{suffix}") for suffix in (".onnx", ""))
    ids = [onnx.tokenizer.encode("red cat")]
    for model in (onnx, saved):
        assert model.tokenizer.decode(model.predict(ids)["sequences"][0]) == "rot Katze"
        with pytest.raises(ValueError, match="call `translate`"):
            model.predict(["red cat"])


def test_temperature_0_is_greedy():
    model = kx.load(GOLDEN / "2/t5.onnx")
    found = {
        beams: model.translate(["cat"], max_new_tokens=5, num_beams=beams, return_scores=True)
        for beams in (1, 4)
    }
    assert found[1] != found[4]
    options = {"max_new_tokens": 5, "return_scores": True, "temperature": 0}
    assert model.translate(["cat"], num_beams=4, **options) == found[4]
    for defaults in ({"num_beams": 4}, {"temperature": 2.0}):
        model.set_search_options(**defaults)
        assert model.translate(["cat"], **options) == found[1]
        assert model.translate(["cat"], do_sample=True, top_p=0.9, **options) == found[1]


def test_temperature_0_is_greedy_as_a_raw_input():
    model = kx.load(GOLDEN / "3/language_model.onnx")
    ids = np.array([model.tokenizer.encode("the cat")])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "max_new_tokens": np.array(20)}

    def search(**options):
        return model._feed(inputs | options)["sequences"].tolist()

    assert search(do_sample=1, temperature=0) == search() != search(do_sample=1, temperature=9)


def test_a_larger_max_length_is_advised_only_where_it_is_possible():
    text = "red cat " * 200
    for model, is_possible in (
        (kx.Classifier(tokenizer(), 2, max_length=8, **SMALL), True),
        (kx.load(GOLDEN / "2/bert.keras"), False),
        (kx.load(GOLDEN / "2/bert.onnx"), False),
    ):
        with pytest.raises(kx.InputError, match="Split it") as caught:
            model.classify([text])
        assert ("larger `max_length`" in str(caught.value)) == is_possible


def test_the_command_line_gives_several_sequences():
    path, options = GOLDEN / "2/translator.onnx", ("--num-return-sequences", 2)
    (beams,) = kx.load(path).translate(["red cat"], num_return_sequences=2, return_scores=True)
    lines = command("predict", path, *options, stdin="red cat").stdout.splitlines()
    assert lines == ["\t".join(beam.text for beam in beams)]
    written = json.loads(command("predict", path, *options, "--json", stdin="red cat").stdout)
    assert written == {"sequences": [beam._asdict() for beam in beams]}


@pytest.mark.slow
def test_a_model_that_keras_quantized_exports(tmp_path):
    model, texts = kx.load(GOLDEN / "3/int8_classifier.keras"), ["red cat", "big dog"]
    model.export(tmp_path / "m.onnx")
    assert_close(kx.load(tmp_path / "m.onnx").probabilities(texts), model.probabilities(texts))
