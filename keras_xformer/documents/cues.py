"""The cues of SubRip and WebVTT: their times, their lines, and which of them belong together."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import webvtt
from webvtt.errors import MalformedCaptionError, MalformedFileError

_LONGEST_PAUSE = 2.0  # Seconds between two cues of one sentence.
_INSTANT = 0.1  # Seconds. Cues that overlap by less still follow each other.

_TIMING = re.compile(r"\s*[\d:.,]+\s*-->")
_RAISED_BY_SETTING = re.compile(r"\sline:(?:[0-7]|[1-4]?\d(?:\.\d+)?%)(?![\d%.])")
_RAISED_BY_TAG = re.compile(r"\{[^{}]{0,500}?\\(?:an[4-9]|a(?:[5-9]|1[01])|pos\(|move\()")


class Cue(NamedTuple):
    """`lines` are the numbers of its lines of text. A sign is usually raised above the dialogue."""

    start: float
    end: float
    lines: list[int]
    is_raised: bool


def read_cues(lines: list[str], format: str) -> list[Cue]:
    """The parser reads each line of times alone, since it skips a cue without a number or text."""
    timings = [number for number, line in enumerate(lines) if _TIMING.match(line)]
    problem = f"The document is not valid {format.upper()}:"
    first = next((line.strip() for line in lines if line.strip()), None)
    if first and format == "vtt" and not first.startswith("WEBVTT"):
        raise ValueError(f"{problem} it does not begin with WEBVTT.")
    if first and format == "srt" and not timings:
        raise ValueError(f"{problem} it has no line like 00:00:01,000 --> 00:00:02,000.")
    cues, head = [], ["WEBVTT", ""] if format == "vtt" else ["1"]
    for timing, following in itertools.pairwise([*timings, len(lines)]):
        try:
            (cue,) = webvtt.from_buffer([*head, lines[timing].strip(), "text", ""], format).captions
        except (MalformedFileError, MalformedCaptionError, ValueError):
            raise ValueError(
                f"{problem} the times on line {timing + 1:,} are unreadable."
            ) from None
        own = _text_lines(lines, timing, following, format)
        is_raised = bool(_RAISED_BY_SETTING.search(lines[timing])) or any(
            _RAISED_BY_TAG.search(lines[number]) for number in own
        )
        cues.append(Cue(_seconds(cue.start_time), _seconds(cue.end_time), own, is_raised))
    return cues


def in_reading_order(cues: list[Cue]) -> Iterator[tuple[Cue, bool]]:
    """Each cue, and whether a sentence may run on into it from the one before.

    Cues that are on the screen together stay apart. The dialogue goes on under a raised sign.
    """
    cues = sorted(cues, key=lambda cue: cue.start)
    dialogue = []
    for cue, overlaps in zip(cues, _overlapping(cues), strict=True):
        if overlaps and cue.is_raised:
            yield cue, False
        else:
            dialogue.append(cue)
    previous = None
    for cue, overlaps in zip(dialogue, _overlapping(dialogue), strict=True):
        if previous is None or overlaps or previous.is_raised != cue.is_raised:
            yield cue, False
        else:
            yield cue, cue.start - previous.end <= _LONGEST_PAUSE
        previous = None if overlaps else cue


def repeated_lines(cues: list[Cue], lines: list[str]) -> dict[int, int]:
    """In captions that roll up, a cue begins with the last one's line. This maps it to that."""
    repeats: dict[int, int] = {}
    for previous, cue in itertools.pairwise(cues):
        if not (previous.lines and cue.lines and abs(cue.start - previous.end) < _INSTANT):
            continue
        most = len(cue.lines) - (cue.end - cue.start >= _INSTANT)
        for count in range(min(most, len(previous.lines), 3), 0, -1):
            pairs = dict(zip(cue.lines, previous.lines[-count:], strict=False))
            if all(lines[new].strip() == lines[old].strip() for new, old in pairs.items()):
                repeats |= pairs
                break
    return repeats


def _overlapping(cues: list[Cue]) -> Iterator[bool]:
    """For each of these cues, which are sorted by their starts, whether it overlaps another."""
    latest_end = 0.0
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        meets_next = following is not None and following.start < cue.end - _INSTANT
        yield meets_next or cue.start < latest_end - _INSTANT
        latest_end = max(latest_end, cue.end)


def _seconds(time: Any) -> float:
    return float(time.in_seconds() + time.milliseconds / 1000)


def _text_lines(lines: list[str], timing: int, following: int, format: str) -> list[int]:
    """In WebVTT an empty line ends a cue. In SubRip, only the next cue's number does."""
    numbers = range(timing + 1, following)
    if format == "vtt":
        numbers = range(timing + 1, next((n for n in numbers if not lines[n]), following))
    elif following < len(lines) and lines[following - 1].strip().isdigit():
        numbers = numbers[:-1]
    return [number for number in numbers if lines[number].strip()]
