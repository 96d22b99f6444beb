"""Tools in a reply: which it may call, and how its calls are enforced and told from its content."""

import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras_xformer.generation.call_syntax import NO_PARAMETERS, CallSyntax
from keras_xformer.generation.grammars import json_rule, literal

MAX_TOOLS = 128

# None of these lets an object have properties beyond those that it lists.
_PLAIN_KEYWORDS = {"type", "required", "title", "description", "$schema", "$defs", "definitions"}

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class ToolCall(NamedTuple):
    """A call that a reply asks for. `arguments` is JSON text, as in OpenAI's API."""

    id: str
    name: str
    arguments: str


class ToolChoice(NamedTuple):
    """The functions that a reply may call, whether it must call one, and whether several."""

    functions: list[Mapping[str, Any]]
    is_forced: bool
    allows_several: bool = False


class Calling:
    """Enforces an answer's calls, and tells them from the content before them.

    A call begins at its tag. One that has no tag counts only at the answer's start.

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

    def rules(self) -> str:
        """For `reply_grammar`."""
        tag, after, separator = self.syntax.tag, literal(self.syntax.after), self.syntax.separator
        call = "\n  | ".join(
            f"{literal(head.removeprefix(tag))} {self._arguments_rule(function)} {after}"
            for head, function in zip(self._heads, self._choice.functions, strict=True)
        )
        calls = "call"
        if self._choice.allows_several and separator is not None:
            calls = f"call ({literal(separator + tag)} call)*"
        if self._choice.is_forced:
            answer = f"{literal(tag)} {calls}"
        elif self._content_rule:
            answer = f"{literal(tag)} {calls} | {self._content_rule}"
        elif tag:
            answer = f"PROSE | opening {calls}\nopening[lazy]: PROSE {literal(tag)}"
        else:
            heads = " | ".join(map(literal, self._heads))
            answer = f"OTHER | {calls}\nOTHER: PROSE & ~(({heads}) TEXT)"
        return f"answer: {answer}\ncall: {call}"

    def _arguments_rule(self, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or NO_PARAMETERS
        schema = _as_arguments(schema) if isinstance(schema, Mapping) else schema
        try:
            return json_rule(schema, self._choice.is_forced or bool(function.get("strict")))
        except ValueError as error:
            raise ValueError(f"In the tool {function['name']}: {error}") from None

    def start_of_call(self, text: str) -> int | None:
        """Where the first begins in the answer so far, if it has."""
        tag = self.syntax.tag
        if self._choice.is_forced or text.startswith(tag or self._heads):
            return 0
        return text.index(tag) if tag and tag in text and not self._content_rule else None

    def calls(self, text: str) -> list[ToolCall]:
        """Those of a whole answer."""
        if (start := self.start_of_call(text)) is None:
            return []
        found = self.syntax.read(text[start:])
        return [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in found]

    def end_of_content(self, text: str, is_whole: bool) -> int:
        """How much of the answer so far is certain to be content. Spaces before a call are not."""
        if (start := self.start_of_call(text)) is not None:
            return len(text[:start].rstrip())
        if is_whole:
            return len(text)
        if not self.syntax.tag:
            return 0 if any(head.startswith(text) for head in self._heads) else len(text)
        return len(text[: max(len(text) - len(self.syntax.tag), 0)].rstrip())


def _as_arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function that lists its parameters takes no others, though JSON Schema would allow them."""
    match schema:
        case {"properties": {**listed}, **rest} if rest.keys() <= _PLAIN_KEYWORDS:
            required = rest.get("required", [])
            if isinstance(required, list) and all(str(name) in listed for name in required):
                return {"type": "object", "additionalProperties": False, **schema}
    return {"type": "object", **schema}


def checked_choice(tools: Any, tool_choice: Any, parallel: bool | None = None) -> ToolChoice:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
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
            return ToolChoice([*functions.values()], False, allows_several=parallel is not False)
        case "required" if functions:  # Made to call, a small model may never stop calling.
            return ToolChoice([*functions.values()], True, allows_several=bool(parallel))
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return ToolChoice([functions[name]], is_forced=True)
    raise ValueError(
        '`tool_choice` must be "none", "auto" or, with `tools`, "required" or '
        '{"type": "function", "function": {"name": ...}} for one of them.'
    )
