"""Holding a reply to a JSON Schema or to a tool call, token by token, with llguidance.

A grammar is text in llguidance's dialect of Lark.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from keras_xformer._turns import take_turn
from keras_xformer.generation.thinking import CLOSING, OPENING, SPACES
from keras_xformer.generation.token_bytes import token_bytes
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Array, np

MAX_SCHEMA_CHARACTERS = 200_000
_MAX_EXACT_INTEGER = 2**53

# With free white space, a small model can write nothing else until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_SPACES = 4  # Likewise, on either side of the thinking.

_MARGINS = {"exclusiveMinimum": 1e-13, "exclusiveMaximum": -1e-13}  # As a share of the bound.
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LITERALS = ("const", "enum")

# What llguidance's formats let through: the year 0, 29 February of any year, a 61st second in any
# minute, and a host's name of any length.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "^(([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)-(0[13-9]|1|02-[01]|02-2[0-8])"
    f"|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_FORMAT_LIMITS = {
    "date": {"pattern": _DATE},
    "date-time": {"pattern": f"{_DATE}[^:]*:[0-9]{{2}}:[0-5]"},
    "time": {"pattern": "^[0-9]{2}:[0-9]{2}:[0-5]"},
    "hostname": {"maxLength": 253},
}


def json_rule(schema: Any, is_strict: bool = True) -> str:
    """Matches JSON that satisfies the schema.

    Unless it is strict, unsupported keywords are let pass, or else only its type is kept.
    """
    import llguidance

    take_turn()  # A request may have 128 schemas, and as many replies.
    if not isinstance(schema, Mapping):
        raise ValueError(f"A JSON Schema must be an object, but is {schema!r:.60}.")
    if len(json.dumps(schema, default=dict)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"A JSON Schema may have {MAX_SCHEMA_CHARACTERS:,} characters.")
    options = _LAYOUT | {"lenient": not is_strict}
    text = json.dumps({**_tightened(schema), "x-guidance": options}, allow_nan=False)
    integers: list[str] = []
    json.loads(text, parse_int=integers.append)
    if any(abs(int(digits)) > _MAX_EXACT_INTEGER for digits in integers):
        problem = "It has an integer beyond 2**53, which would be rounded."
    else:
        problem = llguidance.LLMatcher.validate_grammar(f"start: %json {text}")
    if not problem:
        return f"%json {text}"
    if is_strict:
        raise ValueError(f"The schema cannot be enforced. {_reason(problem)}")
    return json_rule({"type": schema["type"]} if "type" in schema else {})


def _tightened(schema: Any) -> Any:
    """With `_FORMAT_LIMITS`, and each exclusive bound moved inward by more than a float's rounding.

    A grammar compares decimals, so it takes 0.50000000000000002 to be over 0.5. A JSON parser reads
    that as 0.5. And llguidance lets a whole bound itself pass, as 0 for a number over 0 up to 0.5.
    """
    if isinstance(schema, list | tuple):
        return [*map(_tightened, schema)]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _MARGINS and type(value) in (int, float):
            if schema.get("type") != "integer" and abs(value) <= _MAX_EXACT_INTEGER:
                result[key] = float(f"{value + (abs(value) or 1) * _MARGINS[key]:.15g}")
        elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            result[key] = {name: _tightened(inner) for name, inner in value.items()}
        elif key not in _LITERALS:
            result[key] = _tightened(value)
    name, others = schema.get("format"), result.get("allOf", [])
    if isinstance(name, str) and name in _FORMAT_LIMITS and isinstance(others, list):
        result["allOf"] = [*others, _FORMAT_LIMITS[name]]
    return result


def _reason(error: str) -> str:
    """llguidance's message, in one line and without its excerpt of the grammar."""
    reason = re.split(r"\n +\d+ \| |\n<state>", error)[0].rpartition("JSON schema: ")[2]
    return " ".join(reason.split())[:300]


def literal(text: str) -> str:
    """Matches exactly this."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def format_rule(response_format: Any) -> str | None:
    """The rule for OpenAI's `response_format`, or None for any text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if not rest:
            return json_rule({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": schema, **rest}}:
            return json_rule(schema, is_strict=rest.get("strict") is not False)
    raise ValueError(
        '`response_format` must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.'
    )


def reply_grammar(rules: str, may_think: bool) -> str:
    """Of a whole reply, whose thinking is free.

    `rules` define `answer`. They may use `TEXT`, which is any text, and `PROSE`, which is any text
    with which an answer can begin.
    """
    if not may_think:
        return f"start: answer\n{rules}\nPROSE: TEXT\nTEXT: /(.|\\n)*/"
    # The lexer is greedy, so `PROSE` must not take the spaces before a tag or a call for its own.
    lines = [
        "start: GAP? (begin_thinking thinking GAP?)? answer",
        f"begin_thinking[lazy]: {literal(OPENING)}",
        f"thinking[lazy]: TEXT {literal(CLOSING)}",
        rules,
        "PROSE: TEXT & ~(SPACE TEXT)",
        "TEXT: /(.|\\n)*/",
        f"GAP: SPACE{{1,{_MOST_SPACES}}}",
        f"SPACE: {' | '.join(map(literal, SPACES))}",
    ]
    return "\n".join(lines)


class Matcher:
    """Follows one reply through a grammar.

    Args:
        tokenizer: The model's.
        grammar: With a rule named `start`.
        begun: The text that the reply has so far.
        tags: The special tokens that count as the text that they spell.
    """

    def __init__(
        self, tokenizer: Tokenizer, grammar: str, begun: str = "", tags: tuple[int, ...] = ()
    ) -> None:
        self._vocabulary, self._grammar = _vocabulary(tokenizer, tags), grammar
        # Without forcing, the model may split fixed text into tokens as it likes.
        self._matcher = self._new_matcher(f'%llguidance {{"no_forcing": true}}\n{grammar}')
        self._tokens = self._vocabulary.greedy_tokenize(begun) if begun else []
        self._forcing: Any = None  # A second matcher, which only tells what is fixed.
        self._told = 0  # How many of the tokens it has gone past.
        self._check("The schema cannot be enforced")
        self._matcher.consume_tokens(self._tokens)
        self._check("The begun reply does not fit its format")
        self.allowed()

    def allowed(self) -> Array:
        """For each token, whether it may come next. An end token may once the reply is whole."""
        mask = self._matcher.compute_logit_bias()
        self._check("The reply cannot go on in its format, with this model's vocabulary")
        return np.frombuffer(mask, np.uint8) > 0

    def add(self, token: int) -> None:
        """Go past a token that is `allowed`."""
        self._matcher.consume_token(token)
        self._check("The reply has left its format")
        self._tokens.append(token)

    def forced(self) -> list[int]:
        """Tokens for the text that must come next, if any. The model may split it otherwise."""
        self._forcing = self._forcing or self._new_matcher(self._grammar)
        self._forcing.consume_tokens(self._tokens[self._told :])
        self._told = len(self._tokens)
        text = self._forcing.compute_ff_bytes().decode(errors="ignore")
        tokens: list[int] = self._vocabulary.greedy_tokenize(text)
        return tokens

    def _new_matcher(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)

    def _check(self, problem: str) -> None:
        """After an error, llguidance only allows the end token."""
        if self._matcher.is_error():
            raise ValueError(f"{problem}. {_reason(self._matcher.get_error())}")


class _Vocabulary:
    """What `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tags: tuple[int, ...]) -> None:
        spellings = list(token_bytes(tokenizer))
        for tag in tags:
            spellings[tag] = tokenizer.piece(tag).encode()
        self.eos_token_id = tokenizer.end_ids[0]
        self.special_token_ids = [index for index, text in enumerate(spellings) if not text]
        self.tokens = [text or b"<%d>" % index for index, text in enumerate(spellings)]

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would need the tokens of a text."""
        return []


@functools.lru_cache(maxsize=8)
def _vocabulary(tokenizer: Tokenizer, tags: tuple[int, ...]) -> Any:
    import llguidance

    if not tokenizer.end_ids:
        raise ValueError("A reply in a format needs a model that has an end token.")
    wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, tags))
    return llguidance.LLTokenizer(wrapper, eos_token=list(tokenizer.end_ids))
