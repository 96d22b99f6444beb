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
from typing import Any

from keras_xformer.generation.replies import Reply
from keras_xformer.runtime.stepping import KeyValueCache
from keras_xformer.serving.kept_caches import KeptCaches
from keras_xformer.serving.metrics import Metrics
from keras_xformer.serving.settings import Settings
from keras_xformer.tasks.drafts import Draft, advance, pieces_alone

# Running replies wait while so many tokens of prompts are read.
TOKENS_READ_IN_ROUND = 256

# Every row of the batch's cache is as long as the longest. This bounds rows times that length.
MAX_BATCH_TOKENS = 32_768

# A job begins if the batch then has room for so many steps. Few replies reach their limit.
STEPS_RESERVED = 256


@dataclasses.dataclass(eq=False)
class Job:
    """A reply for a client. `deliver` is called on the model's thread, with a piece or an error."""

    draft: Draft
    deliver: Callable[[Reply | Exception], None]
    is_cancelled: bool = False
    cached_tokens: int = 0
    began: float = dataclasses.field(default_factory=time.monotonic)
    cache: Any = None  # The `KeyValueCache` that holds its text, in row `row`.
    row: int = 0
    pieces: Iterator[Reply] | None = None  # If the model gives no logits.

    def length_after(self, steps: int) -> int:
        """The most tokens that its cache holds after so many more steps."""
        draft = self.draft
        new = min(len(draft.new) + steps, draft.options.max_new_tokens)
        return int(min(len(draft.prompt.ids) + new, draft.model.max_length))


class Generator:
    """The thread of one language model."""

    def __init__(self, name: str, model: Any, settings: Settings, metrics: Metrics) -> None:
        self._name, self._model, self._metrics = name, model, metrics
        self._most_rows = settings.batch_size
        self._kept = KeptCaches(model.new_cache, settings.cache_mb * 10**6)
        self._arrival = threading.Condition()  # Guards `_waiting`. The rest is the thread's own.
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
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
                for job in (*self._reading, *self._running):
                    job.deliver(error)
                self._reading, self._running = deque(), []

    def _admit(self) -> bool:
        """Wait for work, and begin the oldest jobs that fit. Returns whether to go on."""
        with self._arrival:
            self._arrival.wait_for(
                lambda: self._waiting or self._reading or self._running or self._is_closed
            )
            self._waiting = deque(job for job in self._waiting if not job.is_cancelled)
            while self._running and not self._fits(self._running, 1):
                self._waiting.appendleft(newest := self._running.pop())
                self._put_away(newest)  # It goes on later, from its kept cache or from its text.
            while self._waiting and self._fits(
                [*self._reading, *self._running, self._waiting[0]], STEPS_RESERVED
            ):
                self._reading.append(self._waiting.popleft())
            return not self._is_closed

    def _fits(self, jobs: list[Job], steps: int) -> bool:
        tokens = len(jobs) * max(job.length_after(steps) for job in jobs)
        return len(jobs) == 1 or (len(jobs) <= self._most_rows and tokens <= MAX_BATCH_TOKENS)

    def _round(self) -> None:
        for job in [job for job in (*self._reading, *self._running) if job.is_cancelled]:
            self._retire(job)
        if not self._model._gives_logits:
            self._take_turns()
            return
        budget = TOKENS_READ_IN_ROUND
        while self._reading and budget > 0:
            budget -= self._read(self._reading[0])
        if self._running:
            self._metrics.batch_rows.labels(self._name).observe(len(self._running))
            self._advance(list(self._running))

    def _read(self, job: Job) -> int:
        """Read a piece of its prompt, and after the last give a token. Returns the tokens read."""
        window = job.draft.window
        if job.cache is None:
            job.cache, job.row = self._kept.take(window), 0
            if not job.draft.new:
                (job.cached_tokens,) = job.cache.count_known([window])
        (known,) = job.cache.count_known([window])
        if job.cache.blocks and len(window) - known > TOKENS_READ_IN_ROUND:
            piece = [*window[: known + TOKENS_READ_IN_ROUND], *self._model.tokenizer.frame.closing]
            try:
                self._model._next_logits([piece], job.cache)
            except Exception as error:
                self._pass_on(job, error)
            else:
                self._reading.rotate(-1)  # A long prompt does not hold up a short one.
        else:
            self._running.append(self._reading.popleft())
            self._advance([job])
        return min(len(window) - int(known), TOKENS_READ_IN_ROUND)

    def _advance(self, jobs: list[Job]) -> None:
        """Give each a token. If their call fails, each is tried alone."""
        outcomes: Sequence[Reply | Exception]
        try:
            outcomes = advance([job.draft for job in jobs], self._shared_cache(jobs))
        except Exception as error:
            if len(jobs) > 1:
                for job in jobs:
                    self._advance([job])
                return
            outcomes = [error]
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._pass_on(job, outcome)

    def _shared_cache(self, jobs: list[Job]) -> KeyValueCache:
        """With just their rows. It is made anew only when a job has joined or left."""
        cache: KeyValueCache = jobs[0].cache
        places = [(job.cache, job.row) for job in jobs]
        if places != [(cache, row) for row in range(len(cache))]:
            cache = self._model.new_cache()
            cache.gather(places)
            for row, job in enumerate(jobs):
                job.cache, job.row = cache, row
        return cache

    def _take_turns(self) -> None:
        """An export that gives no logits runs its own search, for a few tokens of one reply."""
        self._running += self._reading
        self._reading.clear()
        for job in list(self._running):
            job.pieces = job.pieces or pieces_alone(job.draft)
            outcome: Reply | Exception
            try:
                outcome = next(job.pieces)
            except Exception as error:
                outcome = error
            self._pass_on(job, outcome)

    def _pass_on(self, job: Job, outcome: Reply | Exception) -> None:
        if isinstance(outcome, Exception):
            job.cache = None
        elif len(job.draft.new) == 1:
            self._metrics.first_token.labels(self._name).observe(time.monotonic() - job.began)
        job.deliver(outcome)
        if isinstance(outcome, Exception) or outcome.finish_reason:
            self._retire(job)

    def _retire(self, job: Job) -> None:
        (self._running if job in self._running else self._reading).remove(job)
        counts = {
            "prompt": len(job.draft.prompt.ids),
            "cached": job.cached_tokens,
            "new": len(job.draft.new),
        }
        for kind, count in counts.items():
            self._metrics.tokens.labels(self._name, kind).inc(count)
        job.pieces = None
        self._put_away(job)

    def _put_away(self, job: Job) -> None:
        cache, job.cache = job.cache, None
        if cache is not None:
            with contextlib.suppress(MemoryError):  # A kept cache only saves time.
                self._kept.keep(cache, job.row)
        self._metrics.cache_bytes.labels(self._name).set(self._kept.nbytes)
