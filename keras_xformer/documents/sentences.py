"""Cutting a passage into sentences that a model can take."""

import itertools
import re
from collections.abc import Callable, Iterator

from keras_xformer.documents.phrases import SPANS, one_line, with_stand_ins
from keras_xformer.documents.units import Kind, Unit, text_of

# Models are trained on shorter sentences than this, and leave out parts of longer ones.
_MAX_CHARACTERS = 600
_WINDOW = 4000  # The splitter's time grows with the square of its text.

# The splitter keeps a quotation whole, however many sentences it has. So it is shown no quotes.
_QUOTES = '"“”„«»「」『』'
_WITHOUT_QUOTES = str.maketrans(dict.fromkeys(_QUOTES, " "))
_CLOSING = re.compile(f"[{_QUOTES})]+(?=\\s|$)|[”」』]+|\\s»")


def sentence_ends(text: str, language: str) -> list[int]:
    """Where each sentence but the last ends."""
    import sentencex

    bare, has_capitals = text.translate(_WITHOUT_QUOTES), text != text.lower()
    ends, start = [], 0
    while start < len(text):
        window, position = bare[start : start + _WINDOW], 0
        found = []
        for sentence in filter(None, map(str.strip, sentencex.segment(language, window))):
            position = window.index(sentence, position) + len(sentence)
            found.append(start + position)
        ends += found[:-1]
        is_last = start + _WINDOW >= len(text)
        start = found[-2] if found[1:] and not is_last else start + _WINDOW
    # As in: "Is it?" he asked.
    following = re.compile(r"\s*(.?)")
    return [
        closing.end() if (closing := _CLOSING.match(text, end)) else end
        for end in ends
        if not (has_capitals and following.match(bare, end)[1].islower())  # type: ignore[index]
    ]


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
    return len(sentence_ends(translation, "en")) < len(sentence_ends(source, "en"))
