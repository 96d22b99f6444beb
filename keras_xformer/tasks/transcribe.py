"""Transcription: from a recording to its words, with their times."""

import functools
import itertools
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Unpack

from keras_xformer._extras import import_extra
from keras_xformer._progress import shows_progress
from keras_xformer._turns import is_taking_turns
from keras_xformer.data.batching import check_batch_size
from keras_xformer.generation.options import SearchArguments, SearchOptions
from keras_xformer.inputs.audio import Recording, as_recordings, joined
from keras_xformer.inputs.audio_windows import Clips, Cutter, Window
from keras_xformer.inputs.texts import InputError, as_texts, in_aligned_runs
from keras_xformer.inputs.voice import VoiceDetector, frames_in
from keras_xformer.lazy_numpy import Array, Floats, np
from keras_xformer.tasks.processor import Batches, Processor, Progress, TensorSpec, batches_of
from keras_xformer.tasks.searching import SearchMethods, cut_notice
from keras_xformer.tasks.segmenting import Span
from keras_xformer.tasks.transcribing import Reading, TranscriptionJob
from keras_xformer.tasks.transcripts import Transcript, words_of

TIMESTAMP_SECONDS = 0.02  # From one timestamp token to the next.

# The most sound in a batch, and the same in a server, where work takes turns.
_BATCH_SECONDS, _BATCH_SECONDS_IN_TURN = 240, 120

_LOOP_NOTICE = "Transcripts that may lack words, because the model looped or wrote no end"

_log = logging.getLogger(__name__)


class AudioProcessor(Processor):
    """A row is a clip's samples, and a batch is such rows, filled up with zeros."""

    noun = "recording"

    def __init__(self, sample_rate: int, window_seconds: float) -> None:
        self.sample_rate, self.window_seconds = sample_rate, window_seconds
        self.most_samples = round(sample_rate * window_seconds)

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return [TensorSpec("samples", "float32", ("batch", "length"))]

    def encode(self, inputs: Iterable[Any], given_rate: int | None = None) -> list[Floats]:
        return [self.clip(recording) for recording in as_recordings(inputs, given_rate)]

    def clip(self, recording: Recording) -> Floats:
        """Its samples. No more is decoded than shows that it does not fit the window."""
        blocks, count = [], 0
        for block in recording.blocks(self.sample_rate):
            blocks.append(block)
            if (count := count + len(block)) > self.most_samples:
                raise recording.error(f"{self._too_long} Split it, and its text with it.")
        return joined(blocks)

    def checked(self, batch: Any) -> Floats:
        rows = [np.asarray(row) for row in batch]
        if not rows:
            raise ValueError("`samples` has no rows.")
        for index, row in enumerate(rows):
            if row.ndim != 1 or row.dtype.kind != "f" or not np.isfinite(row).all():
                raise InputError("Row", index, "of `samples` must be floats from -1 to 1.")
            if len(row) > self.most_samples:
                raise InputError("Row", index, f"{self._too_long} `transcribe` takes any length.")
        return padded(rows)

    def inspected(self, x: Any) -> tuple[Any, bool]:
        """A matrix is a batch of samples. So is one beside a matrix of target ids."""
        parts = x if isinstance(x, list | tuple) and len(x) == 2 else [x]
        is_matrix = [len(getattr(part, "shape", ())) == 2 for part in parts]
        has_samples = all(is_matrix) and "float" in str(getattr(parts[0], "dtype", ""))
        if has_samples and (len(parts) == 1 or "int" in str(parts[1].dtype)):
            return x, False
        return super().inspected(x)

    def samples(self, sizes: tuple[int, ...]) -> Floats:
        """Gliding tones in noise, of a tenth of a second for each unit of size."""
        random, rows = np.random.default_rng(sizes), []
        for size in sizes:
            steps = np.arange(min(size * self.sample_rate // 10, self.most_samples))
            first, last = random.uniform(0.05, 1.5, 2)
            pitches = np.linspace(first, last, len(steps))
            rows.append(0.3 * np.sin(pitches * steps / 2) + random.normal(0, 0.02, len(steps)))
        return padded(rows)

    def batches(self, rows: Sequence[Any], batch_size: int, progress: Progress) -> Batches:
        check_batch_size(batch_size)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        groups = (order[start : start + batch_size] for start in range(0, len(rows), batch_size))
        return batches_of(rows, groups, padded, progress)

    @property
    def _too_long(self) -> str:
        return f"is longer than the model's window of {self.window_seconds:g} seconds."


def padded(rows: Sequence[Array]) -> Floats:
    """Clips as a batch, of one column or more."""
    batch = np.zeros((len(rows), max([1, *map(len, rows)])), np.float32)
    for row, samples in zip(batch, rows, strict=True):
        row[: len(samples)] = samples
    return batch


class TranscriptionMethods(SearchMethods):
    """For a `Transcriber` and its exports."""

    task = main_method = "transcribe"
    settings = (
        *SearchMethods.settings,
        *("sample_rate", "window_seconds", "language", "clip_seconds"),
    )
    traits = ("languages", "first_timestamp_id")

    sample_rate: int
    window_seconds: float
    language: str | None = None  # That of its recordings, if it is not to be detected.
    clip_seconds: Sequence[float] | None = None  # The usual and the longest that it has learned.
    languages: Mapping[str, int] = MappingProxyType({})  # The id of each code's token.
    first_timestamp_id: int | None = None

    @property
    def processor(self) -> AudioProcessor:
        return AudioProcessor(self.sample_rate, self.window_seconds)

    @shows_progress("Transcribing")
    def transcribe(
        self,
        recordings: Iterable[Any],
        language: str | None = None,
        *,
        sample_rate: int | None = None,
        find_speech: bool = True,
        timestamps: bool = True,
        batch_size: int = 32,
        progress: Progress = None,
        **options: Unpack[SearchArguments],
    ) -> list[Transcript]:
        """Write down what is said in each recording. Silence and noise give no words.

        Args:
            recordings: Each is a path, a file's bytes, an array, or a pair `(array, rate)`. It may
                last up to 12 hours.
            language: A code such as `"de"`. By default it is the model's `language`, or else it is
                detected, and may change within a long recording.
            sample_rate: That of arrays which come without one.
            find_speech: If False, all but silence goes to the model, as songs need.
            timestamps: If False, a clip that fits the window is not read a second time for the
                times of its segments, which are then estimates. The text is the same.
            batch_size: The most windows searched at once. They never hold over 4 minutes.
            progress: Called with the seconds of sound in each finished batch.
            **options: Such as `num_beams`. `max_new_tokens` holds for each window.
        """
        transcripts = self._transcripts(
            recordings,
            language,
            sample_rate,
            find_speech,
            timestamps,
            batch_size,
            progress,
            **options,
        )
        if count := sum(x.finish_reason == "length" for x in transcripts):
            is_asked = options.get("max_new_tokens")
            _log.warning(cut_notice(count) if is_asked else f"{_LOOP_NOTICE}: {count:,}.")
        return transcripts

    @shows_progress("Scoring")
    def score(
        self, recordings: Iterable[Any], texts: Iterable[str], **options: Any
    ) -> dict[str, float]:
        """Transcribe with the arguments of `transcribe`, and compare with `texts`.

        Returns the word error rate `wer`: the words that are wrong, missing or added, as a share of
        all words in `texts`. Letter case and punctuation are ignored, but "7" is not "seven". In
        Chinese and Japanese, each character counts as a word.
        """
        jiwer = import_extra("jiwer", "Counting word errors")

        def counts(sources: list[Any], wanted: list[str]) -> Iterator[tuple[int, int]]:
            references = [*map(normalized, as_texts(wanted))]
            found = [normalized(x.text) for x in self._transcripts(sources, **options)]
            result = jiwer.process_words(references, found)
            errors = result.substitutions + result.deletions + result.insertions
            yield errors, sum(len(reference.split()) for reference in references)

        runs = in_aligned_runs(counts, recordings=recordings, texts=texts)
        errors, words = map(sum, zip(*runs, strict=True))
        if not words:
            raise ValueError("Every one of the `texts` is blank.")
        return {"wer": errors / words}

    def _transcripts(
        self,
        recordings: Iterable[Any],
        language: str | None = None,
        sample_rate: int | None = None,
        find_speech: bool = True,
        timestamps: bool = False,
        batch_size: int = 32,
        progress: Progress = None,
        **options: Any,
    ) -> list[Transcript]:
        """`transcribe` without its notice, which a model that is being measured should not give."""
        given = as_recordings(recordings, sample_rate)
        code = self._language_code(language)
        return self._job(options, code, find_speech, timestamps, batch_size).run(given, progress)

    def _note_clips(self, lengths: Sequence[int]) -> None:
        """Training gives the samples in each of its clips, so that windows can be like them."""
        usual, longest = np.percentile(lengths, [50, 99], method="higher") / self.sample_rate
        earlier = self.clip_seconds[1] if self.clip_seconds else 0.0
        vars(self)["clip_seconds"] = [float(usual), max(float(longest), earlier)]

    def _language_code(self, given: str | None = None) -> str | None:
        """The one to transcribe in, or None to detect it."""
        only = "en" if self.first_timestamp_id is not None and not self.languages else None
        if not (given := given or self.language):
            return only
        code = str(given).lower().replace("_", "-").partition("-")[0]  # As in "en-US".
        if code in self.languages or code == only:
            return code
        if not self.languages:
            which = "knows only English" if only else "has no language codes"
            raise ValueError(f"This model {which}, so `language` cannot be {given!r:.40}.")
        raise ValueError(
            f"`language` must be one of the model's codes, but is {given!r:.40}. They are "
            f"{', '.join(sorted(self.languages))}."
        )

    def _job(
        self,
        arguments: Mapping[str, Any],
        language: str | None,
        find_speech: bool,
        times_clips: bool,
        batch_size: int,
    ) -> TranscriptionJob:
        options = self._options(arguments)
        if options.num_return_sequences != 1:
            raise ValueError("A recording has one transcript, so `num_return_sequences` must be 1.")
        has_times, window = self.first_timestamp_id is not None, self.window_seconds
        clips = None if has_times else Clips(*self.clip_seconds or (window, window))
        # A model from scratch may have learned any sounds, and not only speech.
        detector = VoiceDetector(self.sample_rate, not has_times, hears_all=not find_speech)
        seconds = _BATCH_SECONDS_IN_TURN if is_taking_turns() else _BATCH_SECONDS
        fitting = max(int(seconds / min(1.5 * clips.longest if clips else window, window)), 1)
        return TranscriptionJob(
            functools.partial(self._read, options),
            Cutter(detector, window, clips, self._threads),
            language,
            self.sample_rate,
            min(self._search_batch_size(batch_size, 1, options), fitting),
            has_times,
            times_clips,
            mends_clips=not (arguments.get("max_new_tokens") or options.min_new_tokens),
        )

    def _read(
        self, options: SearchOptions, windows: list[Window], language: str | None, is_timed: bool
    ) -> list[Reading]:
        options = options.updated(
            target_language_id=self.languages.get(language or "", 0), timestamps=is_timed or None
        )
        outputs = self._search(padded([window.samples for window in windows]), options)
        rows = zip(outputs["sequences"].tolist(), outputs["scores"].tolist(), windows, strict=True)
        codes = {token: code for code, token in self.languages.items()}
        readings = []
        for row, score, window in rows:
            ids = self._content(row)
            has_ended = any(x in self.tokenizer.end_ids for x in row) and len(ids) < self.max_length
            spans, rest = self._spans(ids, len(window))
            code = language or (codes.get(ids[0]) if ids else None)
            readings.append(Reading(spans, code, score, bool(ids) and not has_ended, rest))
        return readings

    def _spans(self, ids: list[int], length: int) -> tuple[list[Span], int | None]:
        """The texts between timestamp tokens, and the frame of a last one that opens no text."""
        first = self.first_timestamp_id or len(self.tokenizer)
        spans: list[Span] = []
        start, text, rest = 0, "", None
        for is_time, run in itertools.groupby(ids, lambda token: token >= first):
            if not is_time:
                text, rest = self.tokenizer.decode(run), None
                continue
            frames = [frames_in((token - first) * TIMESTAMP_SECONDS) for token in run]
            spans.append(Span(text, start, frames[0]))
            start, text, rest = frames[-1], "", frames[-1] if frames[1:] else None
        spans.append(Span(text, start, length))
        # What lies past the window's end was heard in its padding.
        return [span for span in spans if span.text.strip() and span.start < length], rest

    @property
    def _most_new_tokens(self) -> int:
        return self.max_length


def normalized(text: str) -> str:
    """As word errors are counted: in lower case, without punctuation, and with spaces between."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    kept = (" " if unicodedata.category(x)[0] in "PS" else x for x in text)
    return " ".join(word.strip() for word in words_of("".join(kept)))
