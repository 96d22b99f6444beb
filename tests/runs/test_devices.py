"""Several devices, and several processes on loopback, make the updates of one device."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run, run_code, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.slow

# An odd batch size, unequal padding, and a last batch of one row.
TRAIN = (
    "train translate --data ../pairs.tsv --validation ../pairs.tsv --epochs 2 --num-layers 1 "
    "--width 16 --batch-size 7 --output m.keras"
).split()

# Runs the command, and prints the rows that this process reads.
WATCHED = """
import sys
from keras_xformer.cli import main
from keras_xformer.training.datasets import Batches

read, rows = Batches._read, set()
Batches._read = lambda self, step, own: rows.update(own.tolist()) or read(self, step, own)
main(sys.argv[1:])
print("\\nrows", *sorted(rows))
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    pairs = zip(*word_pairs(22), strict=True)
    (folder / "pairs.tsv").write_text("\n".join(map("\t".join, pairs)), encoding="utf-8")

    def train(name, backend, *options):
        (folder / name).mkdir()
        result = run("-c", WATCHED, *TRAIN, *options, cwd=folder / name, KERAS_BACKEND=backend)
        assert result.returncode == 0, result.stderr
        return folder / name, result

    return train


def assert_same_model(*folders):
    ids = np.arange(4, 28).reshape(4, 6)
    found, expected = (kx.load(x / "m.keras", compile=False)([ids, ids]) for x in folders)
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.rehearsal
def test_two_devices_on_tensorflow(train):
    one, _ = train("tf1", "tensorflow", "--dropout", 0)  # Each device draws its own dropout.
    two, result = train("tf2", "tensorflow", "--dropout", 0, "--devices", 2)
    assert "Using 2 x " in result.stderr
    assert_same_model(two, one)


@pytest.fixture(scope="module")
def one_on_jax(train):
    return train("jax1", "jax")[0]


@pytest.mark.rehearsal
def test_two_devices_on_jax(train, one_on_jax):
    two, result = train("jax2", "jax", "--devices", 2)
    assert "Using 2 x " in result.stderr
    assert_same_model(two, one_on_jax)


@pytest.mark.rehearsal
def test_two_processes_on_jax(train, one_on_jax):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2]
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(train, f"p{i}", "jax", *cluster, "--process-id", i) for i in range(2)]
    (chief, first), (worker, second) = (job.result() for job in jobs)
    assert_same_model(chief, one_on_jax)
    assert not list(worker.iterdir())
    # The last batch has one row, which the second process repeats with no weight.
    assert [x.stdout.splitlines()[-1] for x in (first, second)] == ["rows 0 1 2 3", "rows 0 4 5 6"]


def test_pairs_meet_the_rivals_on_other_devices_and_unsafe_recipes_are_refused():
    code = """
        import keras, pytest, keras_xformer as kx
        from support import SMALL, tokenizer, word_pairs

        def loss(**options):
            keras.utils.set_random_seed(0)
            model = kx.SentenceEncoder(tokenizer(), **SMALL)
            model.compile(**options)
            return model.evaluate(model.dataset(*word_pairs(7)), verbose=0)

        with kx.distributed(2):
            two = loss()
            with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
                loss(gradient_accumulation_steps=2)
        assert two == pytest.approx(loss(), abs=1e-5)
    """
    run_code(code)
