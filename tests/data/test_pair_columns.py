"""Which column is the source and which the target, and that no text is dropped unasked."""

import json

import pandas
import pytest

import keras_xformer as kx

LONG = ["Ann: It rains all day.\nBo: Then we stay in.", "The shop is shut for a week in May."]
SHORT = ["They stay in.\nIt rains.", "It is shut."]
OTHER = ["What do they do?", "Is it open then?"]
COLUMNS = {"L": LONG, "S": SHORT, "O": OTHER, "I": ["a1", "b2"]}


@pytest.fixture(params=["csv", "jsonl"])
def file(request, tmp_path):
    def write(**columns):
        frame = pandas.DataFrame(
            {key: COLUMNS[x] if isinstance(x, str) else x for key, x in columns.items()}
        )
        path = tmp_path / f"a.{request.param}"
        if request.param == "csv":
            frame.to_csv(path, index=False)
        else:
            frame.to_json(path, orient="records", lines=True)
        return path

    return write


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "I", "summary": "S", "dialogue": "L"},
        {"document": "L", "summary": "S"},
        {"highlights": "S", "article": "L", "id": "I"},
        {"abstract": "S", "article": "L"},
        {"Summary": "S", "text": "L", "source": ["cnn", "bbc"], "topic": "O"},
        {"Target Text": "S", "Source Text": "L", "Reviewer's notes": "O"},
        {"id": "I", "gold_summary": "S", "minutes": "L"},
        {"answer": "S", "question": "L"},
        {"text": "L", "headline": "S"},
        {"source": "L", "target": "S", "doc_id": "O", "tokens": [["a", "b"], ["c", "d"]]},
        {"prompt": "L", "story": "S"},
        {"abstract": "L", "title": "S"},
    ],
)
def test_the_summary_or_answer_is_the_target(file, columns):
    assert kx.read_pairs(file(**columns)) == (LONG, SHORT)


@pytest.mark.parametrize("context", ["context", "text"])
def test_a_question_comes_with_its_context(file, context):
    path = file(**{context: "L"}, answer="S", question="O")
    assert kx.read_pairs(path) == ([f"{a}\n\n{b}" for a, b in zip(OTHER, LONG, strict=True)], SHORT)
    assert kx.read_pairs(path, ["question", "answer"]) == (OTHER, SHORT)


@pytest.mark.parametrize("name", ["title", "context", "background"])
def test_further_text_is_refused_until_the_columns_are_named(file, name):
    path = file(**{name: "O"}, article="L", summary="S")
    with pytest.raises(ValueError, match=f"also has text under '{name}'.*as in article,summary"):
        kx.read_pairs(path)
    assert kx.read_pairs(path, ["article", "summary"]) == (LONG, SHORT)
    assert (
        kx.read_pairs(path, [name, "article", "summary"]).sources[1] == f"{OTHER[1]}\n\n{LONG[1]}"
    )


def test_an_unclear_direction_is_refused(file):
    with pytest.raises(ValueError, match="either may be the source"):
        kx.read_pairs(file(gist="S", document="L"))


@pytest.mark.parametrize("stem", ["reference", "summary_", "Reference "])
def test_references_in_columns(file, stem):
    path = file(**{f"{stem}1": "S", "source": "L", f"{stem}2": [OTHER[0], None]})
    expected = (LONG, [[SHORT[0], OTHER[0]], [SHORT[1]]])
    assert (
        kx.read_pairs(path) == kx.read_pairs(path, ["source", f"{stem}1", f"{stem}2"]) == expected
    )
    assert kx.read_pairs(path, ["source", f"{stem}1"]) == (LONG, SHORT)


def test_references_in_a_list(file, tmp_path):
    assert kx.read_pairs(file(source="L", references=[SHORT, []])).targets == [SHORT, ""]
    pandas.DataFrame({"source": ["a"], "target": [SHORT]}).to_parquet(tmp_path / "a.parquet")
    assert kx.read_pairs(tmp_path / "a.parquet").targets == [SHORT]
    assert kx.read_pairs(file(source=["a"], target=['["b"]'])).targets == ['["b"]']


def test_squad_as_pairs(tmp_path):
    asked = {"question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}
    squad = {"data": [{"paragraphs": [{"context": "Ann ran.", "qas": [asked]}]}]}
    (tmp_path / "a.json").write_text(json.dumps(squad))
    assert kx.read_pairs(tmp_path / "a.json") == (["Who?\n\nAnn ran."], [["Ann"]])
