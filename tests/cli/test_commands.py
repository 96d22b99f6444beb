"""The command line, as a user runs it."""

import json
import re
import shutil

import pytest
import sacrebleu
from marks import slow
from support import TESTS, after_reading, command, run_code, spawned, word_pairs

from keras_xformer.cli import main

SOURCES, TARGETS = word_pairs(20, seed=1)


def succeed(runner, line, cwd, stdin=""):
    result = runner(*line.split(), cwd=cwd, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result


def with_data(folder):
    sources, targets = word_pairs(1024)
    files = {
        "train.en": [*sources, ""],
        "train.de": [*targets, "Katze"],
        "test.en": SOURCES,
        "test.de": TARGETS,
        "test.tsv": map("\t".join, zip(SOURCES, ["ein Hund", *TARGETS[1:]], strict=True)),
        "empty": [],
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


@pytest.fixture(scope="module", params=[command, slow(spawned)])
def runner(request):
    """Only a process of its own shows that TensorFlow's logs are kept off the terminal."""
    return request.param


@pytest.fixture(scope="module")
def folder(runner, tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("cli"))
    result = succeed(
        runner,
        "train translate --source train.en --target train.de --output m.keras --num-layers 1 "
        "--width 32 --dropout 0 --batch-size 32 --learning-rate 0.01 "
        "--validation-source test.en --validation-target test.de",
        folder,
    )
    (folder / "log").write_text(result.stdout + result.stderr)
    if runner is spawned:
        *stages, last = succeed(runner, "export m.keras m.onnx", folder).stderr.splitlines()
        assert last == "Exported m.onnx, and checked it against the model."
        # A log names a stage that begins after half a minute, as on a busy machine.
        assert set(stages) <= {"Tracing and writing the model.", "Checking it against the model."}
    else:  # It has learned the same words.
        shutil.copy(TESTS / "golden/1/translator.onnx", folder / "m.onnx")
    return folder


@pytest.fixture(scope="module")
def pitfalls(tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("pitfalls"))
    for suffix in ("keras", "onnx"):
        name = f"m.{suffix}"
        shutil.copy(TESTS / f"golden/2/translator.{suffix}", folder / name)
        (folder / f"cut.{name}").write_bytes((folder / name).read_bytes()[:5000])
    (folder / "binary").write_bytes(bytes(range(256)))
    return folder


def test_training_reports_progress_and_nothing_else(folder):
    lines = (folder / "log").read_text().splitlines()
    assert lines[:2] == [
        "Read the sources from the lines of train.en, and the targets from train.de.",
        "  1,025 pairs.",
    ]
    assert lines[2] == "  For example: {!r} -> {!r}".format(*(side[0] for side in word_pairs(1)))
    assert lines[4] == "  20 pairs."
    dropped, start, *epochs, saved = lines[6:]
    assert dropped.endswith("blank on a side: 1.")
    assert "on 1,024 examples" in start
    assert [re.match(r"Epoch (\d+)/10 .* val_loss .* val_bleu", line)[1] for line in epochs] == [
        str(epoch) for epoch in range(1, 11)
    ]
    assert re.fullmatch(r"Saved m.keras, with logs in m.run. Epoch \d+ was the best.", saved)


def test_predict_writes_a_line_for_each_line(runner, folder):
    result = succeed(runner, "predict m.keras --input test.en --num-beams 1", folder)
    assert (result.stdout.splitlines(), result.stderr) == (TARGETS, "")
    result = succeed(runner, "predict m.onnx --json", folder, stdin="green\u2028cat\r\n\nbig")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["text"] for line in lines] == ["grün Katze", "", "groß"]
    assert -1 < lines[0]["score"] < 0


def test_evaluate_equals_sacrebleu(runner, folder):
    references = [["ein Hund", *TARGETS[1:]]]
    result = succeed(runner, "evaluate m.onnx --data test.tsv --json", folder)
    scores = json.loads(result.stdout)
    assert scores["bleu"] == sacrebleu.corpus_bleu(TARGETS, references).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(TARGETS, references).score
    assert scores["exact_match"] == 1 - 1 / len(TARGETS)


def test_training_goes_on_from_a_model(runner, folder):
    line = "train translate --data test.tsv --from m.keras --epochs 1 --output new/m.keras"
    assert float(re.search(r"accuracy ([\d.]+)", succeed(runner, line, folder).stderr)[1]) > 0.8
    assert (folder / "new/m.keras").exists()


TRAIN = "train translate --output m.keras"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --source nowhere --target test.de", "nowhere: No such file"),
        (f"{TRAIN} --source empty --target test.de", "empty is empty"),
        (f"{TRAIN} --data binary", "binary is damaged or not text"),
        (f"{TRAIN} --source train.en --target test.de", "has 1025 lines, but test.de has 20"),
        (f"{TRAIN} --source test.en", "either --source and --target, or --data"),
        (f"{TRAIN} --data test.tsv --epochs 0", "'--epochs'"),
        (f"{TRAIN} --data test.tsv --preset huge", "'tiny', 'base', 'big'"),
        (f"{TRAIN} --data test.tsv --width 30", "not a multiple of --num-heads"),
        (f"{TRAIN} --data test.tsv --from m.keras --width 8", "--width shapes a new model"),
        (f"{TRAIN} --data test.tsv --encoding nope", "'nope' is not a text encoding"),
        ("train translate --data test.tsv --output m.h5", "must be a .keras file"),
        ("train translate --data test.tsv --output empty/m.keras", "Cannot write empty/m.keras"),
        ("train juggle", "No such command"),
        ("predict nowhere.onnx --input test.en", "nowhere.onnx: No such file"),
        ("predict empty --input test.en", "empty is empty"),
        ("predict cut.m.keras --input test.en", "cut.m.keras is damaged"),
        ("predict cut.m.onnx --input test.en", "Cannot load cut.m.onnx. It is damaged"),
        ("predict . --input test.en", "not a SavedModel"),
        ("predict m.onnx --input test.en --num-beams 0", "--num-beams must be an integer"),
        ("predict m.onnx --beams 3", "No such option"),
        ("export m.onnx again.onnx", "must be a .keras file"),
        ("export cut.m.keras m.onnx", "damaged"),
        ("export m.keras m.keras --format onnx", "is the input m.keras itself"),
        ("export m.keras .", "is not a SavedModel"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(pitfalls, monkeypatch, capsys, line, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in pitfalls.iterdir()}

    monkeypatch.chdir(pitfalls)
    before = contents()
    with pytest.raises(SystemExit) as exit_info:
        main(line.split())
    out, error = capsys.readouterr()
    assert exit_info.value.code not in (0, None)
    assert (out, after_reading(error).count("\n")) == ("", 1)
    assert message in error
    assert contents() == before


def test_an_error_after_tensorflow_has_loaded_is_one_line(runner, pitfalls):
    line = f"{TRAIN} --data test.tsv --max-length 2"
    result = runner(*line.split(), cwd=pitfalls)
    assert result.returncode == 1
    assert re.fullmatch(r"Error: Source \d+ has \d tokens.*\n", after_reading(result.stderr))


def test_help_imports_nothing_heavy():
    code = """
        import sys
        from keras_xformer.cli import main
        main(["train", "translate", "--help"])
        assert not {"keras", "tensorflow", "numpy", "onnxruntime"} & set(sys.modules)
    """
    assert "--preset" in run_code(code)
