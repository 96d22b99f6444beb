"""What a caller can ask of a reply beyond the search options, and what it then gets back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypedDict

from keras_xformer.generation.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class ConstraintArguments(TypedDict, total=False):
    """Arguments of `generate` and `chat` that mean what they mean in OpenAI's API.

    The page "Controlling generation" describes each.
    """

    response_format: Mapping[str, Any] | None
    logit_bias: Mapping[Any, float] | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logprobs: bool | int | None
    top_logprobs: int | None


class ChatArguments(ConstraintArguments, total=False):
    """With those that only `chat` has."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


class TokenLogprob(NamedTuple):
    """A token, its log-probability before any option changed it, and the likeliest tokens there.

    `token` writes a part of a character as an escape. `bytes` is exact.
    """

    token: str
    logprob: float
    bytes: bytes
    top_logprobs: Sequence["TokenLogprob"] = ()


class Reply(str):
    """The text that a model wrote, or a piece of a stream, with what else is known of it.

    A reasoning model's thinking is no part of the string.

    Attributes:
        content: The text without its tool calls.
        reasoning_content: What a reasoning model thought first, without the tags around it.
        tool_calls: The calls that it asks for.
        logprobs: One for each token of the text, if they were asked for.
        finish_reason: `"stop"`, `"length"` or `"tool_calls"`. Of pieces, only the last has one.
    """

    content: str
    reasoning_content: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None

    def __new__(
        cls,
        text: str = "",
        content: str | None = None,
        tool_calls: Iterable[ToolCall] = (),
        logprobs: Iterable[TokenLogprob] = (),
        finish_reason: FinishReason | None = None,
        reasoning_content: str = "",
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.content = text if content is None else content
        reply.tool_calls, reply.logprobs = list(tool_calls), list(logprobs)
        reply.finish_reason, reply.reasoning_content = finish_reason, reasoning_content
        return reply

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if calls:
            message |= {"content": self.content or None, "tool_calls": calls}
        return message
