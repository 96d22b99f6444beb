"""The snippets of each page run, in order, and its links lead somewhere."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from support import ROOT, TESTS, questions, task_files, word_pairs

from keras_xformer.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Limiting|Your input ran out")]

STAND_INS = {
    "google-t5/t5-small": {"kind": "t5"},
    "sentence-transformers/all-MiniLM-L6-v2": {"kind": "bert"},
    "distilbert/distilroberta-base": {"kind": "roberta"},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"kind": "llama"},
    "distilbert/distilbert-base-cased-distilled-squad": {
        "kind": "distilbert",
        "head": "ForQuestionAnswering",
    },
    "cross-encoder/ms-marco-MiniLM-L6-v2": {
        "kind": "bert",
        "head": "ForSequenceClassification",
        "num_labels": 1,
    },
    "facebook/bart-large-mnli": {
        "kind": "bart",
        "head": "ForSequenceClassification",
        "id2label": {0: "contradiction", 1: "neutral", 2: "entailment"},
    },
}

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

RESULTS = {}  # The files that a command wrote, for other pages that have the same command.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, shallow_tiny):
    """The files that the pages name, and training cut to two steps."""
    monkeypatch.chdir(task_files(tmp_path, 8))
    sources, targets = word_pairs(8)
    reply = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "rot"}]
    files = {
        ("train.en", "test.en", "unlabelled.txt"): "\n".join(sources),
        ("train.de", "test.de"): "\n".join(targets),
        ("pairs.tsv", "held-out.tsv"): "\n".join(
            map("\t".join, zip(sources, targets, strict=True))
        ),
        ("train.conll", "test.conll"): "We O\nlike O\nParis B-LOC\n\nNASA B-ORG\n",
        ("plays.txt", "held-out.txt"): "ROMEO: The cat got fat.\n" * 9,
        ("questions.csv",): "\n".join(
            map(",".join, [("question", "context", "answer"), *zip(*questions(8), strict=True)])
        ),
        ("guide.md",): "# red cat\n",
        ("chats.jsonl",): json.dumps({"messages": reply}),
    }
    for names, text in files.items():
        for name in names:
            Path(name).write_text(text, encoding="utf-8")
    for name in ("train.csv", "test.csv"):
        shutil.copy("classes.csv", name)
    for name in ("pairs.csv", "held-out.csv"):
        shutil.copy("scored.csv", name)
    Path("ratings.csv").write_text("\n".join(f"{x},{len(x)}" for x in sources))
    for suffix in ("keras", "onnx"):
        shutil.copy(TESTS / f"golden/1/translator.{suffix}", f"en-de.{suffix}")
    shutil.copytree(ROOT / "export", "export", ignore=shutil.ignore_patterns("node_modules"))
    keras.config.set_max_epochs(1)
    keras.config.set_max_steps_per_epoch(2)
    yield
    keras.config.set_max_epochs(None)
    keras.config.set_max_steps_per_epoch(None)


def run_line(line, monkeypatch):
    """Our own command runs in this process, which has loaded Keras already."""
    if line.startswith("python3 -m venv"):
        return  # `.ci/run` runs these two, and one of them started this test.
    if not (found := re.fullmatch(r"(?:echo (.*) \| )?keras-xformer (.*)", line)):
        if shutil.which("npm") or "export/web" not in line:
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            subprocess.run(["bash", "-ec", line], check=True, env=os.environ | {"PATH": path})
    elif line in RESULTS:
        shutil.copy(RESULTS[line], ".")
    else:
        typed = io.BytesIO(shlex.split(found[1] or "Hello")[0].encode() + b"\n")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(typed)))
        main(arguments := shlex.split(found[2]))
        if arguments[0] in ("train", "export") and Path(arguments[-1]).is_file():
            RESULTS[line] = Path(arguments[-1]).resolve()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
    blocks = re.findall(r"```(python|sh)\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)
    names = {"__name__": "page"}
    for name, settings in STAND_INS.items():
        if any(name in code for _, code, _ in blocks):  # A folder of that name goes before the Hub.
            from checkpoints import checkpoint

            shutil.copytree(checkpoint(**settings)[0], name)
    for language, code, printed in blocks:
        if language == "python":
            capsys.readouterr()
            exec(code, names)
            assert not printed or capsys.readouterr().out == printed
        for line in code.splitlines() * (language == "sh"):
            run_line(line, monkeypatch)
