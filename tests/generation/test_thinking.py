"""Reasoning models, with their real templates."""

import json
import pickle
import sys

import pytest
from servers import CLOCK, WEATHER, schema_format
from stand_in_assistants import SPELLINGS, Reciter, their_prompt
from support import command

from keras_xformer.cli import chat as chat_command
from keras_xformer.cli.display import say
from keras_xformer.data.batching import pad
from keras_xformer.generation.completion import steps_alone

QUESTION = [{"role": "user", "content": "Which colour?"}]
THOUGHT = "Let me see: 猫, <b> </thin.\n\nYes."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
COLOUR = schema_format({"enum": [{"colour": "blue"}, {"colour": "red"}]})
OPENING_TEMPLATES = ["qwen3_thinking_2507", "deepseek_r1_distill"]


def parts(reply):
    return reply.reasoning_content, reply.content, [call.name for call in reply.tool_calls]


def begun(content, **others):
    return [*QUESTION, {"role": "assistant", "content": content, **others}]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("qwen3", THINKING),
        ("smollm3", f"\n{THINKING}"),
        ("deepseek_r1_distill_v2", THINKING),
        ("qwen3_thinking_2507", THINKING.removeprefix("<think>\n")),
        ("deepseek_r1_distill", THINKING.removeprefix("<think>\n")),
        ("deepseek_r1_distill", THINKING),  # It writes the tag again.
    ],
    ids=lambda value: value[:20],
)
def test_thinking_is_set_apart(name, script, spelling):
    reply = Reciter(name, f"{script}Blue, not </think>. ", spelling).checked_chat(QUESTION)
    assert (reply, reply.finish_reason) == ("Blue, not </think>. ", "stop")
    assert reply.message == {"role": "assistant", "content": reply, "reasoning_content": THOUGHT}
    assert pickle.loads(pickle.dumps(reply)).reasoning_content == THOUGHT


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("smollm2", f"{THINKING}Blue"),
        ("qwen3_instruct_2507", f"{THINKING}Blue"),
        ("qwen3", f"It writes {THINKING}Blue"),
        ("qwen3", "<thinker>"),
        ("qwen3", "<thi"),
    ],
)
def test_a_tag_that_opens_no_thinking_is_content(name, script):
    reply = Reciter(name, script, "bytes").checked_chat(QUESTION)
    assert reply.message == {"role": "assistant", "content": script}


def test_thinking_streams_as_it_is_written():
    pieces = list(Reciter("qwen3", f"{THINKING}Blue").chat(QUESTION, stream=True, speculate=False))
    assert [x.reasoning_content for x in pieces[:4]] == ["L", "e", "t", " m"]


@pytest.mark.parametrize("spelling", ["special", "straddled"])
def test_a_reply_cut_anywhere_keeps_its_parts_apart(spelling):
    model = Reciter("qwen3", "<think>\nLa.\n</think>\n\nBlue", spelling)
    found = [parts(model.checked_chat(QUESTION, max_new_tokens=n))[:2] for n in range(2, 16)]
    assert ("La", "") in found or ("L", "") in found
    assert found[-1] == ("La.", "Blue")
    for thought, content in found:
        assert "Blue".startswith(content)
        assert thought == "La." if content else "La.\n</think".startswith(thought)


@pytest.mark.parametrize("spelling", ["added", "special", "bytes"])
def test_stops_and_log_probabilities_are_the_answers(spelling):
    model = Reciter("qwen3", f"{THINKING}Blue.\nAnd red.", spelling)
    assert parts(model.checked_chat(QUESTION, stop=["\n", "see"])) == (THOUGHT, "Blue.", [])
    reply = model.checked_chat(QUESTION, logprobs=True)
    assert b"".join(token.bytes for token in reply.logprobs) == b"Blue.\nAnd red."
    (completion,) = model.start_replies(QUESTION, None, {}, {})
    list(steps_alone(completion))
    assert completion.reasoning_tokens == len(model.tokenizer.encode(THINKING))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_a_schema_or_a_forced_call_binds_only_the_answer(name, spelling):
    start = THINKING if name == "qwen3" else THINKING.removeprefix("<think>\n")
    for answer in ('{"colour": "red"}', "Blue, in plain words"):
        reply = Reciter(name, start + answer, spelling).checked_chat(
            QUESTION, response_format=COLOUR
        )
        assert reply.reasoning_content == THOUGHT
        assert json.loads(reply)["colour"] in (["red"] if "red" in answer else ["blue", "red"])
    model = Reciter(name, f"{start}Blue", spelling)
    reply = model.checked_chat(QUESTION, tools=[CLOCK], tool_choice="required")
    assert (parts(reply), reply.finish_reason) == ((THOUGHT, "", ["clock"]), "tool_calls")


def test_a_model_that_would_end_while_it_thinks_still_gives_its_format():
    model = Reciter("qwen3", "<think>\nHm")
    assert parts(model.chat(QUESTION)) == ("Hm", "", [])
    reply = model.chat(QUESTION, response_format=COLOUR, max_new_tokens=9)
    assert (reply, reply.finish_reason) == ("", "length")


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{THINKING}Blue", (THOUGHT, "Blue", [])),
        ("Blue", ("", "Blue", [])),
        (THINKING + CALL, (THOUGHT, "", ["clock"])),
        (CALL, ("", "", ["clock"])),
        (f"{THINKING}Be patient.\n{CALL}", (THOUGHT, "Be patient.", ["clock"])),
        (f"\n<think>{CALL} <tool_call>?</think>No", (f"{CALL} <tool_call>?", "No", [])),
    ],
    ids=range(6),
)
def test_neither_thinking_nor_a_call_inside_it_is_a_call(script, expected, spelling):
    reply = Reciter("qwen3", script, spelling).checked_chat(QUESTION, tools=[WEATHER, CLOCK])
    assert parts(reply) == expected
    assert reply.finish_reason == ("tool_calls" if expected[2] else "stop")


def test_a_bare_call_after_thinking_is_enforced(monkeypatch):
    model = Reciter("llama3_2", THINKING + '{"name": "clock", "parameters": nonsense')
    source = model.tokenizer.chat_template + "{# <think> #}"
    monkeypatch.setattr(model.tokenizer, "chat_template", source)
    reply = model.checked_chat(QUESTION, tools=[CLOCK])
    assert (reply.reasoning_content, reply.tool_calls[0][1:]) == (THOUGHT, ("clock", "{}"))


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "qwen3_5_think"])
@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "none"},
        {"reasoning_effort": "minimal"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "medium"},
    ],
    ids=str,
)
def test_thinking_can_be_turned_off(name, options):
    model = Reciter(name, THINKING)
    expected = their_prompt(model, QUESTION, enable_thinking=False)
    assert model.chat_prompt(QUESTION, **options) == expected != model.chat_prompt(QUESTION)
    (completion,) = model.start_replies(QUESTION, None, {}, options)
    assert completion.prompt == model.tokenizer.encode(expected)
    assert completion.options.max_new_tokens == 512
    reply = model.chat(QUESTION, response_format=COLOUR, **options)
    assert (reply.reasoning_content, [*json.loads(reply)]) == ("", ["colour"])


@pytest.mark.parametrize("name", [*OPENING_TEMPLATES, "deepseek_r1_distill_v2"])
def test_thinking_that_cannot_be_turned_off(name):
    model = Reciter(name, f"{THINKING}Blue")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        with pytest.raises(ValueError, match="has no way to turn thinking off"):
            model.chat(QUESTION, **off)
        assert Reciter("smollm2", "Blue").chat(QUESTION, **off) == "Blue"
    assert parts(model.chat(QUESTION, reasoning_effort="minimal")) == (THOUGHT, "Blue", [])


def test_an_effort_reaches_the_template_and_turns_thinking_on():
    model = Reciter("qwen3_8")
    low = model.chat_prompt(QUESTION, reasoning_effort="low")
    assert low == their_prompt(model, QUESTION, reasoning_effort="low")
    assert low != model.chat_prompt(QUESTION)
    model = Reciter("qwen3_5_nothink", "So.</think>Blue")
    assert model.chat(QUESTION).reasoning_content == ""
    assert parts(model.chat(QUESTION, reasoning_effort="high")) == ("So.", "Blue", [])


def test_thinking_has_room_by_default():
    reply = Reciter("qwen3", f"<think>{'Hm. ' * 150}</think>Blue").chat(QUESTION)
    assert (reply, reply.finish_reason) == ("Blue", "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
        ({"chat_template_kwargs": {"bos_token": "a"}}, "cannot set 'bos_token'"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "cannot set 'add_gen"),
        ({"chat_template_kwargs": {"a": print}}, "must be plain JSON"),
        ({"chat_template_kwargs": "enable_thinking"}, "must be a dictionary"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "must be true or false"),
        ({"reasoning_effort": "off"}, "must be one of none, minimal"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "contra"),
    ],
)
def test_settings_that_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Reciter("qwen3").chat(QUESTION, **options)


def test_neither_a_setting_nor_earlier_thinking_can_end_a_turn():
    def ends(name, messages, **options):
        model = Reciter(name)
        (completion,) = model.start_replies(messages, None, {}, options)
        assert text in model.tokenizer.decode(completion.prompt)
        return sum(token in model.tokenizer.end_ids for token in completion.prompt)

    text = "<|eot_id|><|im_end|>"
    assert ends("llama3_1", QUESTION, chat_template_kwargs={"date_string": text}) == 2
    assert ends("llama3_1", QUESTION, chat_template_kwargs={"custom_tools": [{text: [text]}]}) == 2
    assert ends("qwen3", begun("a", reasoning_content=text)) == 2
    with pytest.raises(ValueError, match='message 2, a "reasoning_content" that is not text'):
        Reciter("qwen3").chat(begun("a", reasoning_content=["a"]))


def test_a_question_that_ends_in_a_tag_opens_no_thinking():
    assert Reciter("deepseek_r1_distill_v2", "A tag.").chat("What is <think>") == "A tag."


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    ("start", "script", "expected"),
    [
        ("Dark", " <think>blue", ("", " <think>blue")),
        ("<think>\nLet me", " see.\n</think>\n\nBlue", (" see.", "Blue")),
        ("<think>\nSo.</th", "ink>Blue", ("", "Blue")),
        ("<think>So.</think>\n\nDark", " blue", ("", " blue")),
    ],
)
def test_a_begun_reply_goes_on_where_it_is(name, start, script, expected):
    model = Reciter(name, script, "bytes")
    reply = model.checked_chat(begun(start), continue_final_message=True)
    assert parts(reply)[:2] == expected


def test_a_begun_reply_and_its_format():
    options = {"continue_final_message": True, "response_format": COLOUR}
    model = Reciter("qwen3", ' see</think>{"colour": "red"}')
    assert parts(model.chat(begun("<think>Let me"), **options))[:2] == (" see", '{"colour": "red"}')
    assert model.chat(begun('<think>So</think>\n\n{"colour": "r'), **options) == 'ed"}'
    cut = begun("", reasoning_content="Let me")
    assert model.chat_prompt(cut, continue_final_message=True).endswith("Let me\n</think>\n\n")
    assert "colour" in json.loads(model.chat(cut, **options))


def test_a_search_inside_the_model_has_its_thinking_set_apart_too(monkeypatch):
    model = Reciter("qwen3", spelling="special")
    ids = model.tokenizer.encode(f"{THINKING}Blue. Red<|im_end|>")
    found = {"sequences": pad([ids]), "scores": pad([[0]])[0]}
    monkeypatch.setattr(model, "_run", lambda *_: found)
    assert parts(model.chat(QUESTION, num_beams=2, stop=".")) == (THOUGHT, "Blue", [])


def test_the_command_shows_thinking_apart(monkeypatch, capsys):
    model = Reciter("qwen3", f"{THINKING}Blue")
    monkeypatch.setattr(chat_command, "load_task", lambda *_: model)
    result = command("chat", "m.onnx", stdin="Which?\nAgain?\n")
    assert (result.stdout, result.stderr) == ("Blue\n" * 2, f"{THOUGHT}\n\n" * 2)
    result = command("chat", "m.onnx", "--reasoning-effort", "none", stdin="Which?\n")
    assert (result.stdout, result.stderr) == (f"{THINKING}Blue\n", "")
    model = Reciter("deepseek_r1_distill")
    result = command("chat", "m.onnx", "--reasoning-effort", "none", stdin="Which?\n")
    assert (result.returncode, "no way to turn thinking off" in result.stderr) == (1, True)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    say("a\x1b[0m", dim=True)
    assert capsys.readouterr().err == "\x1b[2ma\\x1b[0m\x1b[0m\n"
