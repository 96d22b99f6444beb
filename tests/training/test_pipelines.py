"""Text that reaches `fit`, `evaluate` and `predict` through tf.data, pandas or Arrow."""

import keras
import numpy as np
import pandas
import pyarrow
import pytest
import tensorflow as tf
from support import SMALL, TESTS, assert_close, tokenizer, word_pairs

import keras_xformer as kx

TEXTS, GERMAN = word_pairs(10)
LABELS = ["cat" if "cat" in text else "other" for text in TEXTS]
slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture(autouse=True)
def _fit_returns_its_dataset(monkeypatch):
    """The one that Keras's own `fit` would train on."""
    monkeypatch.setattr(keras.Model, "fit", lambda self, x, **others: x)


@pytest.fixture(scope="module")
def classifier():
    return kx.Classifier(tokenizer(), ["cat", "other"], **SMALL)


def rows(dataset):
    """An epoch's rows, sorted and without padding."""
    batches = (keras.tree.flatten(dataset[i]) for i in range(len(dataset)))
    found = (row for batch in batches for row in zip(*batch, strict=True))
    return sorted([np.trim_zeros(np.ravel(x), "b").tolist() for x in row] for row in found)


def test_a_shuffled_dataset_keeps_labels_and_weights_with_their_texts(classifier):
    expected = rows(classifier.dataset(TEXTS, LABELS).weighted(range(10)))
    shuffled = slices((TEXTS, LABELS, range(10))).shuffle(10, seed=1)
    for dataset, size in (
        (shuffled, 64),
        (shuffled.batch(4), 4),
        (shuffled.batch(3).prefetch(1), 3),
    ):
        found = classifier.fit(dataset)
        assert (rows(found), found.size.rows) == (expected, size)
    endless = slices((TEXTS, LABELS)).repeat().batch(4)
    assert classifier.fit(endless, steps_per_epoch=2, epochs=3).num_examples == 24


def test_a_dataset_for_each_kind_of_example():
    translator = kx.Translator(tokenizer(), **SMALL)
    found = translator.fit(slices((TEXTS, GERMAN)).batch(4))
    assert rows(found) == rows(translator.dataset(TEXTS, GERMAN))

    encoder = kx.SentenceEncoder(tokenizer(), **SMALL)
    expected = rows(encoder.dataset(TEXTS, GERMAN, range(10)))
    for pairs in ((TEXTS, GERMAN), np.stack([TEXTS, GERMAN], 1)):
        for dataset in (slices((pairs, range(10))), slices((pairs, range(10))).batch(4)):
            assert rows(encoder.fit(dataset)) == expected

    writer = kx.LanguageModel(tokenizer(), **SMALL)
    assert writer.fit(slices(TEXTS).batch(4)).checksum == writer.dataset(TEXTS).checksum

    tagger, texts = kx.Tagger(tokenizer(), ["A"], **SMALL), ["red cat", "big"]
    fields = {"start": [[4], []], "end": [[7], []], "label": [["A"], []]}
    dataset = slices((texts, {name: tf.ragged.constant(x) for name, x in fields.items()}))
    expected = rows(tagger.dataset(texts, [[(4, 7, "A")], []]))
    assert rows(tagger.fit(dataset)) == rows(tagger.fit(dataset.ragged_batch(2))) == expected


@pytest.mark.parametrize(
    "dataset, message",
    [
        (lambda: slices((TEXTS, LABELS)).repeat().batch(4), "never ends"),
        (lambda: slices((TEXTS, LABELS)).batch(2, drop_remainder=True), "a batch of two"),
        (lambda: slices(([b"caf\xe9"], ["cat"])), "Text 1 is not valid Unicode"),
    ],
)
def test_a_dataset_that_is_refused(dataset, message, classifier):
    with pytest.raises(ValueError, match=message):
        classifier.fit(dataset())


def test_a_dataset_of_dictionaries_is_refused(classifier):
    with pytest.raises(TypeError, match="dictionary of text, label"):
        classifier.fit(slices({"text": TEXTS, "label": LABELS}))


def test_columns_go_by_position_and_not_by_index(classifier):
    frame = pandas.DataFrame({"text": TEXTS, "label": LABELS, "weight": range(10)})
    frame = frame.set_index(np.arange(10)[::-1] * 3)
    expected = rows(classifier.dataset(TEXTS, LABELS).weighted(range(10)))
    for texts, labels in (
        (frame.text, frame.label),
        (frame[["text"]], frame[["label"]]),
        (frame.text.astype("string"), frame.label.astype("category")),
        (frame.text, frame.label.astype("category").cat.codes),
        (pyarrow.array(TEXTS), pyarrow.chunked_array([LABELS])),
        (tf.constant(TEXTS), tf.constant(LABELS)),
    ):
        assert rows(classifier.fit(texts, labels, sample_weight=frame.weight)) == expected


@pytest.mark.parametrize("suffix", [".keras", ".onnx"])
def test_predict_and_probabilities_in_each_form(suffix):
    model = kx.load(TESTS / f"golden/1/classifier{suffix}")
    quiet = {"verbose": 0} if suffix == ".keras" else {}
    chances = model.probabilities(pandas.Series(TEXTS))
    best = [(model.labels[row.argmax()], pytest.approx(row.max())) for row in chances]
    assert model.classify(TEXTS) == best
    for texts in (TEXTS, pandas.DataFrame({"text": TEXTS}), slices((TEXTS, LABELS)).batch(4)):
        assert_close(keras.ops.softmax(model.predict(texts, **quiet)), chances)


def test_a_dataset_of_unknown_rank_or_with_a_last_axis(classifier):
    expected = rows(classifier.dataset(TEXTS, LABELS))
    unknown = tf.data.Dataset.from_generator(
        lambda: zip(TEXTS, LABELS, strict=True),
        output_signature=(tf.TensorSpec(None, "string"),) * 2,
    )
    for dataset in (unknown, unknown.batch(4)):
        assert rows(classifier.fit(dataset)) == expected
    writer = kx.LanguageModel(tokenizer(), **SMALL)
    column = slices(np.array(TEXTS)[:, None]).batch(4)
    assert writer.fit(column).checksum == writer.dataset(TEXTS).checksum
    with pytest.raises(TypeError, match="Text 1 must be a string"):
        writer.fit(pandas.DataFrame({"a": TEXTS, "b": TEXTS}))


def test_columns_of_zeros_and_ones_go_by_their_names(capsys):
    model = kx.Classifier(tokenizer(), ["other", "cat"], **SMALL)
    expected, dummies = rows(model.dataset(TEXTS, LABELS)), pandas.get_dummies(LABELS)
    for frame in (dummies, dummies.add_prefix("label_"), pandas.DataFrame(dummies.values[:, ::-1])):
        assert rows(model.fit(TEXTS, frame)) == rows(model.dataset(TEXTS, frame)) == expected
    assert model.score(TEXTS, dummies) == model.score(TEXTS, LABELS)
    assert not capsys.readouterr().err
    for names in (["a", "b"], ["cat", "dog"], ["cat", "Cat"]):
        with pytest.raises(ValueError, match="one column for each"):
            model.fit(TEXTS, dummies.set_axis(names, axis=1))


def test_a_lone_column_that_is_named_for_a_label(classifier):
    frame = pandas.DataFrame({"Cat": [x == "cat" for x in LABELS], "other": LABELS})
    frame["is_other"] = 1 - frame["Cat"]
    for column in (frame["Cat"], frame[["Cat"]].astype(int), {"cat": [*frame["Cat"]]}):
        with pytest.raises(ValueError, match="could say whether a text has that label"):
            classifier.fit(TEXTS, column)  # True would be the index of "other".
    expected = rows(classifier.dataset(TEXTS, LABELS))
    named = (frame["other"].str.upper().rename("cat"), pyarrow.table({"label": LABELS}))
    for column in (frame["is_other"], *named):
        assert rows(classifier.fit(TEXTS, column)) == expected


def test_a_regressor_refuses_several_columns():
    model, table = kx.Regressor(tokenizer(), **SMALL), {"b": range(10), "a": range(10)}
    frame = pandas.DataFrame(table)
    for values in (frame, frame.to_records(index=False), pyarrow.table(frame)):
        with pytest.raises(ValueError, match="must be a number"):
            model.fit(TEXTS, values)


class Streamed:
    """Like a column of a streaming `datasets` table: it has no length, and can be read again."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_tensors_and_streams_go_wherever_a_list_does(classifier):
    expected, indices = rows(classifier.dataset(TEXTS, LABELS)), [int(x != "cat") for x in LABELS]
    scores, chances = classifier.score(TEXTS, LABELS), classifier.probabilities(TEXTS)
    for texts, labels in (
        (Streamed(TEXTS), Streamed(LABELS)),
        (pyarrow.array(TEXTS), pyarrow.chunked_array([LABELS])),
        (tf.constant(TEXTS), tf.constant(indices)),
        ([*map(tf.constant, TEXTS)], [*map(tf.constant, indices)]),
    ):
        assert rows(classifier.fit(texts, labels)) == expected
        assert classifier.score(texts, labels) == scores
        assert_close(classifier.probabilities(texts), chances)
    assert kx.Classifier(tokenizer(), tf.constant(LABELS), **SMALL).labels == [
        *dict.fromkeys(LABELS)
    ]
    with pytest.raises(ValueError, match="missing value"):
        kx.Classifier(tokenizer(), pandas.Series(["a", None, "b"]), **SMALL)
    with pytest.raises(TypeError, match="Text goes to `predict`"):
        classifier.predict_on_batch(TEXTS)
