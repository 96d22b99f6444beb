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

# For a template that knows no tools. Told only a call's form, SmolLM2-135M never makes one. With
# examples it does, and then repeats its call unless it is asked for words. Small changes to either
# text undo that, so measure them with `benchmarks/tool_choice.py`.
_HOW_TO_CALL = f"""\
If a tool helps, answer only with a call. Otherwise answer in words. Examples, with other tools:
user
Find the book Emma.
assistant
{USUAL_SYNTAX.write("find_book", {"title": "Emma"})}
user
What time is it in Rome?
assistant
{USUAL_SYNTAX.write("get_time", {"city": "Rome"})}"""
_AFTER_RESULTS = "If no step is left, explain what this tells me."


def for_template(
    chat: ChatFormat, messages: list[Message], tools: Any
) -> tuple[list[Message], Any]:
    """The messages and the tools in the form that the template can show, to chat or to train."""
    most_calls = max(len(message.get("tool_calls", ())) for message in messages)
    has_results = any(message["role"] == "tool" for message in messages)
    if (tools or most_calls or has_results) and not shows_tools(chat):
        messages, tools = _with_tools_explained(messages, tools), None
    elif most_calls and not shows_calls(chat):
        messages = _with_calls_as_text(messages, "<tool_response>\n{}\n</tool_response>")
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


def _with_calls_as_text(messages: Sequence[Message], result_form: str) -> list[Message]:
    """Calls become their message's content, and results become messages from the user."""
    written: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", result_form.format(content)
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [USUAL_SYNTAX.write(x["name"], x["arguments"]) for x in functions]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(
            others | {"role": role, "content": "\n".join(filter(None, [content, *calls]))}
        )
    return written


def _with_tools_explained(messages: list[Message], tools: Sequence[Any] | None) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become content."""
    written = _with_calls_as_text(messages, "Result: {}")
    roles = [message["role"] for message in messages]
    for place, (role, following) in enumerate(itertools.pairwise([*roles, "assistant"])):
        if (role, following) == ("tool", "assistant"):
            content = f"{written[place]['content']}\n\n{_AFTER_RESULTS}"
            written[place] = {**written[place], "content": content}
    if not tools:
        return written
    listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    lines = ["You can call these tools:", *listed, _HOW_TO_CALL]
    if written[0]["role"] == "system":
        lines[:0] = [written.pop(0)["content"], ""]
    return [{"role": "system", "content": "\n".join(lines)}, *written]
