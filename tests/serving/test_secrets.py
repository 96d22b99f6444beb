"""What the kept caches give to whom, through a real server."""

import re

import pytest
from servers import assistant_file, serving
from support import word_pairs

import keras_xformer as kx

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG = " ".join(word_pairs(150, seed=77)[0])


@pytest.fixture(scope="module")
def server():
    with serving(assistant_file(), "--api-key", "ours", "--api-key", "theirs") as server:
        yield server


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file(), threads=1)


def ask(server, asked, key="ours", **fields):
    """The reply, and the prompt's tokens that were cached and those that were read."""
    path, name = (TEXT, "prompt") if isinstance(asked, str) else (CHAT, "messages")
    body = {name: asked, "max_tokens": 6, "min_tokens": 6, **fields}
    status, answer, _ = server.send(path, body, Authorization=f"Bearer {key}")
    assert status == 200, answer
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    reply = answer["choices"][0].get("message") or answer["choices"][0]["text"]
    return reply, cached, answer["usage"]["prompt_tokens"] - cached


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("form", [str, said])
def test_right_and_wrong_guesses_at_a_prompt_look_the_same(server, form):
    secret = f"{LONG} cat dog red big".split()
    ask(server, form(" ".join(secret)))
    for known in range(len(secret) - 4, len(secret)):
        for guess in ("cat", "dog", "red", "big"):
            # With a word after it, since a prompt's last token is always read.
            text = " ".join([*secret[:known], guess, "and", guess])
            assert ask(server, form(text))[1] == 0
    assert ask(server, form(" ".join(secret)))[1] == 0


def test_the_next_turn_reads_only_what_is_new_and_only_under_its_own_key(server, model):
    messages = said(f"big {LONG}")
    reply, cached, first = ask(server, messages)
    assert cached == 0 and first > 300
    later = [*messages, reply, *said("dog")]
    assert ask(server, later, "theirs")[1] == 0
    for again in (later, later, [*later[:2], *said("cat")]):  # Asked anew, and edited.
        reply, cached, _ = ask(server, again)
        assert cached >= first
        assert reply["content"] == model.chat(again, min_new_tokens=6, max_new_tokens=6)


def test_a_text_goes_on_from_its_continuation(server):
    reply, _, first = ask(server, f"red {LONG}")
    assert ask(server, f"red {LONG}{reply} dog")[1] >= first


def test_the_metrics_do_not_tell_that_a_planted_text_was_hit(server):
    def counted():
        text = server.send("/metrics", Authorization="Bearer ours")[1]
        return float(re.search(r'kx_tokens_total{kind="cached".* (.+)', text)[1])

    guess, before = ask(server, "big red", max_tokens=2, min_tokens=2)[0], counted()
    assert ask(server, f"big red{guess} dog")[1] > 0
    reply = ask(server, said("big red"))[0]
    cached = ask(server, [*said("big red"), reply, *said("dog")])[1]
    ask(server, "cat")  # A reply is counted just after it is sent.
    assert counted() == before + cached > before


def test_a_cache_key_shares_a_beginning_under_one_api_key(server):
    def cached(ending, key, cache_key):
        return ask(server, said(f"dog {LONG} {ending}"), key, prompt_cache_key=cache_key)[1]

    assert cached("cat", "ours", "app") == 0
    assert (cached("dog", "theirs", "app"), cached("dog", "ours", "other")) == (0, 0)
    assert cached("dog", "ours", "app") > 300


def test_only_the_given_keys_open_it(server):
    keys = ("ours", "theirs", "our", "ours theirs")
    statuses = [server.send("/v1/models", Authorization=f"Bearer {key}")[0] for key in keys]
    assert statuses == [200, 200, 401, 401]
