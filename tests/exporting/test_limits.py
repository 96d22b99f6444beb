"""Raw requests: the limits inside both exports, work in pieces, and options that are left out."""

import json
import pickle
import shutil
import textwrap

import numpy as np
import pytest
import tensorflow as tf
from support import (
    SMALL,
    TESTS,
    assert_close,
    export_and_load,
    randomize,
    run,
    tokenizer,
    word_pairs,
)
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import keras_xformer as kx
from keras_xformer.backend import pieces
from keras_xformer.data.batching import pad

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """A language model's folder, with an ONNX file that searches, and its SavedModel opened."""
    model = randomize(kx.LanguageModel(tokenizer(), **SMALL, search_options={"max_new_tokens": 5}))
    folder = tmp_path_factory.mktemp("writer")
    model.export(folder / "m.onnx", portable=True)
    return folder, export_and_load(model, folder / "m").engine.saved_model


@pytest.fixture(scope="module")
def folder(writer):
    return writer[0]


@pytest.fixture(scope="module")
def saved(writer):
    return writer[1]


CAPPED = """
    import json, resource, sys
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
    import numpy as np, keras_xformer as kx

    for name in ("m.onnx", "m"):
        model = kx.load(f"{sys.argv[1]}/{name}")
        for shape, options, message in json.loads(sys.argv[2]):
            ids = np.full(shape, options.pop("id", 5))
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            try:
                model._feed(model._feeds(ids, model.default_options()) | feeds | options)
            except Exception as error:
                assert message in str(error), (name, error)
            else:
                sys.exit(f"{name} took {shape} and {options}.")
"""


def test_a_request_past_a_limit_is_refused_within_4_gb(folder):
    requests = [
        ((1, 3), {"num_beams": 10**6}, "num_beams must be from 1 to 1024"),
        ((1, 3), {"num_beams": 2**32 + 1}, "num_beams must be"),
        ((1, 3), {"num_return_sequences": 10**6, "do_sample": 1}, "num_return_sequences must be"),
        ((1, 3), {"max_new_tokens": 10**8}, "max_new_tokens must be"),
        ((1, 3), {"min_new_tokens": 10**8}, "min_new_tokens must be"),
        ((1, 3), {"no_repeat_ngram_size": 5 * 10**6}, "no_repeat_ngram_size must be"),
        ((1, 3), {"temperature": float("nan")}, "temperature must be"),
        ((1, 3), {"num_beams": 1024, "max_new_tokens": 10**6}, "A search may hold 16777216 tokens"),
        (
            (1, 3),
            {"num_beams": 16, "max_new_tokens": 10**6, "no_repeat_ngram_size": 100},
            "A search may hold 16777216 tokens",
        ),
        ((17, 3), {"num_beams": 1024}, "A search may hold 16384 sequences"),
        ((1, 100_001), {}, "longer than the 100000 tokens"),
        ((1, 3), {"id": -1}, "outside the vocabulary"),
    ]
    result = run("-c", textwrap.dedent(CAPPED), folder, json.dumps(requests))
    assert result.returncode == 0, result.stderr[-2000:]


def test_an_encoder_takes_its_rows_in_pieces_and_padding_of_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "TOKENS_AT_ONCE", 40)
    model = randomize(kx.Classifier(tokenizer(), 3, max_length=16, **SMALL))
    ids = pad(tokenizer().encode_batch(word_pairs(9)[0]), 20_000)
    for name in ("m.onnx", "m"):
        feed = export_and_load(model, tmp_path / name)._feed
        found = feed({"input_ids": ids, "attention_mask": ids > 0})["logits"]
        assert_close(found, model(ids[:, :16]), 1e-4)
        with pytest.raises(Exception, match="longer than the 16 tokens"):
            feed({"input_ids": ids, "attention_mask": ids >= 0})


def test_options_by_name(saved):
    def named(**options):
        names, values = (
            tf.constant([*options], "string"),
            tf.constant([*options.values()], "float64"),
        )
        call = saved.signatures["with_named_options"]
        return call(text=tf.constant(["red"]), option_names=names, option_values=values)

    for options in (
        {},
        {"num_beams": 3, "length_penalty": 0.5},
        {"do_sample": 1, "seed": 2**31 - 1},
    ):
        found, expected = named(**options), saved.with_options(["red"], **options)
        np.testing.assert_equal(*({k: x.numpy() for k, x in y.items()} for y in (found, expected)))
    for options, message in (({"beams": 2}, "out of num_beams"), ({"num_beams": 1.5}, "whole")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            named(**options)
    by_ids = saved.from_ids_with_named_options([[5]], [[1]], ["max_new_tokens"], [1.0])
    assert by_ids["sequences"].shape == (1, 1)


def test_a_request_for_format_2_still_fits_and_a_server_finds_every_default(folder, saved):
    old = kx.load(TESTS / "golden/2/translator").engine.saved_model
    for name in ("with_options", "from_ids"):
        specs = (x.signatures[name].structured_input_signature for x in (saved, old))
        assert next(specs) == next(specs)
    (graph,) = SavedModel.FromString((folder / "m/saved_model.pb").read_bytes()).meta_graphs
    for name in ("with_options", "with_named_options"):
        assert {*graph.signature_def[name].inputs} - {*graph.signature_def[name].defaults} == {
            "text"
        }
    assert tf.make_ndarray(graph.signature_def["with_options"].defaults["max_new_tokens"]) == 5


def test_many_texts_sample_in_pieces_as_they_do_at_once(folder, saved):
    options = {"do_sample": 1, "seed": 3, "num_return_sequences": 100}
    found = saved.with_options(["red cat"] * 5, **options)["text"].numpy()
    expected = kx.load(folder / "m.onnx").generate(["red cat"] * 5, **options)
    assert [x.decode() for x in found] == [x for row in expected for x in row]


@pytest.mark.parametrize("name", ["classifier.onnx", "classifier"])
def test_an_export_is_pickled_with_its_files(name, tmp_path):
    shutil.copytree(TESTS / "golden/1", tmp_path / "files")
    model = kx.load(tmp_path / "files" / name)
    data = pickle.dumps(model)
    shutil.rmtree(tmp_path / "files")
    copy = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert copy.classify(["red cat"]) == model.classify(["red cat"])
    with pytest.raises(ValueError, match="has changed since it was loaded"):
        pickle.dumps(model)
