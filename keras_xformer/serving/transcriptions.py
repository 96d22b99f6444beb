"""`/v1/audio/transcriptions`, whose body is a form with a file."""

import io
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from keras_xformer._extras import import_extra
from keras_xformer.inputs.texts import InputError
from keras_xformer.serving.errors import ApiError, body_too_large
from keras_xformer.serving.exchange import Exchange
from keras_xformer.serving.schemas import Body, unsupported, without_effect
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import MAX_SEQUENCES
from keras_xformer.tasks.transcripts import Transcript, compression_ratio

_MAX_FIELDS, _MAX_FIELD_BYTES = 50, 100_000
_BYTES_AT_ONCE = 2**18


def _only(allowed: Any, advice: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value not in allowed:
            raise unsupported(advice)
        return value

    return BeforeValidator(check)


def _uploaded(value: Any) -> bytes:
    if not isinstance(value, io.BytesIO):
        raise ValueError("send the recording itself, as with curl's -F file=@talk.mp3")
    return value.getvalue()


class TranscriptionRequest(Body):
    model_config = ConfigDict(strict=False)  # In a form, numbers are text too.

    file: Annotated[bytes, BeforeValidator(_uploaded)]
    language: str | None = Field(None, max_length=35, description="By default it is detected.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1, description="Above 0, it samples.")
    num_beams: int | None = Field(None, ge=1, le=MAX_SEQUENCES)
    timestamp_granularities: list[Annotated[str, _only(["segment"], "Ask for segment.")]] | None = (
        None
    )
    stream: Annotated[bool, _only(["false", "False", "0"], "The reply comes whole.")] = False
    chunking_strategy: Literal["auto"] | None = without_effect()


class FormExchange(Exchange):
    """For a route that takes a form in place of JSON."""

    media_type = "multipart/form-data"

    async def _read(self, request: Request) -> Body:
        data = await self._received(request)
        if not request.headers.get("content-type", "").lower().startswith(self.media_type):
            raise ApiError(400, f"The body must be {self.media_type}, with a `file`.")
        import_extra("python_multipart", "Reading a form")

        async def pieces() -> AsyncGenerator[bytes, None]:
            for start in range(0, len(data), _BYTES_AT_ONCE):
                yield bytes(data[start : start + _BYTES_AT_ONCE])

        limits = {"max_files": 1, "max_fields": _MAX_FIELDS, "max_part_size": _MAX_FIELD_BYTES}
        try:
            form = await MultiPartParser(request.headers, pieces(), **limits).parse()
        except MultiPartException as error:
            raise ApiError(400, f"The form cannot be read. {error.message}") from None
        fields: dict[str, Any] = {}
        for name, part in form.multi_items():
            value = part if isinstance(part, str) else io.BytesIO(await part.read())
            if name.endswith("[]") or name == "timestamp_granularities":
                fields[name.removesuffix("[]")] = form.getlist(name)
            elif value != "":  # As a form leaves a field out.
                fields[name] = value
        await form.close()
        return self._schema.model_validate(fields)


async def transcriptions(service: Service, body: TranscriptionRequest) -> Any:
    """What is said in a recording, as in OpenAI's API."""
    with service.admitted(body.model, lambda served: served.task.reads == "audio") as served:
        if len(body.file) > served.max_body_mb * 10**6:  # Another model may take more.
            raise body_too_large(served.max_body_mb)
        options = {
            "language": body.language,
            "timestamps": body.response_format not in ("json", "text"),
            "temperature": body.temperature or None,
            "num_beams": body.num_beams,
        }

        def answer(files: list[bytes], _: int) -> list[Transcript]:
            size = service.settings.batch_size
            return list(served.model.transcribe(files, batch_size=size, **options))

        try:
            (found,) = await served.batcher.run(tuple(options.items()), answer, [body.file])
        except InputError as error:
            raise ApiError(400, f"`file` {error.problem}", "file") from None
    usage = {"type": "duration", "seconds": found.duration}
    if body.response_format == "json":
        return {"text": found.text, "usage": usage}
    if body.response_format == "verbose_json":
        return _verbose(found, served.model.tokenizer, body.temperature) | {"usage": usage}
    return PlainTextResponse(found.formatted(body.response_format))


def _verbose(transcript: Transcript, tokenizer: Any, temperature: float) -> dict[str, Any]:
    """Typed clients need every field of a segment, also those that we have only for the whole."""
    tokens = tokenizer.encode_with_spans([segment.text for segment in transcript.segments])
    segments = [
        {
            "id": index,
            "seek": 0,
            **segment._asdict(),
            "tokens": tokens[index].ids,
            "temperature": temperature,
            "avg_logprob": transcript.score,
            "compression_ratio": compression_ratio(segment.text),
            "no_speech_prob": 0.0,  # Only speech reaches the model.
        }
        for index, segment in enumerate(transcript.segments)
    ]
    return {
        "task": "transcribe",
        "language": transcript.language or "",
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": segments,
    }
