"""Cutting a passage into sentences that a model can take."""

import itertools
import re
from collections.abc import Callable, Iterator

from keras_xformer._turns import take_turn
from keras_xformer.documents.phrases import SPANS, one_line, with_stand_ins
from keras_xformer.documents.plain import plain_units
from keras_xformer.documents.units import (
    LINE_END,
    Kind,
    Unit,
    characters,
    line_break,
    source_of,
    text_of,
)

# Models are trained on shorter sentences than this, and leave out parts of longer ones.
_MAX_CHARACTERS = 600
_WINDOW = 4000  # The splitter's time grows with the square of its text.

# The splitter keeps a quotation whole, however many sentences it has. So it is shown no quotes.
_QUOTES = '"“”„«»「」『』'
_WITHOUT_QUOTES = str.maketrans(dict.fromkeys(_QUOTES, " "))
_AROUND_SENTENCES = re.compile(r"\((?=[A-Z])|(?<=[.!?])\)")  # Likewise for brackets.
_CLOSING = re.compile(f"[{_QUOTES})]+(?=\\s|$)|[”」』]+|\\s»")
# A German ordinal, as in "am 5. Mai". Of all languages' rules, none knows "der 3. Platz".
_ORDINAL = re.compile(
    r"(?i)(?:(?<!\bI )\bam|\b(?:d(?:er|ie|as|e[mns])|im|zu[mr]|vom|beim)) \d\d?\.$"
)
# After a whole word, a sentence may begin in lower case. These are none, in any letter case.
ABBREVIATIONS = (
    "al|approx|ave|avg|bros|bspw|bzgl|bzw|ca|cf|co|corp|dept|env|esp|est|etc|evtl|excl|ft|ggf|govt|"
    "hrs?|inc|incl|inkl|jr|lbs?|ltd|max|min|mio|misc|mrd|num|oz|resp|sec|sog|sq|sr|tbsp|tsp|usw|viz"
)
AFTER_WORD = r"[A-Za-zÀ-ɏ]{2}(?:\.|[!?]+)"
_AFTER_WORD = re.compile(f"{AFTER_WORD}$")
_ABBREVIATION = re.compile(rf"(?i)\b(?:{ABBREVIATIONS})\.$")
_FOLLOWING = re.compile(r"\s*(.?)")
_LINE_BREAK = re.compile(rf"((?<!\s)[^\S\r\n]*(?:{LINE_END})[\s>]*)")


def sentence_ends(text: str, language: str) -> list[int]:
    """Where each sentence but the last ends."""
    import sentencex

    bare = _AROUND_SENTENCES.sub(" ", text.translate(_WITHOUT_QUOTES))
    has_capitals = text != text.lower()
    ends, start = [], 0
    while start < len(text):
        take_turn()
        window, position = bare[start : start + _WINDOW], 0
        found = []
        for sentence in filter(None, map(str.strip, sentencex.segment(language, window))):
            position = window.index(sentence, position) + len(sentence)
            found.append(start + position)
        ends += found[:-1]
        is_last = start + _WINDOW >= len(text)
        start = found[-2] if found[1:] and not is_last else start + _WINDOW

    def goes_on(end: int) -> bool:
        before = text[max(end - 12, 0) : end]
        if _ORDINAL.search(text, end - len(before), end):
            return True
        if not _FOLLOWING.match(bare, end)[1].islower():  # type: ignore[index]
            return False
        if _AFTER_WORD.search(before) and text[end].isspace():
            return bool(_ABBREVIATION.search(before))
        return has_capitals  # As in: "Is it?" he asked.

    return [
        closing.end() if (closing := _CLOSING.match(text, end)) else end
        for end in ends
        if not goes_on(end)
    ]


def split_sentences(text: str, language: str) -> list[str]:
    """A plain text's sentences, with what stands before, between and after them.

    That is white space, and what has no letters, such as the marks of a list. A text of one
    sentence and nothing else stays as it is.
    """
    runs, pieces = [(False, text.strip())], [""]
    if re.search(r"[\t\r\n]", text.strip()):
        groups = itertools.groupby(plain_units(text.strip()), lambda x: x.kind is Kind.WALL)
        runs = [(are_walls, source_of(units)) for are_walls, units in groups]
    for are_walls, run in runs:
        ends = [] if are_walls else _spaced_ends(run, language)
        for start, end in itertools.pairwise([0, *ends, len(run)]):
            part = run[start:end]
            if are_walls or not any(map(str.isalpha, part)):
                pieces[-1] += part
            else:
                before, sentence, after = part.partition(part.strip())
                pieces[-1] += before
                pieces += [sentence, after]
    is_one = len(pieces) == 1 or pieces[::2] == ["", ""]
    return ["", text, ""] if is_one else pieces


def _spaced_ends(text: str, language: str) -> list[int]:
    """In plain text nothing has set aside a URL or code, in which "?" and "!" end nothing."""
    ends = sentence_ends(text, language)
    return [end for end in ends if text[end].isspace() or not text[end - 1].isascii()]


def units_of_lines(sentence: str) -> list[Unit]:
    """Of a plain sentence that may run over several lines."""
    units = []
    for index, part in enumerate(_LINE_BREAK.split(sentence)):
        units += [line_break(part)] if index % 2 else characters(part)
    return units


def sentences(
    units: list[Unit], language: str, fits: Callable[[str], bool]
) -> Iterator[list[Unit]]:
    """All of the units, in runs: each is one sentence with its stand-ins, or else walls."""
    for are_walls, group in itertools.groupby(units, lambda unit: unit.kind is Kind.WALL):
        run = list(group)
        if are_walls:
            yield run
            continue
        read = [index for index, unit in enumerate(run) if unit.text or unit.kind in SPANS]
        text = "".join(run[index].text or "X" for index in read)  # A span reads as a name.
        cuts = [read[end - 1] + 1 for end in sentence_ends(text, language)]
        for start, end in itertools.pairwise([0, *cuts, len(run)]):
            yield from _within_limits(run[start:end], fits)


def _within_limits(units: list[Unit], fits: Callable[[str], bool]) -> Iterator[list[Unit]]:
    """A sentence that is too long is halved: at punctuation, or else at a space."""
    if len(units) <= _MAX_CHARACTERS:
        named = with_stand_ins(units)
        if len(units) < 2 or fits(one_line(text_of(named))):
            yield named
            return

    def merit(index: int) -> tuple[bool, bool, int]:
        before, is_space = units[index - 1].text, units[index].text == " "
        is_pause = before in ("，", "；", "、") or (is_space and before in (",", ";", ":"))
        return is_pause, is_space, -abs(2 * index - len(units))

    cut = max(range(max(len(units) // 4, 1), max(3 * len(units) // 4, 2)), key=merit)
    yield from _within_limits(units[:cut], fits)
    yield from _within_limits(units[cut:], fits)


def is_far_shorter(source: str, translation: str) -> bool:
    """Whether a text of several sentences came back with fewer, and at under half its length."""
    if 2 * len(translation) >= len(source):
        return False
    return len(_spaced_ends(translation, "en")) < len(_spaced_ends(source, "en"))
