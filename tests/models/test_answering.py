"""Finding the span of a context that answers a question."""

import numpy as np
import pytest
from support import SMALL, questions, randomize, tokenizer

import keras_xformer as kx


@pytest.fixture(scope="module")
def model():
    return randomize(kx.QuestionAnswerer(tokenizer(), max_length=16, **SMALL))


def targets(model, context, answer):
    """Each window's answer, as the tokens between its two ends."""
    dataset = model.dataset(["cat"], [context], [answer], 64)
    rows = (row for i in range(len(dataset)) for row in zip(*dataset[i], strict=True))
    return sorted(model.tokenizer.decode(ids[a : b + 1]) if a else "" for ids, (a, b) in rows)


@pytest.mark.parametrize(
    "answer",
    [
        "big dog",
        (4, 11),
        {"text": ["big dog ", "dog"], "answer_start": [4, 8]},
        [{"text": "big dog", "answer_start": 4}],
        kx.Answer("big dog", 4, 11, 1.0),
    ],
)
def test_every_form_of_an_answer(model, answer):
    assert targets(model, "red big dog and", answer) == ["big dog"]


def test_only_windows_with_the_whole_answer_have_it(model):
    context = "red " * 12 + "big dog " + "and " * 12  # Windows of 13 words begin every 7.
    assert targets(model, context, "big dog") == ["", "", "big dog"]
    assert targets(model, context, None) == ["", "", ""]
    dataset = model.dataset(["cat", " ", "dog"], [context, "red", "red"], [None] * 3, 64)
    weights = np.concatenate([dataset.weighted([2, 9, 3])[i][2] for i in range(len(dataset))])
    assert (sorted(weights), dataset.num_dropped) == ([2, 2, 2, 3], 1)
    assert sorted(part.num_examples for part in dataset.split(0.5)) == [1, 3]


@pytest.mark.parametrize(
    ("answer", "message"),
    [("green", "not in its context"), ({"text": "dog", "answer_start": 1}, "not at 1"), (7, "7")],
)
def test_a_wrong_answer_is_named(model, answer, message):
    with pytest.raises(kx.InputError, match=f"Question 2 .*{message}"):
        model.dataset(["cat", "cat"], ["red", "red dog"], ["red", answer])


def test_an_answer_is_a_slice_of_the_callers_string_in_any_batch(model):
    contexts = ["  Zwo\u0308lf 🐈\tcats,  grün " * 6, "red", " "]
    found = model.answer(["cat"] * 3, contexts)
    assert [x.text for x in found] == [
        c[x.start : x.end] for c, x in zip(contexts, found, strict=True)
    ]
    assert [bool(x.text) for x in found] == [True, True, False]
    assert model.answer(["cat"], contexts[1]) == [(*found[1][:3], pytest.approx(found[1].score))]
    with pytest.raises(kx.InputError, match=r"Question 1 has 9 tokens.*Is it the context"):
        model.answer(["red " * 9], ["cat"])
    with pytest.raises(kx.InputError, match="without its context"):
        model.answer(["cat"])


def test_the_scores_are_squads(model, monkeypatch):
    given = ["The Big dog!", "big red dog", "", "cat", ""]
    true = [["big dog"], ["cat", "a red house"], [], [], ["cat"]]
    monkeypatch.setattr(type(model), "answer", lambda *_: [kx.Answer(x, 0, 0, 0) for x in given])
    # The second shares one word of its three with "red house": F1 is 2 * 1 / (3 + 2).
    expected = {"exact_match": 2 / 5, "f1": (1 + 0.4 + 1 + 0 + 0) / 5}
    assert model.score(["q"] * 5, ["big dog, cat"] * 5, true) == pytest.approx(expected)


def test_each_chinese_character_is_a_word(model, monkeypatch):
    monkeypatch.setattr(type(model), "answer", lambda *_: [kx.Answer("北京。", 0, 0, 0)])
    expected = {"exact_match": 0, "f1": 2 * 2 / (2 + 3)}
    assert model.score(["q"], ["在北京市。"], ["北京市"]) == pytest.approx(expected)


@pytest.mark.slow
def test_it_learns_answers_and_their_absence(tmp_path):
    asked, contexts, answers = questions(640)
    model = kx.QuestionAnswerer(tokenizer(), **SMALL)
    model.compile(learning_rate=0.01)
    model.fit((asked, contexts), answers, epochs=12, verbose=0)
    model.save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    assert model.no_answer
    assert model.score(*questions(64, seed=1))["exact_match"] > 0.9
