"""The light install, the Dockerfile's part of it, and the example for Ray Data."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from servers import GOLDEN, schema_format, serving
from support import ROOT, run, word_pairs

import keras_xformer as kx


def test_the_light_install_asks_for_the_versions_that_the_plain_one_does():
    plain, light = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "light")
    )
    assert {*light["dependencies"]} < {*plain["dependencies"]}
    assert (light["scripts"], light["requires-python"]) == (
        plain["scripts"],
        plain["requires-python"],
    )


@pytest.mark.rehearsal
def test_the_light_install_from_what_the_dockerfile_copies(tmp_path):
    for folder in re.findall(r"^COPY (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    environment, python = tmp_path / "environment", tmp_path / "environment/bin/python"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([python, "-m", "pip", "install", "--compile", tmp_path / "light"], check=True)
    sizes = [x.lstat().st_size for x in environment.rglob("*") if x.parent != environment]
    assert sum(sizes) < 400e6
    assert not [*environment.rglob("site-packages/keras"), *environment.rglob("tensorflow")]

    files = GOLDEN / "2/translator.onnx", GOLDEN / "3/llama.onnx"
    with serving(*files, python=python, PYTHONPATH="") as server:
        found = server.send("/v1/predict", {"model": "translator", "inputs": ["red cat"]})[1]
        assert found["results"][0]["text"] == "rot Katze"
        question = {"messages": [{"role": "user", "content": "a"}]}
        body = question | {"response_format": schema_format({"const": 7})}
        assert (
            server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == "7"
        )
        assert server.send("/page.js")[0] == 200

    def command(*arguments):
        line = [python.with_name("keras-xformer"), *arguments]
        return subprocess.run(line, input="red cat", capture_output=True, text=True)

    assert command("predict", files[0]).stdout == command("chat", files[1]).stdout == "rot Katze\n"
    for arguments in (
        ["predict", GOLDEN / "2/translator.keras"],
        ["predict", GOLDEN / "2/translator"],
        ["demo"],
    ):
        assert "the light install" in command(*arguments).stderr


@pytest.mark.rehearsal
def test_ray_data_scores_a_corpus(tmp_path):
    texts, path = word_pairs(300)[0], GOLDEN / "1/classifier.onnx"
    (tmp_path / "corpus.txt").write_text("\n".join([*texts, "dog " * 5000]))
    arguments = (path, tmp_path / "corpus.txt", tmp_path / "out", "--workers", 1)
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = run(ROOT / "examples/ray_scoring.py", *arguments, ABSENT_MODULES="keras", **local)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = [
        line for file in (tmp_path / "out").iterdir() for line in file.read_text().splitlines()
    ]
    rows = [row for row in map(json.loads, lines) if len(row["text"]) < 99]
    expected = zip(texts, (x.label for x in kx.load(path).classify(texts)), strict=True)
    assert sorted((row["text"], row["label"]) for row in rows) == sorted(expected)
    assert len(lines) == 301
