"""Conversations: lists of messages, each with a role and a content."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from keras_xformer.data.lines import TextFile
from keras_xformer.data.rows import json_values, not_an_object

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
    """Read JSON Lines like `{"messages": [{"role": "user", "content": ...}, ...]}`.

    A line may also be the list alone, or use ShareGPT's names. `encoding` is as for `read_lines`.
    """
    conversations = []
    file = TextFile(path, encoding)
    for number, record in json_values(file):
        name = f"{path}, line {number},"
        if record is None:
            raise not_an_object(file, number)
        conversations.append(checked_messages(record, name, with_reply=True))
    return conversations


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


def _renamed(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEYS.get(str(key).lower(), str(key).lower()): value for key, value in record.items()}
