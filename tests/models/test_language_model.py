"""Generating: sampling, repetition controls, windows, stops and streams."""

import itertools
import math

import numpy as np
import pytest
from marks import slow
from networks import Lookup, PlainDecoder, WithoutCache
from scipy import stats
from support import array, randomize

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENIZER = kx.Tokenizer.train(["abcde"], characters=True)
IDS = {letter: TOKENIZER.encode(letter)[0] for letter in "abcde"}
SHARES = np.array([0.4, 0.25, 0.2, 0.1, 0.05])


def scripted(rows):
    """A model in which each token's successors have the given probabilities."""
    table = np.full((len(TOKENIZER), len(TOKENIZER)), -40, "float32")
    for token, successors in rows.items():
        table[token, list(successors)] = np.log(list(successors.values()))
    return kx.LanguageModel(TOKENIZER, network=Lookup(table), max_length=4)


@pytest.fixture(scope="module")
def dice():
    return scripted({i: dict(zip(IDS.values(), SHARES, strict=True)) for i in IDS.values()})


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"do_sample": True}, SHARES),
        ({"temperature": 2.0}, SHARES**0.5),
        ({"top_k": 2}, SHARES[:2]),
        ({"top_p": 0.7}, SHARES[:3]),
        ({"temperature": 0.5, "top_k": 4, "top_p": 0.9}, SHARES[:3] ** 2),
    ],
)
def test_samples_follow_the_distribution_and_are_independent(dice, options, weights):
    texts = dice.generate(["a"] * 512, max_new_tokens=20, seed=1, batch_size=256, **options)
    draws = np.array([["abcde".index(letter) for letter in text] for text in texts])
    size, shares = len(weights), weights / weights.sum()
    assert draws.max() < size
    # Pairs of neighbouring steps, and of neighbouring texts.
    for a, b in ((draws[:, ::2], draws[:, 1::2]), (draws[::2], draws[1::2])):
        counts = np.bincount((a * size + b).ravel(), minlength=size**2)
        assert stats.chisquare(counts, np.outer(shares, shares).ravel() * a.size).pvalue > 0.001


@pytest.mark.every_backend
def test_a_seed_repeats_at_any_batch_size(dice):
    def sample(**options):
        return dice.generate(["a", "b", "c", "d"], do_sample=True, max_new_tokens=20, **options)

    assert sample(seed=5) == sample(seed=5, batch_size=1) != sample(seed=6)
    assert sample() != sample()
    assert len({text for texts in sample(seed=5, num_return_sequences=3) for text in texts}) == 12


def test_a_stored_seed_repeats(dice):
    model = kx.LanguageModel(
        TOKENIZER, network=dice.network, search_options={"top_k": 5, "seed": 0}
    )
    assert model.generate(["a"]) == model.generate(["a"]) != dice.generate(["a"])


@pytest.mark.every_backend
def test_repetition_controls(dice):
    assert dice.generate(["a"], max_new_tokens=4) == ["aaaa"]
    assert dice.generate(["b"], max_new_tokens=4, no_repeat_ngram_size=1) == ["acde"]
    assert dice.generate(["a"], max_new_tokens=8, no_repeat_ngram_size=2) == ["abacadae"]
    assert dice.generate(["aab"], max_new_tokens=4, no_repeat_ngram_size=3) == ["aaac"]
    # Seen logits double: a is -1.83 and b -2.77, beside c at -1.61 and d at -2.30.
    assert dice.generate(["a"], max_new_tokens=4, repetition_penalty=2.0) == ["bcaa"]


def test_the_loss_counts_each_token_once(dice):
    text = "abcdeaabbe"
    loss = -np.mean([math.log(SHARES["abcde".index(letter)]) for letter in text[1:] + "b"])
    assert dice.score([text, "", "cb"]) == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss)}, rel=1e-5
    )


@pytest.mark.every_backend
def test_stop_strings_the_end_token_and_blank_prompts():
    a, b, c, d, e = IDS.values()
    model = scripted({a: {b: 1}, b: {c: 1}, c: {d: 1}, d: {e: 1}, e: {TOKENIZER.end_id: 1}})
    assert model.generate(["a", "", "eeec", " \n"]) == ["bcde", "", "de", ""]
    for stop, expected in (("de", "bc"), (["e", "cde"], "b"), ("b", ""), ("ce", "bcde")):
        assert model.generate(["a"], stop=stop) == [expected]
        assert "".join(model.generate("a", stop=stop, stream=True)) == expected
    sequences, _ = model.generate_ids([TOKENIZER.encode("e") + TOKENIZER.encode("c"), [d]])
    assert [TOKENIZER.decode(row) for row in sequences] == ["de", "e"]
    assert list(model.generate([""], stream=True)) == []


def test_a_continuation_that_is_cut_says_so():
    a, b, c, *_ = IDS.values()
    model = scripted({a: {b: 1}, b: {c: 1}, c: {TOKENIZER.end_id: 1}})
    found = model.generate(["a", "b", ""], max_new_tokens=2)
    assert [(x, x.finish_reason) for x in found] == [("bc", "length"), ("c", "stop"), ("", "stop")]
    assert model.generate(["a"], max_new_tokens=2, stop="c")[0].finish_reason == "stop"
    assert model.generate(["a"], max_new_tokens=2, return_scores=True)[0].finish_reason == "length"
    for limit, reason in ((2, "length"), (3, "stop")):
        *_, last = model.generate("a", stream=True, max_new_tokens=limit)
        assert last.finish_reason == reason


def test_streamed_pieces_join_to_the_text_with_multi_byte_characters():
    a, cat, fat = IDS["a"], TOKENIZER.encode("猫")[:-1], TOKENIZER.encode("🐈")[:-1]
    rows = {first: {second: 1} for x in (cat, fat) for first, second in itertools.pairwise(x)}
    fork = {a: 0.5, cat[0]: 0.25, fat[0]: 0.25}
    model = scripted(rows | {a: fork, cat[-1]: fork, fat[-1]: fork})
    for seed in range(3):
        options = {"do_sample": True, "seed": seed, "max_new_tokens": 39}
        pieces = list(model.generate(["a"], stream=True, **options))
        assert ["".join(pieces)] == model.generate(["a"], **options)
        assert len(pieces) > 2
        assert {"猫", "🐈"} & set("".join(pieces))
        assert "\ufffd" not in "".join(pieces)


def greedy(model, ids, count):
    """A plain loop. A full context of 8 drops its oldest 2 tokens."""
    ids, start = list(ids), 0
    for _ in range(count):
        while len(ids) - start > 8:
            start += 2
        logits = array(model(np.array([ids[start:]])))[0, -1]
        ids.append(3 + int(logits[3:].argmax()))
    return ids[-count:]


@pytest.mark.every_backend
@pytest.mark.parametrize("own", [False, slow(True)])
def test_long_and_mixed_prompts_equal_a_plain_loop(own, long_prompts):
    sizes = {"num_layers": 2, "width": 8, "intermediate_dim": 8, "max_length": 8}
    model = kx.LanguageModel(
        TOKENIZER, **{"network": PlainDecoder(len(TOKENIZER))} if own else sizes
    )
    randomize(model, 1.0)
    prompts = [list(range(10, 10 + n)) for n in (3, 13, 8)]
    lengths = {"max_new_tokens": 9, "min_new_tokens": 9}
    sequences, _ = model.generate_ids(prompts, **lengths)
    assert sequences.tolist() == [greedy(model, prompt, 9) for prompt in prompts]
    if not own:
        plain = kx.LanguageModel(TOKENIZER, network=WithoutCache(model.network), max_length=8)
        beams = model.generate_ids(prompts, num_beams=3, **lengths)[0].tolist()
        assert beams[0] == plain.generate_ids(prompts[:1], num_beams=3, **lengths)[0][0].tolist()


@pytest.mark.slow
def test_it_learns_saves_and_keeps_line_ends(tmp_path):
    text = "the cat\ngot fat\n\n" * 40
    tokenizer = kx.Tokenizer.train([text], characters=True)
    model = kx.LanguageModel(tokenizer, num_layers=1, width=32, intermediate_dim=32, max_length=16)
    model.compile(learning_rate=0.02)
    model.fit(model.dataset([text], steps=300), verbose=0)
    model.save(tmp_path / "m.keras")
    assert kx.load(tmp_path / "m.keras").generate(["the"], max_new_tokens=31) == [text[3:34]]
