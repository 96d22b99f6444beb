"""From a chat or a completion to its replies. Every route that writes text comes through here."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Protocol

from keras_xformer.generation.completion import Completion
from keras_xformer.generation.replies import ChatArguments, Reply
from keras_xformer.inputs.texts import truncating
from keras_xformer.serving.errors import ApiError, naming_input, renaming
from keras_xformer.serving.inbox import Conversation, Inbox
from keras_xformer.serving.schemas import (
    API_NAMES,
    ChatRequest,
    CompletionRequest,
    TextToTextOptions,
)
from keras_xformer.serving.service import Served, Service
from keras_xformer.serving.text_to_text import rewritten

_SHOWN_BY_TEMPLATE = ("tools", "chat_template_kwargs", "reasoning_effort")


class Replies(Protocol):
    """Those of one request."""

    def pieces(self) -> AsyncGenerator[tuple[int, Reply], None]:
        """Each with the index of its choice. Unless they are streamed, each is a whole reply."""

    def usage(self) -> dict[str, Any]:
        """After the last piece: the tokens read and written, in the form of OpenAI's chats."""


@contextlib.asynccontextmanager
async def writing(
    service: Service, body: ChatRequest | CompletionRequest, usual_limit: int | None = None
) -> AsyncIterator[tuple[str, Replies]]:
    """The model's name and its replies, which end when this does.

    `usual_limit` is a language model's `max_tokens`, unless it or the request has one.
    """

    def suits(served: Served) -> bool:
        continues = served.chats if isinstance(body, ChatRequest) else served.task.can_chat
        return continues or served.task.is_text_to_text

    with service.admitted(body.model, suits) as served, renaming(API_NAMES):
        if served.scheduler is None:
            yield served.name, await rewritten(service, served, body)
            return
        by_prompt, asked = await served.batcher.workers.call(
            body.count_characters(), lambda: _prepared(service, served.model, body, usual_limit)
        )
        inbox = Inbox(served.scheduler, by_prompt, asked, body.prompt_cache_key, body.stream)
        with contextlib.closing(inbox):
            yield served.name, inbox


def _prepared(
    service: Service, model: Any, body: ChatRequest | CompletionRequest, usual_limit: int | None
) -> tuple[list[list[Completion]], Sequence[str | Conversation]]:
    """Tokenizing and compiling a grammar take a while, so this takes turns on a thread."""
    given = {name: value for name, value in body if value is not None}
    for name in given.keys() & TextToTextOptions.model_fields:
        message = f"`{name}` is for translators and summarisers, and not for a language model."
        raise ApiError(400, message, name, "unsupported_parameter")
    service.check_new_tokens(body.min_tokens or 0, "min_tokens")
    search = body.search_options()
    if usual_limit and not model.default_options().max_new_tokens:
        search.setdefault("max_new_tokens", usual_limit)
    if body.n > 1 and body.is_greedy:  # The same reply each time.
        search |= {"temperature": 1.0, "top_k": 1}
    constraints = {name: given[name] for name in ChatArguments.__annotations__ if name in given}
    asked: Sequence[str | Conversation]
    if isinstance(body, ChatRequest):
        messages = [message.for_template() for message in body.messages]
        asked = [Conversation(messages, {x: given.get(x) or None for x in _SHOWN_BY_TEMPLATE})]
        by_prompt = [model.start_replies(messages, body.stop, search, constraints)]
    else:
        asked = body.prompts
        with naming_input("prompt", "Shorten it, or set `truncate`."), truncating(body.truncate):
            by_prompt = model.start_continuations(asked, body.stop, search, constraints)
    for completion in (completion for own in by_prompt for completion in own):
        limit = completion.options.max_new_tokens
        if body.max_tokens:
            service.check_new_tokens(limit, "max_tokens")
        completion.options = completion.options._replace(
            max_new_tokens=min(limit, service.settings.max_tokens)
        )
    return by_prompt, asked
