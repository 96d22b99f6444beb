"""Cutting a recording at its pauses, into windows that a model can take. Lengths are in frames."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from keras_xformer._turns import take_turn
from keras_xformer.data.lines import in_runs
from keras_xformer.inputs.audio import joined
from keras_xformer.inputs.threads import MOST_THREADS, on_threads
from keras_xformer.inputs.voice import FRAME_SECONDS, VoiceDetector, levels_of, runs_of, widened
from keras_xformer.lazy_numpy import Array, Floats, np

SHORTEST_PAUSE = 5  # A gap within a word, as before a "t", is shorter.
_MARGIN = 12  # What is kept of a long pause, at each of its ends.
_CLIP_MARGIN = 1
_CLEAR_DEPTH = 8  # A cut that is so far from any speech is as good as any.
_BLOCK = 1000  # Heard at once.
_FULLEST = 0.945  # Whisper leaves speech that is closer to a window's end to the next window.
_LEAST_STRETCH = 900  # A model's clips are cut out of stretches of this length.


@dataclasses.dataclass(frozen=True)
class Window:
    """Frames of a recording, in their order. The middle of a long pause may be missing.

    Attributes:
        samples: `frame_size` for each frame. The recording's last frame may have fewer.
        times: When each frame begins in the recording, in seconds.
        speaking: Whether each holds speech.
    """

    samples: Floats
    times: Array
    speaking: Array
    frame_size: int

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, frames: slice) -> Self:
        start, stop, _ = frames.indices(len(self))
        samples = self.samples[start * self.frame_size : stop * self.frame_size]
        return type(self)(samples, self.times[frames], self.speaking[frames], self.frame_size)

    def __add__(self, later: Self) -> Self:
        return type(self)(
            np.concatenate([self.samples, later.samples]),
            np.concatenate([self.times, later.times]),
            np.concatenate([self.speaking, later.speaking]),
            self.frame_size,
        )

    def where(self, is_kept: Array) -> Self:
        """Only these frames."""
        samples = self.samples[np.repeat(is_kept, self.frame_size)[: len(self.samples)]]
        return type(self)(samples, self.times[is_kept], self.speaking[is_kept], self.frame_size)

    @property
    def speech_seconds(self) -> float:
        return float(self.speaking.sum()) * FRAME_SECONDS

    def pauses(self) -> list[tuple[int, int]]:
        """The start and stop of each run of frames without speech."""
        return runs_of(~self.speaking)

    def best_cut(self, first: int, last: int, prefers_late: bool = False) -> int:
        """The frame in this range that is deepest in a pause or, with no pause, the quietest."""
        depth = sum(~widened(self.speaking, reach) for reach in range(_CLEAR_DEPTH))
        levels = widened(levels_of(self.samples, self.frame_size), 1)
        quietness = (levels.max() - levels) / (np.ptp(levels) + 1)  # Under 1, so it breaks ties.
        places = np.arange(first, min(last, len(self) - 1) + 1)
        weights = 1 + 3 * np.linspace(0, 1, len(places)) ** 3 if prefers_late else 1
        return int(places[np.argmax(np.asarray(depth)[places] * weights + quietness[places])])

    def halves(self) -> list[Self]:
        """Cut at the best place near its middle."""
        cut = self.best_cut(max(len(self) // 4, 1), len(self) * 3 // 4)
        return [self[:cut], self[cut:]]


class Clips(NamedTuple):
    """The lengths, in seconds, of the clips that a model has learned from."""

    usual: float
    longest: float


class Cutter:
    """Makes recordings' windows.

    Args:
        detector: It knows the model's rate.
        window_seconds: The most that the model takes.
        clips: For a model that must get windows like these. Otherwise they are as full as can be.
        threads: The most that may listen at once.
    """

    def __init__(
        self,
        detector: VoiceDetector,
        window_seconds: float,
        clips: Clips | None,
        threads: int | None = None,
    ) -> None:
        self._detector, self._clips, self._threads = detector, clips, threads
        whole_seconds = min(clips.longest, window_seconds) if clips else window_seconds
        self._most_whole = round(whole_seconds * detector.sample_rate)
        self._most = max(round(window_seconds * detector.sample_rate) // detector.frame_size, 2)
        self._most_filled = max(int(_FULLEST * self._most), 2)

    def windows(self, blocks: Iterable[Floats]) -> Iterator[tuple[Window, bool]]:
        """Those that hold speech, each with whether it is the whole recording, as it came."""
        heard, start, count = self._heard(blocks), [], 0
        for window in heard:
            start.append(window)
            if (count := count + len(window.samples)) > self._most_whole:
                break
        else:
            if any(window.speaking.any() for window in start):
                yield sum(start[1:], start[0]), True
            return
        most = max(self._most, _LEAST_STRETCH) if self._clips else self._most_filled
        for window in _filled(itertools.chain(start, heard), most):
            parts = self._like_clips(window, self._clips) if self._clips else [window]
            yield from ((part, False) for part in parts if part.speaking.any())

    def _heard(self, blocks: Iterable[Floats]) -> Iterator[Window]:
        size, rate, done = self._detector.frame_size, self._detector.sample_rate, 0
        for some in in_runs(_of_length(blocks, _BLOCK * size), MOST_THREADS):
            found = on_threads(self._speaking, some, self._threads)
            for samples, speaking in zip(some, found, strict=True):
                times = (done + np.arange(len(speaking))) * size / rate
                yield Window(samples, times, speaking, size)
                done += len(speaking)

    def _speaking(self, samples: Floats) -> Array:
        take_turn()
        return self._detector.speaking(samples)

    def _like_clips(self, window: Window, clips: Clips) -> Iterator[Window]:
        """Cut at its longest pauses until each part has the usual length, or has no pause."""
        if not len(spoken := np.flatnonzero(window.speaking)):
            return
        window = window[max(spoken[0] - _CLIP_MARGIN, 0) : spoken[-1] + 1 + _CLIP_MARGIN]
        usual, longest = (seconds / FRAME_SECONDS for seconds in clips)
        pauses = [
            (stop - start, (start + stop) // 2)
            for start, stop in window.pauses()
            if stop - start >= SHORTEST_PAUSE and min(start, len(window) - stop) >= usual / 4
        ]
        if pauses and len(window) > min(usual, self._most):
            _, cut = max(pauses)
            parts = [window[:cut], window[cut:]]
        elif len(window) > max(min(1.5 * longest, self._most), 2):
            parts = window.halves()
        else:
            yield window
            return
        for part in parts:
            yield from self._like_clips(part, clips)


def _of_length(blocks: Iterable[Floats], length: int) -> Iterator[Floats]:
    """The last may be shorter, or up to twice as long: a scrap is too little to judge by."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= 2 * length:
            samples = joined(held)
            yield samples[:length]
            held, count = [samples[length:]], count - length
    if count:
        yield joined(held)


def _filled(heard: Iterable[Window], most: int) -> Iterator[Window]:
    """Windows of up to `most` frames, which lack only the middles of long pauses."""
    held: Window | None = None
    for window in itertools.chain(heard, [None]):
        if window is not None:
            held = window if held is None else held + window
        if held is None:
            return
        undecided = 0 if window is None else _MARGIN  # Speech may follow these.
        is_last = np.arange(len(held)) >= len(held) - undecided
        held = held.where(widened(held.speaking, _MARGIN) | is_last)
        while len(held) - undecided > most:
            cut = held.best_cut(most // 2, most, prefers_late=True)
            yield held[:cut]
            held = held[cut:]
    if held is not None:
        yield held
