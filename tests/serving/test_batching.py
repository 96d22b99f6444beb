"""The batcher, without a server."""

import asyncio

from keras_xformer.serving import batching, exchange
from keras_xformer.serving.batching import Batcher
from keras_xformer.serving.encoding import Events
from keras_xformer.serving.errors import as_api_error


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
    calls.remove(["4"])  # With a key of its own, it runs beside the others.
    assert (calls[0], calls[1][:3]) == ([*"1111"], [*"306"])


def test_large_requests_take_turns_between_their_texts():
    calls, long = [], "x" * 200_000

    def answer(texts, earlier):
        calls.append(([*map(len, texts)], earlier))
        return texts

    async def requests():
        batcher = Batcher(8, lambda rows: None)
        await asyncio.gather(*(batcher.run("key", answer, x) for x in ([long] * 2, [long[1:]])))

    asyncio.run(requests())
    assert calls == [([200_000], 0), ([199_999], 0), ([200_000], 1)]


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


def test_a_failure_is_logged_without_its_message(capsys):
    text = "a user's words"
    try:
        raise KeyError(text)
    except KeyError as error:
        refusal = as_api_error(error)
    log = capsys.readouterr().err
    assert (refusal.status, "KeyError" in log, text in log + str(refusal)) == (500, True, False)


def test_a_stream_with_a_backlog_lets_the_loop_run_between_its_chunks():
    """Or it would write on to a client that has gone, which asyncio logs."""
    order = []

    async def chunks():
        for _ in range(3):
            yield {}

    async def send(message):
        order.append("sent")
        asyncio.get_running_loop().call_soon(order.append, "turn")

    asyncio.run(exchange._stream({}, chunks(), Events(), send))
    assert order[: order.index("turn")] == ["sent"] * 3  # The head, the first chunk and one more.
