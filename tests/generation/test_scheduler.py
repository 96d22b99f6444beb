"""The server's scheduler and its kept caches, without a server, and on a clock that counts work."""

import queue
import random
import threading
import types

import pytest
from servers import GOLDEN, assistant_file

import keras_xformer as kx
from keras_xformer._turns import is_short_work_running, urgent
from keras_xformer.generation import jobs, scheduler
from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.claims import Claim
from keras_xformer.generation.completion import Completion
from keras_xformer.generation.jobs import Job
from keras_xformer.generation.kept_caches import KeptCaches
from keras_xformer.generation.tools import ToolCall
from keras_xformer.serving import metrics
from keras_xformer.serving.metrics import GenerationMetrics, Metrics

WORDS = "red cat dog big and the".split()


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file(), threads=1)


class Rig:
    """A scheduler whose time passes as a real model's would: by weights, tokens and attention."""

    def __init__(self, model, monkeypatch, rows=32, cache_bytes=10**7, opening=()):
        self.model, self.now, self.reads, self.events = model, 0.0, [], []
        self._ended = queue.Queue()
        decoder = model.host_decoder()
        forward = decoder.forward

        def counted(ids, cache, first_row=0, *arguments, **options):
            held = cache.lengths[first_row:]
            self.now += 0.008 + sum(len(x) * (0.002 + n * 1e-5) for x, n in zip(ids, held))  # noqa: B905
            self.reads.append([*map(len, ids)])
            while self.events and self.events[0][0] <= self.now:
                self.events.pop(0)[1]()
            return forward(ids, cache, first_row, *arguments, **options)

        monkeypatch.setattr(decoder, "forward", counted)
        monkeypatch.setattr(scheduler, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        observer = GenerationMetrics(Metrics(), "m")
        self.scheduler = scheduler.Scheduler(decoder, rows, cache_bytes, observer, opening)

    def submit(self, prompts, count, **options):
        """The request, with each reply's `texts` and the time when it `ended`."""
        options |= {"min_new_tokens": count, "max_new_tokens": count}
        by_prompt = self.model.start_continuations(prompts, None, options, {})
        replies = [(x, y) for x, own in zip(prompts, by_prompt, strict=True) for y in own]
        request = types.SimpleNamespace(texts=[""] * len(replies), left=len(replies), ended=None)

        def deliver(index, piece):
            has_failed = isinstance(piece, Exception)
            request.texts[index] = piece if has_failed else request.texts[index] + piece
            request.left -= has_failed or bool(piece.finish_reason)
            if not request.left:
                request.ended = self.now
                self._ended.put(request)

        request.jobs = [
            Job(x, lambda y, i=i: deliver(i, y), True, Claim().for_text(text), began=self.now)
            for i, (text, x) in enumerate(replies)
        ]
        self.scheduler.submit(request.jobs)
        return request

    def wait(self):
        return self._ended.get(timeout=60)


@pytest.fixture
def rig(model, monkeypatch):
    made = []
    yield lambda own=model, **how: made.append(Rig(own, monkeypatch, **how)) or made[-1]
    for each in made:
        each.scheduler.close()


@pytest.mark.parametrize("cache_bytes", [0, 10**7])
@pytest.mark.parametrize("count", [1, 6])
def test_sixteen_choices_read_their_prompt_once(model, rig, count, cache_bytes):
    own, prompts = rig(rows=5, cache_bytes=cache_bytes), [words(200), words(9, 1)]
    options = {"do_sample": True, "seed": 3, "num_return_sequences": 16, "speculate": False}
    request = own.submit(prompts, count, **options)
    own.wait()
    read = sum(len(job.completion.prompt) for job in request.jobs[::16])
    assert sum(map(sum, own.reads)) == read + 32 * (count - 1)
    expected = model.generate(prompts, min_new_tokens=count, max_new_tokens=count, **options)
    assert request.texts == [text for texts in expected for text in texts]


@pytest.mark.parametrize("arrival", [0.1, 2.0, 9.0])
@pytest.mark.parametrize(
    ("prompts", "choices"),
    [([words(5, i) for i in range(128)], 1), ([words(600, i) for i in range(8)], 16)],
    ids=["many prompts", "long prompts"],
)
def test_a_small_request_waits_little_for_a_large_one(model, rig, prompts, choices, arrival):
    own = rig(cache_bytes=0)
    own.submit([words(40, 500)], 64, speculate=False)
    alone = own.wait()
    options = {"do_sample": True, "num_return_sequences": choices}
    own.events.append((own.now + arrival, lambda: own.submit([words(40, 500)], 64)))
    sent, large = own.now + arrival, own.submit(prompts, 300, **options)
    small = own.wait()
    assert (small.texts, large.ended) == (alone.texts, None)
    assert small.ended - sent < alone.ended + 1


def test_large_requests_share_a_full_batch_and_go_on_where_they_paused(model, rig):
    own, first, second = rig(rows=6), [words(5, i) for i in range(6)], WORDS[:5]
    own.events.append((0.5, lambda: own.submit(second, 3, speculate=False)))
    own.submit(first, 80, speculate=False)
    tokens = 0
    for prompts, count in ((second, 3), (first, 80)):
        request = own.wait()
        assert request.texts == model.generate(prompts, min_new_tokens=count, max_new_tokens=count)
        tokens += sum(len(job.completion.prompt) + count - 1 for job in request.jobs)
    assert sum(map(sum, own.reads)) == tokens


def test_a_long_prompt_is_read_while_small_requests_keep_coming(rig):
    own = rig()
    own.events += [(i / 2, lambda i=i: own.submit([words(3, i)], 60)) for i in range(200)]
    long = own.submit([words(600)], 2)
    while own.wait() is not long:
        pass
    assert own.events


def test_a_templates_own_opening_is_read_once(model, rig):
    start = words(30)
    (whole,) = model.start_continuations([start], None, {}, {})[0]
    own, prompts = rig(opening=whole.prompt), [f"{start} cat", f"{start} dog", start, "big"]
    request = own.submit(prompts, 1)
    own.wait()
    lengths = [len(job.completion.prompt) for job in request.jobs]
    assert sum(map(sum, own.reads)) == sum(lengths) - 2 * len(whole.prompt) + 1
    assert request.texts == model.generate(prompts, min_new_tokens=1, max_new_tokens=1)
    assert not any(job.cached_tokens for job in request.jobs)
    before_question = model.chat_prompt("QUESTION").partition("QUESTION")[0]
    assert model.chat_opening() == model.tokenizer.encode_with_ends(before_question)[0]


def test_memory_is_given_back_after_a_large_request(monkeypatch, rig):
    given_back = threading.Event()
    monkeypatch.setattr(metrics, "give_back_memory", given_back.set)
    rig().submit([words(600)], 1)
    assert given_back.wait(60)


def test_a_cancelled_request_gets_no_more_work(rig):
    own, counts = rig(), []

    def cancel():
        for job in large.jobs:
            job.is_cancelled = True
        counts.append(len(own.reads))
        own.submit(["cat"], 1)

    own.events.append((1.0, cancel))
    large = own.submit([words(600, i) for i in range(20)], 300)
    own.wait()
    own.scheduler.close()
    assert len(own.reads) == counts[0] + 1


@pytest.mark.parametrize(("rows", "tokens", "most"), [(3, 9999, 3), (9, 70, 5)])
def test_a_batch_keeps_to_its_limits_and_a_failing_row_fails_alone(
    monkeypatch, rig, rows, tokens, most
):
    """Within 70 tokens all five begin, and some must wait again as they grow."""
    model, step, sizes, cells = kx.load(GOLDEN / "3/llama.onnx"), scheduler.step, [], []
    (cat,) = model.start_continuations(["cat"], None, {}, {})[0]

    def failing(decoder, batch, cache):
        sizes.append(len(batch))
        cells.append(len(batch) * max(len(x.texts[0]) for x in batch))
        if any(x.prompt == cat.prompt and len(x.new) == 5 for x in batch):
            raise MemoryError
        return step(decoder, batch, cache)

    monkeypatch.setattr(scheduler, "STEPS_RESERVED", 4)
    monkeypatch.setattr(scheduler, "step", failing)
    monkeypatch.setattr(jobs, "MAX_BATCH_TOKENS", tokens)
    own = rig(model, rows=rows)
    own.submit(WORDS[:5], 30)
    texts, expected = (
        own.wait().texts,
        model.generate(WORDS[:5], min_new_tokens=30, max_new_tokens=30),
    )
    assert isinstance(texts.pop(1), MemoryError)
    assert (texts, max(sizes)) == ([expected[0], *expected[2:]], most)
    assert max(cells) <= tokens


def test_a_reply_whose_text_cannot_be_given_out_fails_alone(model, monkeypatch, rig):
    own, take = rig(), Completion.take
    (cat,) = model.start_continuations(["cat"], None, {}, {})[0]
    expected = model.generate(["red"], min_new_tokens=9, max_new_tokens=9)

    def failing(completion):
        if completion.prompt == cat.prompt and len(completion.new) > 3:
            raise RecursionError
        return take(completion)

    monkeypatch.setattr(Completion, "take", failing)
    own.submit(["red", "cat"], 9)
    *texts, failure = own.wait().texts
    assert (texts, type(failure)) == (expected, RecursionError)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_requests_gives_the_replies_of_each_alone(model, monkeypatch, rig, seed):
    monkeypatch.setattr(jobs, "MAX_BATCH_TOKENS", 400)
    monkeypatch.setattr(jobs, "SMALL_TOKENS", 60)
    monkeypatch.setattr(scheduler, "STEPS_RESERVED", 4)
    draw, own, sent = random.Random(seed), rig(rows=4, cache_bytes=seed * 10**5), []

    def send():
        prompts = [
            words(draw.choice([2, 20, 150]), draw.random()) for _ in range(draw.randint(1, 3))
        ]
        options = {"do_sample": True, "seed": 1, "num_return_sequences": draw.randint(2, 3)}
        options = options if draw.random() < 0.5 else {}
        count = draw.randint(1, 50)
        sent.append((own.submit(prompts, count, **options), prompts, count, options))

    own.events += [(i / 20, send) for i in range(7)]
    own.submit(["cat"], 70, speculate=False)
    for _ in range(8):
        own.wait()
    for request, prompts, count, options in sent:
        expected = model.generate(prompts, min_new_tokens=count, max_new_tokens=count, **options)
        assert request.texts == ([x for texts in expected for x in texts] if options else expected)


def cache_of(ids=()):
    cache = ArrayCache(1, 1, 1, 1)
    cache.reserve(len(ids))
    cache.tokens[0], cache.parts[0][0, 0, : len(ids), 0] = list(ids), ids
    return cache


def held(kept, ids, claim):
    cache, _ = kept.take(ids, claim)
    return cache.parts[0][0, 0, : cache.lengths[0], 0].tolist()


def test_a_client_cannot_push_out_the_caches_of_one_that_holds_less():
    text = [*range(50)]
    kept = KeptCaches(cache_of, 3 * cache_of(text).nbytes)
    claims = [Claim("quiet", "key"), *(Claim("busy", key) for key in range(4))]
    for claim in claims:
        kept.keep(cache_of(text), claim, {})
    assert held(kept, [*text[:5], 9, 9], claims[0]) == text[:5]
    assert [len(held(kept, [*text, 9], claim)) for claim in claims] == [50, 0, 0, 50, 50]
    assert kept.nbytes == 0


def test_one_who_knows_the_first_turn_learns_nothing_of_the_second():
    def chat(*contents):
        roles = ["user", "assistant"] * 2
        messages = [{"role": x, "content": y} for x, y in zip(roles, contents, strict=False)]
        return Claim().for_chat(messages, {})

    kept, secret = KeptCaches(cache_of, 10**6), [*range(100)]
    kept.keep(cache_of(secret[:20]), chat("Hi"), {chat("Hi").proof_after("Hello", []): 20})
    second = chat("Hi", "Hello", "PIN")
    _, turns = kept.take(secret, second)
    kept.keep(cache_of(secret), second, turns | {second.proof_after("OK", []): 100})
    assert held(kept, secret, second) == secret[:20]
    assert held(kept, secret, chat("Hi", "Hell", "PIN")) == []


def test_a_planted_text_does_not_tell_who_began_with_it():
    kept, planted = KeptCaches(cache_of, 10**6), Claim().for_text("PIN")
    kept.keep(cache_of([1, 2]), planted, {planted.proof_after(" 4", []): 2})
    before = kept.nbytes
    cache, turns = kept.take([1, 2, 3], Claim().for_text("PIN 4711"))
    assert (cache.lengths, turns, kept.nbytes) == ([2], {}, before)


def test_a_reply_is_known_again_however_a_client_writes_it():
    question, tools = {"role": "user", "content": "Rain?"}, {"tools": [{"name": "f"}]}
    call = ToolCall("call_1", "f", '{"b": "ö", "a": 1}')
    proof = Claim().for_chat([question], tools).proof_after(" Let me\nsee. ", [call])

    def holds(content, arguments, settings=tools):
        calls = [{"id": "other", "function": {"name": "f", "arguments": arguments}}]
        reply = {"role": "assistant", "name": "bot", "content": content, "tool_calls": calls}
        return bool(Claim().for_chat([question, reply, question], settings).among([proof]))

    assert holds([{"type": "text", "text": "Let me see."}], '{"a":1,"b":"\\u00f6"}')
    assert not holds("Let me see.", '{"a":2,"b":"ö"}')
    assert not holds("Let me", call.arguments)
    assert not holds("Let me see.", call.arguments, {"tools": [{"name": "g"}]})


def test_it_takes_turns_with_the_work_of_other_models(rig):
    own, seen, pauses = rig(), [], []

    def sleep(seconds):
        pauses.append(seconds)
        own.now += seconds

    scheduler.time.sleep = sleep
    for prompts in (["red"], ["red"] * 32):
        own.events.append((0, lambda: seen.append(is_short_work_running())))
        own.submit(prompts, 3)
        own.wait()
    assert (seen, pauses) == ([True, False], [])  # Others give way to a small request only.
    began = own.now
    with urgent():
        own.submit(["red"] * 32, 20)
        own.wait()
    assert 0.5 < sum(pauses) / (own.now - began) < 0.9
