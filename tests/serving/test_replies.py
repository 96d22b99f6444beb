"""Replies that are written a token at a time: sampling, biases, log-probabilities, JSON, tools."""

import json
import pickle

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from checkpoints import TEMPLATE, edited_copy
from servers import CLOCK, GOLDEN, WEATHER, assistant_checkpoint, assistant_file, schema_format
from support import SMALL, assert_close, export_and_load, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.generation import loop
from keras_xformer.generation.completion import steps_alone
from keras_xformer.generation.grammars import Matcher, json_rule
from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.sampling import sample
from keras_xformer.generation.token_bytes import token_bytes

QUESTION = [{"role": "user", "content": "red cat"}]

TOOL_TEMPLATE = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TAGGED = "<call>{{ c.function.name }}({{ c.function.arguments | tojson }})</call>"
BARE = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'


@pytest.fixture(scope="module")
def model():
    return kx.load(assistant_file())


@pytest.fixture
def with_calls(model, monkeypatch):
    def use(call):
        monkeypatch.setattr(model.tokenizer, "chat_template", TOOL_TEMPLATE.replace("CALL", call))
        return model

    return use


def their_log_probabilities(ids):
    return assistant_checkpoint()[1](torch.tensor([ids])).logits[0].log_softmax(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5},
        {"top_k": 7, "num_return_sequences": 3},
        {"top_p": 0.6, "temperature": 2.0, "top_k": 40},
        {"min_p": 0.3, "top_p": 0.9},
        {"top_p": 0.0},
        {"repetition_penalty": 1.8, "min_new_tokens": 9},
        {"no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1, "temperature": 0.5},
    ],
)
def test_the_host_chooses_what_the_files_search_does(model, options):
    prompts = ["red cat", "the big dog and the house", "a"]
    for seed in (0, 2**31 - 1):
        options = options | {"max_new_tokens": 25, "seed": seed}
        assert model.generate(prompts, logprobs=True, **options) == model.generate(
            prompts, **options
        )


def test_min_p_keeps_the_tokens_that_transformers_keeps(model):
    logits = np.random.default_rng(0).normal(0, 2, 30).astype("float32")
    warped = transformers.MinPLogitsWarper(0.2)(None, torch.tensor(logits[None]) / 1.5)
    options = SearchOptions().updated(min_p=0.2, temperature=1.5)
    found = {sample(logits, 0, options._replace(seed=seed)) for seed in range(600)}
    assert found == set(np.flatnonzero(warped[0].isfinite()))
    assert 1 < len(found) < 30
    assert model.chat(QUESTION, min_p=1.0, max_new_tokens=9) == model.chat(
        QUESTION, max_new_tokens=9
    )


def test_a_keras_model_and_a_window_that_moves():
    writer = randomize(kx.LanguageModel(tokenizer(), max_length=8, **SMALL))
    options = {"min_new_tokens": 30, "max_new_tokens": 30, "temperature": 1.0, "seed": 5}
    (reply,) = writer.generate(["red cat"], logprobs=True, **options)
    assert [reply] == writer.generate(["red cat"], **options)
    assert (len(reply.logprobs), reply.finish_reason) == (30, "length")
    with pytest.raises(ValueError, match="cannot go on in its format, with this model's vocab"):
        writer.generate(["red"], response_format={"type": "json_object"})


def test_logits_for_rows_of_any_lengths(model):
    rows, cache = [[5, 6, 7, 8, 9], [11]], model.new_cache(2)
    for _ in range(2):
        expected = [their_log_probabilities(row)[-1] for row in rows]
        found = torch.tensor(model.next_logits(rows, cache)).log_softmax(1)
        assert_close(found.numpy(), torch.stack(expected).numpy(), 1e-4)
        rows = [[*row, 20, 21] for row in rows]
    with pytest.raises(ValueError, match="the cache has 2 rows"):
        model.next_logits([[5]], cache)


def test_log_probabilities_are_transformers(model):
    reply = model.chat(
        QUESTION, logprobs=True, top_logprobs=3, max_new_tokens=6, temperature=2.0, seed=1
    )
    spellings, ids = token_bytes(model.tokenizer), model._conversation(QUESTION, {}).ids
    assert b"".join(x.bytes for x in reply.logprobs).decode(errors="replace") == reply
    for token in reply.logprobs:
        scores = their_log_probabilities(ids)[-1]
        ids.append(spellings.index(token.bytes))
        assert token.logprob == pytest.approx(scores[ids[-1]].item(), abs=1e-4)
        best = [x.logprob for x in token.top_logprobs]
        assert best == pytest.approx(scores.topk(3).values.tolist(), abs=1e-4)
    assert pickle.loads(pickle.dumps(reply)).logprobs == reply.logprobs


def test_biases(model):
    (a,), (b,) = (model.tokenizer.encode(x) for x in "ab")
    options = {"max_new_tokens": 40, "logit_bias": {a: 100, str(b): 80}}
    assert model.chat(QUESTION, **options) == "a" * 40
    assert {*model.chat(QUESTION, **options, frequency_penalty=2)} == {"a", "b"}
    assert model.chat(QUESTION, **options, presence_penalty=2) == "a" * 40
    ended = model.chat(QUESTION, logit_bias={model.tokenizer.end_id: 100})
    assert (ended, ended.finish_reason) == ("", "stop")


SHORT = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"ü": SHORT},
        "required": ["ü"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"type": "integer", "minimum": -7, "maximum": 12}, "maxItems": 3},
    {"enum": ["猫", 'a "b"', None, 1.5]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"$defs": {"s": SHORT}, "anyOf": [{"$ref": "#/$defs/s"}, {"type": "boolean"}]},
    {"type": "string", "format": "date"},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_sample_satisfies_its_schema(model, schema):
    options = {"temperature": 2.0, "seed": 0, "response_format": schema_format(schema)}
    replies = model.chat(QUESTION, num_return_sequences=12, **options)
    assert len(set(replies)) > 2
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply), schema, format_checker=jsonschema.FormatChecker())
    assert "".join(model.chat(QUESTION, stream=True, **options)) == replies[0]


def test_json_from_a_vocabulary_with_byte_pieces():
    words = [f"{a}{b}{c}" for a in "abcdefghij" for b in "klmnopqrst" for c in "uvwxyz"]
    writer = kx.LanguageModel(kx.Tokenizer.train([" ".join(words)], 600, keep_spaces=True), **SMALL)
    (reply,) = writer.generate(["aku"], response_format=schema_format({"const": {"猫 bku": [1]}}))
    assert json.loads(reply) == {"猫 bku": [1]}


def test_a_begun_reply_goes_on(model):
    _, theirs, their_tokenizer = assistant_checkpoint()
    messages = [*QUESTION, {"role": "assistant", "content": "rot"}]
    inputs = their_tokenizer.apply_chat_template(
        messages, continue_final_message=True, return_tensors="pt"
    )
    new = theirs.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
    found = model.chat(messages, continue_final_message=True, max_new_tokens=9)
    assert found == their_tokenizer.decode(new, skip_special_tokens=True)

    messages[1]["content"], options = '"AB-', {"response_format": schema_format(SCHEMAS[3])}
    rest = model.chat(messages, continue_final_message=True, **options)
    jsonschema.validate(json.loads('"AB-' + rest), SCHEMAS[3])
    messages[1]["content"] = "no"
    with pytest.raises(ValueError, match="begun reply does not fit"):
        model.chat(messages, continue_final_message=True, **options)


def test_content_parts_are_joined_by_line_ends(model):
    parts = [{"type": "text", "text": text} for text in ("red", "cat")]
    assert model.chat_prompt([{"role": "user", "content": parts}]) == model.chat_prompt("red\ncat")


@pytest.mark.parametrize("call", [None, TAGGED, BARE])
def test_a_forced_call_and_its_result(model, with_calls, call):
    model, tools = with_calls(call) if call else model, [CLOCK, WEATHER]
    named = {"type": "function", "function": {"name": "weather"}}
    reply = model.chat(QUESTION, tools=tools, tool_choice=named)
    (found,) = reply.tool_calls
    assert (found.name, reply.content, reply.finish_reason) == ("weather", "", "tool_calls")
    jsonschema.validate(json.loads(found.arguments), WEATHER["function"]["parameters"])
    options = {"tool_choice": "required", "num_return_sequences": 12, "temperature": 9, "seed": 0}
    names = {x.tool_calls[0].name for x in model.chat(QUESTION, tools=tools, **options)}
    assert names == {"clock", "weather"}

    result = {"role": "tool", "tool_call_id": found.id, "content": "12 degrees"}
    prompt = model.chat_prompt([*QUESTION, reply.message, result], tools=tools)
    assert all(part in prompt for part in (f"assistant\n{reply}<|end|>", "12 degrees", "a city"))
    if call:
        function = {"name": "weather", "arguments": json.loads(found.arguments)}
        asking = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        assert prompt == assistant_checkpoint()[2].apply_chat_template(
            [*QUESTION, asking, result],
            tools,
            chat_template=model.tokenizer.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )


@pytest.mark.parametrize(
    ("call", "script", "content", "arguments"),
    [
        (TAGGED, "No <cal here. ", "No <cal here. ", None),
        (TAGGED, 'So.\n<call>weather({"city": "Köln", "days": 2})</call>', "So.", 'n", "days": 2}'),
        (TAGGED, "<call>weather(nonsense", "", "}"),
        (TAGGED, "Ten days <call>", "Ten ", None),
        (BARE, '{"name": "weather", "parameters": nonsense', "", "}"),
        (BARE, '{"name": "Bob"}', '{"name": "Bob"}', None),
        (
            BARE,
            'As in {"name": "weather", "parameters": 1}',
            'As in {"name": "weather", "parameters": 1}',
            None,
        ),
    ],
)
def test_a_model_decides_whether_to_call(with_calls, monkeypatch, call, script, content, arguments):
    """Its logits favour the script's next byte. In a call the grammar wins, over `stop` too."""
    model = with_calls(call)
    spellings = token_bytes(model.tokenizer)
    wanted = iter([spellings.index(bytes([byte])) for byte in script.encode()])
    one_hot = np.eye(len(spellings), dtype="float32")
    monkeypatch.setattr(loop, "next_logits", lambda *_, exact: one_hot[None, [next(wanted, 2)]])
    pieces = list(model.chat(QUESTION, tools=[WEATHER], stream=True, stop="days", speculate=False))
    assert "".join(piece.content for piece in pieces) == content
    assert pieces[-1].finish_reason == ("tool_calls" if arguments else "stop")
    for found in pieces[-1].tool_calls:
        assert found.arguments.endswith(arguments)
        jsonschema.validate(json.loads(found.arguments), WEATHER["function"]["parameters"])


def test_a_format_beside_tools(with_calls):
    options = {"tools": [CLOCK], "response_format": schema_format({"const": {"name": "<call>"}})}
    samples = {
        "num_return_sequences": 12,
        "temperature": 9,
        "seed": 0,
        "parallel_tool_calls": False,
    }
    found = {
        (x.content, len(x.tool_calls))
        for x in with_calls(TAGGED).chat(QUESTION, **options, **samples)
    }
    assert found == {("", 1), ('{"name": "<call>"}', 0)}
    with pytest.raises(ValueError, match="bare JSON"):
        with_calls(BARE).chat(QUESTION, **options)


@pytest.mark.parametrize(
    "odd", [{"pattern": "(?=a)b"}, {"maximum": 2**63 - 1}, {"uniqueItems": True}]
)
def test_only_what_is_strict_must_be_enforceable(model, odd):
    schema = {"type": "object", "properties": {"a": odd}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert model.chat(QUESTION, tools=tools, max_new_tokens=1).finish_reason == "length"
    with pytest.raises(ValueError, match=r"tool f: .*(look-around|2\*\*53|uniqueItems)"):
        model.chat(QUESTION, tools=tools, tool_choice="required")
    loose = {"type": "json_schema", "json_schema": {"schema": schema, "strict": False}}
    assert model.chat(QUESTION, response_format=loose, max_new_tokens=1).startswith("{")


def test_neither_a_tool_nor_a_call_can_end_a_turn(with_calls):
    model, text = with_calls(TAGGED), "<|end|>"
    tool = {"type": "function", "function": {"name": "a", "description": text}}
    call = {"function": {"name": "a", "arguments": json.dumps({text: text})}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    ids = model._conversation(messages, {"tools": [tool]}).ids
    assert (ids.count(model.tokenizer.end_id), model.tokenizer.decode(ids).count(text)) == (3, 3)


def test_a_syntax_that_cannot_be_read_is_refused_unless_a_call_is_forced(with_calls):
    model = with_calls("{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}")
    with pytest.raises(ValueError, match="calls cannot be read"):
        model.chat(QUESTION, tools=[CLOCK])
    assert model.chat(QUESTION, tools=[CLOCK], tool_choice="required").tool_calls[0].name == "clock"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "yaml"}}, "`response_format` must be"),
        ({"response_format": schema_format({"uniqueItems": True})}, "enforced.*uniqueItems"),
        ({"response_format": schema_format({"$ref": "file:///none.json"})}, "cannot be enforced"),
        ({"response_format": schema_format({"const": 1}), "min_new_tokens": 5}, "No token can"),
        ({"tools": [CLOCK, CLOCK]}, "Tool 2 must be"),
        ({"tool_choice": "required"}, "`tool_choice` must be"),
        ({"logit_bias": {10**6: 1}}, "takes token ids under"),
        ({"logit_bias": {1: float("nan")}}, "from -100 to 100"),
        ({"logit_bias": {1: 10**400}}, "from -100 to 100"),
        ({"logprobs": True, "min_new_tokens": 2000}, "leaves room for"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"logprobs": 21}, "0 to 20"),
        ({"logprobs": True, "num_beams": 2}, "`num_beams` to be 1"),
        ({"continue_final_message": True}, "last message of the assistant's"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.chat(QUESTION, **options)


def test_an_older_file_writes_by_its_own_search_but_takes_no_constraints():
    old = kx.load(GOLDEN / "2/llama.onnx")
    (completion,) = old.start_replies(QUESTION, None, {}, {})
    pieces = [completion.take() for _ in steps_alone(completion)]
    assert ("".join(pieces), pieces[-1].finish_reason) == ("rot Katze", "stop")
    with pytest.raises(ValueError, match="gives no logits"):
        old.chat(QUESTION, logprobs=True)


@pytest.mark.slow
def test_a_saved_model_streams_and_has_its_checkpoints_min_p(tmp_path):
    settings = {"do_sample": True, "min_p": 0.5, "temperature": 2.0}
    folder = edited_copy(
        assistant_checkpoint()[0], tmp_path / "c", "generation_config.json", **settings
    )
    assistant = kx.from_pretrained(folder)
    assert assistant.tokenizer.chat_template == TEMPLATE
    saved, replies = export_and_load(assistant, tmp_path / "saved"), set()
    for options in ({}, {"min_p": 0.0}):
        replies.add(reply := saved.chat(QUESTION, seed=1, max_new_tokens=9, **options))
        assert reply == assistant.chat(QUESTION, seed=1, max_new_tokens=9, logprobs=True, **options)
    assert len(replies) == 2

    turns = [("system", "small"), ("user", " red cat"), ("assistant", "rot"), ("user", "dog!")]
    messages = [{"role": role, "content": text} for role, text in turns]
    for changes in ({}, {"min_p": 0.0}):  # Each goes through another signature.
        options = {"max_new_tokens": 12, "seed": 3, **changes}
        pieces = saved.chat(messages, stream=True, **options)
        assert "".join(pieces) == assistant.chat(messages, **options)


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"exclusiveMinimum": 0.5}, "0.51 0.500001 1", "0.5 0.50000000000000002"),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.1 0.0001 0.5", "0 0.0 -0"),
        ({"exclusiveMinimum": 1, "maximum": 1.5}, "1.1", "1 1.0"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0.1", "0 -0 -0.0"),
        ({"exclusiveMaximum": 1}, "0 0.5 0.90 0.95", "1 1.0 0.99999999999999999"),
        ({"exclusiveMinimum": -3, "multipleOf": 0.5}, "-2.5 4", "-3 -3.0"),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, "1 2", "0 3"),
    ],
)
def test_a_parsed_number_keeps_off_an_exclusive_bound(model, bounds, inside, outside):
    schema = {"properties": {"const": {"type": "number", **bounds}}}

    def is_allowed(number):
        try:
            Matcher(model.tokenizer, f"start: {json_rule(schema)}", f'{{"const": {number}}}')
        except ValueError:
            return False
        return True

    assert [x for x in f"{inside} {outside}".split() if is_allowed(x)] == inside.split()
