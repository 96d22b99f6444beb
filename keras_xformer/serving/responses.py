"""`/v1/responses`: a chat's reply as output items, and as the events that build them."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from keras_xformer.generation.replies import Reply, TokenLogprob
from keras_xformer.generation.tools import ToolCall
from keras_xformer.serving.choices import listed_logprobs
from keras_xformer.serving.errors import renaming
from keras_xformer.serving.response_schemas import ResponseRequest
from keras_xformer.serving.service import Service
from keras_xformer.serving.writing import writing

Json = dict[str, Any]

# The fields of a chat that this route names otherwise.
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning", "text"),
    *("safety_identifier", "temperature", "tool_choice", "tools", "top_logprobs", "top_p", "user"),
}


async def respond(service: Service, body: ResponseRequest) -> AsyncGenerator[Json, None]:
    """The assistant's reply to a conversation, in OpenAI's Responses API."""
    output = _Output()
    limit = service.settings.max_tokens  # Agents give none, and take a cut reply for a failure.
    with renaming(_NAMES):
        async with writing(service, body.as_chat(), limit) as (model, replies):
            response = _begun(body, model)
            # These wait for the first piece, so that an error before it has its own status.
            unsent = [
                _event("created", response=response),
                _event("in_progress", response=response),
            ]
            async for _, piece in replies.pieces():
                if body.stream:
                    for event in (*unsent, *output.events(piece)):
                        yield event
                    unsent = []
                else:  # The log-probabilities of a long reply take a while to list.
                    await asyncio.to_thread(list, output.events(piece))
    is_cut = output.status == "incomplete"
    response = response | {
        "status": output.status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "completed_at": None if is_cut else int(time.time()),
        "output": output.items,
        "usage": _usage(replies.usage()),
    }
    yield _event(output.status, response=response) if body.stream else response


def _begun(body: ResponseRequest, model: str) -> Json:
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **dict.fromkeys(sorted(_ECHOED)),
        **body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
    }


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _event(kind: str, **fields: Any) -> Json:
    return {"type": f"response.{kind}", **fields}


class _Text:
    """An item whose one part grows. `place` is its index in the output."""

    id_prefix: str
    item: Json
    part: Json

    def __init__(self, place: int) -> None:
        self._place, self._id = place, _new_id(self.id_prefix)
        self._where = {"item_id": self._id, "output_index": place, "content_index": 0}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def open(self) -> Iterator[Json]:
        item = {"id": self._id, **self.item, "status": "in_progress", "content": []}
        yield _event("output_item.added", output_index=self._place, item=item)
        yield _event("content_part.added", **self._where, part=self.part)

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        self._logprobs += logprobs
        scores = self._scores(logprobs)
        return _event(f"{self.part['type']}.delta", **self._where, delta=text, **scores)

    def close(self, status: str) -> Iterator[Json]:
        whole = {"text": "".join(self._texts), **self._scores(self._logprobs)}
        part = self.part | whole
        yield _event(f"{self.part['type']}.done", **self._where, **whole)
        yield _event("content_part.done", **self._where, part=part)
        item = {"id": self._id, **self.item, "status": status, "content": [part]}
        yield _event("output_item.done", output_index=self._place, item=item)

    def _scores(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs} if "logprobs" in self.part else {}


class _Reasoning(_Text):
    id_prefix = "rs"
    item = {"type": "reasoning", "summary": []}  # noqa: RUF012
    part = {"type": "reasoning_text", "text": ""}  # noqa: RUF012


class _Message(_Text):
    id_prefix = "msg"
    item = {"type": "message", "role": "assistant"}  # noqa: RUF012
    part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}  # noqa: RUF012


class _Output:
    """Turns the pieces of a reply into events, and keeps the items that they finish."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.status = "in_progress"
        self._open: _Text | None = None
        self._logprobs: list[TokenLogprob] = []  # A token may come before its text has settled.

    def events(self, piece: Reply) -> Iterator[Json]:
        for event in self._events(piece):
            if event["type"] == "response.output_item.done":
                self.items.append(event["item"])
            yield event

    def _events(self, piece: Reply) -> Iterator[Json]:
        self._logprobs += piece.logprobs
        if piece.reasoning_content:
            yield from self._write(_Reasoning, piece.reasoning_content, [])
        is_blank = not (self.items or self._open or piece.tool_calls)
        has_rest = self._logprobs and isinstance(self._open, _Message)
        if piece.content or (piece.finish_reason and (is_blank or has_rest)):
            logprobs, self._logprobs = listed_logprobs(self._logprobs), []
            yield from self._write(_Message, piece.content, logprobs)
        if piece.finish_reason:
            self.status = "incomplete" if piece.finish_reason == "length" else "completed"
        last = self.status if piece.finish_reason else "completed"  # Only the last item can be cut.
        if piece.finish_reason or piece.tool_calls:
            yield from self._close("completed" if piece.tool_calls else last)
        for call in piece.tool_calls:
            yield from self._call(call, last if call is piece.tool_calls[-1] else "completed")

    def _write(self, kind: type[_Text], text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not isinstance(self._open, kind):
            yield from self._close("completed")
            self._open = kind(len(self.items))
            yield from self._open.open()
        yield self._open.add(text, logprobs)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            yield from self._open.close(status)
        self._open = None

    def _call(self, call: ToolCall, status: str) -> Iterator[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        place = {"output_index": len(self.items)}
        where = {"item_id": item["id"], **place}
        begun, whole = {"arguments": "", "status": "in_progress"}, {"arguments": call.arguments}
        yield _event("output_item.added", **place, item=item | begun)
        yield _event("function_call_arguments.delta", **where, delta=call.arguments)
        yield _event("function_call_arguments.done", **where, name=call.name, **whole)
        yield _event("output_item.done", **place, item=item | whole | {"status": status})
