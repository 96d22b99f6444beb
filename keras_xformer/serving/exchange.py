"""One request: a body within limits, JSON or a stream in reply, and an end if the client goes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from keras_xformer.serving.encoding import Events, as_json
from keras_xformer.serving.errors import ApiError, as_api_error, body_too_large
from keras_xformer.serving.schemas import Body
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import PATIENCE_SECONDS

_HUNG_UP = 499  # As nginx counts it.
_BYTES_PARSED_AT_ONCE = 200_000  # A larger body is parsed beside the event loop.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the pieces back.
]

# It returns the reply or its body when awaited, or generates a stream's chunks or that body.
Handler = Callable[[Service, Any], Any]


def error_response(error: ApiError) -> JSONResponse:
    """Its status, body and headers."""
    return JSONResponse(error.body, error.status, error.headers)


class Exchange:
    """The ASGI application of a route that takes a JSON body, of at most so many `megabytes`."""

    media_type = "application/json"

    def __init__(
        self,
        service: Service,
        path: str,
        schema: type[Body],
        handler: Handler,
        events: type[Events],
        megabytes: int,
    ) -> None:
        self._service, self._path, self._schema, self._handler = service, path, schema, handler
        self._events, self._megabytes = events, megabytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), _HUNG_UP
        try:
            body = await self._read(Request(scope, receive))
            status = await _unless_hung_up(receive, self._reply(body, scope, receive, send))
        except ClientDisconnect:
            pass
        except Exception as error:
            status = (refusal := as_api_error(error)).status
            await error_response(refusal)(scope, receive, send)
        self._service.metrics.requests.labels(self._path, status).inc()
        self._service.metrics.seconds.labels(self._path).observe(time.monotonic() - began)

    async def _read(self, request: Request) -> Body:
        if len(data := await self._received(request)) > _BYTES_PARSED_AT_ONCE:
            return await asyncio.to_thread(self._parsed, data)
        return self._parsed(data)

    async def _received(self, request: Request) -> bytearray:
        megabytes, data = self._megabytes, bytearray()
        too_large = body_too_large(megabytes)
        if int(request.headers.get("content-length", 0)) > megabytes * 10**6:
            raise too_large
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    if len(data) > megabytes * 10**6:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"The body did not come within {PATIENCE_SECONDS} s.") from None
        return data

    def _parsed(self, data: bytearray) -> Body:
        try:
            fields = pydantic_core.from_json(
                data.decode("utf-8-sig"), allow_inf_nan=False, cache_strings="keys"
            )
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
        return self._schema.model_validate(fields)

    async def _reply(self, body: Body, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns the status."""
        work = self._handler(self._service, body)
        if isinstance(work, AsyncGenerator):
            async with contextlib.aclosing(work):
                result = await anext(work)  # What fails before this still gets its own status.
                if getattr(body, "stream", False):
                    return await _stream(result, work, self._events(), send)
        else:
            result = await work
        if not isinstance(result, Response):
            result = Response(await as_json(result), media_type="application/json")
        await result(scope, receive, send)
        return 200


async def _unless_hung_up(receive: Receive, reply: Any) -> int:
    """The reply's status. Once the body is read, the next message says that the client has gone."""
    replying, listening = asyncio.create_task(reply), asyncio.ensure_future(receive())
    listening.add_done_callback(lambda _: replying.cancel())
    try:
        await asyncio.wait([replying])
    finally:
        listening.cancel()
    return _HUNG_UP if replying.cancelled() else int(replying.result())


async def _stream(first: Any, rest: AsyncGenerator[Any, None], events: Events, send: Send) -> int:
    """A late error is an event too, which OpenAI's client raises."""

    async def write(data: bytes, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await write(events.chunk(first))
        async for chunk in rest:
            await write(events.chunk(chunk))
            # With a backlog, nothing above waits. Others would get no turn, nor would a hang-up.
            await asyncio.sleep(0)
    except Exception as error:
        refusal = as_api_error(error)
        await write(events.failure(refusal), is_last=True)
        return refusal.status
    await write(events.end(), is_last=True)
    return 200
