"""For each task, Keras, ONNX and the SavedModel agree, the last also on raw strings."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from marks import slow_except
from networks import PlainDecoder, PlainEncoder
from support import SMALL, assert_same, export_and_load, randomize, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = [
    "The cat got fat, and Mrs. O'Neil's dog didn't.",
    "",
    "Zwo\u0308lf Boxkämpfer\tjagen\u00a0Viktor",
    "👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f",
    "猫が好きです。 ΟΔΟΣ İı Москва مصر हिन्दी",
    " \n",
]
WINDOWED = {"max_length": 16, "prompts": {"query": "red dog "}, "default_prompt": "query"}
SHORT = ["red cat", "", "猫 gru\u0308n 🐈"]


def vocabulary(**style):
    return kx.Tokenizer.train(word_pairs(100)[0], 600, **style)


def own(kind, network, *arguments):
    tokenizer = vocabulary()
    return kind(tokenizer, *arguments, network=network(len(tokenizer)))


CASES = {
    "tag": lambda: kx.Tagger(vocabulary(lowercase=True), ["A", "B"], max_length=16, **SMALL),
    "classify": lambda: kx.Classifier(vocabulary(lowercase=True), list("xyz"), **SMALL),
    "multi": lambda: kx.Classifier(vocabulary(), list("uvwxyz"), multi_label=True, **SMALL),
    "generate": lambda: kx.LanguageModel(vocabulary(keep_spaces=True), max_length=16, **SMALL),
    "embed": lambda: kx.SentenceEncoder(vocabulary(), pooling="max", **SMALL, **WINDOWED),
    "own tag": lambda: own(kx.Tagger, PlainEncoder, ["A"]),
    "own classify": lambda: own(kx.Classifier, PlainEncoder, ["x", "y"]),
    "own generate": lambda: own(kx.LanguageModel, PlainDecoder),
    "own embed": lambda: own(kx.SentenceEncoder, PlainEncoder),
}


def fitting_prompt(model, text):
    while len(model.tokenizer.encode(text)) > model.max_length + 1:
        text = text[:-1]
    return text


def served(function, **inputs):
    outputs = function(**{name: tf.constant(x, tf.string) for name, x in inputs.items()})
    decode = np.vectorize(bytes.decode, [object])
    return {k: decode(x.numpy()) if x.dtype == tf.string else x.numpy() for k, x in outputs.items()}


@pytest.mark.parametrize("case", slow_except(["classify"], CASES))
def test_the_three_forms_agree(case, tmp_path):
    model = randomize(CASES[case]())
    texts = SHORT if case in ("own classify", "own embed") else TEXTS
    if model.task == "generate":
        texts = [fitting_prompt(model, text) for text in texts]
    exports = [
        export_and_load(model, tmp_path / "m.onnx", format="onnx"),
        export_and_load(model, tmp_path / "m", format="tf_saved_model"),
    ]
    expected = getattr(model, model.task)(texts)
    for exported in exports:
        assert_same(getattr(exported, model.task)(texts), expected)

    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    inputs = ["input_ids", "attention_mask"]
    names = {"generate": ["sequences", "scores"], "embed": ["embeddings"]}.get(
        model.task, ["logits"]
    )
    if case == "generate":  # A step file.
        inputs += ["past_key_values.0.key", "past_key_values.0.value"]
        names = ["logits", "present.0.key", "present.0.value"]
    assert [x.name for x in session.get_inputs()] == inputs
    assert [x.name for x in session.get_outputs()] == names

    saved = exports[1].engine.saved_model
    raw = served(saved.signatures["serving_default"], text=texts)
    assert {len(x) for x in served(saved.serve, text=[]).values()} == {0}
    if model.task == "generate":
        assert raw["text"].tolist() == expected
        check_sampling(model, exports, saved, texts)
        with pytest.raises(tf.errors.InvalidArgumentError, match="A prompt is longer than"):
            saved.serve(["red cat " * 40])
    elif model.task == "embed":
        assert_same(raw["embeddings"], expected)
    elif model.task == "tag":
        assert any(expected)
        for i, row in enumerate(expected):
            found = zip(raw["spans"][i], raw["labels"][i], raw["scores"][i], strict=True)
            found = [(a, b, texts[i][a:b], label, score) for (a, b), label, score in found if label]
            assert_same(found, row)
    elif model.multi_label:
        assert any(expected)
        for labels, scores, row in zip(raw["labels"], raw["scores"], expected, strict=True):
            assert_same([x for x in zip(labels, scores, strict=True) if x[0]], row)
    else:
        assert_same(predictions(raw), expected)
        raw = served(saved.with_pairs, text=SHORT, text_pair=SHORT[::-1])
        assert_same(predictions(raw), model.classify(list(zip(SHORT, SHORT[::-1], strict=True))))


def predictions(raw):
    return [(label or None, x) for label, x in zip(raw["labels"], raw["scores"], strict=True)]


def check_sampling(model, exports, saved, texts):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": 3, "max_new_tokens": 30}
    expected, first = model.generate(texts, **options), model.generate(texts[:1], **options)
    assert expected != model.generate(texts, max_new_tokens=30)
    for exported in exports:
        assert exported.generate(texts, **options) == expected
        assert ["".join(exported.generate(texts[0], stream=True, **options))] == first
        assert exported.score(TEXTS) == pytest.approx(model.score(TEXTS), rel=1e-4)
    assert [
        saved.with_options(texts[:1], do_sample=1, **options)["text"][0].numpy().decode()
    ] == first
