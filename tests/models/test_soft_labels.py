"""Labels that are probabilities, against NumPy and scikit-learn."""

import collections

import keras
import numpy as np
import pandas
import pyarrow
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics as reference
from support import SMALL, TESTS, assert_close, tokenizer

import keras_xformer as kx
from keras_xformer.training.losses import ClassCrossentropy
from keras_xformer.training.run_settings import run_settings

NAMES = ["pos", "neg", "mixed"]
TEXTS = ["red cat", "big dog", "small house", "green", "dog and cat", "house"]
SOFT = np.array(
    [[0.7, 0.2, 0.1], [0.1, 0.9, 0], [0, 0, 1], [0.25, 0.35, 0.4], [0.6, 0, 0.4], [0.2, 0.5, 0.3]]
)
SEVERAL = np.array([[0.9, 0.6, 0.1], [0, 0.2, 0.3], [1, 1, 0], *SOFT[3:]])
WEIGHTS = np.array([1, 2, 0.5, 3, 1, 0])


def classifier(multi_label=False, **options):
    keras.utils.set_random_seed(1)
    network = kx.EncoderOnly(len(tokenizer()), **SMALL | {"dropout": 0.0})
    model = kx.Classifier(tokenizer(), NAMES, multi_label=multi_label, network=network)
    model.compile(**{"run_eagerly": True} | options)
    return model


@pytest.fixture(scope="module")
def model():
    return classifier()


def in_order(dataset, part=1):
    found = np.concatenate([dataset[i][part] for i in range(len(dataset))])
    return found[np.argsort(dataset.example_numbers())]


def tables(vectors):
    """With their columns in another order and letter case than the model's labels."""
    frame = pandas.DataFrame(vectors, columns=[*map(str.title, NAMES)]).iloc[:, ::-1]
    arrow = pyarrow.table(frame)
    return [frame, frame.to_dict("list"), frame.to_records(index=False), arrow, *arrow.to_batches()]


def forms(vectors):
    frame = pandas.DataFrame(vectors, columns=NAMES)[sorted(NAMES)]
    titled, _, records, arrow, _ = tables(vectors)
    return [
        vectors,
        vectors.tolist(),
        keras.ops.convert_to_tensor(vectors, "float32"),
        iter(map(tuple, vectors)),
        frame,
        frame.rename(columns=str.title).add_prefix("p_"),
        frame.to_dict("list"),
        frame.to_dict("records"),
        *tables(vectors),
        titled.to_dict("records"),
        titled.itertuples(index=False),
        list(records),
        arrow.to_struct_array(),
        [row for _, row in frame.iterrows()],
        pandas.Series(list(vectors)),
        [{name: x for name, x in zip(NAMES, row, strict=True) if x} for row in vectors],
    ]


@pytest.mark.parametrize("multi_label", [False, True])
def test_every_form_gives_the_same_targets(multi_label, monkeypatch):
    model, vectors = classifier(multi_label), SEVERAL if multi_label else SOFT
    monkeypatch.setattr(keras.Model, "fit", lambda self, x, **_: x)
    for labels in forms(vectors):
        assert_close(in_order(model.dataset(TEXTS, labels)), vectors)
    for labels in forms(vectors):
        assert_close(in_order(model.fit(TEXTS, labels)), vectors)
    tf = pytest.importorskip("tensorflow")
    fields = collections.namedtuple("Fields", NAMES[::-1])(*vectors.T[::-1])
    for labels in (vectors, fields, fields._asdict()):
        pipeline = tf.data.Dataset.from_tensor_slices((TEXTS, labels))
        for given in (pipeline, pipeline.batch(4)):
            assert_close(in_order(model.fit(given)), vectors)


def test_columns_go_by_name_in_scores_in_validation_and_beside_ids(model, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", lambda self, **arguments: arguments)
    ids, scores = np.ones((6, 2), "int32"), model.score(TEXTS, SOFT)
    for table in tables(SOFT):
        assert model.score(TEXTS, table) == scores
        given = model.fit(ids, table, validation_data=(ids, table))
        assert_close(np.stack([given["y"], given["validation_data"][1]]), np.stack([SOFT] * 2))
        given = model.fit(TEXTS, SOFT, validation_data=(TEXTS, table))
        assert_close(in_order(given["validation_data"]), SOFT)
    with pytest.raises(ValueError, match="one column for each"):
        classifier(True).dataset(TEXTS, {"pos": SOFT[:, 0], "neg": SOFT[:, 1]})


def test_hard_labels_beside_soft_ones(model):
    mixed = ["neg", {"pos": 0.5, "mixed": 0.5}, [0.33, 0.33, 0.33], 2]
    expected = [[0, 1, 0], [0.5, 0, 0.5], [1 / 3] * 3, [0, 0, 1]]
    assert_close(in_order(model.dataset(TEXTS[:4], mixed)), np.array(expected))
    assert in_order(model.dataset(TEXTS[:3], np.eye(3)[[2, 0, 1]])).tolist() == [2, 0, 1]
    late = model.dataset(["cat"] * 5001, [*[[0, 1, 0]] * 5000, SOFT[0]], 6000)
    assert_close(in_order(late)[-2:], np.array([[0, 1, 0], SOFT[0]]))
    with pytest.raises(kx.InputError, match="Label 5001 is soft"):
        model.dataset(["cat"] * 5001, [*["neg"] * 5000, SOFT[0]])


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ([0.5, 0.2, 0.1], "add up to 0.8"),
        ([1, 1, 0], "multi_label=True"),
        ([0, 0, 0], "add up to 0"),
        ([2.5, -1.0, -0.5], "value 2.5.*logits"),
        ([70, 20, 10], "value 70"),
        ([0.5, np.nan, 0.5], "missing"),
        ([0.5, None, 0.5], "not every value is a number"),
        ([0.5, 0.5], "vectors of 2 numbers, but the model has 3"),
        ({"pos": 0.5, "good": 0.5}, "'good', which the model's labels lack"),
        ({"pos": "high"}, "'high' as the probability"),
        (0.7, "a probability for each"),
    ],
)
def test_what_is_no_distribution(model, label, cause):
    for method in (model.dataset, model.score):
        with pytest.raises(kx.InputError, match=f" 2 .*{cause}"):
            method(TEXTS[:2], [SOFT[0], label])


def test_other_refusals(model):
    with pytest.raises(kx.InputError, match=r"value 1\.5"):
        classifier(True).dataset(TEXTS[:1], [[0.2, 1.5, 0]])
    with pytest.raises(ValueError, match="one column for each"):
        model.dataset(TEXTS, pandas.DataFrame(SOFT, columns=["pos", "neg", "other"]))
    with pytest.raises(kx.InputError, match="Label 1 has probabilities that add up"):
        model.fit(np.ones((6, 2), "int32"), SOFT / 2)
    with pytest.raises(ValueError, match="reads class indices"):
        classifier(loss="sparse_categorical_crossentropy").evaluate(TEXTS, SOFT, verbose=0)


def test_the_loss_and_the_metrics_of_one_class():
    given = [
        "accuracy",
        keras.metrics.SparseTopKCategoricalAccuracy(2, name="top"),
        keras.metrics.F1Score("macro", name="f1"),
        keras.metrics.Recall(class_id=0, thresholds=0.3, name="recall"),
        keras.metrics.KLDivergence("kl"),
    ]
    model = classifier(metrics=given)
    logits, hard = model.predict(TEXTS, verbose=0), SOFT.argmax(1)
    chances, losses = softmax(logits, 1), -(SOFT * log_softmax(logits, 1)).sum(1)
    weighted = {"sample_weight": WEIGHTS}
    expected = {
        "loss": np.average(losses, weights=WEIGHTS),
        "accuracy": reference.accuracy_score(hard, logits.argmax(1), **weighted),
        "top": reference.top_k_accuracy_score(hard, logits, k=2, **weighted),
        "f1": reference.f1_score(hard, logits.argmax(1), average="macro", **weighted),
        "recall": reference.recall_score(hard == 0, chances[:, 0] > 0.3, **weighted),
        "kl": np.average(losses + (SOFT * np.log(SOFT + 1e-12)).sum(1), weights=WEIGHTS),
    }
    found = model.evaluate(TEXTS, SOFT, verbose=0, return_dict=True, **weighted)
    assert found == pytest.approx(expected, abs=1e-4)
    on_indices = model.evaluate(TEXTS, hard, verbose=0, return_dict=True, **weighted)
    assert on_indices["top"] == pytest.approx(expected["top"])
    assert model.score(TEXTS, SOFT) == model.score(TEXTS, hard)

    dataset = model.dataset(TEXTS, SOFT).weighted_by_class(np.array([4, 1, 0], "float32"))
    assert_close(in_order(dataset, 2), 4 * SOFT[:, 0] + SOFT[:, 1])


def test_the_loss_and_the_metrics_of_several_labels():
    model = classifier(True, metrics=["accuracy", keras.metrics.Precision(name="precision")])
    logits, hard = model.predict(TEXTS, verbose=0), SEVERAL >= 0.5
    chances = expit(logits)
    expected = {
        "loss": -(SEVERAL * np.log(chances) + (1 - SEVERAL) * np.log(1 - chances)).mean(),
        "accuracy": (hard == (logits > 0)).mean(),
        "precision": reference.precision_score(hard, logits > 0, average="micro"),
    }
    found = model.evaluate(TEXTS, SEVERAL, verbose=0, return_dict=True)
    assert found == pytest.approx(expected, abs=1e-4)
    assert model.score(TEXTS, SEVERAL) == model.score(TEXTS, hard.astype(int))


@pytest.mark.slow
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_probabilities_are_learned(multi_label, tmp_path):
    model = classifier(multi_label, run_eagerly=False, learning_rate=0.02)
    vectors = SEVERAL if multi_label else SOFT
    hard = (vectors >= 0.5).astype(int) if multi_label else vectors.argmax(1)
    options = {"batch_size": 12, "verbose": 0}
    model.fit(TEXTS * 4, [*hard] * 4, validation_data=(TEXTS, vectors), **options)
    model.fit(TEXTS * 4, [*vectors] * 4, validation_split=0.25, **options)
    model.save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    options |= {"epochs": 3, "validation_data": (TEXTS, hard)}
    model.fit(TEXTS * 200, [*vectors] * 200, **options)
    assert_close(model.probabilities(TEXTS), vectors, 0.03)


def test_a_run_that_stopped_with_the_loss_for_indices_can_resume(model):
    earlier, dataset = classifier(loss=ClassCrossentropy(0.1)), model.dataset(TEXTS[:3], NAMES)
    assert run_settings(earlier, dataset, 1, None, []) == run_settings(model, dataset, 1, None, [])


@pytest.mark.slow
def test_a_file_of_an_earlier_format_takes_soft_labels():
    model = kx.load(TESTS / "golden/1/classifier.keras")
    count = len(model.labels)
    vectors = softmax(np.arange(6 * count).reshape(6, count) % 5, 1)
    losses = -(vectors * log_softmax(model.predict(TEXTS, verbose=0), 1)).sum(1)
    assert model.evaluate(TEXTS, vectors, verbose=0)[0] == pytest.approx(losses.mean(), abs=1e-4)
