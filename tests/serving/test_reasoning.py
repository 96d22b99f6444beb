"""A reasoning model over HTTP: Qwen3's real template, on a model that recites a script."""

import contextlib

import openai
import pytest
from openai.types.responses import Response
from response_events import CALL_EVENTS, TEXT_EVENTS, kinds, parsed_events, without_ids
from servers import CLOCK
from stand_in_assistants import Reciter
from starlette.testclient import TestClient

from keras_xformer.serving.app import create_app
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import Settings

QUESTION = [{"role": "user", "content": "What time is it?"}]
THOUGHT = "Ask the clock, 猫."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "name": "clock"}]
THINKING_EVENTS = TEXT_EVENTS.replace("output_text", "reasoning_text")


class Served(Reciter):
    """The server asks for its decoder once. `prompts` holds the text of each request's."""

    def __init__(self, script):
        super().__init__("qwen3", script)
        self._decoder, self.prompts = super().host_decoder(), []

    def host_decoder(self):
        return self._decoder

    def start_replies(self, *arguments):
        completions = super().start_replies(*arguments)
        self.prompts.append(self.tokenizer.decode(completions[0].prompt))
        return completions


@contextlib.contextmanager
def reciting(script):
    model = Served(script)
    with (
        contextlib.closing(Service({"m": model}, Settings())) as service,
        TestClient(create_app(service, is_local=False)) as http,
    ):
        yield (
            model,
            http,
            openai.OpenAI(base_url="http://testserver/v1", api_key="a", http_client=http),
        )


def test_a_chat_sets_thinking_apart_and_can_turn_it_off():
    with reciting(f"{THINKING}Nine.") as (model, _, client):
        whole = client.chat.completions.create(model="m", messages=QUESTION)
        message = whole.choices[0].message
        assert (message.reasoning_content, message.content) == (THOUGHT, "Nine.")
        thinking_tokens = whole.usage.completion_tokens_details.reasoning_tokens
        assert thinking_tokens == len(model.tokenizer.encode(THINKING))

        chunks = client.chat.completions.create(model="m", messages=QUESTION, stream=True)
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
        assert "".join(x.get("reasoning_content", "") for x in deltas) == THOUGHT
        assert "".join(x.get("content", "") for x in deltas) == "Nine."

        switch = {"chat_template_kwargs": {"enable_thinking": False}}
        client.chat.completions.create(model="m", messages=QUESTION, extra_body=switch)
        client.chat.completions.create(model="m", messages=QUESTION, reasoning_effort="none")
        client.responses.create(model="m", input=QUESTION, extra_body=switch)
        client.responses.create(model="m", input=QUESTION, reasoning={"effort": "none"})
        closed = [prompt.endswith("<think>\n\n</think>\n\n") for prompt in model.prompts]
        assert closed == [False] * 2 + [True] * 4
        with pytest.raises(openai.BadRequestError, match=r"`reasoning\.effort` must be one of"):
            client.responses.create(model="m", input=QUESTION, reasoning={"effort": "some"})


def test_thinking_text_and_calls_are_items_that_come_back_as_the_reply():
    with reciting(f"{THINKING}Wait.\n{CALL}\n{CALL}") as (model, http, client):
        body = {"input": QUESTION, "tools": TOOLS}
        whole = Response.model_validate(http.post("/v1/responses", json=body).json(), strict=True)
        reasoning, message, *calls = whole.output
        assert (reasoning.content[0].text, message.content[0].text) == (THOUGHT, "Wait.")
        assert [call.name for call in calls] == ["clock"] * 2
        thinking_tokens = whole.usage.output_tokens_details.reasoning_tokens
        assert thinking_tokens == len(model.tokenizer.encode(THINKING))
        events = parsed_events(http.post("/v1/responses", json=body | {"stream": True}).text)
        assert kinds(events) == " ".join(
            ["created in_progress", THINKING_EVENTS, TEXT_EVENTS, *[CALL_EVENTS] * 2, "completed"]
        )
        assert [x.output_index for x in events if x.type.endswith("item.added")] == [0, 1, 2, 3]
        with client.responses.stream(model="m", **body) as stream:
            assert without_ids(stream.get_final_response())[0] == without_ids(whole)[0]
        single = client.responses.create(model="m", **body, parallel_tool_calls=False)
        assert [x.type for x in single.output] == ["reasoning", "message", "function_call"]

        results = [
            {"type": "function_call_output", "call_id": x.call_id, "output": "9"} for x in calls
        ]
        later = client.responses.create(
            model="m", input=[*QUESTION, *whole.output, *results], tools=TOOLS
        )
        assert later.usage.input_tokens_details.cached_tokens > whole.usage.input_tokens
        reply = client.chat.completions.create(model="m", messages=QUESTION, tools=[CLOCK])
        said = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": x.id, "content": "9"} for x in said.tool_calls]
        client.chat.completions.create(
            model="m", messages=[*QUESTION, said, *results], tools=[CLOCK]
        )
        assert f"{THINKING}Wait.\n{CALL}\n{CALL}" in model.prompts[-1] == model.prompts[-3]


def test_a_response_has_no_limit_but_the_servers_or_its_models_own():
    body = {"input": "a", "reasoning": {"effort": "none"}}
    with reciting("x" * 600) as (model, http, _):

        def status_and_tokens():
            response = http.post("/v1/responses", json=body).json()
            return response["status"], response["usage"]["output_tokens"]

        assert status_and_tokens() == ("completed", 601)
        http.app.state.service.settings = Settings(max_tokens=20)
        assert status_and_tokens() == ("incomplete", 20)
        model.search_options = {"max_new_tokens": 9}
        assert status_and_tokens() == ("incomplete", 9)


def test_a_call_that_is_nested_too_deeply_to_parse_is_still_a_reply():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    script = '<tool_call>\n{"name": "f", "arguments": {"a": ' + "[" * 1100
    with reciting(script) as (_, http, _):
        body = {"messages": QUESTION, "tools": [tool], "max_tokens": 1100, "stream": True}
        text = http.post("/v1/chat/completions", json=body | {"reasoning_effort": "none"}).text
    assert "[" * 1000 in text and text.endswith("[DONE]\n\n")


def test_a_response_that_is_cut_while_it_thinks():
    with reciting(f"{THINKING}Nine.") as (_, http, _):
        body = {"input": "a", "max_output_tokens": 5, "stream": True}
        events = parsed_events(http.post("/v1/responses", json=body).text)
    assert kinds(events) == f"created in_progress {THINKING_EVENTS} incomplete"
    (item,) = events[-1].response.output
    assert (item.status, item.content[0].text) == ("incomplete", "Ask")
