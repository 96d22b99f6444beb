"""A translator's or a summariser's results, as the replies of a chat or a completion."""

import functools
import json
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from keras_xformer.generation.replies import FinishReason, Reply
from keras_xformer.generation.streaming import before_stop, checked_stops
from keras_xformer.inputs.texts import truncating
from keras_xformer.serving.errors import ApiError, naming_input
from keras_xformer.serving.schemas import ChatRequest, CompletionRequest, TextToTextOptions
from keras_xformer.serving.service import Served, Service
from keras_xformer.tasks.text_methods import max_characters
from keras_xformer.tasks.translating import Translation

# These need a language model, unless they are empty, false or 0.
_CONSTRAINTS = (
    *("tools", "logit_bias", "frequency_penalty", "presence_penalty"),
    *("logprobs", "top_logprobs", "continue_final_message"),
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class Rewritten(NamedTuple):
    """`writing.Replies` that are whole already. A stream has each in one piece."""

    replies: list[Reply]
    read: int
    written: int

    async def pieces(self) -> AsyncGenerator[tuple[int, Reply], None]:
        for index, reply in enumerate(self.replies):
            yield index, reply

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.read,
            "completion_tokens": self.written,
            "total_tokens": self.read + self.written,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0},
        }


async def rewritten(
    service: Service, served: Served, body: ChatRequest | CompletionRequest
) -> Rewritten:
    """Its texts take turns with those of other requests, as in `/v1/predict`."""
    _check_constraints(served, body)
    model, stops, options = served.model, checked_stops(body.stop), _options(service, served, body)
    on_thread = functools.partial(served.batcher.workers.call, body.count_characters())
    if isinstance(body, ChatRequest):
        texts, truncate = [await on_thread(lambda: _text_of_chat(served, body))], False
        service.check_size(texts, "messages")
        naming = naming_input("messages", "Shorten it.", {"Text": "messages"})
    else:
        texts, truncate = body.prompts, body.truncate
        naming = naming_input("prompt", "Shorten it, or set `truncate`.")
    is_seeded = served.task.is_seeded(model, options)

    def answer(texts: list[str], earlier: int) -> list[list[Translation]]:
        numbering = {"first_row": earlier} if is_seeded else {}
        size = service.settings.batch_size
        with truncating(truncate):
            found = model.translate(
                texts, batch_size=size, return_scores=True, **options, **numbering
            )
        return [x if isinstance(x, list) else [x] for x in found]

    key = object() if is_seeded else json.dumps(["replies", truncate, options])
    with naming:
        by_text = await served.batcher.run(key, answer, texts)
    # Without sampling, one search stands for all the choices.
    results = [x for own in by_text for x in own * (body.n // len(own))]
    replies = await on_thread(lambda: [_reply(model, x, body.max_tokens, stops) for x in results])
    read = sum(own[0].source_tokens for own in by_text)
    written = sum(min(x.new_tokens, body.max_tokens or x.new_tokens) for x in results)
    service.metrics.tokens.labels(served.name, "prompt").inc(read)
    service.metrics.tokens.labels(served.name, "new").inc(written)
    return Rewritten(replies, read, written)


def _check_constraints(served: Served, body: ChatRequest | CompletionRequest) -> None:
    given = dict(body)
    names = [name for name in _CONSTRAINTS if given.get(name)]
    if isinstance(body, CompletionRequest) and body.logprobs == 0:  # It asks for each token's own.
        names.append("logprobs")
    if body.response_format not in (None, {"type": "text"}):
        names.append("response_format")
    if given.get("tool_choice") not in (None, "none", "auto"):
        names.append("tool_choice")
    if names:
        message = f"`{names[0]}` needs a language model, and {served.name} is a text-to-text model."
        raise ApiError(400, f"{message} Leave it out.", names[0], "unsupported_parameter")


def _options(
    service: Service, served: Served, body: ChatRequest | CompletionRequest
) -> dict[str, Any]:
    options = body.search_options()
    options |= body.model_dump(include={*TextToTextOptions.model_fields}, exclude_none=True)
    if body.is_greedy:  # A client's 0 asks for the best result, which the model's own beams find.
        options = {name: value for name, value in options.items() if name not in _SAMPLING}
        options |= {"do_sample": False, "num_return_sequences": 1}
    service.check_new_tokens(body.min_tokens or 0, "min_tokens")
    if body.max_tokens is not None:
        options["max_new_tokens"] = min(body.max_tokens, served.model.max_length)
        service.check_new_tokens(options["max_new_tokens"], "max_tokens")
    return options


def _text_of_chat(served: Served, body: ChatRequest) -> str:
    """All that its messages say, or a refusal. The model has no roles, and knows no turns."""
    texts = []
    for given in body.messages:
        message = given.for_template()
        role, content = message["role"], message["content"]
        if role not in ("system", "user") or "tool_calls" in message:
            problem = "reads one text, and no earlier turns. Send only the user's last message."
        elif not isinstance(content, str):
            problem = "reads only text, but a message has something else as its content."
        elif role == "system" and content.strip() and not served.model.takes_instructions:
            problem = (
                "would take a system message or instructions for a part of its text. "
                "Send only the user's message."
            )
        else:
            texts += [content] if content.strip() else []
            continue
        raise ApiError(400, f"{served.name} {problem}", "messages")
    return "\n\n".join(texts)


def _reply(model: Any, result: Translation, max_tokens: int | None, stops: list[str]) -> Reply:
    """The search holds each sentence to `max_tokens`. Here their sum is held to it."""
    text = result.text
    if max_tokens and result.new_tokens > max_tokens:
        text = text[: max_characters(max_tokens + 1)]
        ((_, spans),) = model.tokenizer.for_targets().encode_with_spans([text])
        if len(spans) > max_tokens:
            text = text[: spans[max_tokens][0]].rstrip()
    reason: FinishReason = result.finish_reason if text == result.text else "length"
    stopped = before_stop(text, stops)
    return Reply(stopped, finish_reason=reason if stopped == text else "stop")
