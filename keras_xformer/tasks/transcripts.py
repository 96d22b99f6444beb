"""What a transcriber gives for a recording, and that as subtitles."""

import html
import json
import re
import zlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

# Those of a transcript, each with the suffix of its files.
FORMATS = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}

LINE_WIDTH = 42  # Of a subtitle, which has up to two lines.

# Chinese and Japanese are written without spaces, in characters of double width.
_WIDE = "\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"
_UNSPACED = re.compile(f"[{_WIDE}\u0e00-\u109f\u1780-\u17ff]")  # Also from Thai to Khmer.
_IS_WIDE = re.compile(f"[{_WIDE}]")
_WORD = re.compile(rf"\s*(?:[{_WIDE}][、。，！？：；」』）]*|[^\s{_WIDE}]+)")


class Segment(NamedTuple):
    """About one subtitle. Its times are in seconds from the recording's beginning."""

    start: float
    end: float
    text: str


class Transcript(NamedTuple):
    """What was said in a recording.

    Attributes:
        text: All of it, on one line.
        language: The code of the one that is spoken most, such as `"en"`. None if there is no
            speech, or the model has no codes.
        segments: The same words in parts, with their times.
        duration: The recording's, in seconds.
        score: The mean of its windows' scores in the search. Near 0 is sure.
        finish_reason: `"length"` if words may be missing, because a window's text found no end.
    """

    text: str
    language: str | None
    segments: list[Segment]
    duration: float
    score: float = 0.0
    finish_reason: Literal["stop", "length"] = "stop"

    def as_dict(self) -> dict[str, Any]:
        """Its fields, as JSON can hold them."""
        return self._asdict() | {"segments": [segment._asdict() for segment in self.segments]}

    def formatted(self, format: str) -> str:
        """The content of a file of `"text"`, `"srt"`, `"vtt"` or `"json"`."""
        if format == "text":
            return f"{self.text}\n" if self.text else ""
        if format == "json":
            return json.dumps(self.as_dict(), ensure_ascii=False, indent=2) + "\n"
        if format == "srt":
            cues = (_cue(x, ",", _as_srt(x.text)) for x in self.segments)
            return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
        if format == "vtt":
            cues = (_cue(x, ".", html.escape(_in_lines(x.text), False)) for x in self.segments)
            return "WEBVTT\n\n" + "".join(cues)
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, but is {format!r:.40}.")


def words_of(text: str) -> list[str]:
    """Each with the space before it. In Chinese and Japanese, each character is one."""
    return _WORD.findall(text)


def width_of(text: str) -> int:
    """In columns."""
    return len(text) + len(_IS_WIDE.findall(text))


def compression_ratio(text: str) -> float:
    """It is high for a text that repeats itself."""
    return len(data := text.encode()) / len(zlib.compress(data))


def as_one_text(texts: Iterable[str]) -> str:
    """On one line, with a space between them unless their script has none."""
    parts: list[str] = []
    for text in filter(None, (" ".join(x.split()) for x in texts)):
        is_apart = parts and not (_UNSPACED.match(parts[-1][-1]) and _UNSPACED.match(text))
        parts.append(f" {text}" if is_apart else text)
    return "".join(parts)


def _cue(segment: Segment, decimal_mark: str, text: str) -> str:
    return (
        f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}\n{text}\n\n"
    )


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{thousandths:03}"


def _as_srt(text: str) -> str:
    """It has no escapes, so what a player would take for a tag or a time gets other signs."""
    return _in_lines(text).translate(str.maketrans("<>{}", "‹›()"))


def _in_lines(text: str) -> str:
    """One, or two of about equal width."""
    words = words_of(as_one_text([text]))
    if width_of(text) <= LINE_WIDTH or len(words) < 2:
        return "".join(words)
    pairs = (("".join(words[:i]), "".join(words[i:]).lstrip()) for i in range(1, len(words)))
    return "\n".join(min(pairs, key=lambda lines: max(map(width_of, lines))))
