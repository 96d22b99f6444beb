"""A loaded model under Ctrl-C and `multiprocessing`."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import TESTS, quick_start, run_code

import keras_xformer as kx

GOLDEN = TESTS / "golden"
LONG = {"min_new_tokens": 250, "max_new_tokens": 250, "num_beams": 256}  # A minute, for 32 texts.


def send_later(number, seconds=0.2):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()
    return time.monotonic() + seconds


@pytest.fixture(autouse=True)
def usual_handler():
    """A job in the background of a shell ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("suffix", [".onnx", pytest.param("", marks=pytest.mark.slow)])
def test_ctrl_c_ends_a_search_and_the_model_goes_on(suffix):
    model = kx.load(GOLDEN / f"2/translator{suffix}")
    for _ in range(2):  # TensorFlow spends its first call on optimizing.
        sent = send_later(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            model.translate(["red cat"] * 32, **LONG)
        assert time.monotonic() - sent < 1
        assert model.translate(["red cat"]) == ["rot Katze"]
        assert time.monotonic() - sent < 15  # The search was cancelled, and not only left.


def test_an_event_loop_still_gets_its_signals_and_the_search_its_result():
    model, heard = kx.load(GOLDEN / "2/translator.onnx"), []
    options = LONG | {"num_beams": 64}

    async def search():
        for number in (signal.SIGINT, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, heard.append, number)
            send_later(number, 0.02)
        found = model.translate(["red cat"], **options)
        await asyncio.sleep(0.1)
        return found

    assert asyncio.run(search()) == model.translate(["red cat"], **options)
    assert sorted(heard) == [signal.SIGINT, signal.SIGUSR1]
    assert signal.set_wakeup_fd(-1) == -1


def test_ctrl_c_ends_a_command():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in LONG.items()]
    line = [sys.executable, "-m", "keras_xformer", "predict", GOLDEN / "2/translator.onnx", *flags]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, env=quick_start(), bufsize=0, **pipes) as process:
        process.stdin.write(b"\n")
        process.stdout.readline()  # It has loaded the model.
        process.stdin.write(b"red cat\n" * 32)
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(2) == 130
        assert process.stderr.read().strip() == b"Error: Interrupted."


WORKERS = """
import multiprocessing, sys
import keras_xformer as kx

def inherited(_):
    return model.classify(["red cat"])

def replaced(_):
    global model
    model = None
    model = kx.load(sys.argv[1], **options)
    return inherited(_)

def outcome(pool, job):
    try:
        return pool.apply_async(job, [["red cat"]]).get(60)[0].label == label
    except (RuntimeError, ValueError) as error:
        return "forked" in str(error) and "refused"

options = {"threads": int(sys.argv[2])} if sys.argv[2:] else {}
model = kx.load(sys.argv[1], **options)
label = inherited(0)[0].label
for job in (inherited, replaced, model.classify):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(outcome(pool, job))
with multiprocessing.get_context("spawn").Pool(1, len, [[model]]) as pool:
    print(outcome(pool, model.classify))
assert inherited(0)[0].label == label
"""


@pytest.mark.parametrize(
    ("arguments", "forked"),
    [
        ("1/classifier.onnx 2", "True"),
        pytest.param("1/classifier.onnx 1", "True", marks=pytest.mark.slow),
        pytest.param("3/classifier.tflite 2", "True", marks=pytest.mark.slow),
        pytest.param("1/classifier", "refused", marks=pytest.mark.slow),
        pytest.param("1/classifier.keras", "refused", marks=pytest.mark.rehearsal),
    ],
)
def test_a_pool_works_or_raises_and_leaves_nothing(arguments, forked, tmp_path):
    printed = run_code(WORKERS, *arguments.split(), cwd=GOLDEN, TMPDIR=str(tmp_path))
    assert printed.split() == [forked] * 3 + ["True"]
    assert not [*tmp_path.iterdir()]
