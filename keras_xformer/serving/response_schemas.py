"""The body of a request to `/v1/responses`, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from keras_xformer.generation.tools import MAX_TOOLS
from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.schemas import (
    ChatRequest,
    Fields,
    Generating,
    Message,
    Objects,
    Verbosity,
    text_of_part,
    unsupported,
    without_effect,
)
from keras_xformer.serving.settings import MAX_MESSAGES

_SEND_ALL = "The server stores nothing, so send the whole conversation as `input`."
_LOGPROBS = "message.output_text.logprobs"


def _refused(advice: str) -> Any:
    """Unless it is empty or false."""

    def check(value: Any) -> None:
        if value:
            raise unsupported(advice)

    return Annotated[Any, AfterValidator(check), Field(description=f"Not supported. {advice}")]


_Stored: Any = _refused(_SEND_ALL)
_Template: Any = _refused("Send its text as `instructions`.")
_Background: Any = _refused("Wait for the response, or set `stream`.")
_Compaction: Any = _refused("Shorten the conversation before you send it.")
_Deferred: Any = _refused("The server has no tool search. Leave it out.")


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [text_of_part(part) if isinstance(part, dict) else None for part in content]
    if None in texts:
        raise unsupported("It has a part that is no text, and the models read only text.")
    return "\n".join(map(str, texts))


_Text = Annotated[str, BeforeValidator(_joined_parts, json_schema_input_type=str | Objects)]


class Item(Fields):
    """One of `input`. A client sends back the items of `output`, with what it has added."""

    id: str | None = without_effect()
    status: str | None = without_effect()
    created_by: str | None = without_effect()


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text
    phase: str | None = without_effect()


class ReasoningText(Fields):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[ReasoningText] = Field([], fail_fast=True)
    summary: list[ReasoningText] = Field([], fail_fast=True, description="If it has no `content`.")
    encrypted_content: str | None = without_effect()


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    caller: dict[str, Any] | None = without_effect()
    parsed_arguments: Any = without_effect()


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    output: _Text
    call_id: str | None = None
    name: str | None = None
    caller: dict[str, Any] | None = without_effect()


def _known_item(item: Any) -> Any:
    kind = _kind_of(item).removesuffix("-item")
    if kind == "item_reference":
        raise unsupported(f"{_SEND_ALL} Clients do that if `store` is false.")
    if kind not in ("message", "reasoning", "function_call", "function_call_output"):
        raise unsupported("An item is a message, reasoning, a function call or its output.")
    return item


def _kind_of(item: Any) -> str:
    """The dash tells it from the names of fields, in an error's path."""
    if not isinstance(item, dict):
        return "message-item"
    usual = "item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"
    return f"{item.get('type') or usual}-item"


_AnyItem = Annotated[
    Annotated[MessageItem, Tag("message-item")]
    | Annotated[ReasoningItem, Tag("reasoning-item")]
    | Annotated[CallItem, Tag("function_call-item")]
    | Annotated[CallOutputItem, Tag("function_call_output-item")],
    Discriminator(_kind_of),
    BeforeValidator(_known_item),
]
_Items = Annotated[list[_AnyItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class FunctionTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = Field(None, fail_fast=True)
    defer_loading: _Deferred = None
    output_schema: dict[str, Any] | None = without_effect()

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise unsupported('The server runs no tools. Give a "function" that your program runs.')
        return tool

    def for_chat(self) -> dict[str, Any]:
        shown = {"name", "description", "parameters", "strict"}
        return {"type": "function", "function": self.model_dump(include=shown, exclude_none=True)}


class NamedFunction(Fields):
    type: Literal["function"]
    name: str

    @model_validator(mode="before")
    @classmethod
    def _as_llama_index_sends_it(cls, choice: Any) -> Any:
        match choice:
            case {"function": {"name": name}, **others}:  # The form of a chat.
                return {"name": name, **others}
        return choice


class JsonSchema(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class PlainFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"  # The last is for its error.


def _kind_of_format(given: Any) -> str:
    kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
    return "schema-format" if kind == "json_schema" else "plain-format"


class TextOptions(Fields):
    format: Annotated[
        Annotated[PlainFormat, Tag("plain-format")] | Annotated[JsonSchema, Tag("schema-format")],
        Discriminator(_kind_of_format),
    ] = PlainFormat()
    verbosity: Verbosity = None

    def response_format(self) -> dict[str, Any]:
        fields = self.format.model_dump(by_alias=True, exclude_none=True)
        kind = fields.pop("type")
        return {"type": kind, "json_schema": fields} if fields else {"type": kind}


_Summary = Annotated[
    Literal["auto", "concise", "detailed"] | None,
    Field(description="A reasoning item has the whole text, and no summary."),
]


class ReasoningOptions(Fields):
    effort: str | None = None
    summary: _Summary = None
    generate_summary: _Summary = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponseRequest(Generating):
    input: str | _Items = Field([], description="A user's message, or the whole conversation.")
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag("tool-mode")]
        | Annotated[NamedFunction, Tag("named-tool")],
        Discriminator(lambda choice: "tool-mode" if isinstance(choice, str) else "named-tool"),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] = Field([], fail_fast=True, description=f"Only {_LOGPROBS} adds anything.")
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="With either, an input that is too long is refused."
    )
    max_tool_calls: int | None = without_effect()  # It limits built-in tools.
    image: dict[str, Any] | None = without_effect()
    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: _Template = None
    background: _Background = None
    context_management: _Compaction = None

    def as_chat(self) -> ChatRequest:
        """The same request, as one to `/v1/chat/completions`."""
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            messages.append(Message(role="user", content=self.input))
        else:
            messages += _as_messages(self.input)
        if not messages:
            raise ApiError(400, "Give `input`: a text, or a list of items.", "input")
        choice: Any = self.tool_choice
        names = {tool.name for tool in self.tools}
        if choice not in ("none", "auto") and not names:
            raise ApiError(400, "`tool_choice` needs a function among `tools`.", "tool_choice")
        if isinstance(choice, NamedFunction):
            if choice.name not in names:
                raise ApiError(400, "`tool_choice` must name one of `tools`.", "tool_choice.name")
            choice = {"type": "function", "function": {"name": choice.name}}
        return ChatRequest.model_construct(
            **{name: value for name, value in self if name in Generating.model_fields},
            messages=messages,
            max_tokens=self.max_output_tokens,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.response_format(),
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            logprobs=_LOGPROBS in self.include or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
        )


def _as_messages(items: list[_AnyItem]) -> list[Message]:
    """A reply's reasoning, its text and its calls are several items, but one message."""
    turns: list[list[Item]] = []
    begun: set[type[Item]] = set()  # The kinds of the items of the reply under way.
    for item in items:
        if isinstance(item, ReasoningItem):
            goes_on = begun == {ReasoningItem}
        elif isinstance(item, CallItem):
            goes_on = bool(begun)
        else:
            goes_on = _is_reply(item) and bool(begun) and MessageItem not in begun
        if not goes_on:
            turns.append([])
            begun = set()
        turns[-1].append(item)
        if _is_reply(item):
            begun.add(type(item))
    return [*map(_as_message, turns)]


def _is_reply(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, CallOutputItem)


def _as_message(items: list[Item]) -> Message:
    message, thoughts, calls = Message(role="assistant"), [], []
    for item in items:
        match item:
            case CallOutputItem(output=output, call_id=call_id, name=name):
                return Message(role="tool", content=output, tool_call_id=call_id, name=name)
            case MessageItem():
                message.role, message.content = item.role, item.content
            case ReasoningItem():
                thoughts += [part.text for part in item.content or item.summary]
            case CallItem():
                function = {"name": item.name, "arguments": item.arguments}
                calls.append({"id": item.call_id, "type": "function", "function": function})
    message.reasoning_content, message.tool_calls = "\n".join(thoughts), calls
    return message
