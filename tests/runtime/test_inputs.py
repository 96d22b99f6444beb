"""What the text methods do with texts that are long, blank, unreadable or no texts at all."""

import functools
import json

import numpy as np
import pandas
import pytest
from support import SMALL, TESTS, assert_close, command, randomize, tokenizer, word_pairs

import keras_xformer as kx

GOLDEN = TESTS / "golden"
BLANKS = ["", " \t", "\ufeff\u3000", "猫, 犬."]  # The vocabularies lack the last one's letters.
WORDS = " ".join(word_pairs(20)[0]).split()


@functools.cache
def golden(name):
    return kx.load(GOLDEN / f"{name}.onnx", threads=1)


def encoder(max_length=10, **settings):
    """The golden one, in whose vocabulary each of `WORDS` is one token."""
    model = kx.load(GOLDEN / "1/sentence_encoder.onnx", threads=1)
    vars(model).update(max_length=max_length, **settings)
    return model


def by_windows(model, words, room, **options):
    parts = [words[start : start + room] for start in range(0, len(words), room)]
    vectors = model.embed([" ".join(part) for part in parts], **options)
    return np.average(vectors, axis=0, weights=[*map(len, parts)])


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(("prompt", "room"), [("", 9), ("red dog ", 7)])
def test_a_long_text_is_the_mean_of_its_windows_by_length(prompt, room):
    model, counted = encoder(), []
    texts = [" ".join(WORDS[:count]) for count in (room + 1, room, 40)]
    expected = [by_windows(model, text.split(), room, prompt=prompt) for text in texts]
    found = model.embed(texts, prompt=prompt, batch_size=2, progress=counted.append)
    assert_close(found, np.array([*map(unit, expected)]))
    assert sum(counted) == 3
    assert_close(model.embed(texts, prompt=prompt, dimensions=5)[2], unit(expected[2][:5]))
    assert_close(encoder(normalize=False).embed(texts, prompt=prompt), np.array(expected))


def test_search_and_predict_read_long_texts_with_their_prompts():
    prompts = {"query": "red ", "document": "big dog "}
    model, text = encoder(prompts=prompts, default_prompt="query"), " ".join(WORDS)
    query = unit(by_windows(model, WORDS, 8, prompt="query"))
    document = unit(by_windows(model, WORDS, 7, prompt="document"))
    assert model.rank(text, [text])[0].score == pytest.approx(query @ document, abs=1e-5)
    assert_close(model.predict(["cat", text])[1], query)


@pytest.mark.slow
def test_a_keras_encoder_predicts_long_and_blank_texts():
    model = randomize(kx.SentenceEncoder(tokenizer(), max_length=10, truncate_dim=8, **SMALL))
    texts = ["cat", "", " ".join(WORDS[:18])]
    halves = model.embed([" ".join(WORDS[:9]), " ".join(WORDS[9:18])])
    long = unit(halves.sum(axis=0)) * np.linalg.norm(halves, axis=1).mean()
    expected = np.array([model.embed(["cat"])[0], np.zeros(8), long])
    assert_close(model.predict(texts, verbose=0), expected)


def test_what_an_encoder_refuses(monkeypatch):
    model = encoder()
    with pytest.raises(kx.InputError, match=r"Text 2 .* prompt is too long to repeat"):
        model.embed(["cat", "cat " * 9], prompt="red " * 5)
    with pytest.raises(ValueError, match="no prompt named 'qeury'"):
        model.embed(["cat"], prompt="qeury")
    monkeypatch.setattr("keras_xformer.tasks.embed.MAX_TEXT_LENGTH", 30)
    with pytest.raises(kx.InputError, match=r"Text 1 has 31 tokens, .* at most 30"):
        model.embed(["cat " * 30])


def test_a_prompt_must_fit_the_context_unless_it_is_cut():
    model, fitting = golden("3/language_model"), "the cat\ngot fat\n"
    long, options = "got fat\n" + fitting, {"max_new_tokens": 6}
    ids = model.tokenizer.encode(long)
    assert len(fitting) == model.max_length
    calls = [
        lambda: model.generate([long], **options)[0],
        lambda: "".join(model.generate(long, stream=True, **options)),
        lambda: model.tokenizer.continuation(model.generate_ids([ids], **options)[0][0].tolist()),
    ]
    (expected,) = model.generate([fitting], **options)
    for call in calls:
        with pytest.raises(kx.InputError, match="1 has 24 tokens, but the model takes at most 16"):
            call()
        with kx.truncating() as truncation:
            assert (call(), truncation.count) == (expected, 1)

    arguments = ("predict", GOLDEN / "3/language_model.onnx", "--max-new-tokens", 2)
    refused, cut = (command(*arguments, *x, stdin="cat " * 5) for x in ([], ["--truncate"]))
    assert (refused.returncode, refused.stdout, cut.returncode) == (1, "\n", 0)
    assert "--truncate" in refused.stderr and cut.stdout.strip("\n")


METHODS = [
    "1/classifier classify",
    "1/classifier probabilities",
    "1/classifier predict",
    "1/sentence_encoder embed",
    "1/sentence_encoder predict",
    "1/translator translate",
    "1/tagger tag",
    "1/language_model generate",
    "1/language_model score",
    "3/masked_language_model fill",
    "3/masked_language_model score",
    "3/question_answerer answer",
]


@pytest.mark.parametrize("case", METHODS)
def test_what_is_no_list_of_texts_is_a_type_error(case):
    name, method = case.split()
    wrong = [{"text": ["red cat"], "id": ["dog"]}, b"cat", [b"cat"], ["cat", None], ["cat", np.nan]]
    wrong += [[{"text": "cat", "label": "dog"}], pandas.DataFrame([["cat", "red", "dog"]])]
    if method != "score":  # Which needs no order.
        wrong.append({"red", "cat"})
    if method != "answer":
        wrong.append(pandas.DataFrame({"text": ["red cat"], "label": ["cat"]}))
    for texts in wrong:
        with pytest.raises(TypeError):
            getattr(golden(name), method)(texts)


def test_other_columns_must_be_lists_too():
    model, classifier = golden("1/sentence_encoder"), golden("1/classifier")
    for call in (
        lambda: model.rank("cat", {"a": "cat"}),
        lambda: model.score_ranking(["cat"], {"a": "cat"}, [0]),
        lambda: model.score_ranking(["cat"], ["cat", "dog"], {0: 1}),
        lambda: model.score({"a": "cat"}, ["dog"]),
        lambda: classifier.score({"cat", "dog"}, ["cat", "other"]),
        lambda: golden("3/question_answerer").answer(["animal"], {"context": "cat"}),
        lambda: kx.Tokenizer.train({"text": ["cat"]}),
    ):
        with pytest.raises(TypeError, match="Expected a list"):
            call()


def test_a_frames_question_and_context_are_known_by_name():
    model, frame = golden("3/question_answerer"), {"context": ["red cat"], "question": ["animal"]}
    assert model.answer(pandas.DataFrame(frame))[0].text == "cat"


@pytest.mark.parametrize("blank", BLANKS)
def test_a_blank_text_keeps_its_place_and_gets_a_blank_result(blank):
    model, texts = golden("1/classifier"), [blank, "red cat", ("cat", blank)]
    (own,) = model.classify(["red cat"])
    assert model.classify(texts) == [(None, 0), (own.label, pytest.approx(own.score)), (None, 0)]
    with kx.truncating():
        assert [len(x) for x in model.classify(texts, top_k=2)] == [0, 2, 0]
    assert model.probabilities(texts).sum(axis=1) == pytest.approx([0, 1, 0])
    assert (model.predict([blank]) == -1e9).all()

    model = encoder(prompts={"query": "red ", "document": "dog "}, default_prompt="query")
    assert np.linalg.norm(model.embed(texts[:2]), axis=1) == pytest.approx([0, 1])
    assert [(x.index, x.score > -2) for x in model.rank("cat", texts[:2])] == [(1, 1), (0, 0)]
    assert model.rank(blank, ["cat"])[0].score == -np.inf
    assert model.score_ranking(["cat"], [blank, "dog"], [0])["mrr_at_10"] == 0.5
    assert golden("3/question_answerer").answer([blank], "red cat") == [("", 0, 0, 0)]


def test_blank_texts_for_a_reranker_candidates_and_a_steered_reply():
    assert golden("3/modernbert_reranker").rank("cat", [" ", "dog"])[1] == (0, -np.inf, " ")
    judge = kx.load(GOLDEN / "2/bert.onnx", threads=1)
    judge.labels = ["contradiction", "entailment"]
    assert judge.classify([" "], candidates=["cat", "dog"]) == [(None, 0)]
    assert judge.classify([" "], candidates=["cat", "dog"], independent=True) == [[]]
    blank, other = golden("3/llama").generate([" ", "red"], logprobs=True, max_new_tokens=1)
    assert (blank, blank.finish_reason, len(other.logprobs)) == ("", "stop", 1)


def test_a_score_leaves_out_blank_texts_and_counts_unreadable_ones_as_wrong():
    model = golden("1/classifier")
    labels = [model.classify(["red cat"])[0].label] * 3
    assert model.score(["red cat", "\ufeff", "猫"], labels)["accuracy"] == 0.5


def test_the_command_gives_pythons_blank_results():
    for name, expected in (
        ("1/classifier", {"label": None, "score": 0}),
        ("1/sentence_encoder", {"embedding": [0] * len(encoder().embed(["cat"])[0])}),
    ):
        result = command("predict", GOLDEN / f"{name}.onnx", "--json", stdin="\n".join(BLANKS))
        assert [*map(json.loads, result.stdout.splitlines())] == [expected] * len(BLANKS)


def test_the_commands_say_that_a_reply_was_cut():
    arguments = (GOLDEN / "3/llama.onnx", "--max-new-tokens", 2, "--min-new-tokens", 2)
    lines = command("predict", *arguments, "--json", stdin="red\n \n").stdout.splitlines()
    assert [json.loads(line)["finish_reason"] for line in lines] == ["length", "stop"]
    assert "The reply was cut" in command("chat", *arguments, stdin="red").stderr
    reply = golden("3/llama").chat("red", max_new_tokens=2, min_new_tokens=2)
    assert reply.finish_reason == "length"
