"""The batcher, the kept caches and the generator's limits, without a server."""

import asyncio
import queue

import pytest
from servers import GOLDEN

import keras_xformer as kx
from keras_xformer.generation import scheduler
from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.kept_caches import KeptCaches
from keras_xformer.serving import batching
from keras_xformer.serving.batching import Batcher
from keras_xformer.serving.errors import as_api_error
from keras_xformer.serving.metrics import GenerationMetrics, Metrics


def test_waiting_requests_share_a_call_and_a_large_one_takes_turns():
    calls = []

    def answer(numbers, earlier):
        calls.append(numbers)
        return [12 // int(number) for number in numbers]

    async def requests():
        batcher = Batcher(1, lambda rows: None)
        parts = [("a", "11112"), ("a", "3"), ("b", "4"), ("a", "0"), ("a", "6")]
        runs = (batcher.run(key, answer, [*numbers]) for key, numbers in parts)
        return await asyncio.gather(*runs, return_exceptions=True)

    large, three, four, zero, six = asyncio.run(requests())
    assert (large, three, four, six) == ([12, 12, 12, 12, 6], [4], [3], [2])
    assert isinstance(zero, ZeroDivisionError)
    assert calls[:2] == [[*"1111"], [*"306"]]


def test_long_texts_take_turns_with_other_requests():
    calls, long = [], "x" * 200_000

    def answer(texts, earlier):
        calls.append(([*map(len, texts)], earlier))
        return texts

    async def requests():
        batcher = Batcher(8, lambda rows: None)
        await asyncio.gather(*(batcher.run("key", answer, x) for x in ([long] * 2, ["cat"])))

    asyncio.run(requests())
    assert calls == [([200_000, 3], 0), ([200_000], 1)]


def test_clients_that_ask_again_at_once_end_up_in_one_batch(monkeypatch):
    monkeypatch.setattr(batching, "_LINGER_SHARE", 1e9)
    monkeypatch.setattr(batching, "_LINGER_SECONDS", 60)
    calls = []

    def answer(names, earlier):
        calls.append("".join(sorted(names)))
        return names

    async def client(batcher, name, requests):
        for _ in range(requests):
            assert await batcher.run("key", answer, [name]) == [name]

    async def clients():
        batcher = Batcher(8, lambda rows: None)
        early = asyncio.create_task(client(batcher, "a", 3))
        for _ in range(2):  # Until its first call has begun.
            await asyncio.sleep(0)
        await asyncio.gather(early, client(batcher, "b", 2), client(batcher, "c", 2))

    asyncio.run(clients())
    assert calls == ["a", "abc", "abc"]


def test_kept_caches_stay_within_their_budget_and_share_a_beginning():
    def cache_of(ids=()):
        cache = ArrayCache(1, 1, 1, 1)
        cache.reserve(len(ids))
        cache.tokens[0], cache.parts[0][0, 0, : len(ids), 0] = list(ids), ids
        return cache

    texts = [[first, *range(100, 150)] for first in range(3)]
    kept = KeptCaches(cache_of, 2 * cache_of(texts[0]).nbytes)
    for text in texts:
        kept.keep(cache_of(text), 0)
    assert kept.take([*texts[0], 9]).lengths == [0]
    shared = kept.take([*texts[1][:5], 9, 9])
    assert shared.parts[0][0, 0, : shared.lengths[0], 0].tolist() == texts[1][:5]
    assert [kept.take([*text, 9]).lengths for text in texts[1:]] == [[51], [51]]
    assert kept.nbytes == 0


@pytest.mark.parametrize(("rows", "tokens", "most"), [(3, 9999, 3), (9, 70, 5)])
def test_a_batch_keeps_to_its_limits_and_a_failing_row_fails_alone(monkeypatch, rows, tokens, most):
    """Within 70 tokens all five begin, and some must wait again as they grow."""
    model, sizes, outcomes = kx.load(GOLDEN / "3/llama.onnx"), [], queue.Queue()
    prompts = ["red", "cat", "dog", "big", "and"]
    options = {"min_new_tokens": 30, "max_new_tokens": 30}
    replies = [own[0] for own in model.start_continuations(prompts, None, options, {})]
    step, cells = scheduler.step, []

    def failing(decoder, batch, cache):
        sizes.append(len(batch))
        cells.append(len(batch) * max(len(x.texts[0]) for x in batch))
        if replies[1] in batch and len(replies[1].new) == 5:
            raise MemoryError
        return step(decoder, batch, cache)

    monkeypatch.setattr(scheduler, "STEPS_RESERVED", 4)
    monkeypatch.setattr(scheduler, "step", failing)
    monkeypatch.setattr(scheduler, "MAX_BATCH_TOKENS", tokens)
    generator = scheduler.Scheduler(
        model.host_decoder(), rows, 10**6, GenerationMetrics(Metrics(), "m")
    )
    generator.submit(
        [
            scheduler.Job(x, lambda piece, i=i: outcomes.put((i, piece)))
            for i, x in enumerate(replies)
        ]
    )
    texts, ended = [""] * 5, 0
    while ended < 5:
        index, piece = outcomes.get(timeout=30)
        has_failed = isinstance(piece, MemoryError)
        texts[index] = None if has_failed else texts[index] + piece
        ended += has_failed or bool(piece.finish_reason)
    generator.close()
    expected = model.generate(prompts, **options)
    assert (texts, max(sizes)) == ([expected[0], None, *expected[2:]], most)
    assert max(cells) <= tokens


def test_a_failure_is_logged_without_its_message(capsys):
    text = "a user's words"
    try:
        raise KeyError(text)
    except KeyError as error:
        refusal = as_api_error(error)
    log = capsys.readouterr().err
    assert (refusal.status, "KeyError" in log, text in log + str(refusal)) == (500, True, False)
