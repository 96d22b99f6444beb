"""The contract of every task: strings in `fit`, `evaluate` and `predict`, on every backend."""

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas
import pytest
from marks import slow_except
from support import SMALL, TEXT_TASKS, WORDS, array, assert_close, entities, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.data.batching import pad
from keras_xformer.models import model_class
from keras_xformer.tasks import TASKS

TEXTS, GERMAN = word_pairs(20)
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


class Case(NamedTuple):
    """What `fit` takes, and the same for `dataset`."""

    x: Any
    y: Any
    columns: tuple = ()
    arguments: dict = {}  # noqa: RUF012


SCORES = [float(("cat" in a) == ("cat" in b)) for a, b in PAIRS]
LAST_WORDS = [context.split()[-1] for _, context in PAIRS]
CASES = {
    "translate": Case(TEXTS, GERMAN),
    "tag": Case(TEXTS, [*map(entities, TEXTS)], arguments={"labels": ["ANIMAL", "PLACE"]}),
    "classify": Case(TEXTS, [int("cat" in x) for x in TEXTS], arguments={"labels": ["no", "yes"]}),
    "generate": Case(TEXTS, None, (TEXTS,), {"max_length": 4}),
    "embed": Case(PAIRS, SCORES, (TEXTS, TEXTS[::-1], SCORES)),
    "regress": Case(TEXTS, [*map(len, TEXTS)]),
    "answer": Case(PAIRS, LAST_WORDS, (TEXTS, TEXTS[::-1], LAST_WORDS)),
    "fill": Case(TEXTS, None, (TEXTS,)),
}


def new_model(task, **options):
    keras.utils.set_random_seed(1)
    model = model_class(TASKS[task])(tokenizer(), **CASES[task].arguments, **SMALL)
    model.compile(**options)
    return model


@pytest.mark.every_backend
@pytest.mark.parametrize("task", slow_except(["classify"], TEXT_TASKS))
def test_strings_in_fit_evaluate_and_predict(task):
    x, y, columns, _ = CASES[task]
    model = new_model(task)
    dataset = model.dataset(*(columns or (x, y)), batch_size=32, seed=0)
    history = model.fit(x, y, 32, epochs=6, validation_data=(x, y), verbose=0).history
    assert history["val_loss"][-1] < 0.9 * history["val_loss"][0]

    found = model.evaluate(x, y, batch_size=32, return_dict=True, verbose=0)
    assert found == pytest.approx(model.evaluate(dataset, return_dict=True, verbose=0))
    assert found == pytest.approx({name: history[f"val_{name}"][-1] for name in found})

    if model.has_token_outputs:
        with pytest.raises(ValueError, match=f"call `{model.main_method}`"):
            model.predict(TEXTS)
    else:
        ids = pad(model.tokenizer.encode_batch(TEXTS))
        assert_close(model.predict(TEXTS, verbose=0), model(ids), 1e-4)


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_a_weight_goes_with_its_text(task):
    """A weight of 0 is as good as leaving the text out."""
    x, y, _, _ = CASES[task]
    model, weights = new_model(task, run_eagerly=True), [1] * 12 + [0] * 8
    if task == "generate":  # Its windows run across texts, so look at them.
        dataset = model.dataset(["cat cat cat", "dog dog", " ", "red red red"], steps=2)
        _, labels, found = dataset.weighted([2, 0, 5, 1])[0]
        for word, weight in (("cat", 2), ("dog", 0), ("red", 1)):
            assert set(found[labels == tokenizer().encode(word)[0]]) == {weight}
        return
    if task == "fill":  # Its masks depend on the batch, so look at them.
        _, labels, found = model.dataset(["cat cat", "dog", " ", "red"]).weighted([2, 0, 5, 1])[0]
        assert sorted(found[found > 0].tolist()) == [1, 2]
        assert [tokenizer().decode(labels[found == weight]) for weight in (2, 1)] == ["cat", "red"]
        return
    weighted = model.evaluate(x, y, sample_weight=weights, return_dict=True, verbose=0)
    alone = model.evaluate(x[:12], y[:12], return_dict=True, verbose=0)
    if task == "embed":  # As Keras's own losses do, its loss divides by all rows.
        alone["loss"] *= 12 / 20
    assert weighted == pytest.approx(alone, rel=1e-4)
    assert weighted != pytest.approx(model.evaluate(x, y, return_dict=True, verbose=0), rel=1e-4)


@pytest.fixture
def seen(monkeypatch):
    """What a task hands on to Keras's own `fit`."""
    given = {}
    monkeypatch.setattr(keras.Model, "fit", lambda self, x, **others: given.update(others, x=x))
    return given


def rows(dataset):
    """Each row of an epoch, with its ids as text."""
    for index in range(len(dataset)):
        ids, *others = dataset[index]
        yield from zip(map(tokenizer().decode, ids), *(x.tolist() for x in others), strict=True)


def classifier(labels=("no", "yes"), **options):
    model = kx.Classifier(tokenizer(), labels, **SMALL, **options)
    model.compile(run_eagerly=True)
    return model


def test_validation_split_is_a_fair_sample_of_rows_grouped_by_label(seen):
    texts = [" ".join(words) for words in itertools.permutations(WORDS, 4)][:1000]
    labels = np.repeat(np.arange(10), 100)
    model = classifier(10)
    model.fit(texts, labels, validation_split=0.1, sample_weight=np.arange(1000))
    training, held_out = list(rows(seen["x"])), list(rows(seen["validation_data"]))
    assert np.bincount([label for _, label, _ in held_out]).tolist() == [10] * 10
    everything = sorted(training + held_out, key=lambda row: row[2])
    assert everything == list(zip(texts, labels, range(1000), strict=True))

    dataset = model.dataset(texts, labels)
    model.fit(dataset, validation_split=0.1, sample_weight=np.arange(1000))
    assert sorted(rows(seen["validation_data"])) == sorted(held_out)
    assert (dataset.num_examples, len(dataset[0])) == (1000, 2)


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_validation_split_in_every_task(task, seen):
    x, y, _, _ = CASES[task]
    new_model(task).fit(x, y, validation_split=0.25)
    counts = [seen[name].num_examples for name in ("x", "validation_data")]
    # A language model counts windows of 4 tokens. Each of the scored pairs comes in both orders.
    assert counts == {"generate": [12, 3], "embed": [16, 4]}.get(task, [15, 5])


def test_a_language_model_holds_out_the_end_of_its_text(seen):
    new_model("generate").fit(["cat " * 74 + "dog " * 25], validation_split=0.25, steps_per_epoch=9)
    cat, dog, _ = tokenizer().encode("cat dog")
    assert (len(seen["x"]), seen["steps_per_epoch"]) == (9, None)
    assert np.mean([seen["x"][i][0] == cat for i in range(9)]) == 1
    assert (seen["validation_data"][0][0] == dog).all()


def test_a_regressor_takes_its_scale_from_the_rows_that_it_trains_on(seen):
    model = new_model("regress")
    model.fit(TEXTS, np.arange(20.0) ** 2, validation_split=0.5)
    values = [value for _, value in rows(seen["x"])]
    assert_close(model.moments, np.array([np.mean(values), np.std(values)]), 1e-3)


FEW, NAMES = ["red cat", "dog", "big house"], ["yes", "no", "no"]


@pytest.mark.parametrize(
    "labels, y, indices",
    [
        (["no", "yes"], NAMES, [1, 0, 0]),
        (["no", "yes"], [1, 0, 0], [1, 0, 0]),
        (["no", "yes"], np.array([[1], [0], [0]]), [1, 0, 0]),
        (["no", "yes"], np.array([1.0, 0.0, 0.0]), [1, 0, 0]),
        (["no", "yes"], np.array([True, False, False]), [1, 0, 0]),
        (["no", "yes"], keras.utils.to_categorical([1, 0, 0]), [1, 0, 0]),
        (4, [3, 0, 1], [3, 0, 1]),
        (np.int64(4), ["3", "0", 1.0], [3, 0, 1]),
        ([1, 2, 3], [1, 2, 3], [0, 1, 2]),
        ([5, 1, 0], [0, 1, 5], [2, 1, 0]),
    ],
)
def test_labels_by_name_or_by_number(labels, y, indices, seen):
    classifier(labels).fit(FEW, y)
    assert sorted(rows(seen["x"])) == sorted(zip(FEW, indices, strict=True))


def test_lists_of_indices_for_several_labels(seen):
    classifier(["a", "b", "c"], multi_label=True).fit(FEW, [[0, 2], [], [1]])
    assert dict(rows(seen["x"])) == {"red cat": [1, 0, 1], "dog": [0] * 3, "big house": [0, 1, 0]}


def test_the_first_labels_decide_whether_all_are_vectors():
    """Among lists of indices, a later stretch of `[0, 1]` is still two indices."""
    model = classifier(["a", "b"], multi_label=True)
    dataset = model.dataset(["cat"] * 4096 + ["dog"] * 2, [[1]] * 4096 + [[0, 1]] * 2)
    assert dict(rows(dataset)) == {"cat": [0, 1], "dog": [1, 1]}


@pytest.mark.parametrize(
    "x",
    [
        np.array(FEW),
        np.array(FEW, object)[:, None],
        np.array([x.encode() for x in FEW]),
        tuple(FEW),
        lambda: (text for text in FEW),
        lambda: map(str, FEW),
    ],
)
def test_the_forms_of_a_column(x, seen):
    classifier().fit(x() if callable(x) else x, NAMES)
    assert sorted(rows(seen["x"])) == sorted(zip(FEW, [1, 0, 0], strict=True))


@pytest.mark.parametrize("count", [2, 3])
def test_pairs_as_rows_or_as_two_columns(count, seen):
    first, second = FEW[:count], ["dog", "green", "and"][:count]
    pairs = list(zip(first, second, strict=True))
    expected = sorted(zip(map(" ".join, pairs), [1, 0, 0], strict=False))
    arrays = [np.array(first), np.array(second)]
    for x in (pairs, [*map(list, pairs)], np.array(pairs), (first, second), arrays):
        model = classifier()
        model.dataset(pairs, NAMES[:count])
        assert not model.pairs
        model.fit(x, NAMES[:count])
        assert (model.pairs, sorted(rows(seen["x"]))) == (True, expected)


def test_the_forms_of_pairs_that_match(seen):
    model, checksums = new_model("embed"), set()
    for data in ((PAIRS,), ((TEXTS, TEXTS[::-1]),), (TEXTS, TEXTS[::-1])):
        model.fit(*data, validation_data=data)
        checksums |= {seen["x"].checksum, seen["validation_data"].checksum}
    assert checksums == {model.dataset(TEXTS, TEXTS[::-1]).checksum}


def test_class_weights(seen):
    for class_weight in ({"yes": 3}, {"YES": 3}, {1: 3}, {0: 1, 1: 3}):
        classifier().fit(FEW, NAMES, class_weight=class_weight, sample_weight=[2, 1, 5])
        assert sorted(rows(seen["x"])) == [("big house", 0, 5), ("dog", 0, 1), ("red cat", 1, 6)]

    model = classifier([1, 2])
    model.fit(FEW[:2], [1, 2], class_weight={1: 3})  # As the labels are given.
    assert sorted(rows(seen["x"])) == [("dog", 1, 1), ("red cat", 0, 3)]
    model.fit(model.dataset(FEW[:2], [1, 2]), class_weight={0: 1, 1: 3})  # As a batch holds them.
    assert sorted(rows(seen["x"])) == [("dog", 1, 3), ("red cat", 0, 1)]
    with pytest.raises(ValueError, match="key 1 could be the label of that name, or the index"):
        model.fit(model.dataset(FEW[:2], [1, 2]), class_weight={1: 3})

    new_model("tag").fit(["red cat"], [[(4, 7, "ANIMAL")]], class_weight={"ANIMAL": 4})
    _, tags, weights = seen["x"][0]
    assert (weights[tags == 1].tolist(), weights.sum()) == ([4], 5)


@pytest.mark.parametrize(
    "task, data, options, message",
    [
        ("classify", (FEW,), {}, r"two columns: `\(texts, labels\)`"),
        ("translate", (PAIRS,), {}, r"two columns: `\(sources, targets\)`"),
        ("generate", (FEW, FEW), {}, "give no `y`"),
        ("embed", (FEW, [1, 2, 3]), {}, "Example 1 must be a pair"),
        ("embed", (PAIRS,), {"validation_data": (FEW, FEW, [1, 2, 3])}, "scores or weights"),
        ("classify", (FEW, NAMES[:2]), {}, "3 texts and 2 labels"),
        ("classify", (FEW, [0, 1, 2]), {}, "label '2' is not among"),
        ("classify", (FEW, [0, -1, 1]), {}, "label '-1' is not among"),
        ("classify", ([float("nan"), *FEW[1:]], NAMES), {}, "Text 1 must be a string"),
        ("classify", (FEW, NAMES), {"validation_data": (FEW, ["a"] * 3)}, "label 'a' is not"),
        ("classify", (FEW, NAMES), {"validation_split": 0.9}, "3 examples are too few"),
        ("classify", (FEW, NAMES), {"validation_split": 10}, "between 0 and 1"),
        ("classify", (FEW, NAMES), {"sample_weight": [1, 2]}, "each of the 3 inputs"),
        ("classify", (FEW, NAMES), {"sample_weight": [1, -2, 1]}, "not negative"),
        ("classify", (FEW, NAMES), {"class_weight": {"maybe": 2}}, "has 'maybe', which is not"),
        ("regress", (FEW, [1, 2, 3]), {"class_weight": {1: 2}}, "Use `sample_weight`"),
    ],
)
def test_what_is_refused_before_the_first_step(task, data, options, message, seen):
    with pytest.raises(ValueError, match=message):
        new_model(task).fit(*data, **options)
    assert not seen


@pytest.mark.parametrize("texts", [{"text": FEW}, set(FEW), pandas.DataFrame({"a": FEW, "b": FEW})])
def test_what_is_no_column_of_texts(texts):
    with pytest.raises(TypeError, match="Expected"):
        classifier().predict(texts)
    if not hasattr(texts, "columns"):  # From which `fit` learns pairs.
        with pytest.raises(TypeError, match="Expected"):
            classifier().fit(texts, NAMES)


def test_a_generator_of_ids_loses_no_batch(seen):
    batches = [(np.full((1, 2), i), np.zeros(1)) for i in range(4, 7)]
    classifier().fit(batch for batch in batches)
    assert [x[0, 0] for x, _ in seen["x"]] == [4, 5, 6]


def test_predict_keeps_the_order_of_the_texts(capsys):
    texts = [" ".join(["red", "cat", "dog"][i % 3] for i in range(n)) for n in (9, 1, 14, 3, 2, 8)]
    model = classifier()
    expected = array(model(pad(tokenizer().encode_batch(texts))))
    assert_close(model.predict(texts, batch_size=2, verbose=0), expected)
    assert_close(model.predict(model.dataset(texts, [0] * 6, 2), verbose=0), expected)
    assert capsys.readouterr().err == ""

    with_blank = np.insert(expected, 1, -1e9, axis=0)
    given = [texts[0], " ", *texts[1:]]
    assert_close(model.predict(given, verbose=0), with_blank)
    assert_close(model.predict(model.dataset(given, [0] * 7), verbose=0), with_blank)
    assert_close(model.predict(texts, batch_size=2, steps=2, verbose=0), expected[:4])
    with pytest.raises(ValueError, match="not its first texts"):
        model.predict(model.dataset(texts, [0] * 6, 2), steps=1)
    assert capsys.readouterr().err == ""

    tagger = new_model("tag", run_eagerly=True)
    ids = pad(tagger.tokenizer.encode_batch(texts))
    *found, blank = tagger.predict(tagger.dataset([*texts, ""], [[]] * 7, 2), verbose=0)
    assert not blank.any()
    assert_close(np.array(found)[ids > 0], array(tagger(ids))[ids > 0], 1e-4)


@pytest.mark.parametrize("multi_label", [False, True])
def test_probabilities(multi_label):
    model = classifier(3, multi_label=multi_label)
    odds = np.exp(array(model(pad(tokenizer().encode_batch(FEW)))))
    expected = odds / (1 + odds) if multi_label else odds / odds.sum(axis=1, keepdims=True)
    assert_close(model.probabilities(FEW), expected)
    assert model.probabilities([]).shape == (0, 3)
