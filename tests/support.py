"""What many tests share."""

import contextlib
import functools
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import tokenizers

import keras_xformer as kx
from keras_xformer.cli import main
from keras_xformer.tasks import TASKS

TESTS = Path(__file__).parent
ROOT = TESTS.parent
ON_EVERY_BACKEND = (TESTS / "layers", TESTS / "decoding")

TEXT_TASKS = [name for name, spec in TASKS.items() if spec.reads == "text"]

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


def word_pieces(texts, size, lowercase=False, min_frequency=2):
    """A vocabulary as BERT's, and the same one in every run.

    The trainer breaks ties by id, and would number the letters that continue a word at random.
    """
    engine = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    words = engine.pre_tokenizer.pre_tokenize_str(engine.normalize(" ".join(texts)))
    letters = sorted({f"##{letter}" for word, _ in words for letter in word[1:]})
    first = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    engine.train_from_iterator(
        texts, size, min_frequency, special_tokens=first, show_progress=False
    )
    return json.loads(engine.to_str())["model"]["vocab"]


@functools.cache
def tokenizer():
    sources, targets = word_pairs(200)
    return kx.Tokenizer.train(sources + targets, vocabulary_size=200)


def small_translator(**options):
    return kx.Translator(tokenizer(), **{**SMALL, **options})


def array(tensor):
    from keras import ops

    return ops.convert_to_numpy(tensor)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def randomize(layer, scale=0.3):
    """Leave no bias at 0 and no gain at 1, where a mistake could hide."""
    for i, weight in enumerate(layer.trainable_weights):
        weight.assign(scale * normal(*weight.shape, seed=i) + (weight.name == "gamma"))
    return layer


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    import pytest

    if isinstance(expected, list | tuple | np.ndarray):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == pytest.approx(expected, abs=1e-4)


# On models this small, JAX spends nearly all its time compiling. TensorFlow refuses these flags.
QUICK_JAX = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
}


def quick_start(**environment):
    """The environment of a new Python that can import these helpers, and starts sooner."""
    backend = environment.get("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "tensorflow"))
    start = {
        "PYTHONPATH": os.pathsep.join(map(str, [TESTS, TESTS / "startup"])),
        "ABSENT_MODULES": "jax pandas scipy torch" if backend == "tensorflow" else "",
    }
    if backend == "jax":
        start |= QUICK_JAX
    return {**os.environ, **start, **environment}


def run(*command, cwd=None, stdin=None, **environment):
    """Run Python in a new process that can import these helpers."""
    return subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=cwd or TESTS,
        input=stdin,
        env=quick_start(**environment),
        capture_output=True,
        encoding="utf-8",
    )


def shared(name, write):
    """A path that `write(path)` fills once for all files and workers. Tests must not change it."""
    path = Path(os.environ["KX_TEST_FILES"], name)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            temporary = Path(tempfile.mkdtemp(dir=path.parent), name)
            write(temporary)
            temporary.rename(path)
    return path


def export_and_load(model, path, **options):
    """`kx.load` of a new export.

    A SavedModel is opened once, for the export's verification and the test alike, since TensorFlow
    takes as long to load it and optimize its graphs as to write it.
    """
    import tensorflow as tf

    opened, load = [], tf.saved_model.load

    def keep(*arguments, **options):
        opened.append(load(*arguments, **options))
        return opened[-1]

    with mock.patch.object(tf.saved_model, "load", keep):
        model.export(path, **options)
    with mock.patch.object(tf.saved_model, "load", lambda _: opened[-1]):
        return kx.load(path)


def command(*arguments, cwd=".", stdin=""):
    """Run `keras-xformer` in this process, where Keras is loaded. It returns what `run` does.

    What native code writes is not seen, so a test of the command's silence needs `spawned`.
    """
    given = io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode())
    buffers = {"stdin": io.BufferedReader(given), "stdout": io.BytesIO(), "stderr": io.BytesIO()}
    streams = {k: io.TextIOWrapper(x, "utf-8", write_through=True) for k, x in buffers.items()}
    status = 0
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, **streams),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", DeprecationWarning)  # As Python does outside pytest.
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        try:
            main([*map(str, arguments)])
        except SystemExit as error:
            status = error.code
    written = (buffers[name].getvalue().decode() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(arguments, status, *written)


def after_reading(log):
    """What a command said after its account of how it read its file."""
    return re.sub(r"\ARead .*\n(  .*\n)+", "", log)


def spawned(*arguments, **options):
    """Run `keras-xformer` in a new process. Loading Keras there takes seconds."""
    return run("-m", "keras_xformer", *arguments, **options)


def run_code(code, *arguments, **options):
    result = run("-c", textwrap.dedent(code), *arguments, ABSENT_MODULES="", **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


SMALL = {"num_layers": 1, "width": 32, "num_heads": 2, "intermediate_dim": 48, "dropout": 0.0}

ANIMALS, COLOURS = ("cat", "dog"), ("red", "green")


def topics(text):
    """The labels of a sentence of `word_pairs`."""
    kinds = {"animal": ANIMALS, "colour": COLOURS}
    return [name for name, words in kinds.items() if set(words) & set(text.split())]


def entities(text):
    """The spans in a sentence of `word_pairs`. "big house" is one."""
    patterns = {"ANIMAL": "cat|dog", "PLACE": "(big )?house"}
    return sorted((*m.span(), label) for label, p in patterns.items() for m in re.finditer(p, text))


def questions(count, seed=0):
    """Questions, contexts and answers. A context names one animal and one colour at most."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        found = {
            "animal": generator.choice([*ANIMALS, ""]),
            "colour": generator.choice([*COLOURS, ""]),
        }
        words = [*filter(None, found.values()), *generator.sample(["big", "house", "small"], 2)]
        question = generator.choice(list(found))
        rows.append((question, " ".join(generator.sample(words, len(words))), found[question]))
    return [*map(list, zip(*rows, strict=True))]


def task_files(folder, count):
    """Write a small data file for each task."""
    texts = word_pairs(count)[0]
    pairs = zip(texts, texts[::-1], strict=True)
    files = {
        "entities.jsonl": [json.dumps({"text": t, "entities": entities(t)}) for t in texts],
        "classes.csv": [f"{t},{'cat' if 'cat' in t else 'other'}" for t in texts],
        "topics.tsv": ["text\tlabels", *(f"{t}\t{'|'.join(topics(t))}" for t in texts)],
        "text.txt": ["the cat", "got fat"] * count,
        "scored.csv": [f"{a},{b},{5 * (('cat' in a) == ('cat' in b))}" for a, b in pairs],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines))
    return folder


def run_portable_tests(backend, rest=False):
    """Run the `every_backend` tests on another backend, or else the `rest` of pure Keras code."""
    files = {  # Other files may import TensorFlow.
        path
        for path in TESTS.rglob("test_*.py")
        if path.parent in ON_EVERY_BACKEND or b"mark.every_backend" in path.read_bytes()
    }
    chosen = "every_backend and not rehearsal"
    if rest:
        needs_tensorflow = ("test_datasets.py", "test_pipelines.py")
        more = [*TESTS.glob("models/test_*.py"), *TESTS.glob("training/test_*.py")]
        files |= {path for path in more if path.name not in needs_tensorflow}
        chosen = f"not ({chosen})"
    options = ["-q", "-p", "no:cacheprovider", "-m", f"{chosen} and not hub"]  # The slow ones too.
    result = run("-m", "pytest", *options, *sorted(files), cwd=ROOT, KERAS_BACKEND=backend)
    assert result.returncode == 0, result.stdout[-6000:]


def gradients(function, *arrays):
    """Of a fixed mixture of the function's outputs, by each array, on any backend."""
    import keras
    from keras import ops

    def mixed(*values):
        y = function(*values)
        return ops.sum(y * ops.convert_to_tensor(normal(*y.shape, 1, seed=9)[..., 0]))

    values = [*map(ops.convert_to_tensor, arrays)]
    if keras.config.backend() == "jax":
        import jax

        return jax.grad(mixed, range(len(values)))(*values)
    if keras.config.backend() == "torch":
        import torch

        return torch.autograd.grad(mixed(*(x.requires_grad_() for x in values)), values)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(values)
        total = mixed(*values)
    return tape.gradient(total, values)
