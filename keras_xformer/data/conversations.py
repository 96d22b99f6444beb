"""Conversations: lists of messages, each with a role and a content."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from keras_xformer._progress import shows_progress
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import Source, one_sheet, open_texts
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.literals import as_value
from keras_xformer.data.parts import Part, as_part, count_splits, kept_splits, split_of
from keras_xformer.data.records import below_header, objects, with_layout

Message: TypeAlias = Mapping[str, Any]
# The messages alone, or a dictionary of `messages` and the `tools` that the assistant may call.
Conversation: TypeAlias = list[Message] | dict[str, list[Any]]

# The names that ShareGPT's format and others use, and ours.
_KEYS = {
    "from": "role",
    "value": "content",
    "conversations": "messages",
    "conversation": "messages",
    "functions": "tools",
}
_TOP_ROWS = 5  # Of a table: any titles, its header and the first example.
_CHAT_TITLE = re.compile(r'(?i)(^|[,;\t])[ "]*(messages|conversations?|instruction)[ "]*($|[,;\t])')
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
    "function": "tool",
    "developer": "system",
}


@shows_progress("Reading")
def read_conversations(
    path: str | os.PathLike[str],
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> list[Conversation]:
    """Read records like `{"messages": [{"role": "user", "content": ...}, ...]}`, in any format.

    A record may also be the list alone, use ShareGPT's names, or be one of Alpaca's instructions.
    Each gives its list of messages or, if it has `tools`, a dictionary of `messages` and `tools`.
    The other arguments are those of `read_classes`.
    """
    part = as_part(path, sheet, split)
    return list(stream_conversations(open_texts(InputFile(part, encoding)), part))


def holds_conversations(source: Source, path: str | os.PathLike[str]) -> bool:
    """Whether its first record is meant as one, however faulty."""
    records = _conversation_records(source, path).records
    keys = _renamed(next(iter(records or ()), (0, {}))[1]).keys()
    return "messages" in keys or {"role", "content"} <= keys


def as_chat_table(file: InputFile) -> Source | None:
    """A text file as a table, if that holds conversations. Plain text is not parsed as one."""
    if any(map(_CHAT_TITLE.search, itertools.islice(file, _TOP_ROWS))):
        with contextlib.suppress(ValueError):  # Plain text may have such a word too.
            source = open_texts(file)
            return source if holds_conversations(source, file.part) else None
    return None


def stream_conversations(source: Source, path: str | os.PathLike[str]) -> Stream[Conversation]:
    """Those of an opened file, which are read again on every pass."""
    source = _conversation_records(source, path)
    if source.records is None:
        raise ValueError(
            f"{path} is {source.format} with no conversations. They need rows with a list under "
            '"messages", or with an "instruction" and an "output".'
        )
    records = _in_split(objects(source, path), as_part(path))
    explain(f"Read {path} as {source.format}: a conversation from each {source.unit}.")

    def conversations() -> Iterator[Conversation]:
        for number, record in records:
            if source.format.endswith("Parquet"):
                record = _without_nulls(record)
            messages, tools = checked_conversation(record, f"{path}, {source.unit} {number},")
            yield {"messages": messages, "tools": tools} if tools else messages

    return Stream(conversations)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all others, such as another tool's arguments."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _in_split(records: Stream[tuple[int, Any]], part: Part) -> Stream[tuple[int, Any]]:
    counts = None
    if "split" in next(iter(records), (0, {}))[1]:
        counts = count_splits("split", ((record.get("split") or "", 1) for _, record in records))
    if not (kept := kept_splits(part, counts)):
        return records
    return Stream(lambda: (row for row in records if split_of(row[1].get("split")) in kept))


def _conversation_records(source: Source, path: str | os.PathLike[str]) -> Source:
    """Each record as an object. A lone array of messages is one conversation."""

    def holds_them(sheet: Source) -> bool:
        return bool(_from_cells(sheet, path) or with_layout(sheet, "conversations", path)[1])

    if any(map(holds_them, source.sheets.values())):
        source = one_sheet(source, as_part(path), "conversations", holds_them)
    source = _from_cells(source, path) or source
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


def _from_cells(source: Source, path: str | os.PathLike[str]) -> Source | None:
    """As records, a table that has a column of messages with a list in its first cell."""
    if not (rows := source.rows):
        return None
    for index, (above, below) in enumerate(itertools.pairwise(itertools.islice(rows, _TOP_ROWS))):
        first = _renamed(dict(zip(map(str.strip, above[1]), below[1], strict=False)))
        if first.get("messages", "").lstrip().startswith("["):
            records = below_header(rows, index, path)
            return source._replace(records=records, rows=None)
    return None


def checked_conversation(conversation: Any, name: str) -> tuple[list[Message], list[Any]]:
    """The messages and the tools of one that is to be learned or scored."""
    record = _renamed(conversation) if isinstance(conversation, Mapping) else {}
    messages = checked_messages(conversation, name)
    if not any(map(is_reply, messages[1:])):
        raise ValueError(f'{name} has no reply with the role "assistant".')
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if not isinstance(arguments := call["function"]["arguments"], Mapping):
            raise ValueError(
                f"{name} has a tool call whose arguments are no JSON object: {arguments!r:.60}."
            )
    system = record.get("system")  # ShareGPT's files may keep it beside the messages.
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = as_value(_parsed(record.get("tools"))) or []
    if not isinstance(tools, list | tuple):
        raise ValueError(f'{name} has {tools!r:.60} as its "tools", which must be a list.')
    return messages, [_as_tool(_parsed(tool)) for tool in tools]


def is_reply(message: Message) -> bool:
    """Whether it is learned. OpenAI's files mark a reply that is not with a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _as_tool(tool: Any) -> Any:
    """A function may stand alone, as in ShareGPT's format."""
    is_function = isinstance(tool, Mapping) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_function else tool


def checked_messages(messages: Any, name: str) -> list[Message]:
    """The messages under our names."""
    if isinstance(messages, Mapping):
        messages = as_value(_renamed(messages).get("messages"))
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(
            f'{name} needs "messages": a list like [{{"role": "user", "content": "Hello"}}].'
        )
    checked: list[Message] = []
    for number, given in enumerate(messages, 1):
        message = _renamed(given) if isinstance(given, Mapping) else {}
        where = f"{name} has, in message {number},"
        if message.get("role") == "function_call":  # ShareGPT's, whose text is the call's JSON.
            message = {"role": "assistant", "function_call": _parsed(message.get("content"))}
        if functions := message.pop("function_call", None):
            functions = functions if isinstance(functions, list) else [functions]
            message["tool_calls"] = [{"type": "function", "function": x} for x in functions]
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
        if (thinking := message.pop("reasoning_content", None)) is not None:
            if not isinstance(thinking, str):
                raise ValueError(f'{where} a "reasoning_content" that is not text.')
            message["reasoning_content"] = thinking
        role = message["role"].strip().lower()
        checked.append(message | {"role": _ROLES.get(role, role)})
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
                arguments = _parsed(arguments or "{}")
                checked.append({**call, "function": {**function, "arguments": arguments}})
            case _:
                raise ValueError(
                    f'{where} a tool call without a "function", its name or arguments.'
                )
    return checked


def _parsed(value: Any) -> Any:
    """What JSON text stands for. Anything else stays as it is."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _renamed(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEYS.get(str(key).lower(), str(key).lower()): value for key, value in record.items()}
