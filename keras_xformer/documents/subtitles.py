"""SubRip and WebVTT. A sentence that runs over several cues is translated whole."""

import html
import re
from collections.abc import Callable
from typing import Any

import webvtt
from webvtt.errors import MalformedCaptionError, MalformedFileError

from keras_xformer.documents.units import (
    Document,
    Kind,
    Passage,
    Unit,
    characters,
    line_break,
    lines_with_ends,
    wall,
    with_entities,
)

_LONGEST_PAUSE = 2.0  # Seconds between two cues of one sentence.

_TIMING = re.compile(r"\s*[\d:.,]+\s*-->")
_TAG = re.compile(r"(</?[A-Za-z][^<>]{0,500}>|<[\d:.]{5,20}>|\{\\[^{}]{0,500}\})")
_SPEAKER = re.compile(r"[-–—]\s*|>>\s*|&gt;&gt;\s*")
_SOUND = re.compile(r"\[[^\]]*\]|\([^)]*\)")
_SRT_MARKUP = "<>{}\\"


def read_srt(source: str) -> Document:
    """It has no escapes. So the model neither reads nor writes the characters of its tags."""

    def escape(text: str, before: str, after: str) -> str:
        return _without_times(text).translate(dict.fromkeys(map(ord, _SRT_MARKUP), "·"))

    return Document([Passage(_units(source, "srt", characters), escape, reserved=_SRT_MARKUP)])


def read_vtt(source: str) -> Document:
    def escape(text: str, before: str, after: str) -> str:
        return html.escape(_without_times(text), quote=False)

    return Document([Passage(_units(source, "vtt", with_entities), escape)])


def _without_times(text: str) -> str:
    """Some players take any line with two times in it for the start of a cue."""
    return re.sub(r"(\d:\d\d?[.,])(?=\d)", r"\1 ", text)


def _units(source: str, format: str, text_units: Callable[[str], list[Unit]]) -> list[Unit]:
    lines = lines_with_ends(source)
    texts = [line for line, _ in lines]
    timings = [number for number, line in enumerate(texts) if _TIMING.match(line)]
    cues = _cues(texts, timings, format)
    spoken: dict[int, bool] = {}  # The lines of text, and whether a pause comes before each.
    for index, (timing, following) in enumerate(
        zip(timings, [*timings[1:], len(lines)], strict=False)
    ):
        numbers = _text_lines(texts, timing, following, format)
        pause = _seconds(cues[index].start_time) - _seconds(cues[index - 1].end_time)
        spoken |= {n: n == numbers[0] and abs(pause) > _LONGEST_PAUSE for n in numbers}

    units, pending, is_apart = [], "", True
    for number, (line, end) in enumerate(lines):
        if number not in spoken:
            pending += line + end
            continue
        # Tags around a whole line belong to the line, wherever the sentence is cut.
        opening, content, closing = _edges(line)
        speaker = _SPEAKER.match(content)
        margin = speaker[0] if speaker else ""
        is_sound = bool(_SOUND.fullmatch(content))
        if not (own := _line_units(content.removeprefix(margin), text_units)):
            pending += line + end
            continue
        is_new = is_apart or spoken[number] or speaker or is_sound or "<v" in opening
        units += [(wall if is_new else line_break)(pending + opening + margin), *own]
        pending, is_apart = closing + end, is_sound
    return [*units, wall(pending)]


def _cues(lines: list[str], timings: list[int], format: str) -> list[Any]:
    """The parser reads each line of times alone, since it skips a cue without a number or text."""
    problem = f"The document is not valid {format.upper()}:"
    first = next((line.strip() for line in lines if line.strip()), None)
    if first and format == "vtt" and not first.startswith("WEBVTT"):
        raise ValueError(f"{problem} it does not begin with WEBVTT.")
    if first and format == "srt" and not timings:
        raise ValueError(f"{problem} it has no line like 00:00:01,000 --> 00:00:02,000.")
    cues, head = [], ["WEBVTT", ""] if format == "vtt" else ["1"]
    for number in timings:
        try:
            (cue,) = webvtt.from_buffer([*head, lines[number].strip(), "text", ""], format).captions
        except (MalformedFileError, MalformedCaptionError, ValueError):
            raise ValueError(
                f"{problem} the times on line {number + 1:,} are unreadable."
            ) from None
        cues.append(cue)
    return cues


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


def _edges(line: str) -> tuple[str, str, str]:
    """The tags before a line's text, the text, and the tags after it, unless it has others."""
    parts = _TAG.split(line)
    filled = [index for index, part in enumerate(parts) if index % 2 == 0 and part.strip()]
    if len(filled) == 1:
        before, text, after = parts[: filled[0]], parts[filled[0]], parts[filled[0] + 1 :]
    else:  # A voice or a position is still for the whole line.
        count = next(
            (i for i, x in enumerate(parts) if x.strip() and x[:2] not in ("<v", "{\\")), 0
        )
        before, text, after = parts[:count], "".join(parts[count:]), []
    start = len(text) - len(text.lstrip())
    end = max(len(text.rstrip()), start)
    return "".join(before) + text[:start], text[start:end], text[end:] + "".join(after)


def _line_units(line: str, text_units: Callable[[str], list[Unit]]) -> list[Unit]:
    units = []
    for index, part in enumerate(_TAG.split(line)):
        if index % 2 == 0:
            units += text_units(part)
        else:
            units.append(Unit(Kind.CLOSE if part.startswith("</") else Kind.OPEN, part))
    return units
