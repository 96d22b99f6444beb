"""Speculation, the cache and kept prompts, on models whose logits are scripted."""

import copy
import json
import pickle

import numpy as np
import pytest
from servers import GOLDEN, assistant_file, schema_format

import keras_xformer as kx
from keras_xformer.generation import decoder as decoding
from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.completion import Completion, Prompt, steps_alone
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.generation.loop import search_ids
from keras_xformer.generation.options import SearchOptions


class Scripted(Decoder):
    """Its logits after a text are `rule(text)`. It notes how many tokens each call reads."""

    least_chance = 0.6

    def __init__(self, tokenizer, rule, context=10_000):
        super().__init__(tokenizer, context, TokenRules([]))
        self.rule, self.calls = rule, []

    def new_cache(self, rows=1):
        return ArrayCache(rows, 1, 1, 1)

    def forward(self, ids, cache, first_row=0, last=1, exact=True):
        self.calls.append(sum(map(len, ids)))
        logits = []
        for text, new in zip(cache.tokens[first_row:], ids, strict=False):
            text += new
            assert len(text) <= self.context
            logits.append([self.rule(text[: len(text) - n]) for n in reversed(range(last))])
        return np.array(logits, "float32")


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file())


def following(tokenizer, script):
    """A model that writes the script, and then ends."""
    one_hot, script = np.eye(len(tokenizer)) * 30, [*script, *[tokenizer.end_id] * 99]
    return Scripted(tokenizer, lambda text: one_hot[script[len(text)]])


def write(decoder, prompt, **options):
    return search_ids(decoder, [prompt], SearchOptions().updated(**options))[0]


def test_a_repeated_text_takes_few_calls_and_no_guess_passes_the_end(model):
    words, end = list(range(10, 110)), model.tokenizer.end_id
    prompt = [*words, end, 7, 8, 9]
    decoder = following(model.tokenizer, prompt + words)
    assert write(decoder, prompt, max_new_tokens=500)[0] == [*words, end]
    assert len(decoder.calls) < 20
    for limit in (1, 2, 33):
        assert write(decoder, prompt, max_new_tokens=limit)[0] == words[:limit]


def test_guessing_stops_while_guesses_fail_and_begins_again(model):
    """Runs of five come again and again, each time with another token after them."""
    misleading = [token for odd in range(20, 120) for token in (10, 11, 12, 13, odd)]
    random = np.random.default_rng(0)
    noise = random.integers(10, 14, 400).tolist()
    decoder = following(model.tokenizer, misleading[:100] + noise + misleading[:100] * 2)
    write(decoder, misleading[:100], max_new_tokens=400)
    assert sum(decoder.calls[1:]) < 1.5 * 400
    decoder.calls.clear()
    write(decoder, misleading[:100], max_new_tokens=600)
    assert max(decoder.calls[-5:]) > 8


@pytest.mark.parametrize("context", [16, 1000])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 3}, {"top_p": 0.7, "seed": 1}]
)
def test_speculation_changes_no_token_and_no_score(model, context, options):
    table = np.full((len(model.tokenizer),) * 2, -30.0)
    table[:, 10:18] = np.random.default_rng(1).normal(0, 4, (len(table), 8))
    decoder = Scripted(model.tokenizer, lambda text: table[text[-1]] + text[0] % 2, context)
    plain = write(decoder, [10, 11], max_new_tokens=200, speculate=False, **options)
    steps, decoder.calls = len(decoder.calls), []
    assert write(decoder, [10, 11], max_new_tokens=200, **options) == plain
    assert len(decoder.calls) < 0.9 * steps


def test_a_grammars_fixed_text_is_guessed(model):
    value = {"a rather long name": True, "and another one": None}
    constraints = {"response_format": schema_format({"const": value})}
    decoder = Scripted(model.tokenizer, lambda text: spelling_lengths)
    spelling_lengths = [len(piece) for piece in model.tokenizer.pieces]
    options = SearchOptions(max_new_tokens=99)
    completion = Completion(decoder, Prompt([9], model.tokenizer.decode), options, [], constraints)
    list(steps_alone(completion))
    assert json.loads(completion.take()) == value
    assert len(decoder.calls) < len(completion.new) / 4


def test_samples_share_one_prefill(model):
    decoder = following(model.tokenizer, [9] * 400)
    options = SearchOptions().updated(temperature=1.0, seed=0, num_return_sequences=8)
    search_ids(decoder, [[9] * 300], options._replace(max_new_tokens=2))
    assert sum(decoder.calls) == 300 + 2 * 8


def test_a_cache_moves_its_rows_keys_with_their_tokens():
    random, cache = np.random.default_rng(0), ArrayCache(2, 1, 1, 1)
    for _ in range(200):
        for row, text in enumerate(cache.tokens):
            cache.truncate(row, random.integers(len(text) // 2, len(text) + 1))
            new = random.integers(0, 2, random.integers(1, 60)).tolist()
            cache.reserve(len(text) + len(new))
            text += new
            for part in cache.parts:  # A key depends on all tokens before it.
                part[row, 0, : len(text), 0] = np.cumsum(text)
        choices = [None, *range(len(cache))]
        cache.select(
            [choices[i] for i in random.integers(len(choices), size=random.integers(1, 6))]
        )
        for row, text in enumerate(cache.tokens):
            assert cache.parts[1][row, 0, : len(text), 0].tolist() == np.cumsum(text).tolist()


def test_a_chat_reuses_only_what_a_new_cache_would_compute_alike(model, monkeypatch):
    """In int8, rounding depends on which tokens share a call."""
    monkeypatch.setattr(decoding, "PREFILL_TOKENS", 8)
    kind, calls = type(model.host_decoder()), []
    forward = kind.forward

    def noting(self, ids, cache, *arguments, **options):
        calls.append((cache.lengths[0], ids[0]))
        return forward(self, ids, cache, *arguments, **options)

    monkeypatch.setattr(kind, "forward", noting)
    messages = [{"role": "user", "content": "the big dog and the red cat " * 2}]
    messages += [model.chat(messages, max_new_tokens=9).message, {"role": "user", "content": "a"}]
    replies = []
    for _ in ("warm", "cold"):
        calls.clear()
        replies.append((model.chat(messages, max_new_tokens=9, logprobs=True).logprobs, [*calls]))
        model.engine.kept.clear()
    (warm, warm_calls), (cold, cold_calls) = replies
    assert warm == cold
    assert warm_calls[0][0] >= 16
    assert warm_calls == cold_calls[-len(warm_calls) :]


def test_a_copied_cache_goes_its_own_way(model):
    cache = model.new_cache()
    model.next_logits([[5, 6, 7]], cache)
    other = copy.deepcopy(cache)
    model.next_logits([[5, 9, 9, 9]], other)
    expected = model.next_logits([[5, 6, 7, 8]], model.new_cache())
    assert model.next_logits([[5, 6, 7, 8]], cache) == pytest.approx(expected, abs=1e-4)


def test_the_cache_of_another_model_is_refused():
    """These two have caches of one shape."""
    int8, int4 = (kx.load(GOLDEN / "4" / f"{kind}_steps.onnx") for kind in ("int8", "int4"))
    for call in (int4.step, int4.next_logits):
        for cache in (int8.new_cache(), None):
            with pytest.raises(ValueError, match="this model's `new_cache`"):
                call([[5, 6]], cache)
    cache = int8.new_cache()
    int8.step([[5, 6]], cache)
    other, its_cache = pickle.loads(pickle.dumps((int8, cache)))
    assert other.step([[5, 6, 7]], its_cache) == int8.step([[5, 6, 7]], cache)


def test_an_export_without_logits_takes_constraints_that_change_nothing():
    old = kx.load(GOLDEN / "2" / "llama.onnx")
    options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 1, "num_return_sequences": 2}
    prompts = ["the cat", "", "the big dog"]
    assert old.generate(prompts, frequency_penalty=0, **options) == old.generate(prompts, **options)
    assert old.chat("the", logprobs=False, **options) == old.chat("the", **options)


def test_a_reply_ends_with_the_context_even_before_min_new_tokens():
    steps, old = (kx.load(GOLDEN / x) for x in ("4/llama_steps.onnx", "2/llama.onnx"))
    reply = steps.chat("the cat", min_new_tokens=300)
    assert (reply, reply.finish_reason) == (old.chat("the cat", min_new_tokens=300), "length")
