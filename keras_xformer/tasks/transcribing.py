"""One call of `transcribe`: windows go to the model in batches, and bad readings are mended.

No window is told what the one before it said, so a bad one cannot spoil the next.
"""

import dataclasses
import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from keras_xformer._progress import counted
from keras_xformer._turns import take_turn
from keras_xformer.inputs.audio import Recording
from keras_xformer.inputs.audio_windows import SHORTEST_PAUSE, Cutter, Window
from keras_xformer.inputs.voice import runs_of
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.segmenting import (
    Span,
    is_one_segment,
    segments_of,
    timed_like,
    without_overlap,
)
from keras_xformer.tasks.transcripts import (
    Segment,
    Transcript,
    as_one_text,
    compression_ratio,
    width_of,
)

_MOST_MENDINGS = 3  # Of one window, each of a part of the last.
_SHORTEST_HALVED_SECONDS = 4.0  # Of speech.
_LOOPING_RATIO = 2.4  # Text that compresses so well repeats itself, as Whisper's makers found.
_FASTEST_WIDTH_PER_SECOND = 40  # Twice that of quick speech.
_MOST_SKIPPED_SECONDS, _LEAST_REST_SECONDS = 1.5, 0.25
_TIME_SLACK = 8  # Frames by which a model's times may be off.
_SHORTEST_CHANGE_SECONDS = 2.0  # Less speech is too little to tell a language by.
_CHANGE_MARGIN = 0.1  # Of two scores. Whisper's is about 0.3 lower where it translates.

_LOOP = re.compile(r"(.{1,200}?)\1{3,}", re.DOTALL)


class Reading(NamedTuple):
    """What the model makes of a window.

    Attributes:
        rest: The frame from which it has left the speech to a next window, if it has.
    """

    spans: list[Span]
    language: str | None
    score: float
    is_cut: bool
    rest: int | None = None

    @property
    def text(self) -> str:
        return as_one_text(span.text for span in self.spans)

    @property
    def is_looping(self) -> bool:
        return compression_ratio(self.text) > _LOOPING_RATIO


# From windows, their language or None to detect it, and whether to ask for times.
Reader = Callable[[list[Window], str | None, bool], list[Reading]]


@dataclasses.dataclass
class _Notes:
    """A recording's transcript so far.

    Attributes:
        language: That of its latest words.
        spoken: For each language, its frames of speech.
    """

    language: str | None
    spoken: Counter[str | None] = dataclasses.field(default_factory=Counter)
    seconds: float = 0.0
    texts: list[str] = dataclasses.field(default_factory=list)
    segments: list[Segment] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    is_cut: bool = False

    def add(self, window: Window, reading: Reading) -> None:
        self.texts.append(reading.text)
        self.segments += segments_of(window, reading.spans)
        self.scores.append(reading.score)
        self.is_cut |= reading.is_cut
        if reading.spans:
            self.spoken[reading.language] += int(window.speaking.sum())

    def transcript(self) -> Transcript:
        text, seconds = as_one_text(self.texts), round(self.seconds, 3)
        segments = [x._replace(end=min(x.end, seconds)) for x in self.segments]
        score = statistics.fmean(self.scores or [0.0])
        language = max(self.spoken, key=self.spoken.__getitem__, default=self.language)
        return Transcript(
            text, language, segments, seconds, score, "length" if self.is_cut else "stop"
        )


class _Part(NamedTuple):
    """A window on its way to the model.

    Attributes:
        language: If it is part of a window that was read before, that one's.
        before: That of the window before it, if known, like `after`.
    """

    notes: _Notes
    window: Window
    is_timed: bool
    language: str | None = None
    before: str | None = None
    after: str | None = None


Read = list[tuple[_Part, Reading]]


@dataclasses.dataclass
class TranscriptionJob:
    """The recordings of one call.

    Attributes:
        language: The one that is given, or None to detect it.
        has_times: Whether the model can say when it hears what.
        times_clips: Whether a whole clip is read a second time for that, if it needs it.
        mends_clips: Whether a bad reading is mended even if it has no times, as a clip's has not.
    """

    read: Reader
    cutter: Cutter
    language: str | None
    sample_rate: int
    batch_size: int
    has_times: bool
    times_clips: bool
    mends_clips: bool
    _seconds: float = 0.0  # Decoded so far.

    def run(self, recordings: list[Recording], progress: Progress) -> list[Transcript]:
        """Only one batch of sound is held at a time."""
        declared = sum(recording.declared_seconds() for recording in recordings)
        notes = [_Notes(self.language) for _ in recordings]
        batches = self._batches(self._parts(recordings, notes))
        held: Read = []  # The last window waits for the language of the next.
        for parts, seconds in counted(batches, int(declared) or None, "seconds", lambda x: x[1]):
            read = _with_neighbours(held + self._with_times(self._read(parts)))
            count = len(read) - (len(parts) == self.batch_size)
            for part, reading in (x for own in self._mended(read[:count]) for x in own):
                part.notes.add(part.window, reading)
            held = read[count:]
            if progress and seconds:
                progress(seconds)
        return [own.transcript() for own in notes]

    def _parts(self, recordings: list[Recording], notes: list[_Notes]) -> Iterator[_Part]:
        """A whole clip is read without times, which would change some of its words."""
        for recording, own in zip(recordings, notes, strict=True):
            blocks = self._measured(recording.blocks(self.sample_rate), own)
            for window, is_whole in self.cutter.windows(blocks):
                yield _Part(own, window, self.has_times and not is_whole)

    def _measured(self, blocks: Iterable[Floats], notes: _Notes) -> Iterator[Floats]:
        for block in blocks:
            notes.seconds += len(block) / self.sample_rate
            self._seconds += len(block) / self.sample_rate
            yield block

    def _batches(self, parts: Iterator[_Part]) -> Iterator[tuple[list[_Part], int]]:
        """Each with the seconds that were decoded for it. The last may be empty."""
        is_full, earlier = True, 0
        while is_full:
            batch = list(itertools.islice(parts, self.batch_size))
            yield batch, round(self._seconds) - earlier
            is_full, earlier = len(batch) == self.batch_size, round(self._seconds)

    def _read(self, parts: list[_Part]) -> Read:
        """Unless a language is given, each window's is detected: told another, Whisper translates.

        Detection errs too. So a window that seems to change the language is also read in the one
        so far, and the change stands only if the model is surer of those words.
        """
        read = []
        readings = self._in_groups(parts, [self.language] * len(parts))
        for part, reading in zip(parts, readings, strict=True):
            expected = part.language or part.notes.language
            if expected not in (None, reading.language):
                (other,) = self._in_groups([part], [expected])
                is_change = (
                    part.window.speech_seconds > _SHORTEST_CHANGE_SECONDS
                    and _sureness(reading) > _sureness(other) + _CHANGE_MARGIN
                )
                reading = reading if is_change else other
            if reading.spans and not part.language:
                part.notes.language = reading.language
            read.append((part, reading))
        return read

    def _in_groups(self, parts: list[_Part], languages: list[str | None]) -> list[Reading]:
        """One search has one language, or detects each window's."""
        groups: dict[tuple[str | None, bool], list[int]] = {}
        for index, (part, language) in enumerate(zip(parts, languages, strict=True)):
            groups.setdefault((language, part.is_timed), []).append(index)
        readings: dict[int, Reading] = {}
        for (language, is_timed), indices in groups.items():
            take_turn()
            found = self.read([parts[i].window for i in indices], language, is_timed)
            readings |= zip(indices, found, strict=True)
        return [readings[index] for index in range(len(parts))]

    def _with_times(self, read: Read) -> Read:
        """Whole clips that need several segments keep their words, and get times for them."""
        if not (self.has_times and self.times_clips):
            return read
        untimed = [
            index
            for index, (part, reading) in enumerate(read)
            if not (part.is_timed or reading.is_cut or is_one_segment(part.window, reading.text))
        ]
        parts = [read[index][0]._replace(is_timed=True) for index in untimed]
        timed = self._in_groups(parts, [read[index][1].language for index in untimed])
        for index, other in zip(untimed, timed, strict=True):
            part, reading = read[index]
            spans = timed_like(reading.text, other.spans, len(part.window))
            read[index] = part, reading._replace(spans=spans)
        return read

    def _mended(self, read: Read, depth: int = 0) -> list[Read]:
        """For each reading, those that take its place. Bad windows are read again in parts."""
        if not read:
            return []
        plans = [
            _plan(part, reading, depth)
            if part.is_timed or self.mends_clips
            else ([(part, reading)], [])
            for part, reading in read
        ]
        again = [
            _Part(part.notes, window, self.has_times, reading.language, part.before, part.after)
            for (part, reading), (_, windows) in zip(read, plans, strict=True)
            for window in windows
        ]
        size = self.batch_size
        reread = (x for i in range(0, len(again), size) for x in self._read(again[i : i + size]))
        marked = [
            x for _, windows in plans for x in _with_neighbours([next(reread) for _ in windows])
        ]
        found = iter(self._mended(marked, depth + 1))
        return [_joined(kept, [x for _ in windows for x in next(found)]) for kept, windows in plans]


def _sureness(reading: Reading) -> float:
    """Its score, unless that is high only because it loops or says nothing."""
    is_sound = reading.spans and not (reading.is_cut or reading.is_looping)
    return reading.score if is_sound else -math.inf


def _with_neighbours(read: Read) -> Read:
    """Each part learns the languages of the words on either side of it."""
    parts = [part for part, _ in read]
    for index, ((part, reading), (later, other)) in enumerate(itertools.pairwise(read)):
        if part.notes is later.notes and reading.spans and other.spans:
            parts[index] = parts[index]._replace(after=other.language)
            parts[index + 1] = later._replace(before=reading.language)
    return [(part, reading) for part, (_, reading) in zip(parts, read, strict=True)]


def _joined(kept: Read, rest: Read) -> Read:
    """If the model said that it stopped where there is no pause, it may have written further."""
    if not (kept and rest):
        return kept + rest
    (before, earlier), (part, reading) = kept[-1], rest[0]
    seam = before.window[-SHORTEST_PAUSE:] + part.window[:SHORTEST_PAUSE]
    if all(stop - start < SHORTEST_PAUSE for start, stop in seam.pauses()):
        reading = reading._replace(spans=without_overlap(earlier.text, reading.spans))
    return [*kept, (part, reading), *rest[1:]]


def _plan(part: _Part, reading: Reading, depth: int) -> tuple[Read, list[Window]]:
    """What is kept of a reading, and the windows after that which must be read again."""
    window, is_looping = part.window, reading.is_looping
    is_dense = width_of(reading.text) > _FASTEST_WIDTH_PER_SECOND * max(window.speech_seconds, 1)
    is_broken = reading.is_cut or (is_looping and is_dense)
    if depth < _MOST_MENDINGS:
        heard = window[: reading.rest]
        # Speech may truly repeat itself, and a sound that is taken for speech may have no words.
        is_doubtful = not depth and (is_looping or (part.is_timed and _skips(heard, reading)))
        # Where the language changes between two windows, either may hold both languages.
        is_mixed = bool({part.before, part.after} - {None, reading.language})
        is_bad = is_broken or is_doubtful or is_mixed
        if is_bad and window.speech_seconds > _SHORTEST_HALVED_SECONDS:
            return [], [half for half in window.halves() if half.speaking.any()]
        if reading.rest and window[reading.rest :].speech_seconds > _LEAST_REST_SECONDS:
            cut = window.best_cut(max(reading.rest - _TIME_SLACK, 1), reading.rest + _TIME_SLACK)
            if window[cut:].speech_seconds > _LEAST_REST_SECONDS and not is_broken:
                return [(part._replace(window=window[:cut]), reading)], [window[cut:]]
    return [(part, _without_loop(reading, len(window)) if is_broken else reading)], []


def _skips(window: Window, reading: Reading) -> bool:
    """Whether a stretch of speech lies outside all of the reading's times."""
    is_outside = np.ones(len(window), bool)
    for span in reading.spans:
        is_outside[max(span.start - _TIME_SLACK, 0) : span.stop + _TIME_SLACK] = False
    skipped = (window[start:stop].speech_seconds for start, stop in runs_of(is_outside))
    return max(skipped, default=0) > _MOST_SKIPPED_SECONDS


def _without_loop(reading: Reading, length: int) -> Reading:
    """Up to the end of the loop's first round."""
    text = reading.text
    loop = max(_LOOP.finditer(text), key=lambda found: len(found[0]), default=None)
    if loop is None or len(loop[0]) < len(text) / 3:
        return reading
    rest = "" if reading.is_cut else text[loop.end() :]
    return reading._replace(spans=[Span(text[: loop.end(1)] + rest, 0, length)])
