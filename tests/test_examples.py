"""The examples and the export scripts run as their docstrings say."""

import re
import runpy
import shutil
import sys

import pytest
import tones
from pictures import class_folders, stripes
from support import ROOT, TESTS, entities, questions, run, task_files, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.slow


def output(script, *arguments):
    result = run(ROOT / script, *arguments)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout.splitlines()


@pytest.fixture
def example(monkeypatch, capsys, shallow_tiny):
    """Runs one in this process, where Keras is seeded, and gives the lines that it prints."""

    def example(name, *arguments, folder="examples"):
        script = str(ROOT / f"{folder}/{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return example


@pytest.mark.rehearsal
def test_own_model(tmp_path):
    assert output("examples/own_model.py", tmp_path / "m.onnx")[-1] == "[1. 0.]"


@pytest.mark.rehearsal
def test_translator(example, tmp_path):
    sources, targets = word_pairs(8)
    files = [tmp_path / "a.en", tmp_path / "a.de"]
    for path, lines in zip(files, (sources, targets), strict=True):
        path.write_text("\n".join(lines), encoding="utf-8")
    names = ["translator.keras", "translator.onnx", "translator"]
    lines = example("translator", *files, tmp_path, "--epochs", 80)
    assert lines[-3:] == [f"{name}: {targets[0]}" for name in names]
    assert kx.load(tmp_path / "translator.onnx").translate(sources) == targets


@pytest.mark.rehearsal
def test_transcriber(example, tmp_path):
    recordings, texts = tones.examples(128, most_words=1)
    for index, (samples, _) in enumerate(recordings):
        tones.write_wave(tmp_path / f"{index}.wav", samples)
    rows = (f"{index}.wav,{text}\n" for index, text in enumerate(texts))
    (table := tmp_path / "clips.csv").write_text("path,text\n" + "".join(rows))
    lines = example("transcriber", table, tmp_path / "m.onnx", "--epochs", 12)
    assert lines[-1] == f"0.wav: {texts[0]}"


@pytest.mark.rehearsal
def test_classifier(example, tmp_path):
    last = example("classifier", task_files(tmp_path, 128) / "classes.csv", tmp_path / "m.onnx")[-1]
    texts = word_pairs(128)[0]
    labels = ["cat" if "cat" in text else "other" for text in texts]
    assert [found.label for found in kx.load(tmp_path / "m.onnx").classify(texts)] == labels
    assert last.startswith(f"{texts[0]} [Prediction(label='{labels[0]}'")


@pytest.mark.rehearsal
def test_image_classifier(example, tmp_path):
    last = example("image_classifier", class_folders(tmp_path / "a", 128), tmp_path / "m.onnx")[-1]
    assert last.startswith(f"{tmp_path}/a/across/00.png [Prediction(label='across'")
    assert kx.load(tmp_path / "m.onnx").score(*stripes(20, seed=1))["accuracy"] == 1


@pytest.mark.rehearsal
def test_tagger(example, tmp_path):
    last = example("tagger", task_files(tmp_path, 960) / "entities.jsonl", tmp_path / "m.onnx")[-1]
    texts = word_pairs(960)[0]
    found = kx.load(tmp_path / "m.onnx").tag(texts)
    assert [[(x.start, x.end, x.label) for x in row] for row in found] == [*map(entities, texts)]
    assert last.startswith(f"{texts[0]} [Entity(")
    assert re.findall(r"label='(\w+)'", last) == [label for *_, label in entities(texts[0])]


@pytest.mark.rehearsal
def test_language_model(example, tmp_path):
    text = "the cat got fat.\n" * 2500  # Lines of 17 begin at every place in a window of 64.
    (data := tmp_path / "text.txt").write_text(text)
    printed = "\n".join(example("language_model", data, tmp_path / "m.onnx"))
    exported = kx.load(tmp_path / "m.onnx")
    assert exported.generate([text[:20]], max_new_tokens=30) == [text[20:50]]
    (sample,) = exported.generate([text[:20]], temperature=0.8, seed=0)
    assert sample.startswith(text[20:28])
    assert printed.endswith(text[:20] + sample)


@pytest.mark.rehearsal
def test_sentence_encoder(example, tmp_path):
    data = task_files(tmp_path, 256) / "scored.csv"
    last = example("sentence_encoder", data, tmp_path / "m.onnx")[-1]
    first, second, scores = kx.read_scored_pairs(data)
    assert last == f"{first[0]} -> {first[0]}"  # It is among the second texts too.
    encoder = kx.load(tmp_path / "m.onnx")
    cosines = (encoder.embed(first) * encoder.embed(second)).sum(axis=1)
    assert (cosines > 0.5).tolist() == [score > 0 for score in scores]


@pytest.mark.rehearsal
def test_question_answerer(example, tmp_path):
    rows = [row for row in zip(*questions(400), strict=True) if row[2]]
    (data := tmp_path / "a.csv").write_text(
        "\n".join(map(",".join, [("question", "context", "answer"), *rows]))
    )
    last = example("question_answerer", data, tmp_path / "m.onnx")[-1]
    asked, contexts, answers = zip(*rows, strict=True)
    assert last.startswith(f"{asked[0]} Answer(text='{answers[0]}'")
    assert kx.load(tmp_path / "m.onnx").score(asked, contexts, answers)["exact_match"] > 0.9


@pytest.mark.rehearsal
def test_pretraining(example, tmp_path):
    (corpus := tmp_path / "a.txt").write_text("red cat\nbig dog\n" * 64)
    (data := tmp_path / "a.csv").write_text("text,label\nred cat,small\nbig dog,large\n")
    assert example("pretraining", corpus, data, tmp_path / "m.onnx")[-1] == "[MASK] cat -> red"
    found = kx.load(tmp_path / "m.onnx").classify(["red cat", "big dog"])
    assert [x.label for x in found] == ["small", "large"]


def test_ask_documents(example, tmp_path):
    """The models are random, so transformers' own say which paragraph and span are right."""
    from checkpoints import checkpoint

    encoder = checkpoint("bert")[0]
    reranker, judge, tokenizer = checkpoint("bert", "ForSequenceClassification", num_labels=1)
    reader = checkpoint("distilbert", "ForQuestionAnswering")[0]
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.txt").write_text("red cat\n\n\nbig dog")
    (tmp_path / "inner/b.MD").write_text("\ngreen house\n")
    places = {"red cat\n": "a.txt, line 1", "big dog": "a.txt, line 4"}
    places["green house\n"] = "inner/b.MD, line 2"
    best = max(places, key=lambda x: judge(**tokenizer("dog?", x, return_tensors="pt")).logits)
    last = example("ask_documents", tmp_path, "dog?", encoder, reranker, reader)[-1]
    answer, place = last.split(" (")
    assert answer in best
    assert place == f"{tmp_path}/{places[best]})"


def test_export_scripts(example, tmp_path):
    model = shutil.copy(TESTS / "golden/1/classifier.keras", tmp_path)
    expected = [("cat", pytest.approx(0.944776, abs=1e-4))]
    for script, name in (("to_onnx", "a"), ("to_saved_model", "b")):
        example(script, model, tmp_path / name, folder="export")
        assert kx.load(tmp_path / name).classify(["red cat"]) == expected
    assert (tmp_path / "a").is_file()
    assert (tmp_path / "b").is_dir()


@pytest.mark.rehearsal
def test_the_wmt14_recipe(tmp_path):
    """`test_gpu_benchmark.py` runs the other two."""
    for side, lines in zip(("en", "de"), word_pairs(12), strict=True):
        for part in ("train", "newstest2013", "newstest2014"):
            (tmp_path / f"{part}.{side}").write_text("\n".join(lines), encoding="utf-8")
    assert "BLEU" in output("examples/wmt14.py", tmp_path, tmp_path / "b", "--small")[-1]
