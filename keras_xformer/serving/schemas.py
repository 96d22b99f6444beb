"""The bodies of requests. A field that is not here is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator
from pydantic_core import PydanticCustomError

from keras_xformer.generation.options import LOWEST_TEMPERATURE, OPTIONS, SearchArguments
from keras_xformer.serving.settings import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_SEQUENCES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)
from keras_xformer.tasks import TASKS

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Stops = _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_Texts = Annotated[list[str], Field(min_length=1, fail_fast=True)]
_Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Verbosity = Annotated[
    Literal["low", "medium", "high"] | None,
    Field(description="A setting of OpenAI's own models. Here it changes nothing."),
]

# The search options that the API names otherwise.
API_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
}
_SAME_NAMES = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}

_MAX_FIELDS = 100


def without_effect() -> Any:
    """A field that clients send, and that cannot change a result."""
    return Field(None, description="It changes no result.")


def unsupported(advice: str) -> Exception:
    """For a validator to raise: its field cannot be honoured, and this is what to do instead."""
    return PydanticCustomError("unsupported", "is not supported. {advice}", {"advice": advice})


def _refusing_ids(advice: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        match value:
            case [int(), *_] | [[int(), *_], *_]:
                message = "holds token ids, but must be text. {advice}"
                raise PydanticCustomError("unsupported", message, {"advice": advice})
        return value

    return BeforeValidator(check)


class Fields(BaseModel):
    """A JSON object."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"an object may have {_MAX_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


class CacheOptions(Fields):
    mode: str | None = without_effect()
    ttl: str | None = without_effect()
    comparison_response_id: str | None = without_effect()
    prewarm: Literal[False] = False


class Body(Fields):
    """What all requests have."""

    model: str | None = Field(None, description="Needed if several models suit the route.")
    prompt_cache_key: str | None = Field(None, description="Requests with one key share caches.")
    prompt_cache_options: CacheOptions | None = without_effect()
    prompt_cache_retention: str | None = without_effect()
    metadata: dict[str, Any] | None = without_effect()
    safety_identifier: str | None = without_effect()
    service_tier: str | None = without_effect()
    storage_routing: dict[str, Any] | None = without_effect()
    store: bool | None = Field(None, description="Nothing is stored, whatever it says.")
    user: str | None = without_effect()


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool | None = without_effect()


class TextToTextOptions(Fields):
    """What only a translator or a summariser takes."""

    num_beams: int | None = Field(None, le=MAX_SEQUENCES)
    by_sentence: bool | None = None
    source_language: _Stop | None = None
    target_language: _Stop | None = None


class Generating(TextToTextOptions, Body):
    """What the routes that write text share. A field that is left out has the model's default."""

    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: _Stops | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Choosing(Generating):
    """What chats and completions share."""

    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    response_format: dict[str, Any] | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature is not None and 0 <= self.temperature < LOWEST_TEMPERATURE

    def count_characters(self) -> int:
        """Of all its texts, tools and schemas, which says how long it takes to prepare."""
        return len(self.model_dump_json(exclude_defaults=True))

    def search_options(self) -> dict[str, Any]:
        """Those that were given, as Python's methods take them."""
        given = {name: value for name, value in self if value is not None}
        search = {name: given[name] for name in _SAME_NAMES & given.keys()}
        search |= {ours: given[theirs] for ours, theirs in API_NAMES.items() if theirs in given}
        if self.seed is not None:
            search["seed"] = self.seed % 2**31
        if self.n > 1:
            search["do_sample"] = True
        return search


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Objects | None = None
    name: str | None = None
    tool_calls: Objects | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(default=None, description="Another name for `reasoning_content`.")
    refusal: str | None = Field(default=None, description="It is read as content.")
    # Clients add these to a reply, which programs then send back.
    annotations: list[Any] | None = without_effect()
    parsed: Any = without_effect()
    provider_specific_fields: dict[str, Any] | None = without_effect()
    cache_control: dict[str, Any] | None = without_effect()

    def for_template(self) -> dict[str, Any]:
        """With only what a model reads. A reply is then as `Reply.message` gave it."""
        message = self.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        message["content"] = self._content()
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            calls = [*map(_bare_call, self.tool_calls)]
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return message

    def _content(self) -> Any:
        if self.content is None and self.role != "assistant":
            return None
        if not isinstance(self.content, list):
            return "\n".join(filter(None, [self.content, self.refusal]))
        texts = [*map(text_of_part, self.content), *filter(None, [self.refusal])]
        # What is no text stays as it came, for the error that quotes it.
        return self.content if None in texts else "\n".join(map(str, texts))


def text_of_part(part: dict[str, Any]) -> str | None:
    """None for an image, a file or a sound."""
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    return None


def _bare_call(call: dict[str, Any]) -> dict[str, Any]:
    """Without what a client has added, such as a stream's `index` or `parsed_arguments`."""
    bare: dict[str, Any] = {key: call[key] for key in ("id", "type", "function") if key in call}
    if isinstance(function := call.get("function"), dict):
        bare["function"] = {key: function[key] for key in ("name", "arguments") if key in function}
    return bare


class ChatRequest(Choosing):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(None, description="The opposite of the last.")
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    prediction: dict[str, Any] | None = without_effect()
    verbosity: Verbosity = None


class CompletionRequest(Choosing):
    prompt: Annotated[
        str | Annotated[_Texts, Field(max_length=MAX_CHOICES)], _refusing_ids("Decode them first.")
    ]
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    truncate: bool = Field(False, description="Cut a prompt that is too long.")

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt


_FOR_LANGCHAIN = (
    "Give LangChain's `OpenAIEmbeddings` the argument `check_embedding_ctx_length=False`."
)


class EmbeddingRequest(Body):
    input: Annotated[str | _Texts, _refusing_ids(_FOR_LANGCHAIN)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Keeps the first so many, and normalises.")
    prompt: str | None = Field(None, description="A prompt's name, or a text to put first.")
    truncate: bool = Field(False, description="Read only the first window of a long text.")


class Document(Fields):
    text: str


class RerankRequest(Body):
    query: str
    documents: list[str | Document] = Field(fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = Field(False, description="Cut what is too long for the model.")


def _predict_options() -> type[Fields]:
    """The search's options, and the flags of every task's `predict`."""
    kinds: dict[str, Any] = {"truncate": bool}
    for name in SearchArguments.__annotations__:
        default, _, high, _ = OPTIONS[name]
        kinds[name] = bool if isinstance(default, int) and high == 1 else type(default)
    bounded: dict[type, Any] = {list: _Stops, str: _Stop}
    for task in TASKS.values():
        for flag in (x for x in task.flags if x.name in task.predict_options):
            kinds[flag.name] = bounded.get(flag.kind, flag.kind)
    fields: dict[str, Any] = {name: (kind | None, None) for name, kind in kinds.items()}
    return create_model("PredictOptions", __base__=Fields, **fields)


PredictOptions: Any = _predict_options()


class PredictRequest(Body):
    inputs: list[str | _Pair] = Field(
        fail_fast=True,
        description="Texts, or pairs of texts. A picture or a recording is its file in base64, "
        "or a data URL.",
    )
    options: PredictOptions = PredictOptions()


class DocumentRequest(Body):
    text: str
    format: Literal["text", "markdown", "html", "srt", "vtt", "po"] = "text"
    language: str | None = Field(None, max_length=35, description="For finding its sentences.")
    options: PredictOptions = PredictOptions()
