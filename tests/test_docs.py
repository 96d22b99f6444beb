"""The examples of each page run, in order, and print what the page shows.

`python` and `sh` blocks are run. A `text` block after one is its output, in which `...` stands for
a number's further decimals or, as the last line, for further lines. Training is cut to two eager
steps, except in a Python block that shows its output.

Small random models stand in for public checkpoints. So once a page has named a checkpoint, its
outputs are compared by the `hub` tests, which download the real ones. Only the server's page shows
outputs in `console` blocks, and a `hub` test compares those.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import pytest
from pictures import class_folders, photo
from servers import serving
from sounds import encoded, word
from support import ROOT, TESTS, command, questions, task_files, word_pairs

pytestmark = pytest.mark.filterwarnings("ignore:Limiting|Your input ran out|__array__")

STAND_INS = {
    "google-t5/t5-small": {"kind": "t5"},
    "sentence-transformers/all-MiniLM-L6-v2": {"kind": "bert"},
    "distilbert/distilroberta-base": {"kind": "roberta"},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"kind": "llama", "max_position_embeddings": 1024},
    "distilbert/distilbert-base-cased-distilled-squad": {
        "kind": "distilbert",
        "head": "ForQuestionAnswering",
    },
    "cross-encoder/ms-marco-MiniLM-L6-v2": {
        "kind": "bert",
        "head": "ForSequenceClassification",
        "num_labels": 1,
    },
    "google/vit-base-patch16-224": {"kind": "vit", "head": "ForImageClassification"},
    "facebook/dinov2-small": {"kind": "dinov2"},
    "facebook/bart-large-mnli": {
        "kind": "bart",
        "head": "ForSequenceClassification",
        "id2label": {0: "contradiction", 1: "neutral", 2: "entailment"},
    },
}

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVING = ROOT / "docs/serving.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)

RESULTS = {}  # The files that a command wrote, for other pages that have the same command.


class Block(NamedTuple):
    language: str
    code: str
    shown: str  # Its output, if the page shows one.

    @property
    def checkpoints(self):
        return [name for name in STAND_INS if name in self.code]


def blocks_of(page):
    return [Block(*found) for found in FENCE.findall(page.read_text(encoding="utf-8"))]


def runnable(page):
    return [block for block in blocks_of(page) if block.language in ("python", "sh")]


def needing_downloads(page):
    """The indices of the blocks that show an output, once the page has named a checkpoint."""
    blocks = runnable(page)
    first = next((i for i, block in enumerate(blocks) if block.checkpoints), len(blocks))
    return [i for i in range(first, len(blocks)) if blocks[i].shown]


def transcripts(page):
    """Each command of a `console` block that is followed by its output, with that output."""
    entry = r"^(?:\$|>>>) ((?:.*\\\n)*(?:[^'\n]|'[^']*')*)\n((?:(?!\$ |>>> |\.\.\. ).+\n)+)"
    consoles = [block.code for block in blocks_of(page) if block.language == "console"]
    found = [pair for code in consoles for pair in re.findall(entry, code, re.MULTILINE)]
    return [(line, shown) for line, shown in found if not line.endswith("\\")]


def matches(printed, shown):
    is_open = shown.endswith("\n...\n")
    parts = re.split(r"(?<=\d)\.\.\.", shown.removesuffix("...\n") if is_open else shown)
    pattern = r"\d*".join(map(re.escape, parts))
    return bool((re.match if is_open else re.fullmatch)(pattern, printed))


def test_only_digits_and_last_lines_may_vary():
    assert matches("score 0.2134 stop\n", "score 0.21... stop\n")
    assert matches("a\nb\nc\n", "a\n...\n")
    for printed in ("score 0.22 stop\n", "score 0.21 or stop\n", "score 0.21 stop\nmore\n", ""):
        assert not matches(printed, "score 0.21... stop\n")
    assert not matches("a b c\n", "a ... c\n")
    assert not matches("ab\nc\n", "a\n...\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_output_escapes_comparison(page):
    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
    for language, code, shown in blocks_of(page):
        assert language not in ("text", ""), f"This output follows no example:\n{code}"
        assert language in ("python", "sh") or not shown, f"This example is not run:\n{code}"
        assert language != "console" or code.startswith(("$ ", ">>> ")), code
        assert not re.search(r"""  # (\[|\{|["']|-?[\d.]+$)""", code, re.MULTILINE), (
            f"Show the output in a `text` block, and not in a comment:\n{code}"
        )
    assert page == SERVING or not transcripts(page)


@pytest.fixture
def folder(tmp_path, monkeypatch, shallow_tiny):
    """The files that the pages name."""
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
    for name in ("photos/train", "photos/test"):
        class_folders(Path(name), 4, ("cat", "dog"))
    photo(30, 40).save("cat.jpg")
    shutil.copy(TESTS / "golden/4/whisper.onnx", ".")
    for name in ("red", "green"):
        Path(f"{name}.wav").write_bytes(encoded(word(name)))
    Path("clips.csv").write_text("path,text\nred.wav,red\ngreen.wav,green\n")
    Path("talk.mp3").write_bytes(encoded(word("red"), format="mp3", codec="libmp3lame"))
    for suffix in ("keras", "onnx"):
        shutil.copy(TESTS / f"golden/1/translator.{suffix}", f"en-de.{suffix}")
    shutil.copytree(ROOT / "export", "export", ignore=shutil.ignore_patterns("node_modules"))


@contextlib.contextmanager
def brief_training():
    """Two steps, run eagerly: tracing them would take far longer than running them."""
    fit = keras.Model.fit

    def eager_fit(model, *arguments, **options):
        model.jit_compile, model.run_eagerly = False, True
        try:
            return fit(model, *arguments, **options)
        finally:
            model.run_eagerly = False

    keras.config.set_max_epochs(1)
    keras.config.set_max_steps_per_epoch(2)
    try:
        with mock.patch.object(keras.Model, "fit", eager_fit):
            yield
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)


def run_program(line):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"env": os.environ | {"PATH": path}, "capture_output": True, "encoding": "utf-8"}
    return subprocess.run(["bash", "-ec", line], **settings)


def run_line(line, results):
    """What a line of a shell prints. Our command runs in this process, which has Keras loaded."""
    if line.startswith("python3 -m venv"):
        return ""  # `.ci/run` runs these two, and one of them started this test.
    if "export/web" in line and not shutil.which("npm"):
        return ""
    if line in results:
        shutil.copy(results[line], ".")
        return ""
    if found := re.fullmatch(r"(?:echo (.*) \| )?keras-xformer (.*)", line):
        arguments = shlex.split(found[2])
        result = command(*arguments, stdin=shlex.split(found[1] or "Hello")[0] + "\n")
        if arguments[0] in ("train", "export") and Path(arguments[-1]).is_file():
            results[line] = Path(arguments[-1]).resolve()
    else:
        result = run_program(line)
    assert result.returncode == 0, f"{line}\n{result.stderr[-4000:]}"
    return result.stderr + result.stdout


def run_block(block, names, results):
    """What the block prints."""
    if block.language == "sh":
        with brief_training():
            return "".join(run_line(line, results) for line in block.code.splitlines())
    training = contextlib.nullcontext() if block.shown else brief_training()
    with training, contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(block.code, names)
    return printed.getvalue()


def check(printed, shown):
    assert matches(printed, shown), f"The page shows:\n{shown}\nThe example prints:\n{printed}"


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_page(page):
    blocks, names, uncompared = runnable(page), {"__name__": "page"}, needing_downloads(page)
    for name in {name for block in blocks for name in block.checkpoints}:
        from checkpoints import checkpoint

        shutil.copytree(checkpoint(**STAND_INS[name])[0], name)  # A folder goes before the Hub.
    for i, block in enumerate(blocks):
        printed = run_block(block, names, RESULTS)
        if block.shown and i not in uncompared:
            check(printed, block.shown)


@pytest.mark.hub
@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [*filter(needing_downloads, PAGES)], ids=lambda page: page.name)
def test_page_with_public_checkpoints(page):
    names = {"__name__": "page"}
    for block in runnable(page)[: needing_downloads(page)[-1] + 1]:
        printed = run_block(block, names, {})
        if block.shown:
            check(printed, block.shown)


@pytest.mark.hub
def test_the_servers_replies(tmp_path):
    sources = {
        "assistant.onnx": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
        "minilm.onnx": ["sentence-transformers/all-MiniLM-L6-v2"],
        "en-de.onnx": ["google-t5/t5-small", "--prefix", "translate English to German: "],
    }
    for name, (source, *flags) in sources.items():
        assert command("export", source, tmp_path / name, *flags).returncode == 0
    (start, announced), *requests = transcripts(SERVING)
    models = [re.sub(r"[\w-]+\.onnx", rf"{tmp_path}/\g<0>", x) for x in shlex.split(start)[2:]]
    assert requests
    with serving(*models) as server:
        assert announced.replace("http://127.0.0.1:8000", server.url) in server.log
        for line, shown in requests:
            program, url, flag, body = shlex.split(line)
            assert (program, flag) == ("curl", "-d")
            reply = server.send(url.removeprefix("http://127.0.0.1:8000"), body.encode())[1]
            check(json.dumps(reply, ensure_ascii=False, separators=(",", ":")) + "\n", shown)
