"""`predict` answers as its input comes, with one line for each line."""

import json
import subprocess
import sys

import pytest
from marks import slow
from support import TESTS, command

import keras_xformer as kx

TRANSLATOR = TESTS / "golden/1/translator.onnx"
WRITER = TESTS / "golden/1/language_model.onnx"
PREDICT = [sys.executable, "-m", "keras_xformer", "predict"]


def test_an_answer_comes_before_the_input_ends():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*PREDICT, TRANSLATOR], **pipes) as process:
        for text in ("red cat", "big dog"):
            print(text, file=process.stdin, flush=True)
            assert [process.stdout.readline().strip()] == kx.load(TRANSLATOR).translate([text])


def test_order_holds_across_parts_and_an_error_gives_its_line():
    lines = ["red cat", "", "big dog and house"] * 100
    options = ["predict", TRANSLATOR, "--batch-size", 4]
    result = command(*options, stdin="\n".join(lines))
    assert result.stdout.splitlines() == kx.load(TRANSLATOR).translate(lines)
    result = command(*options, stdin="\n".join([*lines, "cat " * 2000]))
    assert result.stderr.startswith("Error: Line 301 has ")


def test_equal_lines_in_different_parts_are_sampled_apart():
    options = ["--batch-size", 1, "--temperature", 1000, "--seed", 0, "--min-new-tokens", 9]
    result = command("predict", WRITER, *options, stdin="cat\n" * 6)
    assert len(set(result.stdout.splitlines())) == 6


ODD_LINES = [b"", b"\t ", b"a\x00b\x07", b"\x1b[1m", "a\u2028b\x85c\x0b\x0c".encode(), b"a\rb"]
ODD_LINES += ["\ufeff\N{CAT}é".encode(), b"</s><pad>", b'{"a": "\\', b"red cat"]


@pytest.mark.parametrize(
    "name", ["translator", "tagger", "classifier", slow("language_model"), "sentence_encoder"]
)
def test_one_line_for_each_line_whatever_it_holds(name):
    lines = [*ODD_LINES, b"bad \xff\xfe", b"cat" * 2_000_000, *ODD_LINES]
    model, given = TESTS / f"golden/1/{name}.onnx", b"\n".join(lines)
    text, as_json = (command("predict", model, *more, stdin=given) for more in ([], ["--json"]))
    results = text.stdout.splitlines()
    assert (len(results), text.returncode) == (22, 1)
    assert results[:10] == results[12:] or name == "sentence_encoder"  # Its last digits vary.
    values = [json.loads(line) for line in as_json.stdout.splitlines()]
    faults = [f"Error: {value['error']}" for value in values if "error" in value]
    assert [fault[:15] for fault in faults] == ["Error: Line 11 ", "Error: Line 12 "]
    notice = "Texts with characters that the vocabulary lacks"  # As these small ones do.
    assert [line for line in text.stderr.splitlines() if not line.startswith(notice)] == faults


def test_truncation_is_asked_for_and_counted():
    lines = "\n".join(["red cat", "cat " * 2000, "dog " * 100_000])
    options = ["--truncate", "--max-new-tokens", 2]
    result = command("predict", TRANSLATOR, *options, stdin=lines)
    assert result.returncode == 0
    assert result.stderr.splitlines() == [
        "Texts cut to the model's length: 2.",
        "Results that were cut at the limit that --max-new-tokens sets: 3.",
    ]
    assert [bool(line) for line in result.stdout.splitlines()] == [True] * 3


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    (tmp_path / "input").write_text("red cat\n" * 100_000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*PREDICT, TRANSLATOR, "--input", tmp_path / "input"], **pipes
    ) as process:
        assert process.stdout.readline() == b"rot Katze\n"
        process.stdout.close()
        assert process.stderr.read() == b""
