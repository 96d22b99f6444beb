"""Batches across requests, for a call that answers each input at once."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from keras_xformer.inputs.texts import counting_from

# The text methods sort this many batches by length. A larger request takes turns with the others.
_BATCHES_AT_ONCE = 4
_CHARACTERS_AT_ONCE = 250_000  # A text that is read in windows is as much work as many short ones.

# The longest wait for a fuller batch: this share of the last call's time, up to these seconds.
_LINGER_SHARE, _LINGER_SECONDS = 0.2, 0.02

# From inputs, and how many of their request came before them, to a result for each.
Answer = Callable[[list[Any], int], Sequence[Any]]


class _Part(NamedTuple):
    key: Hashable
    answer: Answer
    inputs: list[Any]
    earlier: int
    characters: int
    future: asyncio.Future[Sequence[Any]]


class Batcher:
    """Runs one model's calls on a thread. What arrives during a call goes into the next one."""

    def __init__(self, batch_size: int, observe: Callable[[int], None]) -> None:
        self._most, self._observe = _BATCHES_AT_ONCE * batch_size, observe
        self._waiting: deque[_Part] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None
        self._arrival = asyncio.Event()

    async def run(self, key: Hashable, answer: Answer, inputs: list[Any]) -> list[Any]:
        """The results of `answer`. Requests with equal keys may share a call of either's."""
        results: list[Any] = []
        for own, characters in _in_turns(inputs, self._most):
            future = asyncio.get_running_loop().create_future()
            self._waiting.append(_Part(key, answer, own, len(results), characters, future))
            self._arrival.set()
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            results += await future
        return results

    async def _work(self) -> None:
        while parts := self._take():
            self._observe(sum(len(part.inputs) for part in parts))
            loop = asyncio.get_running_loop()
            began = loop.time()
            outcomes = await loop.run_in_executor(self._thread, _outcomes, parts)
            for part, outcome in zip(parts, outcomes, strict=True):
                if part.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    part.future.set_exception(outcome)
                else:
                    part.future.set_result(outcome)
            seconds = min(_LINGER_SHARE * (loop.time() - began), _LINGER_SECONDS)
            await self._linger(len(self._waiting) + len(parts), seconds)

    async def _linger(self, clients: int, seconds: float) -> None:
        """Wait for those just answered to ask again, or busy clients split into two batches."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._waiting) < clients and self._has_room():
                    self._arrival.clear()
                    await self._arrival.wait()

    def _has_room(self) -> bool:
        return sum(len(part.inputs) for part in self._waiting) < self._most

    def _take(self) -> list[_Part]:
        """The oldest part whose client still waits, and those that can go with it."""
        waiting, self._waiting = self._waiting, deque()
        taken: list[_Part] = []
        room, characters = self._most, _CHARACTERS_AT_ONCE
        for part in waiting:
            if part.future.cancelled():
                continue
            fits = len(part.inputs) <= room and part.characters <= characters
            if not taken or (part.key == taken[0].key and fits):
                taken.append(part)
                room -= len(part.inputs)
                characters -= part.characters
            else:
                self._waiting.append(part)
        return taken


def _in_turns(inputs: list[Any], most: int) -> Iterator[tuple[list[Any], int]]:
    """Runs of texts or pairs that one call takes, each with the number of its characters."""
    run: list[Any] = []
    total = 0
    for text in inputs:
        size = len(text) if isinstance(text, str) else sum(map(len, text))
        if run and (len(run) == most or total + size > _CHARACTERS_AT_ONCE):
            yield run, total
            run, total = [], 0
        run.append(text)
        total += size
    if run:
        yield run, total


def _outcomes(parts: list[_Part]) -> list[Sequence[Any] | Exception]:
    """Each part's results. After a failure the parts are halved, until its cause stands alone."""
    first = parts[0]
    try:
        with counting_from(first.earlier):
            results = first.answer([x for part in parts for x in part.inputs], first.earlier)
    except Exception as error:
        if len(parts) == 1:
            return [error]
    else:
        rest = iter(results)
        return [[next(rest) for _ in part.inputs] for part in parts]
    half = len(parts) // 2
    return _outcomes(parts[:half]) + _outcomes(parts[half:])
