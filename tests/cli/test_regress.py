"""`train regress`, and the files that it reads."""

import json

import pytest
from support import command, word_pairs

from keras_xformer.tasks import TASKS

TEXTS, VALUES = ["a red cat", "the dog, too", "one house"], [1.5, -2.0, 300.0]


def read(tmp_path, text, name="a.csv", columns=None):
    (tmp_path / name).write_text(text)
    return tuple(map(list, TASKS["regress"].examples.read(tmp_path / name, columns, None)))


@pytest.mark.parametrize(
    "text",
    [
        'text,value\na red cat,1.5\n"the dog, too",-2\none house,300',
        "Rating;Review\n1,5;a red cat\n\n-2;the dog, too\n3e2;one house\n",
        "a red cat\t1.5\nthe dog, too\t-2\none house\t300",
        "1.5\ta red cat\n-2\tthe dog, too\n300\tone house",
        "id\tad\tprice\n1\ta red cat\t1.5\n2\tthe dog, too\t-2\n3\tone house\t300",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == (TEXTS, VALUES)


def test_pairs_and_json_lines(tmp_path):
    records = [
        {"score": v, "sentence1": t, "sentence2": "b"} for t, v in zip(TEXTS, VALUES, strict=True)
    ]
    pairs = [(text, "b") for text in TEXTS]
    assert read(tmp_path, "\n".join(map(json.dumps, records)), "a.jsonl") == (pairs, VALUES)
    assert read(tmp_path, "4.5\ta\tb\n1\tc\td", columns=["2", "3", "1"])[1] == [4.5, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5\ta\tb\n1\tc\td", "as in 2,3,1"),
        ("text,price,year\ngood,4,2020\nbad,1,2021", "has 3 columns. Say which"),
        ("text,label,rating\ngood,1,4.5\nbad,0,1", "several columns of numbers"),
        ("text\tvalue\na\t1\nb\t", "line 3, has the score '', not a number"),
        ("text\tvalue\na\t950\nb\t1,200", "line 3, has '1,200', whose comma may mark thousands"),
    ],
)
def test_what_can_be_read_two_ways_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.slow
def test_train_export_evaluate_and_predict(tmp_path):
    texts = word_pairs(256)[0]
    rows = [f"{a},{b},{10 * ('cat' in a + b)}" for a, b in zip(texts, texts[::-1], strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    small = "--num-layers 1 --width 32 --dropout 0 --learning-rate 0.01 --batch-size 32"

    def run(line, stdin=""):
        return command(*line.split(), cwd=tmp_path, stdin=stdin)

    trained = run(f"train regress --data a.csv --validation a.csv --output m.keras {small}")
    assert "val_spearman" in trained.stderr
    assert run("export m.keras m.onnx").returncode == 0
    assert json.loads(run("evaluate m.onnx --data a.csv --json").stdout)["rmse"] < 2
    result = run("predict m.onnx", "red cat\tbig dog\n\nred house\tbig dog\nno tab\n")
    high, blank, low, fault = result.stdout.splitlines()
    assert (float(high), blank, float(low), fault) == (
        pytest.approx(10, abs=3),
        "",
        pytest.approx(0, abs=3),
        "",
    )
    assert (result.returncode, result.stderr) == (
        1,
        "Error: Line 4 must hold two texts with a tab between them.\n",
    )
