"""A caller's recording, as mono samples at a model's rate. PyAV decodes and resamples."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

from keras_xformer._extras import import_extra
from keras_xformer.data.in_memory import as_rows, check_column
from keras_xformer.inputs.audio_sizes import missing_bytes
from keras_xformer.inputs.texts import InputError, InputTypeError
from keras_xformer.lazy_numpy import Array, Floats, np

MAX_HOURS = 12
LOWEST_RATE, HIGHEST_RATE, MAX_CHANNELS = 1_000, 768_000, 64

# Those of the files in a folder that are taken for recordings.
SUFFIXES = frozenset(
    """
    .3gp .aac .ac3 .aif .aiff .amr .ape .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2
    .mp3 .mp4 .mpeg .mpg .oga .ogg .opus .sph .w64 .wav .webm .wma .wmv .wv
    """.split()
)

# FFmpeg's names for the formats that hold their own sound. Others, such as playlists, may name
# files and URLs, which FFmpeg would open.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,"
    "nistsphere,ogg,tta,voc,w64,wav,wv"
)
_WITH_EXACT_LENGTH = {"au", "flac", "mov"}  # The others may only estimate theirs.
_WITH_GAPS = {"asf", "avi", "flv", "matroska", "mov"}  # Their sound may begin late, or break off.

_BLOCK_VALUES = 2**16
_SLACK_SECONDS = 0.5  # So much may be unreadable, as tags between the frames of an MP3 file are.
_LOUDEST_FLOAT = 16  # Floats beyond it are integers that were cast.

Block = tuple[Array, int]  # `(length, channels)` in any type, and their rate.


class Recording:
    """A path, a file's bytes, an open file, an array, or a pair of an array and its rate.

    Args:
        source: One of those.
        given_rate: That of an array which does not come with its own.
        index: Its place among a caller's recordings, for errors.
    """

    def __init__(self, source: Any, given_rate: int | None = None, index: int = 0) -> None:
        self._index, self._name = index, ""
        self._file: Path | bytes | None = None
        if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
            source = source["array"], source["sampling_rate"]  # As Hugging Face's datasets have it.
        if isinstance(source, str | os.PathLike):
            self._file, self._name = Path(source), f"({os.fspath(source)!s:.200}) "
        elif isinstance(source, bytes | bytearray | memoryview):
            self._file = bytes(source)
        elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
            self._file = source.read()
            with contextlib.suppress(AttributeError, OSError):  # So that it can be given again.
                source.seek(-len(self._file), os.SEEK_CUR)
        else:
            array, rate = source if _is_pair(source) else (source, given_rate)
            self._array, self._rate = self._checked_array(array), self._checked_rate(rate)

    def declared_seconds(self) -> float:
        """Its length if that is known without decoding, or else 0. It is within the limit."""
        if self._file is None:
            return self._within_limit(len(self._array) / self._rate)
        if isinstance(self._file, Path) and _is_pipe(self._file):  # It can be read only once.
            return 0.0
        with self._opened(self._file) as stream:
            return _seconds_of(stream) if stream else 0.0

    def blocks(self, sample_rate: int) -> Iterator[Floats]:
        """Its samples, a few seconds at a time."""
        given = self._slices() if self._file is None else self._decoded(self._file)
        seconds = 0.0
        for rate, run in itertools.groupby(given, lambda block: block[1]):
            mono = (self._mono(values) for values, _ in run)
            for samples in resampled(mono, self._checked_rate(rate), sample_rate):
                seconds = self._within_limit(seconds + len(samples) / sample_rate)
                yield samples

    def error(self, problem: str) -> InputError:
        """One that says which recording is meant."""
        return InputError("Recording", self._index, self._name + problem)

    def _checked_array(self, given: Any) -> Array:
        """As `(length, channels)`. The channels are the shorter axis."""
        array: Array = np.zeros(())
        with contextlib.suppress(ValueError):  # Lists of several lengths.
            array = np.asarray(given)
        if array.dtype.kind not in "fiu" or not array.ndim:
            kinds = "a path, a file's bytes, an array, or an array and its rate"
            raise InputTypeError("Recording", self._index, f"must be {kinds}: {given!r:.60}.")
        if array.ndim == 1 or not array.size:
            return array.reshape(-1, 1)
        if array.ndim > 2 or min(array.shape) > MAX_CHANNELS:
            raise self.error(
                f"has the shape {array.shape}. It must have one axis of samples, and may have one "
                f"of up to {MAX_CHANNELS} channels."
            )
        return array.T if array.shape[0] < array.shape[1] else array

    def _checked_rate(self, rate: Any) -> int:
        if rate is None:
            raise self.error(
                "is an array, which does not say how many samples make a second. Give "
                "`sample_rate`, or a pair `(array, rate)`."
            )
        if not (isinstance(rate, Real) and LOWEST_RATE <= float(rate) <= HIGHEST_RATE):
            raise self.error(
                f"has a sample rate of {rate!r:.40}, but it must be from {LOWEST_RATE:,} to "
                f"{HIGHEST_RATE:,}."
            )
        return round(float(rate))

    def _within_limit(self, seconds: float) -> float:
        if seconds > MAX_HOURS * 3600 + _SLACK_SECONDS:
            raise self.error(f"is longer than the limit of {MAX_HOURS} hours. Split it.")
        return seconds

    def _slices(self) -> Iterator[Block]:
        self.declared_seconds()
        array, scale = self._array, _full_scale(self._array)
        for start in range(0, len(array), _BLOCK_VALUES):
            yield _as_floats(array[start : start + _BLOCK_VALUES], scale), self._rate

    @contextlib.contextmanager
    def _opened(self, source: Path | bytes) -> Iterator[Any]:
        """Its stream of sound, or None if the file is empty. FFmpeg itself opens nothing."""
        av = import_extra("av", "Reading a recording")
        try:
            file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        except (OSError, ValueError) as error:
            raise self.error(f"cannot be opened: {getattr(error, 'strerror', error)}.") from None
        with file:
            if not (file.peek(1) if isinstance(file, io.BufferedReader) else source):
                yield None
                return
            share, is_measured = _share_of(file)
            allowed = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
            try:
                container = av.open(file, container_options=allowed)
            except (av.FFmpegError, OSError):
                raise self.error(
                    "is damaged, or is no file of sound, such as WAV, MP3, FLAC, Ogg, MP4 or WebM. "
                    "Playlists are not followed."
                ) from None
            with container:
                if not container.streams.audio:
                    raise self.error("has no sound track.")
                stream = container.streams.best("audio") or container.streams.audio[0]
                if file.seekable():  # In a pipe, FFmpeg would believe any placeholder.
                    self._within_limit(_seconds_of(stream) / (share if is_measured else 1))
                if share < 1:
                    raise self.error("is damaged: it breaks off before its end.")
                yield stream

    def _decoded(self, source: Path | bytes) -> Iterator[Block]:
        """A codec's frames are too short to be worked on singly, so they are gathered."""
        with self._opened(source) as stream:
            frames = self._frames(stream) if stream else ()
            for (*_, rate), run in itertools.groupby(frames, _form):
                while gathered := _next_values(run):
                    yield _as_floats(np.concatenate(gathered)), rate

    def _frames(self, stream: Any) -> Iterator[Block]:
        """With silence for any gap, so that times are those that a player shows."""
        av = import_extra("av", "Reading a recording")
        container, seconds, lost = stream.container, 0.0, 0.0
        kind, origin = container.format.name.split(",")[0], (container.start_time or 0) / 1e6
        try:
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    lost += float((packet.duration or 0) * stream.time_base) or _SLACK_SECONDS / 4
                    if lost > _SLACK_SECONDS:
                        raise
                    continue
                for frame in frames:
                    gap = (frame.time or 0) - origin - seconds if kind in _WITH_GAPS else 0
                    if gap > _SLACK_SECONDS:
                        seconds = self._within_limit(seconds + gap)
                        yield from _silence(gap, self._checked_rate(frame.sample_rate))
                    seconds += frame.samples / self._checked_rate(frame.sample_rate)
                    yield _values_of(frame), frame.sample_rate
        except (av.FFmpegError, OSError):
            raise self.error(f"is damaged after {seconds:,.1f} seconds.") from None
        declared, is_exact = _seconds_of(stream), kind in _WITH_EXACT_LENGTH
        is_unread = not seconds and (lost or declared > (0 if is_exact else _SLACK_SECONDS))
        if is_unread or (is_exact and seconds < declared - _SLACK_SECONDS):
            raise self.error(f"is damaged: only {seconds:,.1f} seconds of it can be read.")

    def _mono(self, values: Floats) -> Floats:
        """The mean of the channels or, where they cancel each other, the loudest."""
        if not np.isfinite(values).all():
            raise self.error("has samples that are NaN or infinite.")
        if (channels := values.shape[1]) == 1:
            return values[:, 0]
        mean: Floats = values @ np.full(channels, 1 / channels, np.float32)
        energies = np.einsum("ij,ij->j", values, values)
        if np.square(mean).sum() * 4 * channels**2 < energies.max():
            return values[:, energies.argmax()]
        return mean


def as_recordings(sources: Iterable[Any], given_rate: int | None = None) -> list[Recording]:
    """A caller's list of them."""
    is_one = isinstance(sources, str | bytes | os.PathLike | io.IOBase) or _is_pair(sources)
    if is_one or (getattr(sources, "ndim", 0) == 1 and _holds_numbers(sources)):
        raise TypeError("Expected a list of recordings, but got one. Put it in a list.")
    check_column(sources, "recordings")
    rows = as_rows(sources) if hasattr(sources, "itertuples") else sources
    return [Recording(source, given_rate, index) for index, source in enumerate(rows)]


def samples_of(source: Any, sample_rate: int, given_rate: int | None = None) -> Floats:
    """One whole recording. Its errors call it the first."""
    return joined(Recording(source, given_rate).blocks(sample_rate))


def joined(blocks: Iterable[Floats]) -> Floats:
    """As one array, even if there are none."""
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def resampled(blocks: Iterable[Floats], rate: int, new_rate: int) -> Iterator[Floats]:
    """Mono samples, as one stream."""
    if rate == new_rate:
        yield from blocks
        return
    av = import_extra("av", "Resampling a recording")
    resampler = av.AudioResampler("flt", "mono", new_rate)
    for block in filter(len, blocks):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], "flt", "mono")
        frame.sample_rate = rate
        yield from (x.to_ndarray()[0] for x in resampler.resample(frame))
    yield from (x.to_ndarray()[0] for x in resampler.resample(None))


def _is_pair(source: Any) -> bool:
    if not (isinstance(source, tuple | list) and len(source) == 2):
        return False
    return isinstance(source[1], Real) and not isinstance(source[0], Real | str | bytes)


def _holds_numbers(array: Any) -> bool:
    return np.asarray(array[:1]).dtype.kind in "fiu" and len(array) > 0


def _is_pipe(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113 (never raise)


def _share_of(file: BinaryIO) -> tuple[float, bool]:
    """How much it holds of what it declares, and whether FFmpeg gives only that part's length."""
    if not (file.seekable() and (missing := missing_bytes(file))):
        return 1.0, False
    is_riff, size = file.read(4) == b"RIFF", file.seek(0, os.SEEK_END)
    file.seek(0)
    return size / (size + missing), is_riff


def _seconds_of(stream: Any) -> float:
    if stream.duration:
        return max(float(stream.duration * stream.time_base), 0.0)
    return max(float(stream.container.duration or 0) / 1e6, 0.0)


def _values_of(frame: Any) -> Array:
    if frame.format.name == "s64":  # The one type that PyAV does not convert.
        count = frame.samples * frame.layout.nb_channels
        return np.frombuffer(frame.planes[0], np.int64, count).reshape(frame.samples, -1)
    values: Array = frame.to_ndarray()
    return values.T if frame.format.is_planar else values.reshape(frame.samples, -1)


def _silence(seconds: float, rate: int) -> Iterator[Block]:
    for left in range(round(seconds * rate), 0, -_BLOCK_VALUES):
        yield np.zeros((min(left, _BLOCK_VALUES), 1), np.float32), rate


def _form(block: Block) -> tuple[Any, int, int]:
    """Each of these may change within a file."""
    values, rate = block
    return values.dtype, values.shape[1], rate


def _next_values(blocks: Iterator[Block]) -> list[Array]:
    gathered, count = [], 0
    for values, _ in blocks:
        gathered.append(values)
        if (count := count + values.size) >= _BLOCK_VALUES:
            break
    return gathered


def _full_scale(array: Array) -> float | None:
    """For an array whose type may not show it: 16 bits are often held in 32, or in floats."""
    if (array.dtype.kind != "f" and array.itemsize <= 2) or not array.size:
        return None
    peak = max(float(array.max()), -float(array.min()))
    if array.dtype.kind == "u" or (array.dtype.kind == "f" and peak <= _LOUDEST_FLOAT):
        return None
    return next((2.0**bits for bits in (15, 23, 31) if peak <= 2**bits), 2.0**63)


def _as_floats(values: Array, scale: float | None = None) -> Floats:
    """From -1 to 1. By default integers fill their type, and unsigned ones rest at its middle."""
    if values.dtype.kind == "f" and not scale:
        return values.astype(np.float32, copy=False)
    scale = scale or 2.0 ** (8 * values.itemsize - 1)
    floats: Floats = values.astype(np.float32) / np.float32(scale)
    return floats - 1 if values.dtype.kind == "u" else floats
