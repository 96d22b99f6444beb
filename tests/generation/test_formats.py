"""A string's `format`, against Python's own parsers."""

import datetime
import json

import pytest
from servers import schema_format
from stand_in_assistants import Reciter, tokenizer_for

from keras_xformer.generation.grammars import Matcher, json_rule

DATE = {"type": "string", "format": "date"}


def allowed(schema, values):
    """Those that the grammar takes. One matcher serves all, since it is slow to make."""
    tokenizer = tokenizer_for("smollm2")
    matcher = Matcher(tokenizer, f"start: {json_rule(schema)}")._matcher
    rows = tokenizer.encode_batch(map(json.dumps, values))
    return [
        x for x, ids in zip(values, rows, strict=True) if matcher.validate_tokens(ids) == len(ids)
    ]


def parsed(parse, texts):
    def parses(text):
        try:
            parse(text)
        except ValueError:
            return False
        return True

    return [*filter(parses, texts)]


def test_the_dates_are_those_that_exist():
    days = [f"{year:04}-02-29" for year in range(10_000)]
    days += [f"{year:04}-03-01" for year in (0, 1, 10, 100, 1000, 9999)]
    days += [f"{y}-{m:02}-{d:02}" for y in (2023, 2024) for m in range(14) for d in range(33)]
    assert allowed(DATE, days) == parsed(datetime.date.fromisoformat, days)


def test_the_times_are_those_that_exist():
    times = [f"23:59:{second}{zone}" for second in ("00", "59.5", "60") for zone in ("Z", "+01:00")]
    assert allowed({"format": "time"}, times) == parsed(datetime.time.fromisoformat, times)
    moments = [f"{day}T{x}" for day in ("1900-02-29", "2000-02-29", "2023-12-31") for x in times]
    expected = parsed(datetime.datetime.fromisoformat, moments)
    assert allowed({"format": "date-time"}, moments) == expected


def test_a_hosts_name_has_at_most_253_characters():
    names = ["a.example", "a." * 126 + "a", "a." * 126 + "ab"]
    assert allowed({"type": "string", "format": "hostname"}, names) == names[:2]


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        (DATE | {"pattern": "^20", "allOf": [{"minLength": 1}]}, lambda x: x),
        ({"properties": {"format": DATE}}, lambda x: {"format": x}),
        ({"$defs": {"enum": DATE}, "items": {"$ref": "#/$defs/enum"}}, lambda x: [x]),
        ({"anyOf": [DATE, {"type": "null"}]}, lambda x: x),
        ({"oneOf": [DATE, {"type": "null"}]}, lambda x: x),
        ({"type": ["string", "null"], "format": "date"}, lambda x: x),
        ({"additionalProperties": DATE}, lambda x: {"a": x}),
        ({"prefixItems": [DATE]}, lambda x: [x]),
    ],
)
def test_wherever_a_date_stands(schema, around):
    values = [around("2024-02-29"), around("2023-02-29")]
    assert allowed(schema, values) == values[:1]


def test_a_model_that_wants_a_day_that_never_was():
    schema = {"properties": {"day": DATE}, "required": ["day"], "additionalProperties": False}
    model = Reciter("smollm2", wanted := '{"day": "2023-02-29"}')
    reply = model.chat("When?", response_format=schema_format(schema))
    model.script = f'<tool_call>\n{{"name": "book", "arguments": {wanted}'
    tools = [{"type": "function", "function": {"name": "book", "parameters": schema}}]
    for text in (reply, model.chat("When?", tools=tools).tool_calls[0].arguments):
        assert datetime.date.fromisoformat(json.loads(text)["day"]).month == 2
    with pytest.raises(ValueError, match="cannot be enforced"):
        model.chat("When?", response_format=schema_format(DATE | {"const": "2023-02-29"}))
