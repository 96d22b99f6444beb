"""What every format is read into: a row of units, whose sources add up to the document."""

import enum
import functools
import html
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_xformer._turns import take_turn


class Kind(enum.Enum):
    TEXT = enum.auto()  # One character to translate.
    KEPT = enum.auto()  # Code, a URL or a placeholder. It is a word of its sentence.
    SYMBOL = enum.auto()  # Kept too, but no word, like an emoji.
    OPEN = enum.auto()  # An inline tag, which goes with the words after it.
    CLOSE = enum.auto()  # One that goes with the words before it.
    BREAK = enum.auto()  # The end of a line or a cue, which reads as a space.
    WALL = enum.auto()  # Anything that no sentence runs across.


class Unit(NamedTuple):
    """`source` is what the document holds, and `text` is what the model reads for it."""

    kind: Kind
    source: str
    text: str = ""


# Where some units start and end, and what makes one unit of their source.
Span = tuple[int, int, Callable[[str], Unit]]

# Makes a model's text safe to write. It is also given the source that comes before and after.
Escape = Callable[[str, str, str], str]


class Passage(NamedTuple):
    """Units that are written in one way.

    `accepts` may refuse their translated source. The characters in `reserved` are never translated,
    and neither is what the pattern `kept` matches.
    """

    units: list[Unit]
    escape: Escape = lambda text, before, after: text
    accepts: Callable[[str], bool] = lambda source: True
    reserved: str = ""
    kept: str = ""


class Document(NamedTuple):
    """Its passages, and what makes a document of their translated sources."""

    passages: list[Passage]
    assemble: Callable[[list[str]], str] = "".join


LINE_END = r"\r\n|\r|\n"
_ENTITY_OR_CHARACTER = re.compile(
    r"&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|\w{1,32});|&(?:amp|copy|gt|lt|nbsp|quot|reg)\b|.",
    re.DOTALL,
)


def characters(text: str) -> list[Unit]:
    """Of a source that stands for itself."""
    take_turn()  # Every reader comes by here often, and a large document takes seconds.
    return [*map(_character, text)]


@functools.lru_cache(2**16)  # A document then holds each different character once.
def _character(character: str) -> Unit:
    return Unit(Kind.TEXT, character, " " if character.isspace() else character)


def escaped(source: str, text: str) -> Unit:
    """For an entity or an escape, which stands for this text."""
    if len(text) != 1:
        return Unit(Kind.SYMBOL, source)
    return _character(text)._replace(source=source)


def with_entities(source: str) -> list[Unit]:
    """Of text that may hold HTML's character references."""
    if "&" not in source:
        return characters(source)
    parts = _ENTITY_OR_CHARACTER.findall(source)
    return [escaped(x, html.unescape(x)) if x[1:] else _character(x) for x in parts]


def line_break(source: str) -> Unit:
    return Unit(Kind.BREAK, source, " ")


def wall(source: str) -> Unit:
    return Unit(Kind.WALL, source)


def kept(source: str) -> Unit:
    return Unit(Kind.KEPT, source)


def symbol(source: str) -> Unit:
    return Unit(Kind.SYMBOL, source)


def footnote_mark(source: str) -> Unit:
    """A symbol that clings to the word before it. The model reads a space between the two."""
    return Unit(Kind.SYMBOL, source, " ")


def joined(units: list[Unit], spans: Iterable[Span]) -> list[Unit]:
    """With one unit for each span. The spans are in order, and do not overlap."""
    result, done = [], 0
    for start, end, make in spans:
        result += [*units[done:start], make(source_of(units[start:end]))]
        done = end
    return result + units[done:]


def searchable(units: list[Unit]) -> str:
    """One character for each unit. A match may run over a line break, but over no other markup."""
    return "".join(
        x.text if x.kind is Kind.TEXT else "\n" if x.kind is Kind.BREAK else "\0" for x in units
    )


def source_of(units: Iterable[Unit]) -> str:
    return "".join(unit.source for unit in units)


def text_of(units: Iterable[Unit]) -> str:
    return "".join(unit.text for unit in units)


def lines_with_ends(text: str) -> list[tuple[str, str]]:
    """Each line, and its line end. The last has none."""
    parts = re.split(f"({LINE_END})", text)
    return list(zip(parts[::2], [*parts[1::2], ""], strict=True))
