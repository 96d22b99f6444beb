"""Putting a conversation into a form that a checkpoint's template shows whole.

A conversation that the template takes as it is stays as it is.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from keras_xformer.data.conversations import Message
from keras_xformer.generation.call_syntax import (
    USUAL_SYNTAX,
    shows_calls,
    shows_several_calls,
    shows_tools,
)
from keras_xformer.generation.chat import ChatFormat


def for_template(
    chat: ChatFormat, messages: list[Message], tools: Any
) -> tuple[list[Message], Any]:
    """The messages and the tools in the form that the template can show, to chat or to train."""
    most_calls = max(len(message.get("tool_calls", ())) for message in messages)
    has_results = any(message["role"] == "tool" for message in messages)
    if (tools or most_calls or has_results) and not shows_tools(chat):
        messages, tools = _with_tools_as_text(messages, tools), None
    elif most_calls and not shows_calls(chat):
        messages = _with_tools_as_text(messages, ())
    elif most_calls > 1 and not shows_several_calls(chat):
        messages = _with_single_calls(messages)

    has_later_system = any(message["role"] == "system" for message in messages[1:])
    if has_later_system and not _shows(chat, "system system user assistant system user"):
        messages = _with_one_system_message(messages)
    alternating = _alternating(messages)
    if alternating != messages and not _shows(chat, "user user assistant assistant user"):
        messages = alternating
    return messages, tools


def _shows(chat: ChatFormat, roles: str) -> bool:
    """Whether the template neither refuses nor drops any of the messages with these roles."""
    messages = [{"role": role, "content": f"probe_{i}"} for i, role in enumerate(roles.split())]
    try:
        text = chat.render(messages)
    except ValueError:
        return False
    return all(message["content"] in text for message in messages)


def _joined(messages: Sequence[Message]) -> Message:
    """They become one message, with the other fields of the last."""
    return {**messages[-1], "content": "\n\n".join(x["content"] for x in messages if x["content"])}


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Those that open the conversation are joined. A later one keeps its place, as the user's."""
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = [{**x, "role": "user"} if x["role"] == "system" else x for x in messages[len(opening) :]]
    return [_joined(opening), *rest] if opening else rest


def _alternating(messages: list[Message]) -> list[Message]:
    """The user speaks first, and neither the user nor the assistant speaks twice in a row."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role in ("user", "assistant") and not any("tool_calls" in x for x in run[:-1]):
            run = [_joined(run)]
        turns += run
    first = next((place for place, x in enumerate(turns) if x["role"] != "system"), 0)
    if turns[first]["role"] == "assistant":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Each call has a message of its own, and its result comes straight after it."""
    split: list[Message] = []
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        if not (calls := message.get("tool_calls")):
            split.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        for place, call in enumerate(calls):
            first = message if place == 0 else {"role": "assistant", "content": ""}
            split += [{**first, "tool_calls": [call]}, *results[place : place + 1]]
        split += results[len(calls) :]
    return split


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become content."""
    written: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [USUAL_SYNTAX.write(x["name"], x["arguments"]) for x in functions]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(
            others | {"role": role, "content": "\n".join(filter(None, [content, *calls]))}
        )
    if not tools:
        return written
    lines = [
        "You can call these tools:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, answer in this form:",
        USUAL_SYNTAX.write("its name", {"a parameter": "its value"}),
    ]
    if written[0]["role"] == "system":
        lines[:0] = [written.pop(0)["content"], ""]
    return [{"role": "system", "content": "\n".join(lines)}, *written]
