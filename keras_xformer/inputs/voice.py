"""Which frames of a recording hold speech. Silero's model says where, and the loudness when."""

from keras_xformer.inputs import silero
from keras_xformer.inputs.audio import joined, resampled
from keras_xformer.lazy_numpy import Array, Floats, np

FRAME_SECONDS = silero.FRAME / silero.RATE

_LEAST_CHANCE = 0.25  # Half the usual, at which some short words are missed.
_LEAST_SUM = 2.5  # Of the chances in a run of frames. A noise that sets in has less than a word.
_UNSURE_FRAMES = 12  # Until it has warmed up, the model gives even a word less.
_LAG_FRAMES = 4  # The model may hear a word so much later than it begins.
_SHORTEST_WORD, _LONGEST_WORD = 3, 20
_SILENT_DB, _USUAL_DB, _WIDEST_RANGE_DB = -100, -14, 40
_NEAR_FRAMES = 15

_TONE_RATIO = 100  # Of a tone's power to that of the frequencies on either side of it.


class VoiceDetector:
    """Finds the speech in one stretch of sound at a time.

    Args:
        sample_rate: That of the recordings.
        hears_tones: Whether any sound with a pitch counts too, as a whistle or a signal has.
        hears_all: Whether all but silence counts.
    """

    def __init__(
        self, sample_rate: int, hears_tones: bool = False, hears_all: bool = False
    ) -> None:
        self.sample_rate, self.frame_size = sample_rate, round(FRAME_SECONDS * sample_rate)
        self._hears_tones, self._hears_all = hears_tones, hears_all

    def speaking(self, samples: Floats) -> Array:
        """For each frame of up to about a minute, whether it holds speech."""
        levels = levels_of(samples, self.frame_size)
        is_heard = levels > _SILENT_DB
        if is_heard.any() and not self._hears_all:
            at_rate = joined(resampled([samples], self.sample_rate, silero.RATE))
            frames = _in_frames(at_rate, silero.FRAME, len(levels))
            frames = (frames - frames.mean()) * _gains(levels)
            is_voice = _is_voice(frames)
            is_heard &= widened(is_voice | (self._hears_tones and _has_tone(frames)), _LAG_FRAMES)
        speaking: Array = is_heard & _stands_out(levels)
        for start, stop in runs_of(widened(speaking, 2)):
            if speaking[start:stop].sum() < _SHORTEST_WORD:  # A click or a breath.
                speaking[start:stop] = False
        return speaking


def _is_voice(frames: Floats) -> Array:
    chances = silero.speech_chances(frames)
    is_voice: Array = chances > _LEAST_CHANCE
    for start, stop in runs_of(is_voice):
        is_whole = start > _UNSURE_FRAMES and stop < len(frames)
        if is_whole and chances[start:stop].sum() < _LEAST_SUM:
            is_voice[start:stop] = False
    if len(frames) <= _LONGEST_WORD and not is_voice.any():  # It is heard better after silence.
        is_voice |= _is_voice(np.pad(frames, ((_LONGEST_WORD,), (0,)))).any()
    return is_voice


def frames_in(seconds: float) -> int:
    """To the nearest."""
    return round(seconds / FRAME_SECONDS)


def levels_of(samples: Floats, frame_size: int) -> Array:
    """Each frame's loudness, in decibels below full scale."""
    frames = _in_frames(samples, frame_size, -(-len(samples) // frame_size))
    levels: Array = 10 * np.log10(frames.var(axis=1, dtype=float) + 1e-12)
    return levels


def widened(values: Array, reach: int) -> Array:
    """The largest value within so many places of each."""
    if not len(values):
        return values
    padded = np.pad(values, reach, "edge")
    largest: Array = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1).max(axis=1)
    return largest


def runs_of(marks: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _in_frames(samples: Floats, size: int, count: int) -> Floats:
    filling = max(count * size - len(samples), 0)
    return np.pad(
        samples[: count * size], (0, filling), "edge" if len(samples) else "constant"
    ).reshape(count, size)


def _gains(levels: Array) -> Floats:
    """`(frames, 1)`. They bring a quiet speaker to the level of a loud one."""
    peaks = np.maximum(widened(levels, _NEAR_FRAMES), levels.max() - _WIDEST_RANGE_DB)
    kernel = np.full(2 * _NEAR_FRAMES + 1, 1 / (2 * _NEAR_FRAMES + 1))
    smooth = np.convolve(np.pad(peaks, _NEAR_FRAMES, "edge"), kernel, "valid")
    gains: Floats = (10 ** ((_USUAL_DB - smooth) / 20)).astype(np.float32)[:, None]
    return gains


def _stands_out(levels: Array) -> Array:
    """Whether each frame is above the background, and not far below the sounds around it.

    This finds short pauses, through which Silero's model goes on hearing speech.
    """
    background, peaks = np.percentile(levels, 10), widened(levels, _NEAR_FRAMES)
    stands_out: Array = levels > np.clip(background + 6, peaks - 35, peaks - 12)
    return stands_out


def _has_tone(frames: Floats) -> Array:
    """Whether each frame, and the one before it, has a sharp peak in its spectrum."""
    power = np.abs(np.fft.rfft(frames * np.hanning(silero.FRAME))) ** 2 + 1e-6
    padded = np.pad(power, ((0, 0), (8, 8)))
    means = np.lib.stride_tricks.sliding_window_view(padded, 6, axis=1).mean(axis=2)
    beside = np.maximum(means[:, :-11], means[:, 11:])  # From 3 to 8 bins below, and above.
    has_peak = (power > _TONE_RATIO * beside)[:, 4:-8].any(axis=1)  # The hum of mains is lower.
    lasts: Array = has_peak & np.pad(has_peak[:-1], (1, 0))
    return lasts
