"""The bodies of requests. A field that is not here is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from keras_xformer.generation.options import OPTIONS, SearchArguments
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
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_Pair = Annotated[list[str], Field(min_length=2, max_length=2)]

_MAX_FIELDS = 100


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


class Body(Fields):
    """What all requests have."""

    model: str | None = Field(None, description="Needed if several models suit the route.")
    user: str | None = Field(None, description="Names the end user. It changes no result.")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Body):
    """What chats and completions share. A field that is left out has the model's default."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    stop: _Stops | None = None
    prompt_cache_key: str | None = Field(None, description="Requests with one key share caches.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _Objects | None = None
    name: str | None = None
    tool_calls: _Objects | None = None
    tool_call_id: str | None = None
    # OpenAI's client adds these two to a reply, which programs then send back.
    annotations: list[Any] = Field([], max_length=0, exclude=True)
    parsed: Any = Field(None, exclude=True)


class ChatRequest(Generating):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: _Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = Field(True, description="A reply has at most one call anyway.")
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(None, description="The opposite of the last.")
    store: Literal[False] = False


class CompletionRequest(Generating):
    prompt: str | Annotated[_Texts, Field(max_length=MAX_CHOICES)]
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    truncate: bool = Field(False, description="Cut the beginning off a prompt that is too long.")


class EmbeddingRequest(Body):
    input: str | _Texts = Field(description="Text. Token ids are refused.")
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
    inputs: list[str | _Pair] = Field(fail_fast=True, description="Texts, or pairs of texts.")
    options: PredictOptions = PredictOptions()


class DocumentRequest(Body):
    text: str
    format: Literal["text", "markdown", "html", "srt", "vtt", "po"] = "text"
    language: str | None = Field(None, max_length=35, description="For finding its sentences.")
    options: PredictOptions = PredictOptions()
