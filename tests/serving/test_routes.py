"""`/v1/responses`, text-to-text models on OpenAI's routes, and what today's clients send.

All that the server answers is validated by the types of OpenAI's package, strictly.
"""

import asyncio
import contextlib
import json
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from response_events import CALL_EVENTS, TEXT_EVENTS, kinds, parsed_events, without_ids
from servers import CLOCK, GOLDEN, WEATHER, assistant_file, schema_format, serving, spoiled

import keras_xformer as kx
from keras_xformer.generation.grammars import Matcher
from keras_xformer.serving.completions import completions
from keras_xformer.serving.encoding import as_json
from keras_xformer.serving.response_schemas import ResponseRequest
from keras_xformer.serving.schemas import CompletionRequest
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated|Pydantic serializer")  # The client's.

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
QUESTION = [{"role": "user", "content": "red cat"}]
TRANSLATOR, T5 = GOLDEN / "2/translator.onnx", GOLDEN / "2/t5.onnx"
FLAT_CLOCK, FLAT_WEATHER = ({"type": "function", **x["function"]} for x in (CLOCK, WEATHER))


@pytest.fixture(scope="module")
def server():
    models = (assistant_file(), TRANSLATOR, T5, GOLDEN / "1/sentence_encoder.onnx")
    with serving(*models, "--threads", 1) as running:
        yield running
        assert running.log.count("\n") == 1, running.log


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file())


def answer(server, path, **body):
    status, reply, _ = server.send(path, body)
    assert status == 200, reply
    kind = {CHAT: ChatCompletion, COMPLETIONS: Completion, RESPONSES: Response}[path]
    return kind.model_validate(reply, strict=True)


def events_of(server, **body):
    status, text, _ = server.send(RESPONSES, body | {"stream": True})
    assert status == 200, text
    return parsed_events(text)


def test_a_response_and_its_stream_are_pythons_chat(server, client, model):
    messages, options = [{"role": "system", "content": "big"}, *QUESTION], {"temperature": 1.5}
    expected = model.chat(messages, max_new_tokens=12, min_new_tokens=12, seed=3, **options)
    request = {"input": "red cat", "instructions": "big", "max_output_tokens": 12, **options}
    whole = answer(server, RESPONSES, **request, seed=3, min_tokens=12, store=True)
    assert (whole.output_text, whole.model, whole.store) == (expected, "assistant", False)
    with pytest.raises(openai.NotFoundError, match="stores no response"):
        client.responses.retrieve(whole.id)
    assert (whole.status, whole.output[0].status) == ("incomplete", "incomplete")
    assert whole.incomplete_details.reason == "max_output_tokens"
    assert (whole.instructions, whole.temperature, whole.top_p) == ("big", 1.5, None)
    read = len(model.tokenizer.encode(model.chat_prompt(messages)))
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (read, 12)

    events = events_of(server, **request, seed=3, min_tokens=12)
    assert kinds(events) == f"created in_progress {TEXT_EVENTS} incomplete"
    deltas = [x.delta for x in events if x.type.endswith("delta")]
    assert "".join(deltas) == expected and len(deltas) > 5
    assert without_ids(events[-1].response) == without_ids(whole)
    assert events[-2].item == events[-1].response.output[0]


def test_an_empty_reply_is_still_a_message(server, model):
    events = events_of(server, input="red", logit_bias={str(model.tokenizer.end_id): 100})
    assert kinds(events) == f"created in_progress {TEXT_EVENTS} completed"
    assert (events[-1].response.output_text, events[-1].response.incomplete_details) == ("", None)


def test_the_clients_helpers_parse_structured_output(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=2, le=4)

    request = {"model": "assistant", "input": QUESTION, "text_format": Pet}
    parsed = client.responses.parse(**request)
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    assert isinstance(parsed.output_parsed, Pet) and streamed.output_parsed == parsed.output_parsed
    later = [*QUESTION, *parsed.output, *QUESTION]
    assert client.responses.create(model="assistant", input=later, max_output_tokens=1).output


def test_log_probabilities_are_the_chats(server):
    chat = answer(server, CHAT, messages=QUESTION, max_tokens=9, logprobs=True, top_logprobs=2)
    request = {
        "input": QUESTION,
        "max_output_tokens": 9,
        "include": ["message.output_text.logprobs"],
    }
    (part,) = answer(server, RESPONSES, **request, top_logprobs=2).output[0].content
    tokens = [x.bytes for x in chat.choices[0].logprobs.content]
    assert [x.bytes for x in part.logprobs] == tokens and len(tokens) == 9
    expected = [x.top_logprobs[1].logprob for x in chat.choices[0].logprobs.content]
    assert [x.top_logprobs[1].logprob for x in part.logprobs] == pytest.approx(expected, abs=1e-4)
    deltas = [x for x in events_of(server, **request) if x.type.endswith("delta")]
    assert [token.bytes for x in deltas for token in x.logprobs] == tokens


def test_a_call_and_its_output(server, client, model):
    request = {"input": QUESTION, "tools": [FLAT_CLOCK, FLAT_WEATHER]}
    named = {"type": "function", "name": "weather"}
    whole = answer(server, RESPONSES, **request, tool_choice=named)
    (call,) = whole.output
    assert (whole.status, call.name, whole.tool_choice.name) == ("completed", "weather", "weather")
    jsonschema.validate(json.loads(call.arguments), FLAT_WEATHER["parameters"])
    as_in_a_chat = {"type": "function", "function": {"name": "weather"}}
    events = events_of(server, **request, tool_choice=as_in_a_chat)
    assert kinds(events) == f"created in_progress {CALL_EVENTS} completed"
    assert without_ids(events[-1].response) == without_ids(whole)
    limit = whole.usage.output_tokens - 15
    cut = answer(server, RESPONSES, **request, tool_choice=named, max_output_tokens=limit)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")

    request["tools"] = [FLAT_CLOCK, FLAT_WEATHER | {"strict": True}]
    with client.responses.stream(model="assistant", **request, tool_choice=named) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9 degrees"}
    request["input"] = [*QUESTION, call, result]
    found = client.responses.create(model="assistant", **request, max_output_tokens=9)
    function = {"name": "weather", "arguments": call.arguments}
    asking = {"role": "assistant", "tool_calls": [{"function": function}]}
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    chat = [*QUESTION, asking, {"role": "tool", "content": "9 degrees"}]
    assert found.output_text == model.chat(chat, tools=[CLOCK, strict], max_new_tokens=9)
    read = model.tokenizer.encode(model.chat_prompt(chat, tools=[CLOCK, strict]))
    assert found.usage.input_tokens == len(read)


def test_the_items_of_a_reply_are_one_message():
    def thought(field, kind, text):
        return {"type": "reasoning", "id": "rs", field: [{"type": kind, "text": text}]}

    def call(number):
        return {"type": "function_call", "call_id": number, "name": "clock", "arguments": "{}"}

    def said(text):
        return {"role": "assistant", "content": [{"type": "output_text", "text": text}]}

    parts = [{"type": "input_text", "text": text} for text in ("red", "cat")]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": parts},
        *(thought("content", "reasoning_text", "Hm."), said("Wait."), call("1"), call("2")),
        {"type": "function_call_output", "call_id": "1", "output": parts},
        *(call("3"), thought("summary", "summary_text", "So."), said("Nine."), said("Or ten.")),
    ]
    messages = ResponseRequest.model_validate({"input": items}).as_chat().messages
    one, two, three = (kx.ToolCall(x, "clock", "{}") for x in "123")
    assert [x.for_template() for x in messages] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "red\ncat"},
        kx.Reply("Wait.", tool_calls=[one, two], reasoning_content="Hm.").message,
        {"role": "tool", "tool_call_id": "1", "content": "red\ncat"},
        kx.Reply(tool_calls=[three]).message,
        kx.Reply("Nine.", reasoning_content="So.").message,
        kx.Reply("Or ten.").message,
    ]


def test_a_late_error_ends_the_stream_and_the_client_raises_it(server, client):
    text = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 1}}}
    *_, error, failed = events_of(server, input="red", text=text, min_tokens=5)
    assert (error.type, failed.response.status) == ("error", "failed")
    assert "`min_tokens`" in error.message == failed.response.error.message
    request = {"input": "red", "text": text, "extra_body": {"min_tokens": 5}}
    with pytest.raises(openai.APIError, match="No token can come next"):
        list(client.responses.create(model="assistant", **request, stream=True))


WITHOUT_EFFECT = {
    "metadata": {"run": "7"},
    "service_tier": "flex",
    "safety_identifier": "a",
    "user": "a",
    "store": True,
    "prompt_cache_key": "a",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
}


def test_fields_that_cannot_change_a_reply_do_not(server, model):
    earlier = {"role": "assistant", "content": "no"}
    expected = model.chat([*QUESTION, earlier, *QUESTION], max_new_tokens=6)
    extras = {"annotations": [], "audio": None, "provider_specific_fields": {"refusal": None}}
    for sent_back in (
        earlier | extras | {"refusal": None, "tool_calls": [], "reasoning_content": "Hm."},
        {"role": "assistant", "content": None, "refusal": "no"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
    ):
        found = answer(
            server,
            CHAT,
            **WITHOUT_EFFECT,
            messages=[*QUESTION, sent_back, *QUESTION],
            max_tokens=6,
            modalities=["text"],
            verbosity="low",
            reasoning_effort="high",
            chat_template_kwargs={"enable_thinking": False},
            prediction={"type": "content", "content": "a"},
            stream_options={"include_obfuscation": True},
        )
        assert found.choices[0].message.content == expected
    found = answer(
        server,
        RESPONSES,
        **WITHOUT_EFFECT,
        input=[*QUESTION, earlier | {"id": "a", "phase": "final_answer"}, *QUESTION],
        max_output_tokens=6,
        include=["reasoning.encrypted_content"],
        reasoning={"effort": "none", "summary": "auto"},
        text={"verbosity": "low"},
        tools=[],
        truncation="auto",
        background=False,
        previous_response_id=None,
    )
    assert (found.output_text, found.metadata) == (expected, {"run": "7"})
    assert answer(server, COMPLETIONS, **WITHOUT_EFFECT, prompt="red", max_tokens=1).choices
    assert server.send("/v1/embeddings", WITHOUT_EFFECT | {"input": "red"})[0] == 200


def test_a_text_to_text_model_answers_on_each_route(server, client):
    translator, texts = kx.load(TRANSLATOR), ["red cat", " ", "big dog and house"]
    expected = translator.translate(texts)
    tokens = [translator.tokenizer.encode_batch(x[::2]) for x in (texts, expected)]
    found = answer(server, COMPLETIONS, model="translator", prompt=texts)
    assert [(x.text, x.finish_reason) for x in found.choices] == [(x, "stop") for x in expected]
    assert [found.usage.prompt_tokens, found.usage.completion_tokens] == [
        sum(map(len, rows)) for rows in tokens
    ]
    neutral = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "logit_bias": {}, "tools": []}
    chat = answer(server, CHAT, model="translator", messages=QUESTION, n=2, **neutral)
    assert [x.message.content for x in chat.choices] == ["rot Katze"] * 2
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (3, 6)

    body = {"model": "translator", "messages": QUESTION, "stream_options": {"include_usage": True}}
    *lines, done = server.send(CHAT, body | {"stream": True})[1].split("\n\n")[:-1]
    *chunks, last = (ChatCompletionChunk.model_validate_json(x[6:], strict=True) for x in lines)
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == "rot Katze"
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("stop", 6)
    assert done == "data: [DONE]"
    events = events_of(server, model="translator", input="red cat")
    assert kinds(events) == f"created in_progress {TEXT_EVENTS} completed"
    assert events[-1].response.output_text == "rot Katze"


def test_limits_and_samples_of_a_text_to_text_model(server):
    def completed(prompt, **fields):
        found = answer(server, COMPLETIONS, model="translator", prompt=prompt, **fields)
        return found.choices[0].text, found.choices[0].finish_reason, found.usage.completion_tokens

    assert completed("red cat big dog", max_tokens=2) == ("rot Katze", "length", 2)
    assert completed("red cat big dog", stop=["x", " groß"])[:2] == ("rot Katze", "stop")
    sentences = {"prompt": "red cat\n\nbig dog\n\nred cat", "by_sentence": True}
    assert completed(**sentences) == ("rot Katze\n\ngroß Hund\n\nrot Katze", "stop", 9)
    text, reason, count = completed(**sentences, max_tokens=3)
    assert "rot Katze\n\ngroß".startswith(text) and (reason, count) == ("length", 3)

    texts, options = ["red cat", "big dog and house"], {"temperature": 5.0, "seed": 2}
    expected = kx.load(TRANSLATOR).translate(texts, num_return_sequences=3, **options)
    found = answer(server, COMPLETIONS, model="translator", prompt=texts, n=3, **options)
    assert [x.text for x in found.choices] == [text for own in expected for text in own]
    assert len({x.text for x in found.choices}) > 2


def test_a_model_that_takes_instructions_reads_them_first(server):
    t5 = kx.load(T5)
    found = answer(server, RESPONSES, model="t5", instructions="big dog", input="red cat")
    assert found.usage.input_tokens == len(t5.tokenizer.encode(f"{t5.prefix}big dog\n\nred cat"))
    assert found.output_text == t5.translate(["big dog\n\nred cat"])[0]


IMAGE = {"type": "input_image", "image_url": "file:///none.png"}
EARLIER = [*QUESTION, {"role": "assistant", "content": "rot Katze"}, *QUESTION]
BAD_SCHEMA = {"type": "json_schema", "name": "x", "schema": {"uniqueItems": True}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id", "whole conversation"),
        (RESPONSES, {"conversation": {"id": "a"}}, "conversation", "whole conversation"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input.0", "`store` is false"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input.0", "An item is"),
        (RESPONSES, {"input": [{"role": "user", "content": [IMAGE]}]}, "input.0.content", "text"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input.0.call_id", "required"),
        (RESPONSES, {"input": []}, "input", "Give `input`"),
        (RESPONSES, {"input": "red " * 2000, "truncation": "auto"}, "input", "Shorten it"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0", "runs no tools"),
        (RESPONSES, {"tools": [WEATHER]}, "tools.0.name", "required"),
        (RESPONSES, {"tool_choice": "required"}, "tool_choice", "among `tools`"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice.type", "'function'"),
        (RESPONSES, {"text": {"format": {"type": "yaml"}}}, "text.format.type", "json_schema"),
        (RESPONSES, {"text": {"format": BAD_SCHEMA}}, None, "cannot be enforced"),
        (RESPONSES, {"background": True}, "background", "set `stream`"),
        (RESPONSES, {"max_output_tokens": 0}, None, "`max_output_tokens` must be"),
        (RESPONSES, {"moderation": {"model": "a"}}, "moderation", "not supported"),
        (RESPONSES, {"model": "translator", "instructions": "Be kind."}, "input", "instructions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities.1", "'text'"),
        (CHAT, {"web_search_options": {}}, "web_search_options", "not supported"),
        (CHAT, {"num_beams": 2}, "num_beams", "not for a language model"),
        (CHAT, {"model": "t5", "messages": EARLIER}, "messages", "no earlier turns"),
        (CHAT, {"model": "t5", "tools": [CLOCK]}, "tools", "needs a language model"),
        (CHAT, {"model": "t5", "response_format": schema_format({})}, "response_format", "needs"),
        (CHAT, {"model": "t5", "presence_penalty": 1}, "presence_penalty", "needs"),
        (CHAT, {"model": "t5", "messages": QUESTION * 999}, "messages", "takes at most"),
        (COMPLETIONS, {"model": "t5", "logprobs": 0}, "logprobs", "needs a language model"),
        (COMPLETIONS, {"model": "t5", "prompt": ["a", "red " * 2000]}, "prompt.1", "`truncate`"),
        (COMPLETIONS, {"prompt": [1, 2]}, "prompt", "holds token ids"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "input", "check_embedding_ctx_length=False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_before_a_stream(server, path, fields, param, message):
    usual = {
        RESPONSES: {"input": "red"},
        CHAT: {"messages": QUESTION},
        COMPLETIONS: {"prompt": "a"},
    }
    body = usual[path] | {"stream": True} | fields if path in usual else fields
    status, reply, _ = server.send(path, body)
    assert (status, reply["error"]["param"]) == (400, param), reply
    assert message in reply["error"]["message"]


def test_no_value_in_any_field_makes_a_route_fail(server):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "9"},
    ]
    response = {
        "input": items,
        "tools": [FLAT_CLOCK],
        "tool_choice": {"type": "function", "name": "clock"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
    }
    search = {"max_tokens": 2, "n": 1, "temperature": 1, "num_beams": 1, "target_language": None}
    for path, fixed, body in (
        (RESPONSES, {"max_output_tokens": 1}, response),
        (CHAT, {"model": "translator"}, {"messages": QUESTION, "stop": "a", **search}),
    ):
        for bad in spoiled(body):
            if isinstance(bad, dict):
                assert server.send(path, fixed | bad)[0] in (200, 400), bad


def test_the_description_has_the_route(server):
    description = server.send("/openapi.json")[1]
    schema = description["paths"][RESPONSES]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(description | schema["schema"])
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]
    assert validator.is_valid({"input": parts, "tools": [FLAT_WEATHER], "tool_choice": "required"})
    assert not validator.is_valid({"input": [{"type": "function_call"}]})


def test_preparing_a_request_ends_with_its_client(model, monkeypatch):
    begun, gone, compiled = threading.Event(), threading.Event(), []

    def held_up(*arguments):
        compiled.append(matcher := Matcher(*arguments))
        begun.set()
        gone.wait()
        return matcher

    async def hang_up(service):
        body = CompletionRequest(prompt=["red"] * 128, response_format=schema_format({}))
        request = asyncio.ensure_future(anext(completions(service, body)))
        await asyncio.to_thread(begun.wait)
        request.cancel()
        await asyncio.sleep(0)
        gone.set()
        await asyncio.wait([request])

    monkeypatch.setattr("keras_xformer.generation.completion.Matcher", held_up)
    with contextlib.closing(Service({"m": model}, Settings())) as service:
        asyncio.run(hang_up(service))
    assert len(compiled) == 1


def test_other_requests_go_on_while_a_large_body_is_encoded():
    body = {"model": "é", "data": [{"embedding": [0.123456789] * 768}] * 300, "none": []}

    async def count_turns():
        encoding, turns = asyncio.create_task(as_json(body)), 0
        while not encoding.done():
            await asyncio.sleep(0)
            turns += 1
        return encoding.result(), turns

    data, turns = asyncio.run(count_turns())
    assert json.loads(data) == body and turns > 4
