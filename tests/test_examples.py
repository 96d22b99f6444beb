"""The examples and the export scripts run as their docstrings say."""

import shutil

import pytest
from support import ROOT, TESTS, run, task_files, word_pairs

import keras_xformer as kx


def output(script, *arguments):
    result = run(ROOT / script, *arguments)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout.splitlines()


def test_own_model(tmp_path):
    assert output("examples/own_model.py", tmp_path / "m.onnx")[-1] == "[1. 0.]"


def test_translator(tmp_path):
    files = [tmp_path / "a.en", tmp_path / "a.de"]
    for path, lines in zip(files, word_pairs(64), strict=True):
        path.write_text("\n".join(lines), encoding="utf-8")
    lines = output("examples/translator.py", *files, tmp_path, "--epochs", 20)[-3:]
    assert len({line.partition(": ")[2] for line in lines}) == 1


@pytest.mark.parametrize(
    ("script", "data", "task"),
    [
        ("classifier", "classes.csv", "classify"),
        ("tagger", "entities.jsonl", "tag"),
        ("language_model", "text.txt", "generate"),
        ("sentence_encoder", "scored.csv", "embed"),
    ],
)
def test_the_other_tasks(tmp_path, script, data, task):
    output(f"examples/{script}.py", task_files(tmp_path, 24) / data, tmp_path / "m.onnx")
    assert kx.load(tmp_path / "m.onnx").task == task


def test_export_scripts(tmp_path):
    model = shutil.copy(TESTS / "golden/1/translator.keras", tmp_path)
    for script, name in (("to_onnx.py", "a"), ("to_saved_model.py", "b")):
        output(f"export/{script}", model, tmp_path / name)
        assert kx.load(tmp_path / name).translate(["red cat"]) == ["rot Katze"]
    assert (tmp_path / "a").is_file()
    assert (tmp_path / "b").is_dir()


@pytest.mark.slow
def test_the_recipes(tmp_path):
    for side, lines in zip(("en", "de"), word_pairs(12), strict=True):
        parts = [f"{x}.lc.norm.tok" for x in ("train", "val", "test_2016_flickr")]
        for part in (*parts, "train", "newstest2013", "newstest2014"):
            (tmp_path / f"{part}.{side}").write_text("\n".join(lines), encoding="utf-8")
    small = ("--epochs", 2, "--num-layers", 1)
    assert "BLEU" in output("examples/multi30k.py", tmp_path, tmp_path / "a", *small)[-1]
    assert "BLEU" in output("examples/wmt14.py", tmp_path, tmp_path / "b", "--small")[-1]
    last = output("examples/shakespeare.py", tmp_path / "train.en", tmp_path / "c", "--small")[-1]
    held_out = (tmp_path / "c/validation.txt").read_text()
    loss = kx.load(tmp_path / "c/shakespeare.keras").score([held_out])["loss"]
    assert last == f"Validation loss {loss:.4f}"
