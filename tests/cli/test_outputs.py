"""No command writes over what it reads, and a terminal obeys nothing that a text holds."""

import logging
import os
import shutil
import subprocess
import sys

import onnx
import pytest
from support import TESTS, command, quick_start

from keras_xformer.cli import display

GOLDEN = TESTS / "golden"
CODES, SHOWN = "\x1b]0;a\x07\x9b2J\r\x08", r"\x1b]0;a\x07\x9b2J\r\x08"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(GOLDEN / "2/translator.onnx", "m.onnx")
    shutil.copy(GOLDEN / "2/translator.keras", "m.keras")
    shutil.copytree(GOLDEN / "2/translator", "saved")
    onnx.save(onnx.load("m.onnx"), "two.onnx", save_as_external_data=True, location="weights")
    for name in ("base", "adapter"):
        (tmp_path / name).mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "base/vocab.txt").write_text("red")
    (tmp_path / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    (tmp_path / "a.txt").write_text("red cat\n")
    (tmp_path / "link.html").symlink_to("m.keras")
    (tmp_path / "hard.onnx").hardlink_to("m.keras")
    (tmp_path / "hard.keras").hardlink_to("a.txt")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "translate m.onnx a.txt --output m.onnx",
        "translate m.onnx a.txt --output base/../a.txt",
        "translate m.keras a.txt --output link.html",
        "translate link.html a.txt --output hard.onnx",
        "translate two.onnx a.txt --output weights",
        "translate saved a.txt --output saved/variables/variables.index",
        "translate saved a.txt --output saved/assets.extra/tokenizer.json",
        "translate base a.txt --output base/vocab.txt",
        "translate adapter a.txt --output base/config.json",
        "export m.keras hard.onnx",
        "export m.keras a.txt --format onnx --quantize int8 --sample a.txt",
        "export m.keras saved --sample saved/assets.extra/tokenizer.json",
        "attention m.keras cat --output link.html",
        "save-pretrained base base",
        "save-pretrained adapter base",
        "save-pretrained m.keras base --like base",
        "train translate --data a.txt --from m.keras --output m.keras",
        "train translate --source a.txt --target weights --output hard.keras",
    ],
)
def test_an_input_is_never_the_output(folder, line):
    def contents():
        return {x: x.is_file() and x.read_bytes() for x in folder.rglob("*")}

    before, result = contents(), command(*line.split())
    assert result.returncode == 1 and "itself. Choose another output." in result.stderr
    assert contents() == before


def test_another_file_in_a_models_folder_may_be_the_output(folder):
    (folder / "saved/notes.txt").write_text("old")
    for model in ("m.onnx", "two.onnx"):
        assert command("translate", model, "a.txt", "--output", "saved/notes.txt").returncode == 0
    assert (folder / "saved/notes.txt").read_text() == "rot Katze\n"


def shell(line):
    script = f'kx() {{ "{sys.executable}" -m keras_xformer "$@"; }}; {line}'
    options = {"capture_output": True, "text": True, "timeout": 100}
    return subprocess.run(["bash", "-c", script], env=quick_start(), **options)


@pytest.mark.slow
def test_what_a_shell_opens(folder):
    (folder / "log").write_text("old\n")
    result = shell(
        "kx translate m.onnx a.txt --output /dev/stdout >> log;"
        "kx translate m.onnx a.txt --output >(cat) | cat;"
        "kx translate m.onnx a.txt --output /dev/stderr;"
        "kx predict m.onnx < a.txt >> a.txt"
    )
    assert (folder / "log").read_text() == "old\nrot Katze\n"
    assert result.stdout == "rot Katze\n" and result.stderr.count("rot Katze\n") == 1
    assert "The standard output is the standard input itself" in result.stderr
    assert (folder / "a.txt").read_text() == "red cat\n"


def test_a_terminal_gets_escapes_and_a_pipe_gets_the_text(folder, monkeypatch, capsys):
    (folder / "a.md").write_text(f"```\n{CODES}\t.\n```\n", newline="")
    assert f"{CODES}\t." in command("translate", "m.onnx", "a.md").stdout
    main, terminal = os.openpty()
    command("translate", "m.onnx", "a.md", "--output", os.ttyname(terminal))
    assert f"{SHOWN}\t.".encode() in os.read(main, 999)
    with os.fdopen(terminal, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        display.emit([f"é{CODES}\t."])
        assert os.read(main, 999) == f"é{SHOWN}\t.\r\n".encode()


def test_errors_and_notices_show_escapes(capsys):
    assert r"\x1b]0;a\x07\x9b2J" in command("predict", "m.onnx", "--input", CODES).stderr
    display.say(CODES)
    logging.getLogger("keras_xformer.data").warning(CODES)
    assert capsys.readouterr().err == f"{SHOWN}\n{SHOWN}\n"
