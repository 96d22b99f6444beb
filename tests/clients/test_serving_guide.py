"""The guide's REST requests against a SavedModel's signatures. No server takes part."""

import json
import re

import pytest
import tensorflow as tf
from support import ROOT, randomize, small_translator
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

GUIDE = (ROOT / "docs/runtimes.md").read_text(encoding="utf-8")
TEXT, OPTIONS, IDS = map(json.loads, re.findall(r"-d '(.*?)'", GUIDE, re.DOTALL))


def answer(saved, request):
    """Call the signature that a request names. As a server does, fill in its stored defaults."""
    key = request.get("signature_name", "serving_default")
    (graph,) = SavedModel.FromString((saved / "saved_model.pb").read_bytes()).meta_graphs
    defaults = {name: tf.make_ndarray(x) for name, x in graph.signature_def[key].defaults.items()}
    request, loaded = {"inputs": defaults | request["inputs"]}, tf.saved_model.load(saved)
    signature = loaded.signatures[key]
    specs = signature.structured_input_signature[1]
    assert request["inputs"].keys() == specs.keys()
    feeds = {name: tf.constant(x, specs[name].dtype) for name, x in request["inputs"].items()}
    assert all(spec.is_compatible_with(feeds[name]) for name, spec in specs.items())
    return {name: value.numpy().tolist() for name, value in signature(**feeds).items()}


@pytest.mark.slow
def test_the_requests(tmp_path):
    model = randomize(small_translator(max_length=30))
    model.export(tmp_path / "1", format="tf_saved_model")
    saved = tmp_path / "1"
    expected = [text.encode() for text in model.translate(TEXT["inputs"]["text"])]
    assert answer(saved, TEXT) == {"text": expected}
    expected = [text.encode() for text in model.translate(OPTIONS["inputs"]["text"], num_beams=4)]
    outputs = answer(saved, OPTIONS)
    assert (outputs.keys(), outputs["text"]) == ({"text", "scores"}, expected)

    # Without a tokenizer, the default signature is `from_ids` with the options at their defaults.
    request = {"signature_name": "from_ids", "inputs": IDS["inputs"]}
    assert answer(saved, request).keys() == {"sequences", "scores"}
