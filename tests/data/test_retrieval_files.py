"""Files of questions, of triplets and of texts to pretrain on."""

import json
from pathlib import Path

import pytest

import keras_xformer as kx
from keras_xformer.tasks import TASKS

CONTEXT = "Köln is a big city."
FOUND = {"text": "big city", "answer_start": 10}
ASKED = [{"question": "What?", "answers": [FOUND]}, {"question": "Who?", "answers": []}]
SQUAD = {"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": ASKED}]}]}
COLUMNS = [{"text": ["big city"], "answer_start": [10]}, {"text": [], "answer_start": []}]
FLAT = [x | {"context": CONTEXT, "answers": y} for x, y in zip(ASKED, COLUMNS, strict=True)]


def written(folder, name, text, encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(SQUAD)),
        ("a.txt", json.dumps(SQUAD, indent=2, ensure_ascii=False)),
        ("a.json", json.dumps({"data": FLAT})),
        ("a.jsonl", "\n".join(map(json.dumps, FLAT))),
        (
            "a.csv",
            f"Context;Question;Answer;answer_start\n{CONTEXT};What?;big city;10\n{CONTEXT};Who?;;",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_questions(tmp_path, name, text, encoding):
    found = kx.read_questions(written(tmp_path, name, text, encoding))
    assert found == (["What?", "Who?"], [CONTEXT] * 2, [[("big city", 10)], []])


def test_damaged_questions_are_named(tmp_path):
    with pytest.raises(ValueError, match="is damaged"):
        kx.read_questions(written(tmp_path, "a.json", json.dumps(SQUAD)[:-9]))
    with pytest.raises(ValueError, match="line 1, has the answer"):
        kx.read_questions(written(tmp_path, "a.jsonl", json.dumps(FLAT[0] | {"answers": {"a": 1}})))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"query": "a cat", "pos": ["red cat"], "neg": ["big dog", "a house"]}'),
        (
            "a.csv",
            "Anchor,Positive,Negative_1,Negative_2,Negative_3\na cat,red cat,big dog,a house,",
        ),
        ("a.tsv", "a cat\tred cat\t['big dog', 'a house']"),
    ],
)
def test_triplets(tmp_path, name, text):
    path, negatives = written(tmp_path, name, text), ["big dog", "a house"]
    assert kx.read_triplets(path) == (["a cat"], ["red cat"], [negatives])
    first, second, scores, others = TASKS["embed"].examples.read(path, None, None)
    assert ([*first], [*second], scores, [*others]) == (["a cat"], ["red cat"], None, [negatives])
    pairs, gains = TASKS["classify"].examples.read(path, None, None, rerank=True)
    assert ([x for _, x in pairs], [*gains]) == (["red cat", *negatives], [1, 0, 0])


def test_a_column_of_classes_is_no_negative(tmp_path):
    rows = (f"a cat {i} sat\tthe dog {i} ran\t{('not so', 'just so')[i % 2]}" for i in range(8))
    with pytest.raises(ValueError, match="has 3 columns"):
        TASKS["embed"].examples.read(written(tmp_path, "a.tsv", "\n".join(rows)), None, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "A cat, red.\nA big dog."),
        ("a.csv", 'label,text\nx,"A cat, red."\ny,A big dog.'),
        ("a.csv", 'text\n"A cat, red."\nA big dog.'),
        ("a.tsv", "1\tA cat, red.\n2\tA big dog."),
        ("a.jsonl", '{"text": "A cat, red."}\n{"text": "A big dog."}'),
    ],
)
def test_texts(tmp_path, name, text):
    (texts,) = TASKS["fill"].examples.read(written(tmp_path, name, text), None, None)
    assert list(texts) == ["A cat, red.", "A big dog."]


@pytest.mark.parametrize("name", ["pairs.xlsx", "pairs.parquet"])
def test_texts_from_a_binary_file(name):
    (texts,) = TASKS["fill"].examples.read(Path(__file__).with_name("files") / name, ["2"], None)
    assert list(texts)[1] == "Zwei Männer, ein Hund."
