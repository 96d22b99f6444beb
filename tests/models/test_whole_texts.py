"""A translator loses nothing: no sentence, no sign, no letter, no line, and no end unsaid."""

import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
from stand_in_translators import Scripted
from support import SMALL, TESTS, command, small_translator, word_pairs

import keras_xformer as kx
from keras_xformer.documents.protecting import Protector
from keras_xformer.inputs.texts import InputError
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.metrics import translation_report

GOLDEN = TESTS / "golden"
FOUR = "Hello. Goodbye. See you tomorrow. Do not open the door."
DOSE = "The dose must be ≤ 5 µg, not ≥ 5 µg."


def first_sentence(text):
    """As a model that was made for sentences treats several."""
    return text.partition(". ")[0].upper()


def forgetting(text):
    return " ".join(word for word in text.upper().split() if not word.startswith("X"))


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (FOUR, ["Hello.", "Goodbye.", "See you tomorrow.", "Do not open the door."]),
        ('He said "Go. Now." She left!', ['He said "Go.', 'Now."', "She left!"]),
        ("(It rained.) We stayed.", ["(It rained.)", "We stayed."]),
        ("I came. it rained! why? no idea", ["I came.", "it rained!", "why?", "no idea"]),
        ('"Is it?" asked Acme Inc. in May, approx. twice... and left (at last!) for good.', None),
        ("Name\tPrice", ["Name", "Price"]),
        ("Dr. J. Smith paid 3.5 percent.", None),
        ("Am 5. Mai kam der 3. Zug.", None),
        ("I am 25. She is 30.", ["I am 25.", "She is 30."]),
        ("Dear Anna,\n\nCome.\n- a cat\n- a dog", ["Dear Anna,", "Come.", "a cat", "a dog"]),
        ("12/25/2020", None),
    ],
)
def test_each_sentence_is_translated_and_put_back(text, sentences):
    model = Scripted(str.upper)
    assert model.translate([text]) == [text.upper()]
    assert sorted(model.seen) == sorted(sentences or [text])


def test_sentences_without_spaces_between_them_get_some_if_their_translations_need_them():
    words = {"猫は。": "A cat.", "犬は。": "A dog."}
    assert Scripted(words.get).translate(["猫は。犬は。"]) == ["A cat. A dog."]
    assert Scripted(str).translate(["猫は。犬は。"]) == ["猫は。犬は。"]


def test_a_wrapped_sentence_is_read_whole_and_keeps_its_lines():
    model = Scripted(str.upper)
    assert model.translate(["The cat got\nvery fat."]) == ["THE CAT GOT\nVERY FAT."]
    assert model.seen == ["The cat got very fat."]


def test_scores_are_summed_and_limits_hold_for_each_sentence():
    model, reported = Scripted(str.upper), []
    texts = [FOUR, "", "Hello. " * 300]
    found = model.translate(texts, return_scores=True, batch_size=7, progress=reported.append)
    assert [x.score for x in found] == [-len(FOUR) + 3, 0, -6 * 300]
    assert sum(reported) == 3
    assert model.translate(["Hello. Hello."], max_new_tokens=8) == ["HELLO. HELLO."]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["Hello.", FOUR], {"num_beams": 2, "num_return_sequences": 2}, "Text 2 has several"),
        (["A. B. Hello.", "Hello. " + "A cat " * 200], {}, "Text 2 has a sentence of"),
        (["Hello. " * 150_000], {}, "Text 1 has over 1,000,000 characters"),
    ],
)
def test_refusals_name_the_text(texts, options, message):
    with pytest.raises(InputError, match=message):
        Scripted(str.upper).translate(texts, **options)


def test_a_text_is_cut_only_on_request_and_then_at_a_sentence():
    model = Scripted(str.upper)
    fitting = (model.max_length - 1) // (len(model.tokenizer.encode("Hello.")) - 1)
    with kx.truncating() as truncation:
        found = model.translate(["Hello. " * 500, FOUR, "cat " * 500 + "ran. Hello."])
    assert found[:2] == [" ".join(["HELLO."] * fitting), FOUR.upper()]
    assert truncation.count == 2


def test_an_older_model_that_loses_sentences_is_refused_until_the_call_decides():
    model = Scripted(first_sentence, by_sentence=None)
    with pytest.raises(ValueError, match=r"Text 2 .* far shorter.*`by_sentence`"):
        model.translate(["Hello.", FOUR])
    assert model.translate([FOUR], by_sentence=True) == [FOUR.upper()]
    assert model.translate([FOUR], by_sentence=False) == ["HELLO"]
    assert Scripted(str.upper, by_sentence=None).translate([FOUR]) == [FOUR.upper()]


def test_a_sentence_for_which_the_model_writes_nothing_is_not_lost_among_others():
    model = Scripted(lambda text: "" if "Zork" in text else text.upper())
    assert model.translate(["Hello. Zork! Goodbye."]) == ["HELLO. Zork! GOODBYE."]


def test_a_summariser_gets_no_advice(capsys):
    assert Scripted(first_sentence, by_sentence=False).translate([FOUR]) == ["HELLO"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("function", [str.upper, forgetting])
@pytest.mark.parametrize("by_sentence", [True, False, None])
def test_what_the_vocabulary_lacks_comes_through(function, by_sentence, capsys):
    texts = [DOSE, "I love Łódź 👩\u200d👧, and 10³ of {cats}.", "😀", "Gru\u0308n"]
    assert Scripted(function, by_sentence).translate(texts) == [
        "THE DOSE MUST BE ≤ 5 µg, NOT ≥ 5 µg.",
        "I LOVE Łódź 👩\u200d👧, AND 10³ OF {cats}.",
        "😀",
        "GR�N",
    ]
    assert capsys.readouterr().err == ""


def test_each_of_several_results_has_the_signs():
    options = {"num_beams": 2, "num_return_sequences": 2}
    assert Scripted(str.upper).translate(["a ≥ b"], **options) == [["A ≥ B", "A ≥ B!"]]
    assert Scripted(forgetting).translate(["a ≥ b"], **options) == [["A ≥ B", "A! ≥ B!"]]


def test_rare_letters_of_a_crowded_vocabulary_are_still_translated():
    letters = "".join(map(chr, range(0x4E00, 0x5000)))
    model = Scripted(lambda _: "fine", tokenizer=kx.Tokenizer.train([letters, "fine X1 " * 9], 512))
    assert model.translate([letters[-9:], letters[-9:] + "😀"]) == ["fine", "fine😀"]


def test_a_result_that_was_cut_says_so(capsys):
    model = Scripted(str.upper)
    exact = len(model.tokenizer.encode("A CAT."))
    texts = ["A cat.", "A cat. A very fat cat.", ""]
    found = model.translate(texts, max_new_tokens=exact)
    assert [x.finish_reason for x in found] == ["stop", "length", "stop"]
    assert "cut at the limit that `max_new_tokens` sets: 1." in capsys.readouterr().err

    scored = pickle.loads(
        pickle.dumps(model.translate(texts, max_new_tokens=exact, return_scores=True))
    )
    assert [x.finish_reason for x in scored] == ["stop", "length", "stop"]
    assert [text for text, _ in scored] == found
    lines = TASKS["translate"].predict(model, texts, max_new_tokens=exact)
    assert [x["finish_reason"] for _, x in lines] == ["stop", "length", "stop"]


def test_the_command_takes_by_sentence_and_tells_of_cut_results(tmp_path):
    shutil.copy(GOLDEN / "1" / "translator.onnx", tmp_path / "m.onnx")
    lines = []
    with mock.patch.object(Protector, "would_lose", return_value=False):  # It has no full stop.
        for flag in ([], ["--by-sentence"], ["--no-by-sentence"]):
            arguments = ["predict", "m.onnx", "--max-new-tokens", 1, *flag]
            lines.append(command(*arguments, cwd=tmp_path, stdin="red cat and big dog. " * 9))
    undecided, split, whole = lines
    assert undecided.returncode == 1 and "--by-sentence" in undecided.stderr
    assert [len(x.stdout.split()) for x in (split, whole)] == [9, 1]
    assert whole.stderr.endswith("cut at the limit that --max-new-tokens sets: 1.\n")


@pytest.mark.parametrize(
    ("prefix", "text", "seen"),
    [
        ("", "Red cat. Big dog.", ["Red cat. Big dog."]),
        ("summarize: ", "Red cat. Big dog.", ["Red cat. Big dog."]),
        ("translate English to German: ", "Red cat. Big dog.", ["Red cat.", "Big dog."]),
        (
            "",
            "Translate to German: A cat. A dog.",
            [f"Translate to German: A {x}." for x in ("cat", "dog")],
        ),
        ("", "The <extra_id_0> cat", ["The <extra_id_0> cat"]),
    ],
)
def test_an_older_t5_is_split_only_where_it_is_told_to_translate(prefix, text, seen):
    model, asked = kx.load(GOLDEN / "2" / "t5.onnx"), []
    model.prefix, encode = prefix, model._encode_sources
    model._protector._lacks |= dict.fromkeys("RBAT", False)
    model._encode_sources = lambda texts, **x: asked.extend(texts) or encode(texts, **x)
    model.translate([text], max_new_tokens=1)
    assert asked == seen


# What `fit` learns.


def learned_from(sources, targets, **arguments):
    tokenizer = kx.Tokenizer.train([*sources, *targets], 300)
    model = kx.Translator(tokenizer, network=None, **SMALL, **arguments)
    model._learn_from(model.dataset(sources, targets), None)
    return model


SENTENCES, PARAGRAPHS = ["The cat ran."] * 20, ["The cat ran. The dog ran."] * 20


@pytest.mark.parametrize(
    ("sources", "targets", "given", "expected"),
    [
        (SENTENCES + PARAGRAPHS[:5], SENTENCES + PARAGRAPHS[:5], None, True),
        (PARAGRAPHS, PARAGRAPHS, None, False),
        (PARAGRAPHS, SENTENCES, None, False),
        (SENTENCES, PARAGRAPHS, None, False),
        (["May 5"] * 40 + ["5. Mai"] * 5, ["05-05"] * 45, None, False),
        (SENTENCES, SENTENCES, False, False),
        (PARAGRAPHS, PARAGRAPHS, True, True),
    ],
)
def test_fit_sets_by_sentence_unless_it_was_given(sources, targets, given, expected):
    assert learned_from(sources, targets, by_sentence=given).by_sentence is expected


def test_a_stored_model_learns_it_anew():
    model = learned_from(SENTENCES, SENTENCES)
    again = kx.Translator.from_config(json.loads(json.dumps(model.get_config())))
    assert again.by_sentence is True
    again._learn_from(again.dataset(PARAGRAPHS, PARAGRAPHS), None)
    assert again.by_sentence is False


def test_the_limit_follows_the_targets():
    model = learned_from(["cat"], ["dog " * 101])
    model.search_rules["banned_ids"] = [0, 1, 2]  # It never ends by itself.
    (ids,), _ = model.translate_ids([model.tokenizer.encode("cat")])
    assert 102 <= len(ids) <= 160
    model = small_translator()
    model._learn_from(model.dataset(*word_pairs(9)), None)
    assert model._spare_tokens == 50
    model._learn_from((np.array([[5, 2]]), None), np.full((1, 102), 5))
    assert model._spare_tokens == 150


@pytest.mark.parametrize("size", [100, 600])
def test_targets_keep_their_lines(size):
    targets = ["if cat:\n    dog\n\nend", "cat\r\ndog"]
    tokenizer = kx.Tokenizer.train(["cat", *targets], size)
    assert tokenizer.encode("cat\ndog") == tokenizer.encode("cat dog")  # For the other tasks.
    model = kx.Translator(tokenizer, **SMALL)
    dataset = model.dataset(["cat", "cat"], targets)
    written = [model.tokenizer.decode(x) for i in range(len(dataset)) for x in dataset[i][1]]
    assert sorted(written) == sorted(targets)


def test_targets_with_lines_that_the_vocabulary_lacks_are_refused():
    with pytest.raises(ValueError, match="Target 2 has a line break"):
        small_translator().dataset(["cat", "dog"], [["rot", "klein\n"], "rot\nKatze"])


def test_each_reference_is_an_example():
    dataset = small_translator().dataset(["cat", "dog", "red"], [["Katze", "rot"], "Hund", [" "]])
    assert (dataset.num_examples, dataset.num_dropped) == (3, 1)


@pytest.mark.slow
def test_train_summarize(tmp_path):
    animals = ["cat", "dog"] * 150
    rows = [{"document": f"A {x} ran. It was a big {x}.", "summary": f"{x}\nran"} for x in animals]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = ["--num-layers", 1, "--width", 32, "--num-heads", 2, "--intermediate-dim", 48]
    recipe = ["--epochs", 4, "--batch-size", 8, "--learning-rate", 0.01, "--dropout", 0]
    arguments = ["--data", "a.jsonl", "--output", "m.keras", *sizes, *recipe]
    done = command("train", "summarize", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    model = kx.load(tmp_path / "m.keras")
    texts = [row["document"] for row in rows[:2]]
    assert model.by_sentence is False
    assert model.translate(texts) == ["cat\nran", "dog\nran"]
    assert [line for line, _ in TASKS["translate"].predict(model, texts)] == [
        r"cat\nran",
        r"dog\nran",
    ]


# Measures.


def test_scores_are_the_libraries_own_with_several_references():
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    outputs = ["The cat sat on the mat.", "A dog's bone, 2 of them", "nothing alike"]
    references = [
        ["The cat is on the mat.", "A cat sat."],
        ["a dog had 2 bones"],
        ["nothing alike"],
    ]
    scores = translation_report(zip(outputs, references, strict=True))
    streams = [[x[0] for x in references], ["A cat sat.", None, None]]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    rouges = [scorer.score_multi(*pair) for pair in zip(references, outputs, strict=True)]
    assert scores == pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(outputs, streams).score,
            "chrf": sacrebleu.corpus_chrf(outputs, streams).score,
            **{name: np.mean([x[name].fmeasure for x in rouges]) for name in rouges[0]},
            "exact_match": 1 / 3,
        }
    )


def test_short_answers_other_scripts_and_lines_are_scored():
    perfect = Scripted(str.upper).score(["yes", "no way", "猫"], ["YES", ["no", "NO WAY"], "猫"])
    assert [perfect[x] for x in ("bleu", "rouge1", "exact_match")] == pytest.approx([100, 1, 1])
    for text, references in [("it's a dog", ["it's a dog"]), ("cat", ["it is a cat", "cat"])]:
        assert translation_report([(text, references)])["bleu"] == pytest.approx(100)
    assert translation_report([("кот спит", ["кот ест"])])["rouge1"] == 0.5
    assert translation_report([("a b", ["a\nb"]), ("a  b\nc", ["a b\r\nc"])])["exact_match"] == 0.5


@pytest.mark.parametrize(
    ("source", "target", "measure"),
    [
        ("What is the capital of France?", ["Paris", "In Paris"], "exact_match"),
        (FOUR * 3, "They part until tomorrow.", "rougeL"),
        (FOUR, "你好。再见。明天见。不要开门。", "bleu"),
        ("わたしはねこがとてもすきです。", "I really like cats.", "bleu"),
    ],
)
def test_the_measure_of_the_best_epoch_suits_the_targets(source, target, measure):
    assert TASKS["translate"].training.deciding_measure(([source], [target])) == measure
