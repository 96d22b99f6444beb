"""Tool calls and agents' conversations, with real templates."""

import json

import pytest
from servers import CLOCK, WEATHER
from stand_in_assistants import SPELLINGS, Reciter, their_prompt

TOOLS = [WEATHER, CLOCK]
OSLO, COLOGNE = {"city": "Oslo", "days": 1}, {"city": "Köln", "days": 2}
KNOW_TOOLS = ["qwen3", "qwen3_thinking_2507", "qwen2_5", "llama3_1", "llama3_2"]
KNOW_NONE = ["gemma3", "smollm2", "llama3"]


def said(role, content, **others):
    return {"role": role, "content": content, **others}


QUESTION = [said("system", "Be brief."), said("user", "Rain?")]


def written(name, *calls):
    """As that model writes these calls of the weather."""
    if name in ("llama3_1", "llama3_2"):
        texts = (
            json.dumps({"name": "weather", "parameters": x}, ensure_ascii=False) for x in calls
        )
        return "; ".join(texts)
    texts = (json.dumps({"name": "weather", "arguments": x}, ensure_ascii=False) for x in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def thinking(name):
    return {"qwen3": "<think>\nSo.\n</think>\n\n", KNOW_TOOLS[1]: "So.\n</think>\n\n"}.get(name, "")


def arguments_of(reply):
    return [json.loads(call.arguments) for call in reply.tool_calls]


def for_transformers(message):
    """It takes arguments as objects, and content as text."""
    message = json.loads(json.dumps(message))
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"content": message["content"] or ""}


@pytest.mark.parametrize(
    ("others", "is_open"),
    [({}, False), ({"additionalProperties": True}, True), ({"required": ["a", "b"]}, True)],
)
def test_a_call_has_only_the_arguments_that_its_function_lists(others, is_open):
    """LangChain's schemas say nothing of others, and a small model then invents some."""
    parameters = {"properties": {"a": {"const": 1}}, "required": ["a"], **others}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    model = Reciter(
        "qwen3", '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    )
    (call,) = model.chat(QUESTION, tools=tools).tool_calls
    assert json.loads(call.arguments) == ({"a": 1, "b": 2} if is_open else {"a": 1})


@pytest.mark.parametrize("name", KNOW_TOOLS + KNOW_NONE)
def test_two_calls_their_results_and_the_answer(name):
    model, messages = Reciter(name), list(QUESTION)
    for arguments, result in ((OSLO, "9 degrees"), (COLOGNE, "14 degrees")):
        model.script = thinking(name) + written(name, arguments)
        reply = model.checked_chat(messages, tools=TOOLS)
        assert (arguments_of(reply), reply.content) == ([arguments], "")
        assert reply.finish_reason == "tool_calls"
        before = model.chat_prompt(messages, tools=TOOLS)
        messages += [reply.message, said("tool", result, tool_call_id=reply.tool_calls[0].id)]
        prompt = model.chat_prompt(messages, tools=TOOLS)
        assert prompt.startswith(before + model.script)  # So the KV cache holds.
        assert result in prompt
        assert "For a city." in prompt
        if name in KNOW_TOOLS:
            assert prompt == their_prompt(model, [*map(for_transformers, messages)], tools=TOOLS)
    model.script = thinking(name) + '{"name": "Oslo"} is colder.'
    reply = model.checked_chat(messages, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == ('{"name": "Oslo"} is colder.', [])
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_several_calls_in_one_reply(name, spelling):
    model = Reciter(name, thinking(name) + "Wait.\n" + written(name, OSLO, COLOGNE), spelling)
    reply = model.checked_chat(QUESTION, tools=TOOLS)
    assert (reply.content, arguments_of(reply)) == ("Wait.", [OSLO, COLOGNE])
    assert len({call.id for call in reply.tool_calls}) == 2
    assert arguments_of(model.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False)) == [OSLO]


def test_a_forced_reply_has_one_call_unless_several_are_asked_for():
    model = Reciter("qwen2_5", written("qwen2_5", OSLO, COLOGNE))
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, parallel, count in (("required", None, 1), ("required", True, 2), (named, True, 1)):
        reply = model.chat(QUESTION, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
        assert arguments_of(reply) == [OSLO, COLOGNE][:count]
    cut = model.chat(
        QUESTION, tools=TOOLS, max_new_tokens=len(model.tokenizer.encode(model.script)) - 8
    )
    assert [call.arguments[-6:] for call in cut.tool_calls] == ['s": 1}', ' "days']
    assert cut.finish_reason == "length"


def two_calls_with_results():
    model = Reciter("qwen3", written("qwen3", OSLO, COLOGNE))
    reply = model.chat(QUESTION, tools=TOOLS)
    first, second = (call.id for call in reply.tool_calls)
    results = [said("tool", "14", tool_call_id=second), said("tool", "9", tool_call_id=first)]
    return [*QUESTION, reply.message, *results]


def test_qwen_is_shown_two_calls_as_transformers_shows_them():
    model, messages = Reciter("qwen3"), two_calls_with_results()
    expected = their_prompt(model, [*map(for_transformers, messages)], tools=TOOLS)
    assert model.chat_prompt(messages, tools=TOOLS) == expected


def test_llama_writes_and_is_shown_one_call_at_a_time():
    model, messages = (
        Reciter("llama3_2", written("llama3_2", OSLO, COLOGNE)),
        two_calls_with_results(),
    )
    assert arguments_of(model.chat(QUESTION, tools=TOOLS)) == [OSLO]
    first, second = for_transformers(messages[2])["tool_calls"]
    apart = [said("assistant", "", tool_calls=[first]), messages[4]]
    apart += [said("assistant", "", tool_calls=[second]), messages[3]]
    expected = their_prompt(model, QUESTION + apart, tools=TOOLS)
    assert model.chat_prompt(messages, tools=TOOLS) == expected


def test_gemma_is_shown_two_results_in_one_turn():
    model = Reciter("gemma3")
    results = "Result: 14\n\nResult: 9"
    joined = [
        said("assistant", written("gemma3", OSLO, COLOGNE)),
        said("user", f"{results}\n\nSo?"),
    ]
    messages = [*two_calls_with_results(), said("user", "So?")]
    assert model.chat_prompt(messages) == their_prompt(model, QUESTION + joined)
    assert results in model.chat_prompt(messages, tools=TOOLS)
    asking = f"{results}\n\nIf no step is left, explain what this tells me."
    joined[1] = said("user", asking)  # Unless the user asks for something.
    assert model.chat_prompt(messages[:-1]) == their_prompt(model, QUESTION + joined)


def conversation(text):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [said(roles[x[0]], x[1:].replace("+", "\n\n")) for x in text.split()]


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        ("gemma3", "s1 s2 u3", "s1+2 u3"),
        ("gemma3", "s1 d2 u3 u4 a5 a6 u7", "s1+2 u3+4 a5+6 u7"),
        ("gemma3", "u1 a2 s3 u4", "u1 a2 u3+4"),
        ("gemma3", "s1 a2 u3", "s1 u a2 u3"),
        ("deepseek_r1_distill", "s1 s2 u3 u4", "s1+2 u3 u4"),  # It would drop the first.
        ("qwen3_5_think", "s1 s2 u3 s4", "s1+2 u3 u4"),
        *((x, "s1 s2 a3 u4 u5", "s1 s2 a3 u4 u5") for x in ("qwen3", "llama3_2", "smollm2")),
        ("qwen3", "d1 u2", "s1 u2"),
    ],
)
def test_messages_are_joined_only_for_a_template_that_needs_it(name, given, shown):
    model = Reciter(name)
    assert model.chat_prompt(conversation(given)) == their_prompt(model, conversation(shown))


def test_calls_that_are_not_json_are_refused_unless_one_is_forced():
    model = Reciter("qwen3_coder")
    with pytest.raises(ValueError, match="calls cannot be read"):
        model.chat(QUESTION, tools=[WEATHER])
    assert model.chat(QUESTION, tools=[WEATHER], tool_choice="required").tool_calls
