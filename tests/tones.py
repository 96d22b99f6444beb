"""A language of three words, each a tone, which a tiny transcriber learns in seconds."""

import wave

import numpy as np

PITCHES = {"low": 300, "middle": 900, "high": 2200}
WORD_SECONDS, GAP_SECONDS = 0.16, 0.04


def spoken(text, rate=8000, seed=0):
    """Its samples, with some noise, at a loudness and a pitch that the seed decides."""
    random = np.random.default_rng(seed)
    times, gap = np.arange(round(WORD_SECONDS * rate)) / rate, np.zeros(round(GAP_SECONDS * rate))
    stretch, loudness = random.uniform(0.9, 1.1), random.uniform(0.1, 0.6)
    words = [np.sin(2 * np.pi * PITCHES[x] * stretch * times) for x in text.split()]
    samples = np.concatenate([part for word in words for part in (word, gap)])
    return (loudness * (samples + random.normal(0, 0.003, len(samples)))).astype(np.float32)


def examples(count, rate=8000, seed=0, most_words=3):
    """Recordings, as pairs of samples and their rate, and their texts."""
    random = np.random.default_rng(seed)
    sizes = random.integers(1, most_words + 1, count)
    texts = [" ".join(random.permutation([*PITCHES])[:size]) for size in sizes]
    return [(spoken(x, rate, (seed, i)), rate) for i, x in enumerate(texts)], texts


def write_wave(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())
    return path


def padded(rows, length=None):
    length = length or max(map(len, rows))
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])
