"""The exports of a question answerer and of a masked language model, and their commands."""

import json

import pytest
import tensorflow as tf
from checkpoints import checkpoint
from servers import serving
from support import (
    SMALL,
    assert_same,
    command,
    export_and_load,
    questions,
    randomize,
    tokenizer,
    word_pairs,
)

import keras_xformer as kx

pytestmark = pytest.mark.slow

CONTEXTS = ["Zwo\u0308lf cats, 猫 and 🐈 big dogs' house. " * 5, "red cat", " ", "Größe: 12 small"]
QUESTIONS = ["big dog?", "cat", "cat", ""]
MASKED = ["[MASK] cat, and [MASK].", "red", "", "big [MASK]s [MASK][MASK] 猫"]


def served(saved, *columns):
    outputs = saved.engine.saved_model.serve(*(tf.constant(x, tf.string) for x in columns))
    return {name: x.numpy().tolist() for name, x in outputs.items()}


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_a_saved_model_answers_in_windows(is_checkpoint, tmp_path):
    if is_checkpoint:
        model = kx.from_pretrained(checkpoint("bert", "ForQuestionAnswering")[0], max_length=24)
    else:
        model = kx.QuestionAnswerer(tokenizer(), no_answer=True, max_length=24, **SMALL)
        randomize(model)
    asked, contexts, _ = questions(12)
    asked, contexts = QUESTIONS + asked, CONTEXTS + contexts
    expected = model.answer(asked, contexts)
    assert any(x.text for x in expected)
    saved = export_and_load(model, tmp_path / "saved")
    assert_same(saved.answer(asked, contexts), expected)
    raw = served(saved, asked, contexts)
    rows = zip(raw["text"], raw["spans"], raw["scores"], strict=True)
    assert_same([(text.decode(), *span, score) for text, span, score in rows], expected)
    assert served(saved, [], []) == {"text": [], "spans": [], "scores": []}


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_a_saved_model_fills_masks(is_checkpoint, tmp_path):
    if is_checkpoint:
        model = kx.MaskedLanguageModel.from_pretrained(checkpoint("mpnet", "ForMaskedLM")[0])
    else:
        model = randomize(
            kx.MaskedLanguageModel(kx.Tokenizer.train(word_pairs(9)[0], 600), **SMALL)
        )
    expected = model.fill(MASKED)
    saved = export_and_load(model, tmp_path / "saved")
    assert_same(saved.fill(MASKED), expected)
    raw = served(saved, MASKED)
    for texts, scores, masks in zip(raw["text"], raw["scores"], expected, strict=True):
        found = [
            [*zip(map(bytes.decode, a), b, strict=True)] for a, b in zip(texts, scores, strict=True)
        ]
        assert_same([mask for mask in found if mask[0][1]], masks)
    assert served(saved, []) == {"text": [], "scores": []}


def test_from_pretraining_to_int8_files_in_a_server(tmp_path):
    def run(line, **options):
        result = command(*line.split(), cwd=tmp_path, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    asked, contexts, answers = questions(640)
    rows = ("\t".join(row) for row in zip(asked, contexts, answers, strict=True))
    (tmp_path / "qa.tsv").write_text("\n".join(["question\tcontext\tanswer", *rows]))
    (tmp_path / "text.txt").write_text("\n".join([*contexts, *["animal colour"] * 200]))
    sizes = "--num-layers 1 --width 32 --dropout 0 --learning-rate 0.01"
    run(f"train fill --data text.txt --output fill.keras --epochs 8 {sizes}")
    run("train answer --from fill.keras --data qa.tsv --output answer.keras --learning-rate 0.01")
    for name in ("fill", "answer"):
        run(f"export {name}.keras {name}.onnx --quantize int8")
    assert json.loads(run("evaluate answer.onnx --data qa.tsv --json"))["exact_match"] > 0.9
    assert run("predict answer.onnx", stdin="animal\tred cat\n\ncolour\tbig dog") == "cat\n\n\n"
    assert run("predict fill.onnx --top-k 1", stdin="animal [MASK]") == "colour\n"
    with serving(tmp_path / "fill.onnx", tmp_path / "answer.onnx") as server:
        body = {"model": "answer", "inputs": [["colour", "big\tred cat"]]}
        (found,) = server.send("/v1/predict", body)[1]["results"]
        assert (found["text"], found["start"], found["end"]) == ("red", 4, 7)
        body = {"model": "fill", "inputs": ["[MASK] colour"], "options": {"top_k": 2}}
        ((best, _),) = server.send("/v1/predict", body)[1]["results"][0]["masks"]
        assert best["text"] == "animal"
