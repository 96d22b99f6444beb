"""Train, export, predict and evaluate, for each task beyond translation."""

import json

import pytest
from support import task_files

from keras_xformer.cli import main

TRAIN = "--output m.keras --num-layers 1 --width 32 --learning-rate 0.01 --batch-size 32"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(task_files(tmp_path, 512))

    def command(line, lines=()):
        (tmp_path / "input").write_text("".join(f"{line}\n" for line in lines))
        main([*line.split(), *(["--input", "input"] if lines else [])])
        return capfd.readouterr().out.splitlines()

    return command


def trained(command, task, data, options=""):
    """The scores of the ONNX file."""
    command(f"train {task} --data {data} --validation {data} {TRAIN} {options}")
    command("export m.keras m.onnx")
    (line,) = command(f"evaluate m.onnx --data {data} --json")
    return json.loads(line)


@pytest.mark.slow
def test_tag(command):
    scores = trained(command, "tag", "entities.jsonl", "--dropout 0")
    assert scores["f1"] == scores["precision"] == scores["recall"] == 1
    assert command("predict m.onnx", ["cat and big house", "", "red"]) == [
        "ANIMAL:cat\tPLACE:big house",
        "",
        "",
    ]
    (entity,) = json.loads(command("predict m.keras --json", ["red dog"])[0])["entities"]
    assert entity == {
        "start": 4,
        "end": 7,
        "text": "dog",
        "label": "ANIMAL",
        "score": pytest.approx(1, abs=0.1),
    }


@pytest.mark.slow
def test_classify(command, capfd):
    scores = trained(command, "classify", "classes.csv", "--epochs 6")
    assert scores["accuracy"] == scores["f1"] == 1
    assert command("predict m.onnx --top-k 2", ["red cat", "", "dog"]) == [
        "cat\tother",
        "",
        "other\tcat",
    ]
    assert json.loads(command("predict m.onnx --json", ["cat\tred"])[0])["label"] == "cat"
    header, first, *_, totals = command("evaluate m.onnx --data classes.csv")
    assert header.split() == ["precision", "recall", "f1", "support"]
    assert (first.split()[:2], totals) == (["cat", "1.000"], "accuracy 1  f1 1")
    for line, message in (
        ("predict m.onnx --num-beams 2 --input classes.csv", "--num-beams does not apply"),
        ("train generate --data text.txt --from m.keras --output n.keras", "for 'classify'"),
    ):
        with pytest.raises(SystemExit):
            command(line)
        assert message in capfd.readouterr().err


@pytest.mark.slow
def test_classify_with_several_labels(command):
    assert trained(command, "classify", "topics.tsv", "--multi-label --epochs 8")["accuracy"] == 1
    lines = command("predict m.onnx", ["red cat", "house"])
    assert [sorted(line.split()) for line in lines] == [["animal", "colour"], []]


@pytest.mark.slow
def test_generate(command):
    scores = trained(command, "generate", "text.txt", "--characters --steps 120 --max-length 16")
    assert 1 < scores["perplexity"] < 1.5
    assert command("predict m.onnx --max-new-tokens 13", ["the cat", ""]) == [
        "\\ngot fat\\nthe ",
        "",
    ]
    assert (
        json.loads(command("predict m.onnx --stop fat --json", ["the"])[0])["text"] == " cat\ngot "
    )


@pytest.mark.slow
def test_embed(command):
    assert trained(command, "embed", "scored.csv")["spearman"] > 0.7
    vector = [float(x) for x in command("predict m.onnx", ["cat"])[0].split()]
    assert (len(vector), sum(x * x for x in vector)) == (32, pytest.approx(1, abs=1e-5))
    assert json.loads(command("predict m.keras --json", ["cat"])[0]) == {
        "embedding": pytest.approx(vector, abs=1e-5)
    }
