"""Refusing a setting of the wrong kind, such as a number in quotes."""

import json
import math
from collections.abc import Iterator
from typing import Any, Literal

Kind = Literal["count", "index", "number", "flag", "text", "list", "settings"]

_NOUNS = {
    "count": "a whole number above 0",
    "index": "a whole number",
    "number": "a number",
    "flag": "true or false",
    "text": "a text",
    "list": "a list",
    "settings": "an object",
}
_TYPES = {"flag": bool, "text": str, "list": list, "settings": dict}


def check_kind(file: str, key: str, value: Any, kind: Kind) -> None:
    """The value of a setting in one of a checkpoint's JSON files."""
    if not _is_of(value, kind):
        quotes = ", without quotes" if isinstance(value, str) and kind != "list" else ""
        raise ValueError(
            f"Its {file} sets {key} to {json.dumps(value):.60}, but that must be "
            f"{_NOUNS[kind]}{quotes}."
        )


def check_each(file: str, key: str, value: Any, kind: Kind) -> None:
    """The same for a setting that holds none, one or many, however nested."""
    for item in _items(value):
        check_kind(file, key, item, kind)


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item)
    elif value is not None:
        yield value


def _is_of(value: Any, kind: Kind) -> bool:
    if kind == "flag" and value in (0, 1):
        return True
    if kind in _TYPES:
        return isinstance(value, _TYPES[kind])
    if kind == "number":
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is int and (kind == "index" or value > 0)
