"""Conversations: lists of messages, each with a role and a content."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from keras_xformer.data.formats import Source, open_source
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.records import with_layout
from keras_xformer.data.tables import explain

Message: TypeAlias = Mapping[str, Any]

# The names that ShareGPT's format and others use, and ours.
_KEYS = {
    "from": "role",
    "value": "content",
    "conversations": "messages",
    "conversation": "messages",
}
_ROLES = {"human": "user", "gpt": "assistant"}


def read_conversations(
    path: str | os.PathLike[str], encoding: str | None = None
) -> list[list[Message]]:
    """Read records like `{"messages": [{"role": "user", "content": ...}, ...]}`, in any format.

    A record may also be the list alone, use ShareGPT's names, or be one of Alpaca's instructions.
    `encoding` is as for `read_lines`.
    """
    return list(stream_conversations(open_source(InputFile(path, encoding)), path))


def holds_conversations(source: Source, path: object) -> bool:
    """Whether its first record is meant as one, however faulty."""
    records = _conversation_records(source, path).records
    keys = _renamed(next(iter(records or ()), (0, {}))[1]).keys()
    return "messages" in keys or {"role", "content"} <= keys


def stream_conversations(source: Source, path: object) -> Stream[list[Message]]:
    """Those of an opened file, which are read again on every pass."""
    source = _conversation_records(source, path)
    if (records := source.records) is None:
        raise ValueError(
            f'{path} is {source.format}, but conversations need records with "messages".'
        )
    explain(f"Read {path} as {source.format}: a conversation from each {source.unit}.")
    return Stream(
        lambda: (
            checked_messages(x, f"{path}, {source.unit} {n},", with_reply=True) for n, x in records
        )
    )


def _conversation_records(source: Source, path: object) -> Source:
    """Each record as an object. A lone array of messages is one conversation."""
    if (given := source.records) is not None:
        first = next(iter(given), (0, None))[1]
        if (
            isinstance(first, dict)
            and {"role", "content"} <= _renamed(first).keys()
            and source.unit == "item"
        ):
            records = Stream(lambda: [(1, {"messages": [message for _, message in given]})])
        else:
            records = Stream(
                lambda: ((n, {"messages": x} if isinstance(x, list) else x) for n, x in given)
            )
        source = source._replace(records=records)
    return with_layout(source, "conversations", path)[0]


def checked_messages(messages: Any, name: str, with_reply: bool = False) -> list[Message]:
    """The messages under our names. `with_reply` asks for one from the assistant."""
    messages = _renamed(messages).get("messages") if isinstance(messages, Mapping) else messages
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(
            f'{name} needs "messages": a list like [{{"role": "user", "content": "Hello"}}].'
        )
    checked: list[Message] = []
    for number, given in enumerate(messages, 1):
        message = _renamed(given) if isinstance(given, Mapping) else {}
        where = f"{name} has, in message {number},"
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _checked_calls(calls, where)
            message["content"] = message.get("content") or ""
        if isinstance(parts := message.get("content"), list):
            message["content"] = "\n".join(_text_of(part, where) for part in parts)
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise ValueError(
                f'{name} has {given!r:.60} as message {number}, which needs a "role" and a '
                '"content" that are text.'
            )
        role = message["role"].strip().lower()
        checked.append(message | {"role": _ROLES.get(role, role)})
    if with_reply and not any(message["role"] == "assistant" for message in checked[1:]):
        raise ValueError(f'{name} has no reply with the role "assistant".')
    return checked


def _text_of(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f'{where} a part that is not {{"type": "text", "text": ...}}: {part!r:.60}.')


def _checked_calls(calls: Any, where: str) -> list[Message]:
    """Templates take a call's arguments as an object. OpenAI's API has them as JSON text."""
    checked: list[Message] = []
    for call in calls if isinstance(calls, list | tuple) else [{}]:
        match call:
            case {"function": {"name": str(), "arguments": arguments} as function}:
                with contextlib.suppress(TypeError, ValueError, RecursionError):
                    arguments = json.loads(arguments or "{}")
                checked.append({**call, "function": {**function, "arguments": arguments}})
            case _:
                raise ValueError(
                    f'{where} a tool call without a "function", its name or arguments.'
                )
    return checked


def _renamed(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEYS.get(str(key).lower(), str(key).lower()): value for key, value in record.items()}
