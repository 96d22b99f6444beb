"""From a window's text to segments of subtitle length, timed by its pauses. Places are frames."""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keras_xformer.inputs.audio_windows import SHORTEST_PAUSE, Window
from keras_xformer.inputs.voice import FRAME_SECONDS, frames_in
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.transcripts import LINE_WIDTH, Segment, as_one_text, width_of, words_of

MOST_SECONDS = 7.0  # Of a segment.
_MOST_WIDTH = 2 * LINE_WIDTH - 4  # Two lines are seldom equal.
_REACH_SECONDS = 1.0  # By how much a model's time may be off.
_LONGEST_PAUSE_SECONDS = 1.5  # Within a segment.
_CLEAR_PAUSE_SECONDS = 0.5

_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bMrs)[.!?…。！？؟।]\W*$")
_CLAUSE_END = re.compile(r"[,;:、，；：،–—]\W*$")


class Span(NamedTuple):
    """A part of a window's text, and where the model says that it is spoken."""

    text: str
    start: int
    stop: int


def segments_of(window: Window, spans: list[Span]) -> list[Segment]:
    """They hold all of the words, and do not overlap."""
    segments: list[Segment] = []
    for span, own in zip(spans, _places(window, spans), strict=True):
        first, *others = _split(words_of(span.text), window[own])
        if segments and _goes_on(segments[-1], first):
            last = segments.pop()
            first = Segment(last.start, first.end, as_one_text([last.text, first.text]))
        segments += [first, *others]
    return segments


def is_one_segment(window: Window, text: str) -> bool:
    """Whether the text of this whole window needs no times but those of its speech."""
    return _fits(words_of(text), _trimmed(window))


def timed_like(text: str, timed: list[Span], length: int) -> list[Span]:
    """A window's text, with the times of another reading of that window."""
    words, others = words_of(text), [words_of(span.text) for span in timed]
    theirs = _bare(itertools.chain.from_iterable(others))
    matcher = difflib.SequenceMatcher(None, theirs, _bare(words), autojunk=False)
    places = {a + i: b + i for a, b, size in matcher.get_matching_blocks() for i in range(size)}
    breaks = {0: 0}  # From a word to the frame at which it begins.
    for first, span in zip(itertools.accumulate(map(len, others)), timed[1:], strict=False):
        if first in places or first - 1 in places:
            place = places[first] if first in places else places[first - 1] + 1
            breaks.setdefault(place, span.start)
    breaks[len(words)] = length
    pairs = itertools.pairwise(breaks.items())
    return [Span("".join(words[a:b]), start, stop) for (a, start), (b, stop) in pairs]


def without_overlap(earlier: str, spans: list[Span]) -> list[Span]:
    """Without their first words, if the text before them ends in those."""
    if not spans:
        return spans
    words, before = words_of(spans[0].text), _bare(words_of(earlier))
    bare = _bare(words)
    count = max((n for n in range(1, len(words) + 1) if bare[:n] == before[-n:]), default=0)
    first = spans[0]._replace(text="".join(words[count:]))
    return [first, *spans[1:]] if first.text else spans[1:]


def _bare(words: Iterable[str]) -> list[str]:
    return [re.sub(r"\W", "", word).lower() for word in words]


def _places(window: Window, spans: list[Span]) -> Iterator[slice]:
    """The frames of each. A model's time is taken for a nearby pause, above all at a full stop."""
    middles, done, reach = [_middle(window, span) for span in spans], 0, _REACH_SECONDS
    for span, middle, following in zip(spans, middles, [*middles[1:], len(window)], strict=False):
        start = _at_pause(window, span.start, reach, done, middle)
        start = min(max(start, done), len(window) - 1)
        first_spoken = start + int(window.speaking[start:].argmax())
        reach = _REACH_SECONDS * max(_finality(span.text), 0.3)
        stop = _at_pause(window, span.stop, reach, max(middle, first_spoken + 1), following)
        done = max(stop, start + 1)
        yield slice(start, done)


def _goes_on(first: Segment, second: Segment) -> bool:
    """Whether the model has parted them in the middle of a phrase, and they fit into one."""
    return (
        not _finality(first.text)
        and second.start - first.end < SHORTEST_PAUSE * FRAME_SECONDS
        and second.end - first.start <= MOST_SECONDS
        and width_of(first.text + second.text) < _MOST_WIDTH
    )


def _finality(text: str) -> float:
    """How likely a pause is after it: 1 for the end of a sentence, and less for a comma."""
    return 1.0 if _SENTENCE_END.search(text) else 0.6 if _CLAUSE_END.search(text) else 0.0


def _middle(window: Window, span: Span) -> int:
    """That of its speech, if it has any."""
    spoken = np.flatnonzero(window.speaking[span.start : span.stop])
    return span.start + int(
        np.median(spoken) if len(spoken) else max(span.stop - span.start, 0) / 2
    )


def _at_pause(window: Window, frame: int, reach: float, first: int, last: int) -> int:
    """The middle of a pause that touches the range from `first` to `last`, or else `frame`.

    A clear pause may be `reach` seconds away.
    """
    clear = frames_in(_CLEAR_PAUSE_SECONDS)
    best, best_worth = frame, 0.0
    for start, stop in [*window.pauses(), (-clear, 0), (len(window), len(window) + clear)]:
        distance = max(start - frame, frame - stop, 0) * FRAME_SECONDS
        worth = reach * _clearness(window, start, stop) - distance
        is_candidate = stop - start >= SHORTEST_PAUSE and stop >= first and start <= last
        if is_candidate and worth > best_worth:
            best, best_worth = (start + stop) // 2, worth
    return min(max(best, 0), len(window))


def _clearness(window: Window, start: int, stop: int) -> float:
    """Up to 1, by a pause's length, and more if it cannot lie within a segment."""
    is_inner = start > 0 and stop < len(window)
    if is_inner and window.times[stop] - window.times[start] > _LONGEST_PAUSE_SECONDS:
        return 1.5
    return min((stop - start) * FRAME_SECONDS / _CLEAR_PAUSE_SECONDS, 1.0)


def _trimmed(window: Window) -> Window:
    spoken = np.flatnonzero(window.speaking)
    return window[spoken[0] : spoken[-1] + 1] if len(spoken) else window


def _fits(words: list[str], window: Window) -> bool:
    if len(words) < 2 or len(window) < 2:
        return True
    longest_pause = np.diff(window.times[window.speaking]).max(initial=0)
    return bool(
        width_of("".join(words).strip()) <= _MOST_WIDTH
        and window.times[-1] - window.times[0] < MOST_SECONDS - FRAME_SECONDS
        and longest_pause <= _LONGEST_PAUSE_SECONDS
    )


def _split(words: list[str], window: Window) -> Iterator[Segment]:
    window = _trimmed(window)
    if _fits(words, window):
        start = float(window.times[0])
        end = min(float(window.times[-1]) + FRAME_SECONDS, start + MOST_SECONDS)
        yield Segment(round(start, 3), round(end, 3), " ".join("".join(words).split()))
    elif scrap := _stray_sound(window):
        yield from _split(words, window[scrap])
    else:
        count, frame = _best_break(words, window)
        yield from _split(words[:count], window[:frame])
        yield from _split(words[count:], window[frame:])


def _stray_sound(window: Window) -> slice | None:
    """The rest, if it begins or ends with a sound that is too short for a word and far off."""
    spoken = np.flatnonzero(window.speaking)
    gaps = np.flatnonzero(np.diff(window.times[spoken]) > _LONGEST_PAUSE_SECONDS) + 1
    if len(gaps) and gaps[0] < SHORTEST_PAUSE:
        return slice(spoken[gaps[0]], None)
    if len(gaps) and len(spoken) - gaps[-1] < SHORTEST_PAUSE:
        return slice(spoken[gaps[-1] - 1] + 1)
    return None


def _best_break(words: list[str], window: Window) -> tuple[int, int]:
    """The words before it, and its frame.

    Words are taken to share the time of speech by their widths. A break is good if it is at a
    pause where that puts the end of a word, above all of a sentence, and near the middle.
    """
    spoken = np.cumsum(window.speaking if window.speaking.any() else np.ones(len(window)))
    widths = np.cumsum([width_of(word) for word in words])
    shares = (widths[:-1] / widths[-1]).tolist()
    marks = [*map(_finality, words)]
    choices = []
    for index, share in enumerate(shares):
        frame = min(max(bisect.bisect(spoken, share * spoken[-1]), 1), len(window) - 1)
        choices.append((marks[index] / 2 - _imbalance(share), index + 1, frame))
    for start, stop in window.pauses():
        if stop - start < SHORTEST_PAUSE or start == 0:
            continue
        clearness = _clearness(window, start, stop)
        for index, share in enumerate(shares):
            off_seconds = abs(share * spoken[-1] - spoken[start]) * FRAME_SECONDS
            worth = clearness + marks[index] - off_seconds - _imbalance(share)
            choices.append((worth, index + 1, (start + stop) // 2))
    _, count, frame = max(choices)
    return count, frame


def _imbalance(share: float) -> float:
    """From 0 in the middle to 1 at an end."""
    return (2 * share - 1) ** 2
