"""Tools in a conversation: how a checkpoint is told of them, and how it writes a call."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.conversations import Message
from keras_xformer.generation.chat import ChatFormat
from keras_xformer.generation.grammars import json_rule, literal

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
    def tag(self) -> str:
        """The start of `before`, such as `<tool_call>`. It is empty if a call is bare JSON."""
        tag = re.match(r"[^\s{]{2,}", self.before)
        return tag[0] if tag else ""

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


class Calling:
    """Enforces a reply's one call, and tells it from the content.

    A call begins at its tag. One that has no tag counts only at the reply's start.

    Args:
        choice: With at least one function.
        syntax: The model's.
        content_rule: The grammar's rule for a reply that calls nothing, unless that is any text.
    """

    def __init__(self, choice: ToolChoice, syntax: CallSyntax, content_rule: str | None) -> None:
        if content_rule and not (choice.is_forced or syntax.tag):
            raise ValueError(
                "This model writes a call as bare JSON, which cannot be told from a reply in the "
                '`response_format`. Leave that out, or set `tool_choice` to "none" or "required".'
            )
        self._choice, self.syntax, self._content_rule = choice, syntax, content_rule
        self._heads = tuple(syntax.before + x["name"] + syntax.between for x in choice.functions)

    def grammar(self) -> str:
        """Of the whole reply."""
        tag, after = self.syntax.tag, literal(self.syntax.after)
        calls = "\n  | ".join(
            f"{literal(head.removeprefix(tag))} {self._arguments_rule(function)} {after}"
            for head, function in zip(self._heads, self._choice.functions, strict=True)
        )
        if self._choice.is_forced:
            start = f"{literal(tag)} call"
        elif self._content_rule:
            start = f"{literal(tag)} call | {self._content_rule}"
        elif tag:
            start = f"TEXT | opening call\nopening[lazy]: TEXT {literal(tag)}"
        else:
            heads = " | ".join(map(literal, self._heads))
            start = f"OTHER | call\nOTHER: TEXT & ~(({heads}) TEXT)"
        return f"start: {start}\ncall: {calls}\nTEXT: /(.|\\n)*/"

    def _arguments_rule(self, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or _NO_PARAMETERS
        schema = {"type": "object", **schema} if isinstance(schema, Mapping) else schema
        try:
            return json_rule(schema, self._choice.is_forced or bool(function.get("strict")))
        except ValueError as error:
            raise ValueError(f"In the tool {function['name']}: {error}") from None

    def start_of_call(self, text: str) -> int | None:
        """Where it begins in the reply so far, if it has."""
        tag = self.syntax.tag
        if self._choice.is_forced or text.startswith(tag or self._heads):
            return 0
        return text.index(tag) if tag and tag in text and not self._content_rule else None

    def end_of_content(self, text: str, is_whole: bool) -> int:
        """How much of the reply so far is certain to be content. Spaces before a call are not."""
        if (start := self.start_of_call(text)) is not None:
            return len(text[:start].rstrip())
        if is_whole:
            return len(text)
        if not self.syntax.tag:
            return 0 if any(head.startswith(text) for head in self._heads) else len(text)
        return len(text[: max(len(text) - len(self.syntax.tag), 0)].rstrip())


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


def shows_calls(chat: ChatFormat) -> bool:
    """Whether it writes a message's `tool_calls`. Some list the tools, but expect calls as text."""
    return _PROBE_ARGUMENTS["probe_key"] in _probed_call(chat)[1]


def _probed_call(chat: ChatFormat) -> tuple[str, str]:
    """A prompt, and the same with a call as its reply."""
    question, function = {"role": "user", "content": "a"}, {"name": _PROBE_NAME}
    call = {"id": _PROBE_ID, "type": "function"}
    call_of_probe = call | {"function": function | {"arguments": _PROBE_ARGUMENTS}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call_of_probe]}
    prompt = chat.render([question], tools=[_PROBE_TOOL])
    return prompt, chat.render([question, answer], open_turn=False, tools=[_PROBE_TOOL])


def call_syntax(chat: ChatFormat, is_forced: bool) -> CallSyntax:
    """That of the checkpoint's template. The usual one stands in where it cannot mislead."""
    if not shows_calls(chat):
        return _USUAL_SYNTAX
    prompt, whole = _probed_call(chat)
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


def for_template(
    chat: ChatFormat, messages: list[Message], tools: Any
) -> tuple[list[Message], Any]:
    """The messages and the tools in the form that the template can show, to chat or to train."""
    has_calls = any("tool_calls" in message for message in messages)
    if (tools or has_calls) and not shows_tools(chat):
        return with_tools_as_text(messages, tools), None
    if has_calls and not shows_calls(chat):
        return with_tools_as_text(messages, ()), tools
    return messages, tools


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become content."""
    written: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [_USUAL_SYNTAX.write(x["name"], x["arguments"]) for x in functions]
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
        _USUAL_SYNTAX.write("its name", {"a parameter": "its value"}),
    ]
    if written[0]["role"] == "system":
        lines[:0] = [written.pop(0)["content"], ""]
    return [{"role": "system", "content": "\n".join(lines)}, *written]
