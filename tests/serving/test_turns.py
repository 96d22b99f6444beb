"""Large requests beside small ones: their turns, their end and their memory. Nothing is timed."""

import asyncio
import contextlib
import http.client
import itertools
import json
import platform
import random
import signal
import socket
import threading
import time

import numpy as np
import pytest
from servers import GOLDEN, serving
from support import run_code

import keras_xformer as kx
from keras_xformer import _turns
from keras_xformer._turns import Work, is_short_work_running, take_turn, urgent
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.serving import workers
from keras_xformer.serving.batching import Batcher
from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.predictions import predict, rerank
from keras_xformer.serving.schemas import PredictRequest, RerankRequest
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import Settings
from keras_xformer.tasks.text_methods import TextMethods

PATIENCE = 60  # Seconds, after which a test that hangs fails.
LARGE = ["x" * 40_000]
# Minutes of work, in one call of the runtime.
ENDLESS = {"num_beams": 16, "min_new_tokens": 50_000, "max_new_tokens": 50_000}


class Endless:
    """An answer that takes turns until it is stopped, or until `may_end` is set."""

    def __init__(self):
        self.calls, self.ended = threading.Semaphore(0), threading.Semaphore(0)
        self.may_end, self.begun = threading.Event(), []

    def __call__(self, texts, earlier):
        self.begun.append(texts)
        self.calls.release()
        try:
            while not self.may_end.wait(0.001):
                take_turn()
            return texts
        finally:
            self.ended.release()


async def reached(semaphore):
    assert await asyncio.to_thread(semaphore.acquire, timeout=PATIENCE)


def with_batcher(test):
    asyncio.run(asyncio.wait_for(test(Batcher(8, lambda rows: None)), PATIENCE))


def echo(texts, earlier):
    return texts


@pytest.mark.parametrize(("key", "texts"), [("key", LARGE), ("key", ["a"] * 99), ("slow", ["a"])])
def test_a_small_request_passes_a_large_one_which_ends_with_its_client(key, texts):
    async def test(batcher):
        large = asyncio.create_task(batcher.run(key, endless := Endless(), texts))
        await reached(endless.calls)
        assert await batcher.run("key", echo, ["cat"]) == ["cat"]
        assert not endless.ended.acquire(blocking=False)
        large.cancel()
        await reached(endless.ended)
        assert await batcher.run(key, echo, texts) == texts
        assert len(endless.begun) == 1

    with_batcher(test)


def test_a_shared_call_goes_on_for_the_client_that_stays():
    async def test(batcher):
        endless = Endless()
        leaving, staying = (asyncio.create_task(batcher.run("key", endless, [x])) for x in "ab")
        await reached(endless.calls)
        leaving.cancel()
        assert await batcher.run("other", echo, ["cat"]) == ["cat"]
        endless.may_end.set()
        assert (await staying, endless.begun) == (["b"], [["a", "b"]])

    with_batcher(test)


def test_few_large_requests_run_at_once_and_one_that_left_the_queue_never_runs():
    async def test(batcher):
        endless, texts = Endless(), [[x * 40_000] for x in "abcd"]
        runs = [asyncio.create_task(batcher.run(object(), endless, x)) for x in texts]
        for _ in range(2):
            await reached(endless.calls)
        assert await batcher.run("key", echo, ["cat"]) == ["cat"]
        assert sorted(endless.begun) == texts[:2]
        runs[2].cancel()
        runs[0].cancel()
        await reached(endless.calls)
        endless.may_end.set()
        assert await asyncio.gather(runs[1], runs[3]) == [texts[1], texts[3]]
        assert endless.begun[2:] == [texts[3]]

    with_batcher(test)


@pytest.mark.parametrize(("texts", "is_given_back"), [(["cat"], False), (LARGE, True)])
def test_memory_is_given_back_after_a_large_request_only(monkeypatch, texts, is_given_back):
    monkeypatch.setattr(workers, "_HEAVY_SECONDS", PATIENCE)
    monkeypatch.setattr(workers, "_GIVE_BACK_AFTER_SECONDS", 0)
    monkeypatch.setattr(workers, "give_back_memory", (calls := threading.Semaphore(0)).release)

    async def test(batcher):
        for _ in range(2):
            await batcher.run("key", echo, texts)
        assert await asyncio.to_thread(calls.acquire, timeout=PATIENCE * is_given_back) == (
            is_given_back
        )

    with_batcher(test)


def test_long_work_pauses_for_short_work_but_does_not_starve(monkeypatch):
    """Its clock moves only as it works and waits."""
    now, short, long = [0.0], Work(), Work()
    long.seconds = 9
    monkeypatch.setattr(_turns, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(long._stopped, "wait", lambda seconds: now.append(now.pop() + seconds))

    def pause_after(seconds):
        now[0] = began = now[0] + seconds
        take_turn()
        return round(now[0] - began, 1)

    with long.running():
        assert (pause_after(1), is_short_work_running()) == (0, False)
        with urgent():
            assert [pause_after(x) for x in (0, 0.1, 1, 9)] == [2, 0.2, 2, 5]
        with short.running():
            assert (pause_after(1), is_short_work_running()) == (0, True)


@pytest.mark.parametrize(
    "name",
    [
        "2/gpt2.onnx",
        "4/llama_steps.onnx",
        pytest.param("2/gpt2.keras", marks=pytest.mark.slow),
        pytest.param("2/translator", marks=pytest.mark.slow),
    ],
)
def test_a_stop_ends_a_search_inside_the_runtime(monkeypatch, name):
    model = kx.load(GOLDEN / name)
    search = getattr(model, model.main_method)
    work, check, results = Work(), Work._check, []

    def stop_during_the_call(self):
        check(self)
        if self._cancel:
            threading.Timer(0.05, self.stop).start()

    def generate():
        with work.running():
            results.append(search(["red cat"], **ENDLESS))
        results.append("stopped")

    monkeypatch.setattr(Work, "_check", stop_during_the_call)
    (thread := threading.Thread(target=generate, daemon=True)).start()
    thread.join(PATIENCE)
    assert results == ["stopped"]
    assert search(["red cat"], min_new_tokens=2, max_new_tokens=2)[0]


TEXT = " ".join(random.Random(0).choices("red cat and big dog house".split(), k=6000))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("3/question_answerer", lambda m: [x[1:] for x in m.answer(["cat"], TEXT)]),
        ("1/sentence_encoder", lambda m: m.embed([TEXT])),
        ("3/tagger", lambda m: [(x.start, x.end, x.score) for x in m.tag([TEXT])[0]]),
        ("3/modernbert_reranker", lambda m: m.relevance([("cat", TEXT[:60])] * 256)),
    ],
)
def test_an_encoder_takes_turns_in_short_calls_with_the_same_results(monkeypatch, name, call):
    model, sizes = kx.load(GOLDEN / f"{name}.onnx", threads=1), []
    expected, run = call(model), model.engine.run

    def counted(feeds):
        sizes.append(feeds["input_ids"].size)
        return run(feeds)

    monkeypatch.setattr(model.engine, "run", counted)
    with Work().running():
        np.testing.assert_allclose(call(model), expected, atol=1e-5)
    assert max(sizes) <= 1024 < sum(sizes) / 3


def test_a_search_that_takes_turns_holds_few_long_sequences(monkeypatch):
    model, rows = kx.load(GOLDEN / "4/llama_steps.onnx"), []

    def search(ids, options):
        rows.append(len(ids))
        return {"sequences": np.ones((len(ids), 1), int), "scores": np.zeros(len(ids))}

    monkeypatch.setattr(model, "_search", search)
    with Work().running():
        for limit in (20, 1000, 8000):
            model.generate(["red"] * 3, num_beams=16, max_new_tokens=limit)
    assert rows == [3, 2, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["num_beams", "num_return_sequences"])
def test_a_server_refuses_a_wide_search_of_a_long_prompt(monkeypatch, name):
    model, prompts = kx.load(GOLDEN / "4/llama_steps.onnx"), ["red", "red cat and dog"]
    ((longest,),) = model.start_continuations(prompts[1:], None, {}, {})
    monkeypatch.setattr(
        "keras_xformer.tasks.generate.SEARCH_TOKENS_IN_TURN", 3 * len(longest.prompt)
    )
    options = {"max_new_tokens": 1, "do_sample": name != "num_beams"}
    model.generate(prompts, **options, **{name: 4})
    with Work().running():
        model.generate(prompts, **options, **{name: 3})
        with pytest.raises(ValueError, match=f"4 beams or samples of a prompt .* `{name}`"):
            model.generate(prompts, **options, **{name: 4})


@pytest.mark.parametrize(
    ("query", "document", "start"),
    [(9.0, 0.1, "`query` has"), (0.1, 9.0, "`documents.1` has"), (0.6, 0.6, "`documents.1` with")],
)
def test_a_reranking_names_the_text_that_is_too_long(query, document, start):
    model = kx.load(GOLDEN / "3/modernbert_reranker.onnx")
    query, document = (" cat" * int(share * model.max_length) for share in (query, document))
    with (
        contextlib.closing(Service({"m": model}, Settings())) as service,
        pytest.raises(ApiError, match=f"^{start}"),
    ):
        asyncio.run(rerank(service, RerankRequest(query=query, documents=["cat", document])))


def test_a_stop_ends_the_tokenizing_of_many_texts(monkeypatch):
    model, work, read = kx.load(GOLDEN / "1/sentence_encoder.onnx"), Work(), []

    def encode_batch(self, texts):
        read.append(len(texts))
        work.stop()
        return [[5, 3]] * len(texts)

    monkeypatch.setattr(Tokenizer, "encode_batch", encode_batch)
    with work.running():
        model.embed(["red " * 10_000] * 50)
    assert read == [2]


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_a_document_is_read_and_written_in_many_turns(monkeypatch, format):
    model, turns = kx.load(GOLDEN / "2/translator.onnx"), itertools.count()
    monkeypatch.setattr(Work, "_take_turn", lambda self: next(turns))
    with Work().running():
        job = model.document_job("Red cat.<br>\n\n" * 100, format)
        reading = next(turns)
        job.run(lambda texts: ["rot Katze"] * len(texts))
    assert reading > 100 and next(turns) > reading + 100


@pytest.mark.parametrize("name", ["1/tagger", "2/bert_tagger", "3/tagger"])
def test_a_tagger_gives_a_long_text_in_pieces_the_logits_of_the_whole(name):
    model = kx.load(GOLDEN / f"{name}.onnx", threads=1)
    frame, size, generator = model.tokenizer.frame, model.max_length, np.random.default_rng(0)
    edge = 1024 // size * (size // 2) + size  # The longest text that is one piece.
    rows = []
    for length in (9, edge, edge + 1, 2 * edge - size, 2 * edge - size + 1, 1777):
        inner = length - len(frame.opening) - len(frame.closing)
        ids = generator.integers(5, len(model.tokenizer), inner).tolist()
        rows.append([*frame.opening, *ids, *frame.closing])
    assert [len(model._pieces(row)) for row in rows[:5]] == [1, 1, 2, 2, 3]
    done = []
    for row, found in zip(rows, model._forward(rows, 64, done.append), strict=True):
        (whole,) = TextMethods._forward(model, [row], 1, None)
        np.testing.assert_allclose(found[: len(row)], whole, atol=1e-5)
    assert sum(done) == len(rows)


def test_a_request_for_millions_of_fillings_is_refused():
    service = Service({"m": kx.load(GOLDEN / "3/masked_language_model.onnx")}, Settings())
    body = {"inputs": ["[MASK] cat [MASK]"] * 2048, "options": {"top_k": 10**6}}
    with pytest.raises(ApiError, match="a reply may have 250,000"):
        asyncio.run(predict(service, PredictRequest.model_validate(body)))
    body["inputs"] = ["red [MASK]"]
    (result,) = asyncio.run(predict(service, PredictRequest.model_validate(body)))["results"]
    assert len(result["masks"][0]) == len(service.models["m"].model.tokenizer)


MEMORY = """
import re, keras_xformer as kx
from keras_xformer.runtime.memory import give_back_memory

def megabytes():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1000

model = kx.load({path!r}, threads=1)
model.tag(["red cat"])
sizes = [megabytes()]
model.tag(["red cat and big dog " * 5000])
sizes.append(megabytes())
model.predict([[5] * 20_000])
sizes.append(megabytes())
give_back_memory()
print(*(x - sizes[0] for x in [*sizes[1:], megabytes()]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It reads /proc, and trims glibc.")
def test_a_long_text_takes_little_memory_and_a_large_calls_is_given_back():
    printed = run_code(MEMORY.format(path=str(GOLDEN / "1/tagger.onnx")))
    in_pieces, whole, after = map(int, printed.split())
    assert in_pieces < 70 < whole and after < 25


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 2])
def test_the_server_ends_during_a_search(signals):
    with serving(GOLDEN / "2/gpt2.onnx", "--max-tokens", 10**5, "--threads", 1) as server:
        client = http.client.HTTPConnection(*server.address)
        client.request("POST", "/v1/predict", json.dumps({"inputs": ["red"], "options": ENDLESS}))
        server.wait_for('kx_batch_rows_count{model="gpt2"}', lambda count: count == 1)
        small = {"inputs": ["red"], "options": {"max_new_tokens": 2}}
        assert server.send("/v1/predict", small)[0] == 200
        server.process.send_signal(signals[0])
        with contextlib.suppress(ConnectionError):
            while True:  # Until it has stopped listening.
                socket.create_connection(server.address).close()
                time.sleep(0.02)
        assert server.process.poll() is None  # It would finish the request.
        if signals[1:]:
            server.process.send_signal(signals[1])
        else:
            client.close()
        assert server.process.wait(PATIENCE) == 0
        assert server.log.count("\n") == 1, server.log
