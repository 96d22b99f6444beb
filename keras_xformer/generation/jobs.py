"""Replies for clients, and the batch in which they are written together."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.claims import Claim
from keras_xformer.generation.completion import Completion
from keras_xformer.generation.decoder import PREFILL_TOKENS, Decoder
from keras_xformer.generation.kept_caches import Turns
from keras_xformer.generation.replies import Reply
from keras_xformer.generation.tools import ToolCall

# Every row of a batch's cache is as long as the longest. This bounds rows times that length.
MAX_BATCH_TOKENS = 32_768

# A request is large if it has more replies than these, or if their texts have more tokens in all.
SMALL_REPLIES, SMALL_TOKENS = 4, 2048

# So is the reading of more tokens than these.
SMALL_PREFILL = 256


@dataclasses.dataclass(eq=False)
class Job:
    """A reply for a client. `deliver` is called on the model's thread, with a piece or an error.

    Unless it `is_streamed`, its only piece is the whole reply.
    """

    completion: Completion
    deliver: Callable[[Reply | Exception], None]
    is_streamed: bool = True
    claim: Claim = dataclasses.field(default_factory=Claim)
    is_cancelled: bool = False
    cached_tokens: int = 0

    # The rest is the scheduler's.
    request: object = None  # The same for the jobs that were submitted together.
    replies: int = 1  # How many those are.
    began: float = dataclasses.field(default_factory=time.monotonic)
    has_begun: bool = False  # Whether it has a token.
    content: str = ""  # As delivered so far.
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    cache: Any = None  # The `KeyValueCache` of its text, while it is in no batch.
    shares_cache: bool = False  # With the other choices of its prompt.
    turns: Turns = dataclasses.field(default_factory=dict)
    prefill_tokens: int = PREFILL_TOKENS  # How many it reads at once.
    steps: Iterator[None] | None = None  # If the model gives no logits.

    @property
    def text(self) -> list[int]:
        """The tokens that the model reads."""
        return self.completion.texts[0]

    @property
    def is_large(self) -> bool:
        """Whether its request would slow the steps of a batch by much."""
        return self.replies > SMALL_REPLIES or self.replies * self.length_after(0) > SMALL_TOKENS

    @property
    def starts_slowly(self) -> bool:
        """Whether it takes long before it can join a batch."""
        held: int = 0 if self.cache is None else self.cache.lengths[0]
        return self.is_large or self.replies * (self.length_after(0) - held) > SMALL_PREFILL

    def length_after(self, steps: int) -> int:
        """The most tokens that its cache holds after so many more steps."""
        completion = self.completion
        new = min(len(completion.new) + steps, completion.options.max_new_tokens)
        return int(min(len(completion.prompt) + new, completion.decoder.context))


class Batch:
    """Jobs that share each step, with a row of one cache each. Other rows stay put as one moves."""

    def __init__(self, decoder: Decoder, most_rows: int) -> None:
        self._decoder, self._most_rows = decoder, most_rows
        self.jobs: list[Job] = []
        self.cache: Any = None  # A `KeyValueCache`, while it has jobs.

    def has_room(self, more: list[Job], steps: int) -> bool:
        """For these jobs too, for so many steps. One job always fits."""
        jobs = self.jobs + more
        tokens = len(jobs) * max((job.length_after(steps) for job in jobs), default=0)
        return len(jobs) <= 1 or (len(jobs) <= self._most_rows and tokens <= MAX_BATCH_TOKENS)

    def add(self, job: Job) -> None:
        """The job gives up its own cache."""
        if self.jobs or job.shares_cache:
            cache = self.cache if self.jobs else self._decoder.new_cache(0)
            cache.gather([*((cache, row) for row in range(len(self.jobs))), (job.cache, 0)])
        else:
            cache = job.cache
        self.cache = cache
        self.jobs.append(job)
        job.cache, job.shares_cache = None, False

    def remove(self, job: Job, with_cache: bool = True) -> None:
        """The job gets a cache of its own, if it is wanted and there is memory for it."""
        row, cache = self.jobs.index(job), self.cache
        self.jobs[row] = self.jobs[-1]
        self.jobs.pop()
        if not self.jobs:
            job.cache, self.cache = cache if with_cache else None, None
            return
        job.cache = copy_of(self._decoder, cache, row) if with_cache else None
        cache.truncate(row, 0)  # No reply goes on from keys that were worked out for another.
        cache.select([len(self.jobs) if x == row else x for x in range(len(self.jobs))])
        cache.shrink(3)


def copy_of(decoder: Decoder, cache: KeyValueCache, row: int = 0) -> KeyValueCache | None:
    """Of one row, or None if there is no memory for it: a cache only saves time."""
    copy = decoder.new_cache()
    try:
        copy.gather([(cache, row)])
    except MemoryError:
        return None
    return copy
