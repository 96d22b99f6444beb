"""`predict` answers as its input comes."""

import subprocess
import sys

from support import TESTS, run

import keras_xformer as kx

TRANSLATOR = TESTS / "golden/1/translator.onnx"
WRITER = TESTS / "golden/1/language_model.onnx"


def test_an_answer_comes_before_the_input_ends():
    command = [sys.executable, "-m", "keras_xformer", "predict", TRANSLATOR]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        for text in ("red cat", "big dog"):
            print(text, file=process.stdin, flush=True)
            assert [process.stdout.readline().strip()] == kx.load(TRANSLATOR).translate([text])


def test_order_holds_across_parts_and_an_error_gives_its_line():
    lines = ["red cat", "", "big dog and house"] * 100
    options = ["predict", TRANSLATOR, "--batch-size", 4]
    result = run("-m", "keras_xformer", *options, stdin="\n".join(lines))
    assert result.stdout.splitlines() == kx.load(TRANSLATOR).translate(lines)
    result = run("-m", "keras_xformer", *options, stdin="\n".join([*lines, "cat " * 2000]))
    assert result.stderr.startswith("Error: Line 301 has ")


def test_equal_lines_in_different_parts_are_sampled_apart():
    options = ["--batch-size", 1, "--temperature", 1000, "--seed", 0, "--min-new-tokens", 9]
    result = run("-m", "keras_xformer", "predict", WRITER, *options, stdin="cat\n" * 6)
    assert len(set(result.stdout.splitlines())) == 6
