"""Lists and dictionaries that were written into a cell, as JSON, Python or NumPy prints them."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

# NumPy puts no commas between items, and wraps them in `array(..., dtype=...)` or `np.int64(...)`.
_TOKEN = re.compile(
    r"""[\s,]*(?:dtype=[^()]*|(
        '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | -?\d+(?:\.\d*)?(?:e[-+]?\d+)? | [\w.]+\(? | \S
    ))""",
    re.VERBOSE | re.DOTALL,
)
_WRAPPER = re.compile(r"(array|list|np\.\w+)\(")
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def as_value(cell: Any) -> Any:
    """The list or the dictionary that a cell spells. Any other cell stays as it is."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith(("[", "{", "array(["))):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    tokens = (match[1] for match in _TOKEN.finditer(text.rstrip(", ")) if match[1])
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        value = _value(next(tokens), tokens)
        if next(tokens, None) is None:
            return value
    return cell


def _value(token: str, rest: Iterator[str]) -> Any:
    if token == "{":
        items = _items("}", rest)
        if items[1::3] != [...] * (len(items) // 3):
            raise ValueError("A dictionary needs a colon after each key.")
        return dict(zip(items[::3], items[2::3], strict=True))
    if token in _CLOSING:
        return _items(_CLOSING[token], rest)
    if _WRAPPER.fullmatch(token):
        (value,) = _items(")", rest)
        return value
    if token[0] in "'\"" and token[1:]:
        return _string(token)
    if token.lower() in _WORDS:
        return _WORDS[token.lower()]
    if token.lstrip("-").isdecimal():
        return int(token)
    if token.lstrip("-")[:1].isdecimal():
        return float(token)
    raise ValueError(f"{token!r} is no value.")


def _items(closing: str, tokens: Iterator[str]) -> list[Any]:
    """A dictionary's colons come as Ellipsis."""
    items: list[Any] = []
    for token in tokens:
        if token == closing:
            return items
        items.append(... if (token, closing) == (":", "}") else _value(token, tokens))
    raise ValueError(f"{closing!r} is missing.")


def _string(token: str) -> Any:
    if "\\" in token:
        with contextlib.suppress(SyntaxError):  # Its backslash may be no escape.
            return ast.literal_eval(token)
    return token[1:-1]
