"""A reply as bytes: one JSON body, or server-sent events."""

import asyncio
from collections.abc import Iterator
from typing import Any

import pydantic_core

from keras_xformer.serving.errors import ApiError

_BYTES_AT_ONCE = 500_000  # A few milliseconds of work.


async def as_json(body: dict[str, Any]) -> bytes:
    """Other requests go on meanwhile. A thread would not let them, since encoders hold the GIL."""
    parts, size = [], 0
    for part in _parts(body):
        parts.append(part)
        size += len(part)
        if size > _BYTES_AT_ONCE:
            size = 0
            await asyncio.sleep(0)
    return b"".join(parts)


def _parts(body: dict[str, Any]) -> Iterator[bytes]:
    """Its JSON, with a part for each element of its lists, such as a choice or a vector."""
    yield b"{"
    for place, (name, value) in enumerate(body.items()):
        yield b"," * bool(place) + _json(name) + b":"
        if isinstance(value, list):
            yield b"["
            yield from (b"," * bool(index) + _json(x) for index, x in enumerate(value))
            yield b"]"
        else:
            yield _json(value)
    yield b"}"


def _json(value: Any, ensure_ascii: bool = False) -> bytes:
    return pydantic_core.to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null")


def _event(data: dict[str, Any]) -> bytes:
    """In ASCII, since some clients also end a line at U+2028."""
    return b"data: %b\n\n" % _json(data, ensure_ascii=True)


class Events:
    """One stream of a chat or a completion."""

    def chunk(self, chunk: dict[str, Any]) -> bytes:
        return _event(chunk)

    def failure(self, error: ApiError) -> bytes:
        return _event(error.body)

    def end(self) -> bytes:
        return b"data: [DONE]\n\n"


class NamedEvents(Events):
    """One stream of `/v1/responses`, whose events are numbered, and named by their `type`."""

    def __init__(self) -> None:
        self._count = 0
        self._response: dict[str, Any] = {}

    def chunk(self, chunk: dict[str, Any]) -> bytes:
        self._response = chunk.get("response", self._response)
        numbered = chunk | {"sequence_number": self._count}
        self._count += 1
        return b"event: %b\n%b" % (chunk["type"].encode(), _event(numbered))

    def failure(self, error: ApiError) -> bytes:
        # OpenAI's types have its fields in the event, but its client raises only for an `error`.
        told = error.body["error"] | {"type": "error"} | error.body
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response | {
            "status": "failed",
            "error": {"code": code, "message": str(error)},
        }
        return self.chunk(told) + self.chunk({"type": "response.failed", "response": failed})

    def end(self) -> bytes:
        return b""
