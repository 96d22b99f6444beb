"""The guide's REST requests against a SavedModel's signatures. No server takes part."""

import json
import re

import pytest
import tensorflow as tf
from support import ROOT, randomize, small_translator

GUIDE = (ROOT / "docs/runtimes.md").read_text(encoding="utf-8")
TEXT, OPTIONS, IDS = map(json.loads, re.findall(r"-d '(.*?)'", GUIDE, re.DOTALL))


def answer(saved, request):
    """Call the signature that a request names, with exactly its inputs."""
    signature = saved.signatures[request.get("signature_name", "serving_default")]
    specs = signature.structured_input_signature[1]
    assert request["inputs"].keys() == specs.keys()
    feeds = {name: tf.constant(x, specs[name].dtype) for name, x in request["inputs"].items()}
    assert all(spec.is_compatible_with(feeds[name]) for name, spec in specs.items())
    return {name: value.numpy().tolist() for name, value in signature(**feeds).items()}


@pytest.mark.slow
def test_the_requests(tmp_path):
    model = randomize(small_translator(max_length=30))
    model.export(tmp_path / "1", format="tf_saved_model")
    saved = tf.saved_model.load(tmp_path / "1")
    expected = [text.encode() for text in model.translate(TEXT["inputs"]["text"])]
    assert answer(saved, TEXT) == {"text": expected}
    expected = [text.encode() for text in model.translate(OPTIONS["inputs"]["text"], num_beams=4)]
    outputs = answer(saved, OPTIONS)
    assert (outputs.keys(), outputs["text"]) == ({"text", "scores"}, expected)

    # Without a tokenizer, the default signature is `from_ids` with the options at their defaults.
    options = {name: value for name, value in OPTIONS["inputs"].items() if name != "text"}
    request = {"signature_name": "from_ids", "inputs": IDS["inputs"] | options}
    assert answer(saved, request).keys() == {"sequences", "scores"}
