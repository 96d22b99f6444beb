"""Tools in a conversation: how a checkpoint is told of them, and how it writes a call."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.conversations import Message
from keras_xformer.text.chat import ChatFormat
from keras_xformer.text.grammars import json_rule, literal

MAX_TOOLS = 128

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

# A template shows its syntax by rendering a call of this tool.
_PROBE_NAME, _PROBE_ARGUMENTS, _PROBE_ID = "probe_name", {"probe_key": "probe_value"}, "probe0000"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": "", "parameters": _NO_PARAMETERS},
}


class ToolCall(NamedTuple):
    """A call that a reply asks for. `arguments` is JSON text, as in OpenAI's API."""

    id: str
    name: str
    arguments: str


class CallSyntax(NamedTuple):
    """A call is `before + name + between + arguments + after`, with the arguments as JSON."""

    before: str
    between: str
    after: str

    @property
    def trigger(self) -> str:
        """The start of `before` from which on a reply is a call: its tag, if it has one."""
        tag = re.match(r"\s*[^\s{]{2,}", self.before)
        return tag[0] if tag else self.before

    def write(self, name: str, arguments: Any) -> str:
        """One call."""
        written = json.dumps(arguments, ensure_ascii=False)
        return f"{self.before}{name}{self.between}{written}{self.after}"

    def read(self, call: str, call_id: str) -> ToolCall | None:
        """A call that the grammar let through. It may be cut short, but not inside its name."""
        name, found, rest = call.removeprefix(self.before).partition(self.between)
        if not found:
            return None
        try:
            return ToolCall(call_id, name, rest[: json.JSONDecoder().raw_decode(rest)[1]])
        except (ValueError, RecursionError):
            return ToolCall(call_id, name, rest)


# For a template that knows no tools. Many models have met this form.
_USUAL_SYNTAX = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")


class ToolChoice(NamedTuple):
    """The functions that a reply may call, and whether it must call one."""

    functions: list[Mapping[str, Any]]
    is_forced: bool

    def grammar(self, syntax: CallSyntax, content_rule: str | None) -> str:
        """For a reply with at most one call. `content_rule` is for one that has none."""
        calls = "\n  | ".join(
            f"{literal(function['name'] + syntax.between)} {self._arguments_rule(function)}"
            for function in self.functions
        )
        if self.is_forced or content_rule:
            start = f"start: {literal(syntax.before)} call {literal(syntax.after)}"
            other = "" if self.is_forced else f"\n  | {content_rule}"
            return f"{start}{other}\ncall: {calls}"
        rest = syntax.before.removeprefix(syntax.trigger)
        return (
            f"start: TEXT | opening {literal(rest)} call {literal(syntax.after)}\n"
            f"opening[lazy]: TEXT {literal(syntax.trigger)}\n"
            "TEXT: /(.|\\n)*/\n"
            f"call: {calls}"
        )

    def _arguments_rule(self, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or _NO_PARAMETERS
        schema = {"type": "object", **schema} if isinstance(schema, Mapping) else schema
        return json_rule(schema, is_strict=self.is_forced or bool(function.get("strict")))


def checked_choice(tools: Any, tool_choice: Any) -> ToolChoice:
    """From OpenAI's `tools` and `tool_choice`."""
    if tools and (not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS):
        raise ValueError(f"`tools` must be a list of at most {MAX_TOOLS} tools.")
    functions: dict[str, Mapping[str, Any]] = {}
    for number, tool in enumerate(tools or (), 1):
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if (
                _NAME.fullmatch(name) and name not in functions
            ):
                functions[name] = tool["function"]
            case _:
                raise ValueError(
                    f'Tool {number} must be {{"type": "function", "function": {{"name": ...}}}}, '
                    "with a name of its own that has 1 to 64 letters, digits, dots, - and _."
                )
    match tool_choice:
        case "none":
            return ToolChoice([], is_forced=False)
        case None | "auto":
            return ToolChoice([*functions.values()], is_forced=False)
        case "required" if functions:
            return ToolChoice([*functions.values()], is_forced=True)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return ToolChoice([functions[name]], is_forced=True)
    raise ValueError(
        '`tool_choice` must be "none", "auto" or, with `tools`, "required" or '
        '{"type": "function", "function": {"name": ...}} for one of them.'
    )


def shows_tools(chat: ChatFormat) -> bool:
    """Whether the checkpoint's template lists the tools that it is given."""
    return _PROBE_NAME in chat.render([{"role": "user", "content": "a"}], tools=[_PROBE_TOOL])


def call_syntax(chat: ChatFormat, is_forced: bool) -> CallSyntax:
    """That of the checkpoint's template. The usual one stands in where it cannot mislead."""
    question, function = {"role": "user", "content": "a"}, {"name": _PROBE_NAME}
    call = {"id": _PROBE_ID, "type": "function"}
    call_of_probe = call | {"function": function | {"arguments": _PROBE_ARGUMENTS}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call_of_probe]}
    prompt = chat.render([question], tools=[_PROBE_TOOL])
    whole = chat.render([question, answer], open_turn=False, tools=[_PROBE_TOOL])
    if _PROBE_ARGUMENTS["probe_key"] not in whole:
        return _USUAL_SYNTAX
    arguments = re.escape(json.dumps(_PROBE_ARGUMENTS))
    reply = chat.before_special_token(whole.removeprefix(prompt)).strip()
    found = re.fullmatch(f"(.+?){_PROBE_NAME}(.+?){arguments}(.*)", reply, re.DOTALL)
    if found and whole.startswith(prompt) and _PROBE_ID not in reply:
        return CallSyntax(*found.groups())
    if is_forced:
        return _USUAL_SYNTAX
    raise ValueError(
        "This model's template does not write a tool call as plain text with JSON arguments, so "
        'its calls cannot be read. Set `tool_choice` to "required", to a tool, or to "none".'
    )


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become content."""
    written: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [_USUAL_SYNTAX.write(x["name"], x["arguments"]) for x in functions]
        written.append({"role": role, "content": "\n".join(filter(None, [content, *calls]))})
    if not tools:
        return written
    lines = [
        "You can call these tools:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, answer in this form:",
        _USUAL_SYNTAX.write("its name", {"a parameter": "its value"}),
    ]
    if written[0]["role"] == "system":
        lines[:0] = [written.pop(0)["content"], ""]
    return [{"role": "system", "content": "\n".join(lines)}, *written]
