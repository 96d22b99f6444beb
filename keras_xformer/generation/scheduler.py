"""Continuous batching: replies join and leave a running batch between any two tokens.

One thread drives each language model. In a round it reads a piece of the new prompts, each in a
cache of its own, and then gives every running reply one token, in one call.
"""

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.completion import Completion, steps_alone
from keras_xformer.generation.decoder import Decoder, next_logits
from keras_xformer.generation.kept_caches import KeptCaches
from keras_xformer.generation.loop import step
from keras_xformer.generation.replies import Reply

# Running replies wait while so many tokens of prompts are read.
PREFILL_IN_ROUND = 256

# Every row of the batch's cache is as long as the longest. This bounds rows times that length.
MAX_BATCH_TOKENS = 32_768

# A job begins if the batch then has room for so many steps. Few replies reach their limit.
STEPS_RESERVED = 256


@dataclasses.dataclass(eq=False)
class Job:
    """A reply for a client. `deliver` is called on the model's thread, with a piece or an error.

    Unless it `is_streamed`, its only piece is the whole reply.
    """

    completion: Completion
    deliver: Callable[[Reply | Exception], None]
    is_streamed: bool = True
    is_cancelled: bool = False
    cached_tokens: int = 0
    began: float = dataclasses.field(default_factory=time.monotonic)
    cache: Any = None  # The `KeyValueCache` that holds its text, in row `row`.
    row: int = 0
    steps: Iterator[None] | None = None  # If the model gives no logits.
    has_begun: bool = False  # Whether it has a token.

    def length_after(self, steps: int) -> int:
        """The most tokens that its cache holds after so many more steps."""
        completion = self.completion
        new = min(len(completion.new) + steps, completion.options.max_new_tokens)
        return int(min(len(completion.prompt) + new, completion.decoder.context))


class Observer(Protocol):
    """Is told what a scheduler does, for a server's metrics."""

    def stepped(self, rows: int) -> None: ...
    def began(self, seconds_to_first_token: float) -> None: ...
    def ended(self, job: Job) -> None: ...
    def kept(self, cache_bytes: int) -> None: ...


class Scheduler:
    """The thread of one language model.

    Args:
        decoder: The model.
        most_rows: How many replies may run at once.
        cache_bytes: How much memory is kept for the next turns of finished replies.
        observer: Is told what happens.
    """

    def __init__(
        self, decoder: Decoder, most_rows: int, cache_bytes: int, observer: Observer
    ) -> None:
        self._decoder, self._most_rows, self._observer = decoder, most_rows, observer
        self._kept = KeptCaches(decoder.new_cache, cache_bytes)
        self._arrival = threading.Condition()  # Guards `_waiting`. The rest is the thread's own.
        self._waiting: deque[Job] = deque()
        self._prefilling: deque[Job] = deque()
        self._running: list[Job] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Each gets its pieces until the last one, an error, or its cancellation."""
        with self._arrival:
            self._waiting.extend(jobs)
            self._arrival.notify()

    def close(self) -> None:
        """End the thread after its round. A runtime can crash if Python exits during a call."""
        with self._arrival:
            self._is_closed = True
            self._arrival.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._admit():
            try:
                self._round()
            except Exception as error:  # Such as no memory. No client may be left waiting.
                for job in (*self._prefilling, *self._running):
                    job.deliver(error)
                self._prefilling, self._running = deque(), []

    def _admit(self) -> bool:
        """Wait for work, and begin the oldest jobs that fit. Returns whether to go on."""
        with self._arrival:
            self._arrival.wait_for(
                lambda: self._waiting or self._prefilling or self._running or self._is_closed
            )
            self._waiting = deque(job for job in self._waiting if not job.is_cancelled)
            while self._running and not self._fits(self._running, 1):
                self._waiting.appendleft(newest := self._running.pop())
                self._put_away(newest)  # It goes on later, from its kept cache or from its text.
            while self._waiting and self._fits(
                [*self._prefilling, *self._running, self._waiting[0]], STEPS_RESERVED
            ):
                self._prefilling.append(self._waiting.popleft())
            return not self._is_closed

    def _fits(self, jobs: list[Job], steps: int) -> bool:
        tokens = len(jobs) * max(job.length_after(steps) for job in jobs)
        return len(jobs) == 1 or (len(jobs) <= self._most_rows and tokens <= MAX_BATCH_TOKENS)

    def _round(self) -> None:
        for job in [job for job in (*self._prefilling, *self._running) if job.is_cancelled]:
            self._retire(job)
        if not self._decoder.gives_logits:
            self._take_turns()
            return
        budget = PREFILL_IN_ROUND
        while self._prefilling and budget > 0:
            budget -= self._prefill(self._prefilling[0])
        if self._running:
            self._observer.stepped(len(self._running))
            self._advance(list(self._running))

    def _prefill(self, job: Job) -> int:
        """Read a piece of its prompt, and after the last give a token. Returns the tokens read."""
        (text,) = job.completion.texts
        if job.cache is None:
            job.cache, job.row = self._kept.take(text), 0
            if not job.completion.new:
                job.cached_tokens = job.cache.count_known(0, text)
        known: int = job.cache.count_known(0, text)
        if self._decoder.keeps_keys and len(text) - known > PREFILL_IN_ROUND:
            try:
                next_logits(self._decoder, [text[: known + PREFILL_IN_ROUND]], job.cache)
            except Exception as error:
                self._fail(job, error)
            else:
                self._prefilling.rotate(-1)  # A long prompt does not hold up a short one.
        else:
            self._running.append(self._prefilling.popleft())
            self._advance([job])
        return min(len(text) - known, PREFILL_IN_ROUND)

    def _advance(self, jobs: list[Job]) -> None:
        """Give each a token or more. If that fails, each is tried alone."""
        try:
            step(self._decoder, [job.completion for job in jobs], self._shared_cache(jobs))
        except Exception as error:
            if len(jobs) == 1:
                self._fail(jobs[0], error)
                return
            for job in jobs:
                self._advance([job])
        else:
            for job in jobs:
                self._pass_on(job)

    def _shared_cache(self, jobs: list[Job]) -> KeyValueCache:
        """With just their rows. It is made anew only when a job has joined or left."""
        cache: KeyValueCache = jobs[0].cache
        places = [(job.cache, job.row) for job in jobs]
        if places != [(cache, row) for row in range(len(cache))]:
            cache = self._decoder.new_cache()
            cache.gather(places)
            for row, job in enumerate(jobs):
                job.cache, job.row = cache, row
        return cache

    def _take_turns(self) -> None:
        """An export that gives no logits runs its own search, for a few tokens of one reply."""
        self._running += self._prefilling
        self._prefilling.clear()
        for job in list(self._running):
            job.steps = job.steps or steps_alone(job.completion)
            try:
                next(job.steps)
            except Exception as error:
                self._fail(job, error)
            else:
                self._pass_on(job)

    def _pass_on(self, job: Job) -> None:
        if not job.has_begun:
            job.has_begun = True
            self._observer.began(time.monotonic() - job.began)
        if job.is_streamed or job.completion.finish_reason:
            job.deliver(job.completion.take())
        if job.completion.finish_reason:
            self._retire(job)

    def _fail(self, job: Job, error: Exception) -> None:
        job.cache = None
        if job.is_streamed and job.completion.new:  # A step may fail after its first token.
            job.deliver(job.completion.take())
        job.deliver(error)
        self._retire(job)

    def _retire(self, job: Job) -> None:
        (self._running if job in self._running else self._prefilling).remove(job)
        self._observer.ended(job)
        job.steps = None
        self._put_away(job)

    def _put_away(self, job: Job) -> None:
        cache, job.cache = job.cache, None
        if cache is not None:
            with contextlib.suppress(MemoryError):  # A kept cache only saves time.
                self._kept.keep(cache, job.row)
        self._observer.kept(self._kept.nbytes)
