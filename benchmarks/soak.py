"""The soak of `server.py`: good clients beside rude ones, on a chat model, an encoder and T5.

Every good reply is checked to be its own client's: a schema makes each chat and response repeat a
number that no other has, and each vector and translation is compared with that of its text.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter

import numpy as np
from http_client import connected, resident_megabytes, started

CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"
RESPONSES, TEXT = "/v1/responses", "/v1/completions"
QUEUE, HANG_SECONDS = 24, 120
MALFORMED = [b"{", b"[]", b"\xff\xfe", b'{"messages": 1}', b'{"input": [[1]]}', b"[" * 9999, b""]


class Clients:
    """Each public method is one visit, and returns what came of it."""

    def __init__(self, port, news):
        self._port, self._news, self._random = port, news, random.Random(0)
        self._vectors, self._translations = {}, {}

    async def learn_results(self):
        async with connected(self._port) as connection:
            found = json.loads(await connection.ask(EMBED, {"input": self._news[:200]}))["data"]
            for text in self._news[:10]:
                self._translations[text] = await self._translation(connection, text)
        self._vectors = {text: x["embedding"] for text, x in zip(self._news, found, strict=False)}

    async def _translation(self, connection, text):
        body = {"model": "t5-small", "messages": [{"role": "user", "content": text}]}
        return (await connection.stream(CHAT, body))[0]

    def _chat(self, **fields):
        text = " ".join(self._random.choice(self._news).split()[:20])
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 24, **fields}

    def _numbered_chat(self):
        number = self._random.randrange(10**9)
        form = {"type": "json_schema", "json_schema": {"schema": {"const": number}}}
        return str(number), self._chat(response_format=form, temperature=1.0)

    async def chat(self):
        number, body = self._numbered_chat()
        async with connected(self._port) as connection:
            text, _ = await connection.stream(CHAT, body)
        return "WRONG" if connection.status == 200 and text != number else connection.status

    async def respond(self):
        number, body = self._numbered_chat()
        form = {"type": "json_schema", "name": "x", "schema": {"const": int(number)}}
        body = {"input": body["messages"], "text": {"format": form}, "stream": True}
        async with connected(self._port) as connection:
            events = await connection.ask(RESPONSES, body)
        if connection.status != 200:
            return connection.status
        response = json.loads(events.rpartition(b"data: ")[2])["response"]
        return 200 if response["output"][0]["content"][0]["text"] == number else "WRONG"

    async def converse(self):
        """Three turns, of which the later ones go on from a kept cache."""
        messages = []
        async with connected(self._port) as connection:
            for _ in range(3):
                number, body = self._numbered_chat()
                messages += body["messages"]
                text, _ = await connection.stream(CHAT, body | {"messages": messages})
                if connection.status != 200 or text != number:
                    return "WRONG" if connection.status == 200 else connection.status
                messages.append({"role": "assistant", "content": text})
        return 200

    async def translate(self):
        text, expected = self._random.choice(list(self._translations.items()))
        async with connected(self._port) as connection:
            found = await self._translation(connection, text)
        return "WRONG" if connection.status == 200 and found != expected else connection.status

    async def leave_a_large_request(self):
        texts = self._random.sample(self._news, 128)
        path, body = self._random.choice(
            [
                (TEXT, {"prompt": texts, "max_tokens": 500}),
                (TEXT, {"prompt": " ".join(texts), "n": 16, "max_tokens": 500}),
                (TEXT, {"model": "t5-small", "prompt": texts}),
                (EMBED, {"input": [" ".join(texts)] * 100}),
            ]
        )
        async with connected(self._port) as connection:
            connection.send(path, body)
            await asyncio.sleep(10 * self._random.random())
        return "left"

    async def embed(self):
        texts = self._random.sample(list(self._vectors), self._random.randint(1, 3))
        async with connected(self._port) as connection:
            reply = json.loads(await connection.ask(EMBED, {"input": texts}))
        if connection.status != 200:
            return connection.status
        found, expected = [x["embedding"] for x in reply["data"]], [*map(self._vectors.get, texts)]
        return 200 if np.allclose(found, expected, atol=1e-4) else "WRONG"

    async def long_text(self):
        async with connected(self._port) as connection:
            await connection.ask(EMBED, {"input": ["A cat", "word " * 999]})
        return connection.status

    async def hang_up(self):
        body = self._chat(max_tokens=200, stream=self._random.random() < 0.5)
        async with connected(self._port) as connection:
            connection.send(CHAT, body, length=self._random.choice([None, None, 9999]))
            await asyncio.sleep(2 * self._random.random())
        return "left"

    async def slow_reader(self):
        number, body = self._numbered_chat()
        async with connected(self._port) as connection:
            connection.writer.transport.pause_reading()
            asyncio.get_running_loop().call_later(10, connection.writer.transport.resume_reading)
            text, _ = await connection.stream(CHAT, body | {"logprobs": True, "top_logprobs": 20})
        return "WRONG" if connection.status == 200 and text != number else connection.status

    async def never_reads(self):
        async with connected(self._port) as connection:
            connection.writer.transport.pause_reading()
            connection.send(EMBED, {"input": ["A"] * 1000})  # The reply has 8 MB.
            await asyncio.sleep(20)
        return "left"

    async def malformed(self):
        async with connected(self._port) as connection:
            path = self._random.choice([CHAT, EMBED, RESPONSES])
            await connection.ask(path, self._random.choice(MALFORMED))
        return connection.status

    async def oversized(self):
        body = self._random.choice([b" " * 5_000_000, {"input": ["a"] * 3000}])
        async with connected(self._port) as connection:
            await connection.ask(EMBED, body)
        return connection.status


async def soak(command, news, seconds):
    outcomes, memory, end = Counter(), [], time.monotonic() + seconds

    async def visit(action):
        try:
            outcome = await asyncio.wait_for(action(), HANG_SECONDS)
        except TimeoutError:
            outcome = "HANG"
        except Exception as error:
            outcome = type(error).__name__
        outcomes[action.__name__, str(outcome)] += 1

    async def keep_visiting(action, pause, at_once=1):
        while time.monotonic() < end:
            await asyncio.gather(*(visit(action) for _ in range(at_once)))
            await asyncio.sleep(min(pause, end - time.monotonic()))

    async def watch(process):
        while time.monotonic() < end:
            memory.append(resident_megabytes(process))
            await asyncio.sleep(1)

    with tempfile.TemporaryFile("w+") as log:
        async with started(*command, "--max-queue", QUEUE, stderr=log) as (process, port):
            clients = Clients(port, news)
            await clients.learn_results()
            steady = [clients.chat, clients.respond, clients.converse, clients.translate]
            steady += [clients.embed] * 3 + [clients.hang_up] * 2
            rude = [clients.long_text, clients.slow_reader, clients.never_reads, clients.malformed]
            await asyncio.gather(
                watch(process),
                *(keep_visiting(action, 0.2) for action in [*steady, *rude]),
                keep_visiting(clients.oversized, 1),
                keep_visiting(clients.leave_a_large_request, 5),
                *(keep_visiting(action, 20, 3 * QUEUE) for action in (clients.chat, clients.embed)),
            )
        log.seek(0)
        print(f"Exit status {process.returncode}. Lines in its log: {len(log.readlines())}.")
    for (action, outcome), count in sorted(outcomes.items()):
        print(f"{action}: {outcome}: {count:,}")
    tenths = [round(statistics.median(part)) for part in np.array_split(memory, 10)]
    print(f"Resident MB, the median of each tenth of the time: {tenths}. Peak: {max(memory):.0f}.")
