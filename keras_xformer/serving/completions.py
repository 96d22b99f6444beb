"""OpenAI's routes that give choices: `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

from keras_xformer.serving.choices import ChatChoices, Choices, TextChoices
from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.schemas import ChatRequest, CompletionRequest
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import MAX_CHOICES
from keras_xformer.serving.writing import writing

# A stream's chunks, or else the one body.
Bodies = AsyncGenerator[dict[str, Any], None]


def chat(service: Service, body: ChatRequest) -> Bodies:
    """The assistant's reply to a conversation."""
    if body.add_generation_prompt == body.continue_final_message:
        problem = "`add_generation_prompt` must be the opposite of `continue_final_message`."
        raise ApiError(400, problem, "add_generation_prompt")
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise ApiError(400, "Give `max_completion_tokens` or `max_tokens`.", "max_tokens")
        body.max_tokens = body.max_completion_tokens
    return _bodies(service, body, ChatChoices(bool(body.logprobs)))


def completions(service: Service, body: CompletionRequest) -> Bodies:
    """The continuation of each prompt, or its translation or summary."""
    service.check_size(body.prompts, "prompt")
    if len(body.prompts) * body.n > MAX_CHOICES:
        raise ApiError(413, f"Prompts times `n` may be at most {MAX_CHOICES}.", "prompt")
    if body.echo and body.logprobs is not None:
        raise ApiError(400, "`echo` does not go with `logprobs`: a prompt's are not kept.", "echo")
    each = [prompt for prompt in body.prompts for _ in range(body.n)]
    return _bodies(service, body, TextChoices(each, body.echo, body.logprobs is not None))


async def _bodies(
    service: Service, body: ChatRequest | CompletionRequest, choices: Choices
) -> Bodies:
    async with writing(service, body) as (model, replies):
        head = {
            "id": f"{choices.id_prefix}-{secrets.token_hex(12)}",
            "object": choices.chunk_object if body.stream else choices.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        wholes = {}
        async for index, piece in replies.pieces():
            if body.stream:
                for choice in choices.chunks(index, piece):
                    yield head | {"choices": [choice]}
            elif piece.logprobs:  # Those of a long reply take a while to list.
                wholes[index] = await asyncio.to_thread(choices.whole, index, piece)
            else:
                wholes[index] = choices.whole(index, piece)
    if not body.stream or body.stream_options.include_usage:
        ordered = [wholes[index] for index in sorted(wholes)]
        yield head | {"choices": ordered, "usage": replies.usage()}
