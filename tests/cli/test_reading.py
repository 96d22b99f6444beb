"""What the commands say about the files that they read."""

import json

import pandas
import pytest
import sacrebleu
from support import SMALL, TESTS, command, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.cli import train
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.translate import TranslationMethods

FILES, GOLDEN = TESTS / "data/files", TESTS / "golden"


def test_evaluate_says_how_it_read_and_names_unknown_labels():
    result = command(
        "evaluate", GOLDEN / "1/classifier.onnx", "--data", "unknown-labels.csv", cwd=FILES
    )
    assert result.stderr.splitlines() == [
        "Read unknown-labels.csv as a table: the text from 'text', the label from 'label'.",
        "  2 examples.",
        r"  2 classes: 'Cat' 1, 'Oth\ner\x1b[2J' 1.",
        "  For example: 'the cat sat' -> 'Cat'",
        r"The model lacks these labels, which count as mistakes 1 times: 'Oth\ner\x1b[2J'.",
    ]
    assert r"Oth\ner\x1b[2J" in result.stdout and "\x1b" not in result.stdout


def test_no_command_guesses_an_encoding():
    model, data = GOLDEN / "1/classifier.onnx", "the cat\ncafé\n".encode("cp1252")
    result = command("predict", model, stdin=data)
    assert result.returncode == 1 and [*map(bool, result.stdout.splitlines())] == [True, False]
    assert "Line 2 is not valid" in result.stderr and "--encoding" in result.stderr
    assert command("predict", model, "--encoding", "cp1252", stdin=data).returncode == 0
    result = command("predict", model, stdin="the cat".encode("utf-16-le"))
    assert (result.returncode, result.stdout) == (1, "") and "--encoding" in result.stderr
    result = command("translate", GOLDEN / "1/translator.onnx", FILES / "one-bad-byte.txt")
    assert (result.returncode, result.stdout) == (1, "")
    assert "is not valid utf-8" in result.stderr and "--encoding" in result.stderr


def test_conversations_need_a_checkpoint(tmp_path):
    result = command(
        "train", "generate", "--data", FILES / "instructions.json", "--output", tmp_path / "m.keras"
    )
    assert result.returncode == 1
    assert "holds conversations" in result.stderr and "--from" in result.stderr


@pytest.mark.slow
def test_a_language_model_scores_documents_and_a_long_file_alike(tmp_path):
    model, text = kx.load(GOLDEN / "1/language_model.onnx"), "the cat\ngot fat\n" * 4200
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text[:160]}))
    for name, document in (("a.txt", text), ("a.jsonl", text[:160])):
        result = command(
            "evaluate", GOLDEN / "1/language_model.onnx", "--data", tmp_path / name, "--json"
        )
        assert json.loads(result.stdout) == pytest.approx(model.score([document]), rel=1e-5)


class Echo(TranslationMethods):
    def translate(self, texts, **options):
        return [kx.Translation(text, 0.0) for text in texts]


@pytest.mark.parametrize(
    ("text", "splitting"),
    [
        ("猫在睡觉。", "zh"),
        ("猫が寝ています。", "char"),
        ("แมวกำลังนอน", "char"),
        ("Die Katze schläft gern.", "13a"),
    ],
)
@pytest.mark.slow
def test_bleu_splits_as_suits_the_language(text, splitting):
    assert Echo().score([text], [text])["bleu"] == pytest.approx(100)
    outputs, references = [text[: 3 + i % 20] for i in range(5000)], [text] * 5000
    scores, metric = Echo().score(outputs, references), sacrebleu.BLEU(tokenize=splitting)
    assert scores["bleu"] == pytest.approx(metric.corpus_score(outputs, [references]).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)
    assert scores.signature == str(metric.get_signature())


@pytest.mark.slow
def test_a_chinese_translator_keeps_its_best_epoch(tmp_path):
    files = ("--data", FILES / "en-zh-train.tsv", "--validation", FILES / "en-zh.tsv")
    recipe = ("--patience", 4, "--batch-size", 4, "--epochs", 8, "--learning-rate", 0.01)
    sizes = ("--num-layers", 1, "--width", 32, "--dropout", 0)
    log = command("train", "translate", *files, *recipe, *sizes, "--output", tmp_path / "m.keras")
    assert "val_bleu 100.000" in log.stderr
    scores = kx.load(tmp_path / "m.keras").score(*kx.read_pairs(FILES / "en-zh.tsv"))
    assert scores["bleu"] == pytest.approx(100) and "tok:zh" in scores.signature


def test_characters_that_the_vocabulary_lacks_are_counted(capsys):
    model = kx.Translator(tokenizer(), **SMALL)
    sources, targets = word_pairs(5000)
    model.dataset(["{red}", *sources, "cat"], ["rot", *targets, "Katře {"])
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.endswith("and so loses: 2. It lacks '{', '}', 'ř'.")
    exported = kx.load(GOLDEN / "1/classifier.onnx")
    for _ in range(2):
        exported.classify(["red Ł", "cat"])
    assert capsys.readouterr().err.splitlines() == [
        "Texts with characters that the vocabulary lacks, and so loses: 1. It lacks 'Ł'."
    ]


def test_label_vectors_and_data_frames_in_python():
    frame = pandas.DataFrame({"review": ["red cat", "dog"]})
    model = kx.Classifier(tokenizer(), ["a", "b", "c"], multi_label=True, **SMALL)
    targets = model.dataset(frame, [[1, 0, 1], [0, 1, 0]])[0][1]
    assert sorted(targets.tolist()) == [[0, 1, 0], [1, 0, 1]]
    with pytest.raises(ValueError, match="vectors of 2 zeros and ones, but the model has 3"):
        model.dataset(["cat", "dog"], [[1, 0], [0, 1]])
    assert kx.load(GOLDEN / "1/sentence_encoder.onnx").embed(frame).shape[0] == 2


def test_an_error_far_into_a_stream_gives_its_index():
    model, texts = kx.load(GOLDEN / "1/classifier.onnx"), iter([*["cat"] * 5000, None])
    with pytest.raises(kx.InputError, match="Text 5001 must be a string"):
        model.score(texts, ["cat"] * 5001)


def test_each_command_reads_its_own_split_and_sheet(tmp_path):
    frame = pandas.DataFrame({"text": [*"abcdef"], "label": "cat"})
    frame.assign(split=["train"] * 3 + ["dev"] * 2 + ["test"]).to_csv(tmp_path / "a.csv")
    with pandas.ExcelWriter(tmp_path / "a.xlsx") as book:
        frame[:4].to_excel(book, sheet_name="May")
        frame[4:].to_excel(book, sheet_name="June")

    def evaluate(line):
        return command("evaluate", GOLDEN / "1/classifier.onnx", *line.split(), cwd=tmp_path).stderr

    assert "  1 examples." in evaluate("--data a.csv")
    assert "  3 examples." in evaluate("--data a.csv --split train")
    assert "Name one of 'May', 'June' in --sheet" in evaluate("--data a.xlsx")
    assert "  2 examples." in evaluate("--data a.xlsx --sheet June")

    def texts(**given):
        options = {"validation": None, "validation_sheet": None} | given
        return ["".join(data[0]) for data in train._examples(TASKS["classify"], options, {})]

    assert texts(data=tmp_path / "a.csv", validation=tmp_path / "a.csv") == ["abc", "de"]
    assert texts(data=tmp_path / "a.xlsx", sheet="May", validation_sheet="June") == ["abcd", "ef"]


def test_an_answer_that_is_not_in_its_context_is_not_scored(tmp_path):
    (tmp_path / "a.csv").write_text(
        "question,context,answer\nWho?,the cat sat,The Cat\nHow much?,it rose by 15%,0.15"
    )
    model = next(GOLDEN.glob("*/question_answerer.onnx"))
    result = command("evaluate", model, "--data", tmp_path / "a.csv")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Question 2 has the answer '0.15', which is not in its context" in result.stderr
