"""How a checkpoint writes a tool call, which its template shows by rendering one."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_xformer.generation.chat import ChatFormat
from keras_xformer.generation.thinking import CLOSING, OPENING, after_thinking

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

_PROBE_NAME, _PROBE_ARGUMENTS, _PROBE_ID = "probe_name", {"probe_key": "probe_value"}, "probe000"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": "", "parameters": NO_PARAMETERS},
}
_QUESTION = {"role": "user", "content": "a"}
_THINKING_AT_END = re.compile(rf"({OPENING}\s*)?({CLOSING}\s*)?\Z")


class CallSyntax(NamedTuple):
    """A call is `before + name + between + arguments + after`, with the arguments as JSON.

    `separator` goes between two calls. It is None if a reply can hold only one.
    """

    before: str
    between: str
    after: str
    separator: str | None = None

    @property
    def tag(self) -> str:
        """The start of `before`, such as `<tool_call>`. It is empty if a call is bare JSON."""
        tag = re.match(r"[^\s{]{2,}", self.before)
        return tag[0] if tag else ""

    def write(self, name: str, arguments: Any) -> str:
        """One call."""
        written = json.dumps(arguments, ensure_ascii=False)
        return f"{self.before}{name}{self.between}{written}{self.after}"

    def read(self, calls: str) -> Iterator[tuple[str, str]]:
        """The name and arguments of each call that the grammar let through.

        The last one's arguments may be cut short. One that is cut inside its name is left out.
        """
        while True:
            name, found, rest = calls.removeprefix(self.before).partition(self.between)
            if not found:
                return
            try:
                end = json.JSONDecoder().raw_decode(rest)[1]
            except (ValueError, RecursionError):
                end = len(rest)
            yield name, rest[:end]
            calls = rest[end:].removeprefix(self.after + (self.separator or ""))


# For a template that knows no tools. Many models have met this form.
USUAL_SYNTAX = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")


def shows_tools(chat: ChatFormat) -> bool:
    """Whether the checkpoint's template lists the tools that it is given."""
    return _PROBE_NAME in chat.render([_QUESTION], tools=[_PROBE_TOOL])


def shows_calls(chat: ChatFormat) -> bool:
    """Whether it writes a message's `tool_calls`. Some list the tools, but expect calls as text."""
    return _PROBE_ARGUMENTS["probe_key"] in _with_calls(chat, 1)


def shows_several_calls(chat: ChatFormat) -> bool:
    """Whether it writes more than one in a message. Llama 3's refuses to."""
    try:
        return _with_calls(chat, 2).count(_PROBE_ARGUMENTS["probe_key"]) > 1
    except ValueError:
        return False


def call_syntax(chat: ChatFormat, is_forced: bool) -> CallSyntax:
    """That of the checkpoint's template. The usual one stands in where it cannot mislead."""
    if not shows_calls(chat):
        return USUAL_SYNTAX
    call, arguments = _written_calls(chat, 1), re.escape(json.dumps(_PROBE_ARGUMENTS))
    found = re.fullmatch(f"(.+?){_PROBE_NAME}(.+?){arguments}(.*)", call, re.DOTALL)
    if found and _PROBE_ID not in call:
        two = _written_calls(chat, 2) if shows_several_calls(chat) else ""
        pair = re.fullmatch(f"{re.escape(call)}(.*){re.escape(call)}", two, re.DOTALL)
        return CallSyntax(found[1], found[2], found[3], pair[1] if pair else None)
    if is_forced:
        return USUAL_SYNTAX
    raise ValueError(
        "This model's template does not write a tool call as a name with JSON arguments, so its "
        'calls cannot be read. Set `tool_choice` to "required", to a tool, or to "none".'
    )


def _with_calls(chat: ChatFormat, count: int) -> str:
    """A question, and a reply that is so many calls."""
    function = {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}
    calls = [
        {"id": f"{_PROBE_ID}{i}", "type": "function", "function": function} for i in range(count)
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    return chat.render([_QUESTION, reply], open_turn=False, tools=[_PROBE_TOOL])


def _written_calls(chat: ChatFormat, count: int) -> str:
    """That reply alone, as the model would write it after any thinking. Empty if it is unclear."""
    prompt = _THINKING_AT_END.sub("", chat.render([_QUESTION], tools=[_PROBE_TOOL]))
    whole = _with_calls(chat, count)
    if not whole.startswith(prompt):
        return ""
    return chat.before_end_of_turn(after_thinking(whole.removeprefix(prompt))).strip()
