"""One request's replies: their way to the model's thread, and their pieces' way back."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.generation.claims import Claim
from keras_xformer.generation.completion import Completion
from keras_xformer.generation.jobs import Job
from keras_xformer.generation.replies import Reply
from keras_xformer.generation.scheduler import Scheduler
from keras_xformer.serving.settings import CLIENT


class Conversation(NamedTuple):
    """A chat's messages in OpenAI's form, and all else that its template shows, such as tools."""

    messages: Sequence[Mapping[str, Any]]
    settings: Mapping[str, Any]


class Inbox:
    """Submits the replies. The model's thread never waits for a client: pieces wait here.

    Args:
        scheduler: The model's.
        by_prompt: Each prompt's choices.
        asked: Each prompt as the client gave it, by which its next turn will be known.
        cache_key: The request's `prompt_cache_key`.
        is_streamed: Or else each reply comes in one piece.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        by_prompt: list[list[Completion]],
        asked: Sequence[str | Conversation],
        cache_key: str | None,
        is_streamed: bool,
    ) -> None:
        replies = [completion for own in by_prompt for completion in own]
        self._choices_per_prompt = len(by_prompt[0])
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, Reply | Exception]] = asyncio.Queue()

        # It holds no reference to the inbox, so all is freed as soon as the request ends.
        def deliver(index: int, outcome: Reply | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, as the server ends.
                loop.call_soon_threadsafe(queue.put_nowait, (index, outcome))

        self._queue = queue
        claim = Claim(CLIENT.get(), cache_key or None)
        claims = [claim.for_text(x) if isinstance(x, str) else claim.for_chat(*x) for x in asked]
        self._jobs = [
            Job(x, functools.partial(deliver, i), is_streamed, claims[i // len(by_prompt[0])])
            for i, x in enumerate(replies)
        ]
        for index, completion in enumerate(replies):
            if completion.finish_reason:  # Its prompt is blank.
                queue.put_nowait((index, Reply(finish_reason=completion.finish_reason)))
        scheduler.submit([job for job in self._jobs if not job.completion.finish_reason])

    async def pieces(self) -> AsyncGenerator[tuple[int, Reply], None]:
        """Each with its job's index. Unless they are streamed, each is a whole reply."""
        unfinished = len(self._jobs)
        while unfinished:
            index, outcome = await self._queue.get()
            if isinstance(outcome, Exception):
                raise outcome
            unfinished -= outcome.finish_reason is not None
            yield index, outcome

    def close(self) -> None:
        """Jobs that still run leave their batch."""
        for job in self._jobs:
            job.is_cancelled = True

    def usage(self) -> dict[str, Any]:
        """The tokens read and written, in the form of OpenAI's chats."""
        firsts = self._jobs[:: self._choices_per_prompt]
        prompt = sum(len(job.completion.prompt) for job in firsts)
        new = sum(len(job.completion.new) for job in self._jobs)
        reasoning = sum(job.completion.reasoning_tokens for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
