"""A translator's ONNX file and SavedModel, used as a stranger would use them."""

import json
import re
import shutil

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from marks import rehearsal, slow
from networks import PlainNetwork
from rest_api import RestApi
from support import (
    ROOT,
    assert_close,
    export_and_load,
    randomize,
    run,
    run_code,
    shared,
    small_translator,
    word_pairs,
)
from support import tokenizer as small_tokenizer

import keras_xformer as kx
from keras_xformer.exporting import ExportError, onnx_saving
from keras_xformer.exporting.direct.layers import Layers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = [*word_pairs(6, seed=1)[0], "", "cat " * 40, " gru\u0308n\t猫 🐈 </s>"]
FORMS = ["m.onnx", "m"]
OPTIONS = [
    {},
    {"num_beams": 1},
    {"num_beams": 5, "num_return_sequences": 2, "length_penalty": 0.6, "length_penalty_offset": 5},
    {"min_new_tokens": 6, "max_new_tokens": 8},
    {"temperature": 3, "top_k": 20, "top_p": 0.95, "seed": 1, "num_return_sequences": 2},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 9},
]


def write_translator(made):
    keras.utils.set_random_seed(0)
    made.mkdir()
    sources, targets = word_pairs(1024)
    (made / "text").write_text("\n".join(sources + targets), encoding="utf-8")
    tokenizer = kx.Tokenizer.train(files=[made / "text"], vocabulary_size=600)
    model = kx.Translator(
        tokenizer, num_layers=1, width=32, intermediate_dim=48, search_options={"num_beams": 2}
    )
    model.compile(learning_rate=0.01)
    model.fit(model.dataset(sources, targets, 32), epochs=6, verbose=0)
    model.save(made / "m.keras")
    model = kx.load(made / "m.keras")
    model.export(made / "m.onnx", format="onnx")
    (made / "text").unlink()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The ONNX file of a saved and loaded model, moved away from all that it was made from."""
    made = shared("translator", write_translator)
    return shutil.copytree(made, tmp_path_factory.mktemp("translator") / "moved é")


@pytest.fixture(scope="module")
def model(folder):
    return kx.load(folder / "m.keras")


@pytest.fixture(scope="module")
def saved_model(folder, model):
    model.export(folder / "made", format="tf_saved_model")
    return kx.load((folder / "made").rename(folder / "m"))


@pytest.mark.parametrize("form", ["m.onnx", slow("m")])
def test_exports_translate_as_the_model_does(request, folder, model, form):
    exported = request.getfixturevalue("saved_model") if form == "m" else kx.load(folder / form)
    for options in OPTIONS:
        if "num_return_sequences" in options:  # The last text has two sentences.
            options = options | {"by_sentence": False}
        assert exported.translate(TEXTS, **options) == model.translate(TEXTS, **options)
    assert exported.translate(TEXTS, batch_size=1) == model.translate(TEXTS)
    assert exported.translate(["", " "]) == ["", ""]

    ids = [[300, 301, 2], [302, 2, 0]]
    sequences, scores = model.translate_ids(ids)
    for given in (ids, np.array(ids, "int32"), np.pad(np.array(ids, "int64"), ((0, 0), (0, 9)))):
        assert exported.translate_ids(given)[0].tolist() == sequences.tolist()
        assert_close(exported.translate_ids(given)[1], scores)


def test_the_onnx_interface(folder, model):
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    proto = onnx.load(folder / "m.onnx")
    assert [opset.domain for opset in proto.opset_import] == [""]
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    assert [(i.name, i.type, i.shape) for i in session.get_inputs()] == [
        ("input_ids", "tensor(int64)", ["batch", "length"]),
        ("attention_mask", "tensor(int64)", ["batch", "length"]),
    ]
    assert [o.name for o in session.get_outputs()] == ["sequences", "scores"]
    assert {i.name for i in session.get_overridable_initializers()} == {
        *model.default_options()._fields
    } - {"shortlist", "target_language_id", "speculate", "timestamps"}  # It has no use for these.

    feeds = {
        "input_ids": np.array([[300, 2, 301, 301]]),
        "attention_mask": np.array([[1, 1, 0, 0]]),
    }
    assert session.run(None, feeds)[0].tolist() == model.translate_ids([[300, 2]])[0].tolist()
    for bad in (-1, len(model.tokenizer), 2**32 + 5):
        with pytest.raises(Exception, match="outside the vocabulary"):
            session.run(None, {**feeds, "input_ids": np.array([[bad, 2, 0, 0]])})


def test_each_weight_is_stored_once_and_read_from_outside_the_loop(folder, model):
    weights = model.network.weights
    graph = onnx.load(folder / "m.onnx").graph
    stored = [t for t in graph.initializer if t.data_type == t.FLOAT and np.prod(t.dims) >= 32 * 32]
    matrices = [w for w in weights if len(w.shape) == 2]
    assert sum(np.prod(t.dims) for t in stored) == sum(np.prod(w.shape) for w in matrices)
    assert len(stored) == len(matrices) - 4  # Each stack's queries, keys and values are one.
    (loop,) = [node for node in graph.node if node.op_type == "Loop"]
    assert not {t.name for t in stored} & set(loop.input)


def test_the_onnx_file_needs_only_onnxruntime_and_tokenizers(folder, model):
    code = """
        import runpy, sys
        for name in ("keras", "keras_xformer", "tensorflow", "onnx", "sentencepiece"):
            sys.modules[name] = None
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    lines = run_code(code, ROOT / "export/onnx_client.py", folder / "m.onnx", *TEXTS).splitlines()
    sequences, _ = model.translate_ids(model.tokenizer.encode_batch(TEXTS))
    assert lines == [*map(model.tokenizer.decode, sequences)]
    assert lines[:-1] == model.translate(TEXTS[:-1])  # The last has what the vocabulary lacks.


def test_our_loader_runs_the_onnx_file_without_keras(folder, model):
    code = """
        import sys, keras_xformer as kx
        print(kx.load(sys.argv[1], threads=1).translate(["red cat"])[0])
        assert not {"keras", "tensorflow"} & set(sys.modules)
    """
    assert run_code(code, folder / "m.onnx").splitlines() == model.translate(["red cat"])


@pytest.mark.slow
def test_the_saved_model_takes_raw_strings_without_us(saved_model, folder, model):
    result = run(ROOT / "export/saved_model_client.py", folder / "m", *TEXTS)
    assert result.stdout.splitlines() == model.translate(TEXTS), result.stderr


@pytest.mark.slow
def test_the_saved_model_interface(saved_model, folder, model):
    saved = saved_model.engine.saved_model
    named = {"with_named_options", "from_ids_with_named_options"}
    assert set(saved.signatures) == {"serving_default", "with_options", "from_ids", *named}
    variables = tf.train.list_variables(str(folder / "m/variables/variables"))
    assert sum(np.prod(shape) for _, shape in variables if shape) == model.network.count_params()
    default = saved.signatures["serving_default"]
    assert [*default.structured_input_signature[1]] == [*default.structured_outputs] == ["text"]

    def texts(outputs):
        return [text.decode() for text in outputs["text"].numpy()]

    assert texts(saved.serve(tf.constant(TEXTS))) == model.translate(TEXTS)
    assert texts(saved.serve(text=TEXTS)) == model.translate(TEXTS)
    assert texts(saved.serve(tf.constant([], tf.string))) == []
    expected = model.translate(TEXTS, max_new_tokens=2)
    assert texts(saved.with_options(TEXTS, max_new_tokens=2)) == expected
    with pytest.raises(tf.errors.InvalidArgumentError, match="the 1024 tokens"):
        saved.serve(["cat " * 2000])


@pytest.mark.slow
def test_the_guides_rest_requests_get_their_answers(saved_model, folder, model):
    plain, with_options, _ = guides_requests()
    server, texts = RestApi(folder / "m"), json.loads(plain)["inputs"]["text"]
    assert server.predict(plain) == {"outputs": model.translate(texts)}

    request = json.loads(with_options)
    inputs = request["inputs"]
    given = dict(zip(inputs["option_names"], inputs["option_values"], strict=True))
    for options in (given, {}, {"do_sample": 1, "seed": 2**31 - 1, "min_p": 0.1}):
        inputs |= {"option_names": [*options], "option_values": [*options.values()]}
        outputs = server.predict(json.dumps(request))["outputs"]
        (expected,) = model.translate(inputs["text"], return_scores=True, **options)
        assert outputs["text"] == [expected.text]
        assert_close(outputs["scores"], [expected.score], 1e-4)

    with pytest.raises(ValueError, match="Missing named input"):  # As the guide warns.
        server.predict(json.dumps({"signature_name": "with_options", "inputs": {"text": texts}}))


def guides_requests():
    guide = (ROOT / "docs/runtimes.md").read_text(encoding="utf-8")
    return re.findall(r"-d '(.*?)'", guide, re.DOTALL)


@pytest.mark.slow
def test_plain_tensorflow_loads_a_saved_model_without_the_tokenizer(tmp_path, model):
    model.export(tmp_path / "made", include_tokenizer=False)
    moved = (tmp_path / "made").rename(tmp_path / "moved é")
    code = """
        import sys
        sys.modules["tensorflow_text"] = sys.modules["keras_xformer"] = None
        import tensorflow as tf
        ids = tf.constant([[300, 301, 2]], tf.int64)
        serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
        print(serve(input_ids=ids, attention_mask=tf.ones_like(ids))["sequences"].numpy().tolist())
    """
    expected = model.translate_ids([[300, 301, 2]])[0].tolist()
    assert json.loads(run_code(code, moved)) == expected

    by_ids = guides_requests()[2]
    outputs = RestApi(moved).predict(by_ids)["outputs"]
    rows = [[x for x in row if x] for row in json.loads(by_ids)["inputs"]["input_ids"]]
    sequences, scores = model.translate_ids(rows)
    assert outputs["sequences"] == sequences.tolist()
    assert_close(outputs["scores"], scores, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_plain_network_exports(tmp_path, form):
    network = PlainNetwork(len(small_tokenizer()))
    model = randomize(kx.Translator(small_tokenizer(), network=network))
    exported = export_and_load(model, tmp_path / form)
    for beams in (1, 3):
        expected = model.translate(TEXTS[:7], num_beams=beams)
        assert exported.translate(TEXTS[:7], num_beams=beams) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [("mixed_bfloat16", "m.onnx"), rehearsal("bfloat16", "m"), rehearsal("float16", "m.onnx")],
)
def test_half_precision_exports_in_float32(tmp_path, name, form):
    half, full = randomize(small_translator(dtype=name)), small_translator()
    full.set_weights([weight.astype("float32") for weight in half.get_weights()])
    exported = export_and_load(half, tmp_path / form)
    assert half.network.encoder.blocks[0].dtype_policy.name == name
    results = (m.translate_ids([[5, 6, 2]], max_new_tokens=4) for m in (exported, full))
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected)


@pytest.mark.slow
def test_large_weights_go_to_external_data(tmp_path, model, monkeypatch):
    monkeypatch.setattr(onnx_saving, "MAX_EMBEDDED_BYTES", 1000)
    model.export(tmp_path / "a/m.onnx")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert sorted(path.name for path in moved.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert (moved / "m.onnx.data").stat().st_size > 3 * model.network.count_params()
    assert kx.load(moved / "m.onnx").translate(TEXTS) == model.translate(TEXTS)


@pytest.mark.slow
def test_a_wrong_conversion_is_caught_and_replaces_nothing(tmp_path, folder, model, monkeypatch):
    monkeypatch.setattr(Layers, "activate", lambda layers, _, x: layers.g.Tanh(x))
    shutil.copy(folder / "m.onnx", tmp_path)
    with pytest.raises(ExportError, match="disagrees"):
        model.export(tmp_path / "m.onnx")
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [(folder / "m.onnx").read_bytes()]


@pytest.mark.slow
def test_another_backend_exports_through_tensorflow(tmp_path):
    code = """
        import keras_xformer as kx
        from networks import PlainNetwork
        from support import randomize, tokenizer
        model = randomize(kx.Translator(tokenizer(), network=PlainNetwork(len(tokenizer()))))
        model.export("m.onnx", format="onnx")
        assert kx.load("m.onnx").translate(["red cat"]) == model.translate(["red cat"]) != [""]
    """
    run_code(code, cwd=tmp_path, KERAS_BACKEND="jax")
