"""OpenAI's routes that write text: `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import contextlib
import functools
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from keras_xformer.generation.completion import Completion
from keras_xformer.generation.options import LOWEST_TEMPERATURE
from keras_xformer.generation.replies import ChatArguments, Reply
from keras_xformer.generation.scheduler import Job
from keras_xformer.inputs.texts import truncating
from keras_xformer.serving.choices import ChatChoices, Choices, TextChoices
from keras_xformer.serving.errors import ApiError, naming_input
from keras_xformer.serving.schemas import ChatRequest, CompletionRequest, Generating
from keras_xformer.serving.service import Served, Service
from keras_xformer.serving.settings import MAX_CHOICES

# The search options that the API names otherwise.
_API_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
}
_SAME_NAMES = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}

# A stream's chunks, or else the one body.
Bodies = AsyncGenerator[dict[str, Any], None]

# From a model, stop strings, search options and constraints to each prompt's replies.
_Prepare = Callable[[Any, Any, dict[str, Any], dict[str, Any]], list[list[Completion]]]


def chat(service: Service, body: ChatRequest) -> Bodies:
    """The assistant's reply to a conversation."""
    if body.add_generation_prompt == body.continue_final_message:
        problem = "`add_generation_prompt` must be the opposite of `continue_final_message`."
        raise ApiError(400, problem, "add_generation_prompt")
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise ApiError(400, "Give `max_completion_tokens` or `max_tokens`.", "max_tokens")
        body.max_tokens = body.max_completion_tokens
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"

    def prepare(model: Any, *arguments: Any) -> list[list[Completion]]:
        return [model.start_replies(messages, *arguments)]

    return _generate(service, body, prepare, ChatChoices(bool(body.logprobs)))


def completions(service: Service, body: CompletionRequest) -> Bodies:
    """The continuation of each prompt."""
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    service.check_size(prompts, "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(413, f"Prompts times `n` may be at most {MAX_CHOICES}.", "prompt")
    if body.echo and body.logprobs is not None:
        raise ApiError(400, "`echo` does not go with `logprobs`: a prompt's are not kept.", "echo")

    def prepare(model: Any, *arguments: Any) -> list[list[Completion]]:
        with naming_input("prompt", "Shorten it, or set `truncate`."), truncating(body.truncate):
            by_prompt: list[list[Completion]] = model.start_continuations(prompts, *arguments)
        return by_prompt

    each = [prompt for prompt in prompts for _ in range(body.n)]
    return _generate(
        service, body, prepare, TextChoices(each, body.echo, body.logprobs is not None)
    )


async def _generate(
    service: Service, body: Generating, prepare: _Prepare, choices: Choices
) -> Bodies:
    def suits(served: Served) -> bool:
        return served.chats if isinstance(body, ChatRequest) else served.task.can_chat

    with service.admitted(body.model, suits) as served, _with_api_names():
        assert served.scheduler is not None
        by_prompt = await asyncio.to_thread(_prepared, service, served.model, body, prepare)
        head = {
            "id": f"{choices.id_prefix}-{secrets.token_hex(12)}",
            "object": choices.chunk_object if body.stream else choices.whole_object,
            "created": int(time.time()),
            "model": served.name,
        }
        inbox = _Inbox([completion for own in by_prompt for completion in own], body.stream)
        with contextlib.closing(inbox):
            if unfinished := [job for job in inbox.jobs if not job.completion.finish_reason]:
                served.scheduler.submit(unfinished)
            wholes = {}
            async for index, piece in inbox.pieces():
                if body.stream:
                    for choice in choices.chunks(index, piece):
                        yield head | {"choices": [choice]}
                else:
                    wholes[index] = choices.whole(index, piece)
        if not body.stream or body.stream_options.include_usage:
            ordered = [wholes[index] for index in sorted(wholes)]
            yield head | {"choices": ordered, "usage": _usage(inbox.jobs, body.n)}


@contextlib.contextmanager
def _with_api_names() -> Iterator[None]:
    """An error names the request's fields, and not Python's arguments."""
    try:
        yield
    except ValueError as error:
        error.args = (re.sub(r"(?<=`)\w+(?=`)", lambda x: _API_NAMES.get(x[0], x[0]), str(error)),)
        raise


def _prepared(
    service: Service, model: Any, body: Generating, prepare: _Prepare
) -> list[list[Completion]]:
    """Tokenizing and compiling a grammar take a while, so this runs beside the event loop."""
    given = {name: value for name, value in body if value is not None}
    search = {name: given[name] for name in _SAME_NAMES & given.keys()}
    search |= {ours: given[theirs] for ours, theirs in _API_NAMES.items() if theirs in given}
    if body.seed is not None:
        search["seed"] = body.seed % 2**31
    if body.n > 1:
        search["do_sample"] = True
        if (
            body.temperature is not None and 0 <= body.temperature < LOWEST_TEMPERATURE
        ):  # The same reply each time.
            search |= {"temperature": 1.0, "top_k": 1}
    constraints = {name: given[name] for name in ChatArguments.__annotations__ if name in given}
    by_prompt = prepare(model, body.stop, search, constraints)
    service.check_new_tokens(body.min_tokens or 0, "min_tokens")
    for completion in (completion for own in by_prompt for completion in own):
        limit = completion.options.max_new_tokens
        if body.max_tokens:
            service.check_new_tokens(limit, "max_tokens")
        completion.options = completion.options._replace(
            max_new_tokens=min(limit, service.settings.max_tokens)
        )
    return by_prompt


class _Inbox:
    """One request's jobs, and the way by which their pieces come from the model's thread.

    That thread never waits for a client. A slow one's pieces wait here, up to `max_tokens` of them.
    """

    def __init__(self, replies: list[Completion], is_streamed: bool) -> None:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, Reply | Exception]] = asyncio.Queue()

        # It holds no reference to the inbox, so all is freed as soon as the request ends.
        def deliver(index: int, outcome: Reply | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, as the server ends.
                loop.call_soon_threadsafe(queue.put_nowait, (index, outcome))

        self._queue = queue
        self.jobs = [
            Job(x, functools.partial(deliver, i), is_streamed) for i, x in enumerate(replies)
        ]
        for index, completion in enumerate(replies):
            if completion.finish_reason:  # Its prompt is blank.
                queue.put_nowait((index, Reply(finish_reason=completion.finish_reason)))

    async def pieces(self) -> AsyncGenerator[tuple[int, Reply], None]:
        """Each with its job's index. Unless they are streamed, each is a whole reply."""
        unfinished = len(self.jobs)
        while unfinished:
            index, outcome = await self._queue.get()
            if isinstance(outcome, Exception):
                raise outcome
            unfinished -= outcome.finish_reason is not None
            yield index, outcome

    def close(self) -> None:
        """Jobs that still run leave their batch."""
        for job in self.jobs:
            job.is_cancelled = True


def _usage(jobs: list[Job], choices_per_prompt: int) -> dict[str, Any]:
    firsts = jobs[::choices_per_prompt]
    prompt = sum(len(job.completion.prompt) for job in firsts)
    new = sum(len(job.completion.new) for job in jobs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
    }
