"""A model's threads: how many calls run at once, their end at a hang-up, and their memory."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keras_xformer._turns import Work
from keras_xformer.runtime.memory import give_back_memory

Result = TypeVar("Result")

# Requests fall into classes by their characters. Each class has its own places for calls, so a
# request never waits for one that is far larger. The places bound the memory that calls hold.
_CLASS_LIMITS = (512, 2048, 8192, 32_768)
_PLACES = (8, 4, 2, 2, 2)

# Memory is given back after a call of the last class, or one that took so long.
_HEAVY_SECONDS = 0.25
_GIVE_BACK_AFTER_SECONDS = 0.25  # If no further such call has ended by then.


def size_class(characters: int) -> int:
    """From 0, for a sentence or a few."""
    return bisect.bisect_left(_CLASS_LIMITS, characters)


class Workers:
    """Runs one model's calls, each as a `Work` on a thread."""

    def __init__(self) -> None:
        self._places = [asyncio.Semaphore(count) for count in _PLACES]
        self._threads = ThreadPoolExecutor(sum(_PLACES))
        self._giving_back: asyncio.TimerHandle | None = None

    async def call(self, characters: int, function: Callable[[], Result]) -> Result:
        """For a request's own step, such as parsing a document of so many characters."""
        async with self.place(size_class(characters)):
            return await self.run(Work(), function)

    @contextlib.asynccontextmanager
    async def place(self, size: int) -> AsyncIterator[None]:
        """Wait until a call of this `size_class` may `run`."""
        async with self._places[size]:
            try:
                yield
            finally:
                if size == len(_CLASS_LIMITS):
                    self._give_back_soon()

    async def run(self, work: Work, function: Callable[[], Result]) -> Result:
        """If this is cancelled, it stops the work, and keeps its place until the thread is free."""
        results: list[Result] = []

        def on_thread() -> None:
            with work.running():
                results.append(function())

        running = asyncio.get_running_loop().run_in_executor(self._threads, on_thread)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            work.stop()
            await asyncio.gather(running, return_exceptions=True)
            raise
        finally:
            if work.seconds > _HEAVY_SECONDS:
                self._give_back_soon()
        return results.pop()

    def close(self) -> None:
        """Wait for calls that have been stopped."""
        self._threads.shutdown()

    def _give_back_soon(self) -> None:
        if self._giving_back:
            self._giving_back.cancel()
        loop = asyncio.get_running_loop()
        self._giving_back = loop.call_later(
            _GIVE_BACK_AFTER_SECONDS, self._threads.submit, give_back_memory
        )
