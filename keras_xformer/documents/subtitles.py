"""SubRip and WebVTT. A sentence that runs over several cues is translated whole."""

import html
import re
from collections.abc import Callable

from keras_xformer.documents.cues import in_reading_order, read_cues, repeated_lines
from keras_xformer.documents.units import (
    Document,
    Escape,
    Kind,
    Passage,
    Unit,
    characters,
    line_break,
    lines_with_ends,
    wall,
    with_entities,
)

_TAG = re.compile(r"(</?[A-Za-z][^<>]{0,500}>|<[\d:.,]{5,20}>|\{\\[^{}]{0,500}\})")
_END_TAG = re.compile(r"</|\{(?:\\(?:[bisu]0|r|1?c|fn|fs))+\}")
_WORD_TIME = re.compile(r"<\d|\{\\[kK][fo]?\d+\}")
_FORCED_BREAK = re.compile(r"((?<!\b[A-Z]:)\\[Nn]|\\h|(?i:<br ?/?>))")
_DRAWING = re.compile(r"\{[^{}]{0,500}?\\p[1-9]")
_SPEAKER = re.compile(r"[-–—]\s*|>>\s*|&gt;&gt;\s*")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s*([^>]*)>")
_SOUND = re.compile(r"\[[^\]]*\]|\([^)]*\)")
_SRT_MARKUP = "<>{}\\"


def read_srt(source: str) -> Document:
    """It has no escapes. So the model neither reads nor writes the characters of its tags."""

    def escape(text: str, before: str, after: str) -> str:
        return _without_times(text).translate(dict.fromkeys(map(ord, _SRT_MARKUP), "·"))

    return _read(source, "srt", characters, escape, _SRT_MARKUP)


def read_vtt(source: str) -> Document:
    def escape(text: str, before: str, after: str) -> str:
        return html.escape(_without_times(text), quote=False)

    return _read(source, "vtt", with_entities, escape, "")


def _without_times(text: str) -> str:
    """Some players take any line with two times in it for the start of a cue."""
    return re.sub(r"(\d:\d\d?[.,])(?=\d)", r"\1 ", text)


def _read(
    source: str, format: str, text_units: Callable[[str], list[Unit]], escape: Escape, reserved: str
) -> Document:
    """The passage holds the lines of text in the order of reading, each after a line feed."""
    lines, ends = map(list, zip(*lines_with_ends(source), strict=True))
    cues = read_cues(lines, format)
    for cue in cues:
        for number in cue.lines:
            lines[number] = _without_word_times(lines[number])
    repeats = repeated_lines(cues, lines)
    units, order, pending, is_apart = [], [], "", True
    last_voice = None
    for cue, goes_on in in_reading_order(cues):
        is_apart = is_apart or not goes_on
        for number in cue.lines:
            if number in repeats or _DRAWING.search(lines[number]):
                continue
            order.append(number)
            parts = _FORCED_BREAK.split(lines[number])
            for separator, line in zip(["\n", *parts[1::2]], parts[::2], strict=True):
                # Tags around a whole line belong to the line, wherever the sentence is cut.
                opening, content, closing = _edges(line)
                speaker = _SPEAKER.match(content)
                margin = speaker[0] if speaker else ""
                if not (own := _line_units(content.removeprefix(margin), text_units)):
                    pending += separator + line
                    continue
                is_sound = bool(_SOUND.fullmatch(content))
                voice = found[1] if (found := _VOICE.search(opening)) else last_voice
                is_new = is_apart or speaker or is_sound or voice != last_voice
                between = pending + separator + opening + margin
                units += [wall(between) if is_new else line_break(between), *own]
                pending, is_apart, last_voice = closing, is_sound, voice

    def assemble(sources: list[str]) -> str:
        written = dict(enumerate(lines)) | dict(zip(order, sources[0].split("\n")[1:], strict=True))
        for number, original in repeats.items():
            if written[original] != lines[original]:
                written[number] = written[original]
        return "".join(map("".join, zip(written.values(), ends, strict=True)))

    return Document([Passage([*units, wall(pending)], escape, reserved=reserved)], assemble)


def _without_word_times(line: str) -> str:
    """They are the times of other words than a translation's. Their `<c>` tags go with them."""
    parts = _TAG.split(line)
    if not any(map(_WORD_TIME.match, parts[1::2])):
        return line
    are_dropped = []  # For each `<c>` that is open.
    for index in range(1, len(parts), 2):
        if _WORD_TIME.match(tag := parts[index]):
            parts[index] = ""
        elif tag == "<c>" or tag.startswith("<c."):
            follows_time = index > 1 and not (parts[index - 2] or parts[index - 1].strip())
            are_dropped.append(tag == "<c>" or follows_time)
            parts[index] = "" if are_dropped[-1] else tag
        elif tag == "</c>" and are_dropped and are_dropped.pop():
            parts[index] = ""
    return "".join(parts) if "".join(parts).strip() else line  # An empty line would end the cue.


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
            units.append(Unit(Kind.CLOSE if _END_TAG.match(part) else Kind.OPEN, part))
    return units
