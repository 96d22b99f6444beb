"""Continuous batching: replies join and leave a running batch between any two tokens.

One thread drives each language model. A job waits for room, starts by reading its prompt in pieces
into a cache of its own, and then runs in a batch. Large requests have a batch apart from small
ones. Their steps and all long prompts are the slow work, which gets only a share of the time while
there is quick work.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from keras_xformer._turns import POLL_SECONDS, is_short_work_running, urgent
from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.completion import steps_alone
from keras_xformer.generation.decoder import PREFILL_TOKENS, Decoder, next_logits
from keras_xformer.generation.jobs import SMALL_TOKENS, Batch, Job, copy_of
from keras_xformer.generation.kept_caches import KeptCaches
from keras_xformer.generation.loop import step

# A job starts if its batch then has room for so many steps. Few replies reach their limit.
STEPS_RESERVED = 256

# A piece of a prompt should take no longer than this, and has at least these tokens.
PIECE_SECONDS, _LEAST_PREFILL_TOKENS = 0.4, 8

# For each second of slow work, quick work gets one. For a request's first seconds it gets more.
_NEW_SECONDS, _SHARE_OF_NEW = 3, 4

_REST_SECONDS = 0.25


class Observer(Protocol):
    """Is told what a scheduler does, for a server's metrics and memory."""

    def stepped(self, rows: int) -> None: ...
    def began(self, seconds_to_first_token: float) -> None: ...
    def ended(self, job: Job) -> None: ...
    def kept(self, cache_bytes: int) -> None: ...
    def rested(self) -> None:
        """It has had nothing to do for a moment, after slow work."""


class Scheduler:
    """The thread of one language model.

    Args:
        decoder: The model.
        most_rows: How many replies a batch may have.
        cache_bytes: How much memory is kept for the next turns of finished replies.
        observer: Is told what happens.
        opening: The tokens with which the chat template begins a conversation by itself. They are
            nobody's secret, so they are read once for all.
    """

    def __init__(
        self,
        decoder: Decoder,
        most_rows: int,
        cache_bytes: int,
        observer: Observer,
        opening: Sequence[int] = (),
    ) -> None:
        self._decoder, self._most_rows, self._observer = decoder, most_rows, observer
        self._kept = KeptCaches(decoder.new_cache, cache_bytes)
        self._opening = list(opening) if len(opening) >= _LEAST_PREFILL_TOKENS else []
        self._opening_cache: KeyValueCache | None = None
        self._arrival = threading.Condition()  # Guards `_arrived`. The rest is the thread's own.
        self._arrived: list[Job] = []
        self._is_closed = False
        self._forget_jobs()
        self._slow_ended = self._slow_seconds = 0.0  # Of the last piece of slow work.
        self._large_step_is_next = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Those of one request. Each gets its pieces until the last, an error or a cancellation."""
        request = object()
        for job in jobs:
            job.request, job.replies = request, len(jobs)
        with self._arrival:
            self._arrived += jobs
            self._arrival.notify()

    def close(self) -> None:
        """End the thread after its round. A runtime can crash if Python exits during a call."""
        with self._arrival:
            self._is_closed = True
            self._arrival.notify()
        self._thread.join()

    def _forget_jobs(self) -> None:
        self._waiting: list[Job] = []
        self._starting: list[Job] = []  # At most one of each request.
        self._small = Batch(self._decoder, self._most_rows)
        self._large = Batch(self._decoder, self._most_rows)

    @property
    def _active(self) -> list[Job]:
        return [*self._starting, *self._small.jobs, *self._large.jobs]

    def _run(self) -> None:
        def has_work() -> bool:
            return bool(self._arrived or self._waiting or self._active or self._is_closed)

        while True:
            with self._arrival:
                is_resting = not self._arrival.wait_for(has_work, _REST_SECONDS)
            if is_resting and self._slow_ended:
                self._slow_ended = 0.0
                self._observer.rested()
            with self._arrival:
                self._arrival.wait_for(has_work)
                if self._is_closed:
                    return
                self._waiting += self._arrived
                self._arrived = []
            try:
                self._round()
            except Exception as error:  # Such as no memory. No client may be left waiting.
                for job in (*self._active, *self._waiting):
                    job.deliver(error)
                self._forget_jobs()

    def _round(self) -> None:
        self._drop_cancelled()
        self._make_room()
        self._admit()
        began = time.monotonic()
        quick = [job for job in self._starting if not job.starts_slowly] + self._small.jobs
        has_slow = len(quick) < len(self._active)
        share = _SHARE_OF_NEW if any(began - job.began < _NEW_SECONDS for job in quick) else 1
        if quick and not (has_slow and began >= self._slow_ended + share * self._slow_seconds):
            with urgent():
                self._start_some(slowly=False)
                self._step(self._small)
            return
        may_wait = not quick and began < self._slow_ended + _SHARE_OF_NEW * self._slow_seconds
        if may_wait and is_short_work_running():  # Of another route or model.
            time.sleep(POLL_SECONDS)
            return
        self._large_step_is_next = not self._large_step_is_next
        if self._large_step_is_next:
            self._step(self._large)
        else:
            self._start_some(slowly=True)
        self._slow_ended = time.monotonic()
        self._slow_seconds = self._slow_ended - began

    # Who runs

    def _drop_cancelled(self) -> None:
        self._waiting = [job for job in self._waiting if not job.is_cancelled]
        for job in reversed(self._active):  # From the last row, so that none has to move.
            if job.is_cancelled:
                self._retire(job, keeps_cache=job.replies == 1)

    def _make_room(self) -> None:
        """For replies that have grown."""
        for job in [job for job in self._small.jobs if job.is_large]:
            if self._has_room(job):
                self._small.remove(job)
                self._starting.append(job)
        for batch in (self._small, self._large):
            while not batch.has_room([], 1):
                self._pause(max(batch.jobs, key=lambda job: job.began))

    def _admit(self) -> None:
        """Start jobs as far as they fit. A request with fewer under way goes first."""
        if not self._waiting:
            return
        counts = Counter(job.request for job in self._active)
        firsts: dict[object, Job] = {}
        for job in self._waiting:
            firsts.setdefault(job.request, job)
        for job in self._starting:
            firsts.pop(job.request, None)
        full: set[bool] = set()  # Nobody overtakes a job that waits for the same batch.
        for job in sorted(firsts.values(), key=lambda job: counts[job.request]):
            if job.is_large not in full and self._finds_room(job, counts):
                self._waiting.remove(job)
                self._starting.append(job)
            else:
                full.add(job.is_large)

    def _finds_room(self, job: Job, counts: Counter[object]) -> bool:
        """If need be, a request with more than its share of the batch gives up a row."""
        running = self._batch_for(job).jobs
        if running and not self._has_room(job):
            other = max(reversed(running), key=lambda other: counts[other.request])
            if counts[other.request] > counts[job.request] + 1:
                counts[other.request] -= 1
                self._pause(other)
        return self._has_room(job)

    def _batch_for(self, job: Job) -> Batch:
        return self._large if job.is_large else self._small

    def _has_room(self, job: Job) -> bool:
        joining = [other for other in self._starting if other.is_large == job.is_large]
        return self._batch_for(job).has_room([*joining, job], STEPS_RESERVED)

    def _pause(self, job: Job) -> None:
        """It goes on later, from its kept cache or from its text."""
        if job.claim.cache_key is None:
            job.claim = job.claim._replace(cache_key=job.request)
        self._put_away(job)
        self._waiting.insert(0, job)

    # The model's work

    def _start_some(self, slowly: bool) -> None:
        """Bring the starting jobs on, in turns, for about a piece's time at most."""
        end = time.monotonic() + PIECE_SECONDS / 4
        while job := next((x for x in self._starting if x.starts_slowly == slowly), None):
            self._starting.remove(job)
            self._starting.append(job)
            try:
                self._start(job)
            except Exception as error:
                self._fail(job, error)
            if time.monotonic() > end or self._arrived:
                return
            self._admit()

    def _start(self, job: Job) -> None:
        """Its next piece of work. Unless the model's steps are shared, that is all of its work."""
        decoder = self._decoder
        if not decoder.gives_logits:  # Such an export runs its own search, a few tokens at a time.
            job.steps = job.steps or steps_alone(job.completion)
            next(job.steps)
            self._pass_on(job)
            return
        if job.cache is None:
            self._take_cache(job)
        known = job.cache.count_known(0, text := job.text)
        end = (known // job.prefill_tokens + 1) * job.prefill_tokens
        if decoder.keeps_keys and end < len(text):
            self._read(job, text[:end], end - known)
            return
        if not job.completion.new:
            self._write_first_tokens(job)
        elif not decoder.shares_steps or known < len(text) - 1:
            step(decoder, [job.completion], job.cache)
            self._pass_on(job)
        if decoder.shares_steps and job in self._starting:
            self._batch_for(job).add(job)
            self._starting.remove(job)

    def _take_cache(self, job: Job) -> None:
        job.cache, job.turns = self._kept.take(job.text, job.claim)
        (known,) = job.cache.lengths
        if not job.completion.new:
            job.cached_tokens = known
        if known < len(self._opening) and job.text[: len(self._opening)] == self._opening:
            if self._opening_cache is None:
                next_logits(self._decoder, [self._opening], cache := self._decoder.new_cache())
                self._opening_cache = cache
            job.cache.gather([(self._opening_cache, 0)])
        if known > SMALL_TOKENS:  # Attention makes each further token slow.
            job.prefill_tokens = PREFILL_TOKENS // 4

    def _read(self, job: Job, text: list[int], count: int) -> None:
        """Read the last `count` tokens of this beginning of its text, and size the next piece."""
        began = time.monotonic()
        job.cache.reserve(job.length_after(0))
        next_logits(self._decoder, [text], job.cache, exact=False)
        seconds = (time.monotonic() - began) / count * job.prefill_tokens
        if count < job.prefill_tokens // 2:  # Too few to tell the speed by.
            return
        if seconds > PIECE_SECONDS:
            job.prefill_tokens = max(job.prefill_tokens // 2, _LEAST_PREFILL_TOKENS)
        elif seconds < PIECE_SECONDS / 3:
            job.prefill_tokens = min(job.prefill_tokens * 2, PREFILL_TOKENS)

    def _write_first_tokens(self, job: Job) -> None:
        """All choices of its prompt get theirs from the same logits, and go on from its cache."""
        prompt = job.completion.prompt
        others = [
            other
            for other in self._waiting
            if other.request is job.request and other.completion.prompt is prompt
        ]
        exact = job.completion.needs_exact_logits
        (logits,) = next_logits(self._decoder, [job.text], job.cache, exact=exact)
        for other in others:
            other.cache, other.turns, other.shares_cache = job.cache, dict(job.turns), True
            job.shares_cache = True
        for choice in (job, *others):
            choice.completion.choose(logits)
            self._pass_on(choice)

    def _step(self, batch: Batch) -> None:
        """Give each of its jobs a token or more. If that fails, each is tried alone."""
        if not (jobs := list(batch.jobs)):
            return
        self._observer.stepped(len(jobs))
        try:
            step(self._decoder, [job.completion for job in jobs], batch.cache)
        except Exception as error:
            if len(jobs) == 1:
                self._fail(jobs[0], error)
                return
            for job in reversed(jobs):
                self._step_apart(job, batch)
            return
        for job in reversed(jobs):
            try:
                self._pass_on(job)
            except Exception as error:
                self._fail(job, error)

    def _step_apart(self, job: Job, batch: Batch) -> None:
        batch.remove(job)
        self._starting.append(job)
        try:
            job.cache = job.cache or self._decoder.new_cache()
            step(self._decoder, [job.completion], job.cache)
            self._pass_on(job)
        except Exception as error:
            self._fail(job, error)

    # What becomes of a job

    def _pass_on(self, job: Job) -> None:
        if not job.has_begun:
            job.has_begun = True
            self._observer.began(time.monotonic() - job.began)
        if not (job.is_streamed or job.completion.finish_reason):
            return
        job.deliver(piece := job.completion.take())
        job.content += piece.content
        job.tool_calls += piece.tool_calls
        if job.completion.finish_reason:
            if proof := job.claim.proof_after(job.content, job.tool_calls):
                job.turns[proof] = job.length_after(0)
            self._retire(job)

    def _fail(self, job: Job, error: Exception) -> None:
        if job.is_streamed and job.completion.new:  # A step may fail after its first token.
            with contextlib.suppress(Exception):  # Or this is what has failed.
                job.deliver(job.completion.take())
        job.deliver(error)
        self._retire(job, keeps_cache=False)

    def _retire(self, job: Job, keeps_cache: bool = True) -> None:
        self._observer.ended(job)
        job.steps = None
        self._put_away(job, keeps_cache)

    def _put_away(self, job: Job, keeps_cache: bool = True) -> None:
        """Take it out of wherever it is."""
        keeps_cache &= self._kept.has_use_for(job.claim, job.turns)
        for batch in (self._small, self._large):
            if job in batch.jobs:
                batch.remove(job, keeps_cache)
        for jobs in (self._starting, self._waiting):
            if job in jobs:
                jobs.remove(job)
        cache, job.cache = job.cache, None
        if keeps_cache and cache is not None and job.shares_cache:
            cache = copy_of(self._decoder, cache)
        if keeps_cache and cache is not None:
            with contextlib.suppress(MemoryError):  # A kept cache only saves time.
                cache.shrink(1.5)
                self._kept.keep(cache, job.claim, job.turns)
        self._observer.kept(self._kept.nbytes)
