"""Whatever goes wrong with a request, as a status and the error body of OpenAI's API."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from typing import Any

import pydantic

from keras_xformer.generation.chat import ConversationTooLongError
from keras_xformer.inputs.texts import InputError

_log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    """A refusal. `param` is the field at fault, and `code` is for programs."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def body_too_large(megabytes: int) -> ApiError:
    """The refusal of a body that has more."""
    return ApiError(413, f"A request's body may have {megabytes} MB.")


@contextlib.contextmanager
def naming_input(
    field: str, advice: str | None = None, others: dict[str, str] | None = None
) -> Iterator[None]:
    """An error about one input gives its index and, if that is too long, a client's `advice`.

    `others` has the fields of texts that are not in the list, by the error's noun for each.
    """
    try:
        yield
    except InputError as error:
        param = (others or {}).get(error.noun, f"{field}.{error.index}")
        if error.size is None or advice is None:
            raise ApiError(400, f"`{param}` {error.problem}", param) from None
        message = f"`{param}` {error.size} {advice}"
        raise ApiError(400, message, param, "context_length_exceeded") from None


@contextlib.contextmanager
def renaming(names: dict[str, str]) -> Iterator[None]:
    """An error calls each of these arguments or fields what the client's request calls it."""

    def renamed(name: str) -> str:
        return names.get(name, name)

    try:
        yield
    except (ApiError, ValueError) as error:
        refusal = as_api_error(error)
        message = re.sub(r"(?<=`)\w+(?=`)", lambda found: renamed(found[0]), str(refusal))
        param = refusal.param and renamed(refusal.param)
        raise ApiError(refusal.status, message, param, refusal.code) from None


def as_api_error(error: Exception) -> ApiError:
    """The package raises `ValueError` for what a caller got wrong. Anything else is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, pydantic.ValidationError):
        return _invalid_field(error)
    if isinstance(error, ConversationTooLongError):
        return ApiError(400, str(error), "messages", "context_length_exceeded")
    if isinstance(error, ValueError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "The request is nested too deeply.")
    # Without its message, which may quote a user's text.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error(f"A request failed with {type(error).__name__}:\n{frames}")
    return ApiError(500, "The server failed. Its log says where.")


def _invalid_field(error: pydantic.ValidationError) -> ApiError:
    """Of a field that may have several types, the fault that lies deepest says most."""
    faults = error.errors(include_url=False, include_input=False)
    own = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(own, key=lambda x: (len(x["loc"]), not x["type"].endswith("_type")))
    # Pydantic puts the names of types among those of the fields.
    is_type = re.compile(r"str|int|float|bool|.*[\[-].*").fullmatch
    path = [str(part) for part in fault["loc"][:-1] if not is_type(str(part))]
    last = [str(part) for part in fault["loc"][-1:]]
    if fault["type"] == "extra_forbidden":
        name = ".".join(path + last)[:100]
        return ApiError(400, f"`{name}` is not supported.", name, "unsupported_parameter")
    name = ".".join(path + [part for part in last if not is_type(part)])[:100]
    if not name:
        return ApiError(400, "The body must be a JSON object.")
    if fault["type"] == "unsupported":
        return ApiError(400, f"`{name}` {fault['msg']}", name, "unsupported_parameter")
    return ApiError(400, f"`{name}`: {fault['msg']}.", name)
