"""OpenAI's routes that write text: `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any

from keras_xformer.generation.completion import Completion
from keras_xformer.generation.options import LOWEST_TEMPERATURE
from keras_xformer.generation.replies import ChatArguments
from keras_xformer.inputs.texts import truncating
from keras_xformer.serving.choices import ChatChoices, Choices, TextChoices
from keras_xformer.serving.errors import ApiError, naming_input
from keras_xformer.serving.inbox import Conversation, Inbox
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

    asked = Conversation(messages, {"tools": body.tools})
    return _generate(service, body, [asked], prepare, ChatChoices(bool(body.logprobs)))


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
        service, body, prompts, prepare, TextChoices(each, body.echo, body.logprobs is not None)
    )


async def _generate(
    service: Service,
    body: Generating,
    asked: Sequence[str | Conversation],
    prepare: _Prepare,
    choices: Choices,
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
        inbox = Inbox(served.scheduler, by_prompt, asked, body.prompt_cache_key, body.stream)
        with contextlib.closing(inbox):
            wholes = {}
            async for index, piece in inbox.pieces():
                if body.stream:
                    for choice in choices.chunks(index, piece):
                        yield head | {"choices": [choice]}
                else:
                    wholes[index] = choices.whole(index, piece)
        if not body.stream or body.stream_options.include_usage:
            ordered = [wholes[index] for index in sorted(wholes)]
            yield head | {"choices": ordered, "usage": inbox.usage()}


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
