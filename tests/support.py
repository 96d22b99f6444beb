"""What many tests share."""

import functools
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import keras_xformer as kx

TESTS = Path(__file__).parent
ROOT = TESTS.parent

WORDS = {
    "red": "rot",
    "green": "grün",
    "big": "groß",
    "cat": "Katze",
    "dog": "Hund",
    "house": "Haus",
    "and": "und",
    "small": "klein",
}


def word_pairs(count, seed=0):
    """Sentences of one to four different words, translated word by word."""
    generator = random.Random(seed)
    sentences = [generator.sample(list(WORDS), generator.randint(1, 4)) for _ in range(count)]
    return [" ".join(s) for s in sentences], [" ".join(map(WORDS.get, s)) for s in sentences]


@functools.cache
def tokenizer():
    sources, targets = word_pairs(200)
    return kx.Tokenizer.train(sources + targets, vocabulary_size=200)


def small_translator(**options):
    sizes = {"num_layers": 1, "width": 32, "num_heads": 2, "intermediate_dim": 48, "dropout": 0.0}
    return kx.Translator(tokenizer(), **{**sizes, **options})


def array(tensor):
    from keras import ops

    return ops.convert_to_numpy(tensor)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def randomize(layer, scale=0.3):
    """Leave no bias at 0 and no gain at 1, where a mistake could hide."""
    for i, weight in enumerate(layer.weights):
        weight.assign(scale * normal(*weight.shape, seed=i) + (weight.name == "gamma"))
    return layer


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def run(*command, cwd=None, stdin=None, **environment):
    """Run Python in a new process that can import these helpers."""
    return subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=cwd or TESTS,
        input=stdin,
        env={**os.environ, "PYTHONPATH": str(TESTS), **environment},
        capture_output=True,
        encoding="utf-8",
    )


def run_code(code, *arguments, **options):
    result = run("-c", textwrap.dedent(code), *arguments, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
