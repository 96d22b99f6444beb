"""Batches across requests, for a call that answers each input at once."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from keras_xformer._turns import Work
from keras_xformer.inputs.texts import count_characters, counting_from, in_runs_of_characters
from keras_xformer.serving.settings import CLIENT
from keras_xformer.serving.workers import Workers, size_class

# The text methods sort this many batches by length. A larger request goes in several calls.
_BATCHES_AT_ONCE = 4
_CHARACTERS_AT_ONCE = 250_000  # A text that is read in windows is as much work as many short ones.
_LEAST_CHARACTERS = 64  # What a text counts for in its request's size, since each gets a result.
_BYTES_PER_CHARACTER = 64  # So a call takes 16 MB of files, and a photo is a large request.

# The longest wait for a fuller batch: this share of the last call's time, up to these seconds.
_LINGER_SHARE, _LINGER_SECONDS = 0.2, 0.02

# From inputs, and how many of their request came before them, to a result for each.
Answer = Callable[[list[Any], int], Sequence[Any]]


def _as_characters(given: str | Sequence[str] | bytes) -> int:
    """Those of a text or a pair, or those of a text that is about as much work as this file."""
    if isinstance(given, bytes):
        return len(given) // _BYTES_PER_CHARACTER
    return count_characters(given)


@dataclasses.dataclass(eq=False)
class _Part:
    answer: Answer
    inputs: list[Any]
    earlier: int
    characters: int
    work: Work  # The latest for its request.
    future: asyncio.Future[Sequence[Any]]


class Batcher:
    """Runs one model's calls. Requests that are alike share them, and the others run beside them.

    Attributes:
        workers: The model's threads.
    """

    def __init__(self, batch_size: int, observe: Callable[[int], None]) -> None:
        self.workers = Workers()
        self._most, self._observe = _BATCHES_AT_ONCE * batch_size, observe
        self._lanes: dict[tuple[Hashable, int], _Lane] = {}

    async def run(self, key: Hashable, answer: Answer, inputs: list[Any]) -> list[Any]:
        """The results of `answer`. A client's requests with equal keys may share a call."""
        key = CLIENT.get(), key
        size = size_class(sum(max(_as_characters(x), _LEAST_CHARACTERS) for x in inputs))
        results: list[Any] = []
        work = Work()
        runs = in_runs_of_characters(inputs, _CHARACTERS_AT_ONCE, self._most, _as_characters)
        for own, characters in runs:
            future = asyncio.get_running_loop().create_future()
            part = _Part(answer, own, len(results), characters, work, future)
            results += await self._lane(key, size).results_of(part)
            work = part.work
        return results

    def _lane(self, key: Hashable, size: int) -> "_Lane":
        def forget() -> None:
            del self._lanes[key, size]

        if (key, size) not in self._lanes:
            self._lanes[key, size] = _Lane(self.workers, size, self._most, self._observe, forget)
        return self._lanes[key, size]


class _Lane:
    """Requests of one key and one class of size. What arrives during a call goes into the next."""

    def __init__(
        self,
        workers: Workers,
        size: int,
        most: int,
        observe: Callable[[int], None],
        on_end: Callable[[], None],
    ) -> None:
        self._workers, self._size, self._most = workers, size, most
        self._observe, self._on_end = observe, on_end
        self._waiting: list[_Part] = []
        self._arrival = asyncio.Event()
        self._task = asyncio.create_task(self._work())

    async def results_of(self, part: _Part) -> Sequence[Any]:
        self._waiting.append(part)
        self._arrival.set()
        try:
            return await part.future
        except asyncio.CancelledError:
            if part in self._waiting:
                self._waiting.remove(part)
            raise

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                async with self._workers.place(self._size):
                    began = loop.time()
                    answered = await self._call(self._take())
                seconds = min(_LINGER_SHARE * (loop.time() - began), _LINGER_SECONDS)
                await self._linger(len(self._waiting) + answered, seconds)
        finally:
            self._on_end()

    async def _call(self, parts: list[_Part]) -> int:
        """It ends early if all their clients hang up. Returns how many were answered."""
        if not parts:
            return 0
        self._observe(sum(len(part.inputs) for part in parts))
        work = Work(min((part.work for part in parts), key=lambda earlier: earlier.seconds))
        calling = asyncio.create_task(self._workers.run(work, lambda: _outcomes(parts)))

        wanted = {part.future for part in parts}

        def stop_after_last(future: asyncio.Future[Any]) -> None:
            wanted.remove(future)
            if not wanted:
                calling.cancel()

        for future in wanted:
            future.add_done_callback(stop_after_last)
        await asyncio.wait([calling])
        if calling.cancelled():
            return 0
        failure = calling.exception()  # Such as no memory for a thread. Nobody may be left waiting.
        outcomes = [failure] * len(parts) if failure else calling.result()
        for part, outcome in zip(parts, outcomes, strict=True):
            part.work = work
            if part.future.cancelled():
                continue
            if isinstance(outcome, BaseException):
                part.future.set_exception(outcome)
            else:
                part.future.set_result(outcome)
        return len(parts)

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
        """The oldest part, and those that can go with it."""
        waiting, self._waiting = self._waiting, []
        taken: list[_Part] = []
        room, characters = self._most, _CHARACTERS_AT_ONCE
        for part in waiting:
            if not taken or (len(part.inputs) <= room and part.characters <= characters):
                taken.append(part)
                room -= len(part.inputs)
                characters -= part.characters
            else:
                self._waiting.append(part)
        return taken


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
