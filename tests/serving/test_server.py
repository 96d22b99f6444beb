"""The real server process, through OpenAI's own client and through raw requests."""

import contextlib
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import CLOCK, GOLDEN, WEATHER, assistant_file, schema_format, serving, spoiled
from support import command, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("ignore:deprecated|Pydantic serializer")  # The client's.

QUESTION = [{"role": "user", "content": "red cat"}]
CHAT, SECRET = "/v1/chat/completions", "Ωmega"
CUT = {"truncate": True}
FILES = {
    name: GOLDEN / f"{path}.onnx"
    for name, path in {
        "translator": "2/translator",
        "tagger": "1/tagger",
        "classifier": "1/classifier",
        "sentence_encoder": "1/sentence_encoder",
        "bert": "2/bert",
        "llama": "2/llama",
    }.items()
}
# It runs until it is stopped: a language model's window moves.
ENDLESS = {"model": "team/new", "prompt": "red", "min_tokens": 10**5, "max_tokens": 10**5}


@pytest.fixture(scope="module")
def server():
    limits = ("--max-inputs", 300, "--max-tokens", 10**5, "--max-body-mb", 1, "--threads", 1)
    with serving(f"team/new={assistant_file()}", *FILES.values(), *limits) as running:
        yield running
        assert "Traceback" not in running.log
        assert running.log.count("\n") == 1, running.log  # So no user's text is in it.


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file())


@contextlib.contextmanager
def raw_request(server, path, body, length=None):
    """A connection on which a request has been sent, and that is then dropped."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n"
    with socket.create_connection(server.address) as connection:
        connection.sendall(f"{head}\r\n".encode() + data)
        yield connection


def test_models(client):
    assert [x.id for x in client.models.list()] == ["team/new", *FILES]
    assert client.models.retrieve("team/new").task == "generate"


@pytest.mark.parametrize("name", ["team/new", "llama"])
def test_a_chat_and_its_stream_are_pythons(client, model, name):
    model = kx.load(FILES[name]) if name in FILES else model
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
    expected = model.chat(QUESTION, max_new_tokens=20, **options)
    request = {"model": name, "messages": QUESTION, "max_completion_tokens": 20, **options}
    whole = client.chat.completions.create(**request)
    assert whole.choices[0].message.content == expected
    assert whole.usage.prompt_tokens == len(model.tokenizer.encode(model.chat_prompt(QUESTION)))
    is_cut = whole.usage.completion_tokens == 20
    assert whole.choices[0].finish_reason == ("length" if is_cut else "stop")
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions(client, model):
    prompts, options = ["red", "the big dog"], {"temperature": 1.0, "seed": 4}
    expected = model.generate(prompts, max_new_tokens=9, num_return_sequences=2, **options)
    request = {"model": "team/new", "prompt": prompts, "max_tokens": 9, "n": 2, **options}
    found = client.completions.create(**request, logprobs=2)
    assert [x.text for x in found.choices] == [text for own in expected for text in own]
    assert found.choices[0].logprobs.text_offset[0] == 3
    assert all(len(x) in (2, 3) for x in found.choices[0].logprobs.top_logprobs)
    streamed = [""] * 4
    for chunk in client.completions.create(**request, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompts[x.index // 2] + x.text for x in found.choices]
    text = found.choices[0].text
    cut = client.completions.create(**request, stop=text[3:5]).choices[0]
    assert (cut.text, cut.finish_reason) == (text[: text.index(text[3:5])], "stop")


def test_embeddings(client):
    texts, encoder = word_pairs(290)[0], kx.load(FILES["sentence_encoder"])
    for more in ({}, {"encoding_format": "float"}):
        found = client.embeddings.create(model="sentence_encoder", input=texts, **more)
        np.testing.assert_allclose(
            [x.embedding for x in found.data], encoder.embed(texts), atol=1e-5
        )
    assert found.usage.prompt_tokens == sum(map(len, encoder.tokenizer.encode_batch(texts)))
    prompted = client.embeddings.create(
        model="sentence_encoder", input=texts[0], extra_body={"prompt": "one two: "}
    )
    assert prompted.usage.prompt_tokens == len(encoder.tokenizer.encode(f"one two: {texts[0]}"))


def test_structured_output_and_log_probabilities(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=2, le=4)

    request = {"model": "team/new", "messages": QUESTION, "temperature": 2, "seed": 1}
    (choice,) = client.chat.completions.parse(
        **request, response_format=Pet, logprobs=True, top_logprobs=2
    ).choices
    assert isinstance(choice.message.parsed, Pet)
    assert "".join(x.token for x in choice.logprobs.content) == choice.message.content
    assert {len(x.top_logprobs) for x in choice.logprobs.content} == {2}
    request["messages"] = [*QUESTION, choice.message, {"role": "developer", "content": "more"}]
    assert client.chat.completions.create(**request, max_tokens=1).choices


def test_tool_calls(client):
    request = {"model": "team/new", "messages": QUESTION, "tools": [CLOCK, WEATHER]}
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = client.chat.completions.create(**request, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    chunks = client.chat.completions.create(**request, tool_choice=named, stream=True)
    (streamed,) = [x for chunk in chunks for x in chunk.choices[0].delta.tool_calls or ()]
    assert streamed.function.model_dump() == call.function.model_dump()
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "9"}]}
    request["messages"] = [*QUESTION, choice.message, result]
    assert client.chat.completions.create(**request, max_tokens=5).choices[0].message.content


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="There is no model") as unknown:
        client.chat.completions.create(model=str(FILES["llama"]), messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="reads at most 128") as too_long:
        client.chat.completions.create(model="llama", messages=QUESTION * 99, stream=True)
    assert (unknown.value.code, too_long.value.code) == (
        "model_not_found",
        "context_length_exceeded",
    )
    impossible = {"response_format": schema_format({"const": 1}), "extra_body": {"min_tokens": 5}}
    chunks = client.chat.completions.create(
        model="team/new", messages=QUESTION, stream=True, **impossible
    )
    with pytest.raises(openai.APIError, match="No token can come next"):
        list(chunks)


@pytest.mark.parametrize("name", FILES)
def test_predict_gives_what_the_command_writes(server, name):
    lines = ["red cat", "", f"big dog {SECRET} and house"]
    options = {"classifier": {"top_k": 2}, "llama": {"max_new_tokens": 4}}.get(name, {})
    flags = [x for key, value in options.items() for x in (f"--{key.replace('_', '-')}", value)]
    written = command("predict", FILES[name], "--json", *flags, stdin="\n".join(lines)).stdout
    found = server.send("/v1/predict", {"model": name, "inputs": lines, "options": options})[1]
    rounded = {"parse_float": lambda x: pytest.approx(float(x), abs=1e-5)}
    assert found["results"] == [json.loads(line, **rounded) for line in written.splitlines()]


def test_predict_takes_pairs_and_cuts_on_request(server):
    (result,) = server.send("/v1/predict", {"model": "bert", "inputs": [["red cat", "dog"]]})[1][
        "results"
    ]
    assert result == {"label": "LABEL_0", "score": pytest.approx(0.587690, abs=1e-4)}
    request = {"model": "bert", "inputs": ["red"] * 200 + ["dog " * 99]}
    assert server.send("/v1/predict", request)[1]["error"]["param"] == "inputs.200"
    assert server.send("/v1/predict", request | {"options": {"truncate": True}})[0] == 200


def chat_body(**fields):
    return {"model": "team/new", "messages": QUESTION, "max_tokens": 3, **fields}


IMAGE = {"type": "image_url", "image_url": {"url": "file:///none.png"}}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, b"{", 400, "not JSON"),
        (CHAT, b"\xff", 400, "not JSON"),
        (CHAT, b'{"temperature": NaN}', 400, "not JSON"),
        (CHAT, b'{"messages": "\\ud800"}', 400, "not JSON"),
        (CHAT, b"[" * 10**5, 400, "not JSON"),
        (CHAT, b"[]", 400, "must be a JSON object"),
        (CHAT, b" " * 2 * 10**6, 413, "1 MB"),
        (CHAT, chat_body(model=None), 400, "one of team/new, llama"),
        (CHAT, chat_body(model="tagger"), 400, "/v1/predict"),
        (CHAT, chat_body(audio={"voice": "a"}), 400, "`audio` is not supported"),
        (CHAT, chat_body(messages=[{"role": "user", "content": [IMAGE]}]), 400, "a part that is"),
        (CHAT, chat_body(messages=[{"role": "king", "content": "a"}]), 400, "`messages.0.role`"),
        (CHAT, chat_body(temperature="1"), 400, "`temperature`"),
        (CHAT, chat_body(max_tokens=0), 400, "`max_tokens` must be"),
        (CHAT, chat_body(model="llama", logprobs=True), 400, "gives no logits"),
        ("/v1/completions", ENDLESS | {"max_tokens": 10**6}, 400, "at most 100,000"),
        ("/v1/completions", {"model": "llama", "prompt": "red " * 200}, 400, "at most 128 tokens"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 999}, 400, "dimensions"),
        ("/v1/rerank", {"model": "classifier", "query": "a", "documents": []}, 400, "/v1/predict"),
        ("/v1/rerank", {"query": "a", "documents": ["a", "x " * 200_000]}, 400, "documents.1"),
        ("/v1/rerank", {"query": "x " * 200_000, "documents": ["a"]}, 400, "`query` has"),
        ("/v1/embeddings", {"input": ["a"] * 301}, 413, "may have 300"),
        ("/v1/predict", {"model": "tagger", "inputs": ["a" * 600_000]}, 413, "characters"),
        ("/v1/predict", {"model": "tagger", "inputs": [["a", "b"]]}, 400, "not pairs"),
        (
            "/v1/predict",
            {"model": "tagger", "inputs": [], "options": {"seed": 1}},
            400,
            "not apply",
        ),
        ("/v1/predict", {"model": "llama", "inputs": [], "options": {"num_beams": 99}}, 400, "16"),
        ("/v1/none", {}, 404, "openapi.json"),
        (CHAT, None, 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, path, body, status, message):
    if status == 413 and isinstance(body, bytes):  # It is answered before it is read.
        with raw_request(server, path, body) as connection:
            assert connection.recv(999).startswith(b"HTTP/1.1 413")
        return
    found, reply, _ = server.send(path, body)
    assert (found, message in reply["error"]["message"]) == (status, True), reply


def test_no_value_in_any_field_makes_the_server_fail(server):
    call = {"id": "a", "function": {"name": "clock", "arguments": "{}"}}
    asking = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    steering = {"response_format": schema_format({"type": "null"}), "logit_bias": {"5": 1}}
    named = {"type": "function", "function": {"name": "weather"}}
    bodies = [
        (CHAT, chat_body(messages=asking, tools=[WEATHER], tool_choice=named, stop=["a"], seed=1)),
        (CHAT, chat_body(**steering, logprobs=True, top_logprobs=1, n=2, top_k=3, min_tokens=1)),
        ("/v1/predict", {"model": "bert", "inputs": [["a", "b"]], "options": {"top_k": 1}}),
    ]
    for path, body in bodies:
        for bad in spoiled(body):
            assert server.send(path, json.dumps(bad).encode())[0] in (200, 400, 404), bad


def test_clients_at_once_get_what_each_gets_alone_and_a_bad_one_fails_alone(server, model):
    translator, generator = kx.load(FILES["translator"]), random.Random(0)

    def chat(seed):
        messages = [{"role": "user", "content": " ".join(word_pairs(1 + 9 * seed, seed)[0])}]
        options = [{}, {"temperature": 1.0 + seed, "seed": seed}, {"logit_bias": {"40": 3.0}}][
            seed % 3
        ]
        expected = model.chat(messages, max_new_tokens=30 + 20 * seed, **options)
        return CHAT, chat_body(messages=messages, max_tokens=30 + 20 * seed, **options), expected

    def translation(text):
        expected = translator.translate([text])[0] if len(text) < 999 else None
        return "/v1/predict", {"model": "translator", "inputs": [text]}, expected

    def answer(request):
        reply = server.send(*request[:2])[1]
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"]
        return reply["results"][0]["text"] if "results" in reply else None

    requests = [*map(chat, range(9)), *map(translation, word_pairs(40)[0] + ["dog " * 2000] * 5)]
    generator.shuffle(requests)
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(answer, requests)) == [request[2] for request in requests]
    assert server.metric('kx_batch_rows_sum{model="team/new"}') > server.metric(
        'kx_batch_rows_count{model="team/new"}'
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_late_request_joins_and_a_client_that_hangs_up_leaves(server, stream):
    queue, tokens = 'kx_queue{model="team/new"}', 'kx_tokens_total{kind="new",model="team/new"}'
    with raw_request(server, "/v1/completions", ENDLESS | {"stream": stream}):
        server.wait_for(queue, lambda count: count == 1)
        assert server.send(CHAT, chat_body())[0] == 200
        assert server.metric(queue) == 1
        before = server.metric(tokens)
    server.wait_for(queue, lambda count: count == 0)
    server.wait_for(tokens, lambda count: before < count < before + 10**5)
    with raw_request(server, CHAT, b"{", length=99):
        pass


def test_health_metrics_and_description(server):
    assert server.send("/health")[:2] == (200, {"status": "ok"})
    names = {family.name for family in text_string_to_metric_families(server.send("/metrics")[1])}
    assert names >= {"kx_requests", "kx_queue", "kx_first_token_seconds"}
    description = server.send("/openapi.json")[1]
    schema = description["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(description | schema["schema"])
    assert validator.is_valid(chat_body())
    assert not validator.is_valid(chat_body(audio=1))


def test_other_sites_are_refused(server):
    assert server.address[0] == "127.0.0.1"
    assert server.send("/v1/models", Origin=server.url)[0] == 200
    for headers in ({"Origin": "https://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        status, _, replied = server.send(CHAT, chat_body(), **headers)
        assert (status, "access-control-allow-origin" in replied) == (403, False)


def test_a_key_an_allowed_origin_a_full_queue_and_sigterm():
    site, flags = "https://app.test", ("--max-queue", 1, "--max-tokens", 600, "--threads", 1)
    with serving(
        f"team/new={assistant_file()}", "--allow-origin", site, *flags, KERAS_XFORMER_API_KEY="k"
    ) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert [server.send(x)[0] for x in ("/health", "/", "/metrics")] == [200, 200, 401]
        headers = server.send("/v1/models", Origin=site, Authorization="Bearer k")[2]
        assert headers["access-control-allow-origin"] == site

        client = server.client("k")
        request = {"model": "team/new", "prompt": "red", "max_tokens": 600, "n": 2}
        chunks = client.completions.create(**request, stream=True, extra_body={"min_tokens": 600})
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**request)
        server.process.send_signal(signal.SIGTERM)
        assert [x.choices[0].finish_reason for x in chunks].count("length") == 2
        assert server.process.wait(30) == 0


def test_mistakes_on_the_command_line(server):
    path = FILES["tagger"]
    for arguments, message in {
        (path, path): "Two models are called tagger",
        (path, "--api-key", ""): "API key is empty",
        (path, "--allow-origin", "example.com"): "must be like https",
        (path, "--port", server.address[1]): "Cannot listen",
        (path, "--port", 0, "--prefix", "a"): "--prefix applies to none",
        ("a=none.onnx", "--port", 0): "none.onnx: No such file",
    }.items():
        result = command("serve", *arguments)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.slow
def test_a_keras_file_a_saved_model_and_a_checkpoint(model):
    from servers import assistant_checkpoint

    sources = (GOLDEN / "2/llama.keras", GOLDEN / "2/translator", f"c={assistant_checkpoint()[0]}")
    with serving(*sources, ABSENT_MODULES="jax pandas scipy torch") as server:
        options = {"response_format": schema_format({"type": "string", "maxLength": 9})}
        requests = [
            chat_body(model="llama", max_tokens=9),
            chat_body(model="c", max_tokens=40, **options),
        ]
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda x: server.send(CHAT, x)[1], requests * 2))
        expected = ["rot Katze", model.chat(QUESTION, max_new_tokens=40, **options)]
        assert [x["choices"][0]["message"]["content"] for x in replies] == expected * 2
        found = server.send("/v1/predict", {"model": "translator", "inputs": ["red cat"]})[1]
        assert found["results"][0]["text"] == "rot Katze"


def test_reranking_and_shorter_vectors(server, client):
    encoder, documents = kx.load(FILES["sentence_encoder"]), ["big dog", "red cat", "green house"]
    body = {"query": "cat", "documents": [*documents[:2], {"text": documents[2]}], "top_n": 2}
    assert server.send("/v1/rerank", body | {"return_documents": True})[1]["results"] == [
        {"index": i, "relevance_score": pytest.approx(score, abs=1e-5), "document": {"text": text}}
        for i, score, text in encoder.rank("cat", documents, top_k=2)
    ]
    (found,) = client.embeddings.create(model="sentence_encoder", input="cat", dimensions=3).data
    start = encoder.embed(["cat"])[0, :3]
    assert found.embedding == pytest.approx(start / np.linalg.norm(start), abs=1e-5)


def test_long_and_blank_inputs(server, client):
    encoder, text = kx.load(FILES["sentence_encoder"]), "red cat " * 600 + "big dog " * 300
    found = client.embeddings.create(model="sentence_encoder", input=[text, " "])
    whole, blank = (x.embedding for x in found.data)
    assert whole == pytest.approx(encoder.embed([text])[0], abs=1e-5) and not any(blank)
    assert found.usage.prompt_tokens == 1801
    cut = client.embeddings.create(model="sentence_encoder", input=text, extra_body=CUT)
    assert cut.usage.prompt_tokens == 1024 and cut.data[0].embedding != pytest.approx(whole, 0.01)

    body = {"model": "sentence_encoder", "query": "cat", "documents": ["", text]}
    assert server.send("/v1/rerank", body)[1]["results"][1] == {"index": 0, "relevance_score": None}

    asked = {"model": "llama", "max_tokens": 1}
    blank, other = client.completions.create(prompt=[" ", "red"], **asked).choices
    assert (blank.text, blank.finish_reason, other.finish_reason) == ("", "stop", "length")
    assert (
        client.completions.create(prompt=text, extra_body=CUT, **asked).usage.prompt_tokens == 128
    )
    status, refusal, _ = server.send("/v1/predict", {"model": "llama", "inputs": [text]})
    assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")


def test_a_document(server):
    body = {"model": "translator", "text": "<p>red cat<br>big dog <code>a</code>", "format": "html"}
    status, reply, _ = server.send("/v1/translate_document", body | {"options": {"num_beams": 1}})
    assert (status, reply["text"]) == (200, "<p>rot Katze<br>groß Hund <code>a</code>")
    for changes, expected, message in (
        ({"format": "docx"}, 400, "format"),
        ({"format": "srt"}, 400, "not valid SRT"),
        ({"model": "tagger"}, 400, "is a model for 'tag'"),
        ({"options": {"num_return_sequences": 2}}, 400, "one translation"),
        ({"text": "a" * 500_001}, 413, "500,000 characters"),
    ):
        status, reply, _ = server.send("/v1/translate_document", body | changes)
        assert status == expected and message in reply["error"]["message"], reply
