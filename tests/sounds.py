"""Made-up speech, files of it, and a transcriber whose search is a script that understands it."""

import functools
import io
import itertools
from typing import ClassVar

import av
import numpy as np
import tokenizers

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.tasks.transcribe import TranscriptionMethods

RATE = 16_000

# A word is told by its length, which survives any codec, and shows if the word is cut in two.
WORDS = {"red": 0.30, "green": 0.38, "cat": 0.46, "dog": 0.54, "rot": 0.62, "Hund.": 0.70}
ENGLISH = list(WORDS)[:4]
_VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)]


@functools.cache
def word(name, rate=RATE):
    """A falling voice that glides from one vowel to another. Alone, it passes for speech."""
    times = np.arange(round(WORDS[name] * rate)) / rate
    share, index = times / times[-1], list(WORDS).index(name)
    pitch = 150 - 45 * share + 8 * np.sin(5 * share)
    first, second = (np.array(_VOWELS[(index + i) % 4])[:, None] for i in (0, 1))
    formants = first + (second - first) * (1 - np.cos(np.pi * share)) / 2
    phase, wave = 2 * np.pi * np.cumsum(pitch) / rate, 0
    for harmonic in range(1, 25):
        gains = np.abs(
            formants**2 / (formants**2 - (harmonic * pitch) ** 2 + 90j * harmonic * pitch)
        )
        wave = wave + gains.prod(axis=0) / harmonic * np.sin(harmonic * phase)
    wave = wave / np.sqrt(np.convolve(wave**2, np.ones(rate // 50) / (rate // 50), "same"))
    return (0.1 * wave * np.clip(np.minimum(times, times[-1] - times) / 0.01, 0, 1)).astype("f4")


def spoken(script, rate=RATE):
    """The samples of words and pauses, as in `"red 0.5 cat"`, and when each word begins."""
    pieces, starts = [], []
    for part in script.split():
        if part in WORDS:
            starts.append(sum(map(len, pieces)) / rate)
        pieces.append(word(part, rate) if part in WORDS else np.zeros(round(float(part) * rate)))
    return np.concatenate(pieces, dtype="f4"), starts


def talk(sentences, seed=0):
    """A script: sentences of two to four words, with short gaps inside and pauses between."""
    random = np.random.default_rng(seed)
    return " ".join(
        " 0.1 ".join(random.choice(ENGLISH, random.integers(2, 5))) + f" {random.uniform(0.4, 1.2)}"
        for _ in range(sentences)
    )


def in_turns(languages):
    """A script with a sentence of about three seconds for each code, as in `"en de de"`."""
    sentences = {"en": "red dog cat green dog cat red", "de": "rot Hund. Hund. rot rot"}
    return " 0.6 ".join(sentences[code].replace(" ", " 0.1 ") for code in languages.split())


def text_of(script):
    return " ".join(part for part in script.split() if part in WORDS)


def encoded(samples, rate=RATE, format="wav", codec="pcm_s16le", layout="mono", begins=0):
    """A file's bytes. `samples` is mono, or has a row for each channel."""
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        if codec == "libmp3lame":  # At its default, FFmpeg may lack room for the last frames.
            stream.codec_context.bit_rate = 64_000
        rows = np.ascontiguousarray(np.atleast_2d(samples).T, "f4").reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(rows, "flt", layout)
        frame.sample_rate, frame.pts = rate, round(begins * rate)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def heard(samples):
    """Each word in a row of samples, with its start and end. One that is cut is a "?"."""
    steps = samples[: len(samples) // 160 * 160].reshape(-1, 160).std(axis=1)
    changes = np.diff(steps > steps.max() / 3, prepend=False, append=False)
    edges = (np.flatnonzero(changes) / 100).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        yield next((x for x in WORDS if abs(WORDS[x] - (end - start)) < 0.035), "?"), start, end


PIECES = [*WORDS, "?", "<end>", "<en>", "<de>"]
END, FIRST_TIME = PIECES.index("<end>"), len(PIECES)


class Scripted(TranscriptionMethods):
    """It behaves as Whisper does. A window is German if it begins with a German word.

    Attributes:
        calls: The batch and the options of each search.
        spoil: Changes a window's words. It may return tokens instead.
        translates: Whether a word of another language becomes a "?", and lowers the score.
    """

    sample_rate, window_seconds, max_length = RATE, 8.0, 100
    languages: ClassVar = {"en": END + 1, "de": END + 2}
    first_timestamp_id, translates = FIRST_TIME, False

    def __init__(self, **settings):
        engine = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({x: i for i, x in enumerate(PIECES)}, "?")
        )
        engine.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        engine.add_special_tokens(PIECES[END:])
        size = FIRST_TIME + 1501
        self.tokenizer = CheckpointTokenizer(engine.to_str(), size=size, pad_id=END, end_ids=[END])
        self.search_options, self.calls, self.spoil = {}, [], lambda words: words
        vars(self).update(settings)

    def _run(self, batch, options=None, cache=None):
        assert batch.dtype == np.float32 and batch.shape[1] <= self.window_seconds * RATE
        self.calls.append((batch, options))
        rows = [self._row(samples, options)[: self.max_length] for samples in batch]
        sequences = np.array([*itertools.zip_longest(*rows, fillvalue=END)]).T
        wrong = [row.count(PIECES.index("?")) / max(sum(x < END for x in row), 1) for row in rows]
        return {"sequences": sequences, "scores": -0.25 - self.translates * np.array(wrong)}

    def _row(self, samples, options):
        words = list(heard(samples))
        detected = self.languages.get("en" if words[0][0] in ENGLISH else "de")
        row = [options.target_language_id or detected] if self.languages else []
        if self.translates:
            is_english = row == [self.languages["en"]]
            words = [(x if (x in ENGLISH) == is_english else "?", *own) for x, *own in words]
        words = self.spoil(words)
        if words and isinstance(words[0], int):
            return row + words
        for index, (name, start, end) in enumerate(words):
            opens = not index or start - words[index - 1][2] > 0.3
            closes = index == len(words) - 1 or words[index + 1][1] - end > 0.3
            # Like Whisper's, its times are rough.
            row += [time_id(max(start - 0.4, 0))] * (opens and options.timestamps)
            row += [PIECES.index(name), *[time_id(end - 0.2)] * (closes and options.timestamps)]
        return [*row, END]


def time_id(seconds):
    return FIRST_TIME + int(seconds / 0.02 + 0.25)


def from_scratch(**settings):
    return Scripted(languages={}, first_timestamp_id=None, **settings)
