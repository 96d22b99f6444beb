"""Time the training of the presets beside PyTorch, in turns, on the same batches.

    python benchmarks/training.py MULTI30K_FOLDER tiny
    KERAS_BACKEND=jax python benchmarks/training.py MULTI30K_FOLDER base memory --peak-tflops 989

`base` and `memory` are meant for a GPU, and `--small` shrinks them to run anywhere.
"""

import argparse
import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_xformer as kx
from keras_xformer.data.batching import pad

TINY = {"preset": "tiny", "layers": 4, "width": 128, "heads": 4, "inner": 256}
TINY |= {"vocabulary": 5000, "policy": "float32"}
BASE = {"preset": "base", "layers": 6, "width": 512, "heads": 8, "inner": 2048}
BASE |= {"vocabulary": 37000, "policy": "mixed_bfloat16"}
SMALL = {"layers": 1, "width": 64, "inner": 128, "vocabulary": 1000}

# A job, and its engines. The first is the peer to which the ratios refer.
CASES = {
    "tiny": (TINY, ["torch", "torch-compiled", "translator"]),
    "base": (BASE, ["torch-compiled", "torch", "translator"]),
    "memory": (BASE, ["torch", "translator"]),
}


def corpus_batches(data, vocabulary, steps, tokens=None, places=(0.05, 0.95, 0.35, 0.65)):
    """Sentences of like length: 64 in a batch, or so many tokens on each side.

    The batches take turns among `places`, which are quantiles of the length.
    """
    texts = kx.read_parallel(data / "train.en", data / "train.de")
    tokenizer = kx.Tokenizer.train(texts.sources + texts.targets, vocabulary)
    pairs = list(zip(*map(tokenizer.encode_batch, texts), strict=True))
    pairs.sort(key=lambda pair: max(map(len, pair)))
    batches = []
    for step in range(steps):
        end = int(places[step % len(places)] * len(pairs))
        longest = max(map(len, pairs[end]))
        rows = tokens // longest if tokens else 64
        chosen = [pairs[max(end - step - i, 0)] for i in range(rows)]
        sources, labels = zip(*chosen, strict=True)
        targets = [[tokenizer.start_id, *row[:-1]] for row in labels]
        batches.append([pad(side, longest) for side in (sources, targets, labels)])
    return batches


def long_batches(vocabulary, length, rows):
    """Random ids, with padding in the last tenth of one row."""
    batch = np.random.default_rng(0).integers(4, vocabulary, (3, rows, length), np.int32)
    batch[:, 0, -length // 10 :] = 0
    return [list(batch)] * 2


def measure(job, batches, engines, rounds, deadline=None):
    """Each engine's answers, without the first, which includes compiling.

    It raises `TimeoutError` when `time.monotonic()` passes the `deadline`.
    """
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment |= {"PYTHONWARNINGS": "ignore", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path, processes = Path(folder, "job.npz"), {}
        np.savez(path, *(x for batch in batches for x in batch), job=json.dumps(job))
        for engine in engines:
            command = [sys.executable, Path(__file__).with_name("trainers.py"), engine, path]
            process = subprocess.Popen(command, env=environment | os.environ, **pipes)
            processes[engine] = stack.enter_context(process)
            stack.callback(process.terminate)  # One that is compiling would not see its input end.
        for process in processes.values():  # All compile at once.
            print(file=process.stdin, flush=True)
        for engine, process in processes.items():
            answer_of(engine, process, deadline)
        answers = {engine: [] for engine in engines}
        for _ in range(rounds):
            for engine, process in processes.items():
                print(file=process.stdin, flush=True)
                answers[engine].append(answer_of(engine, process, deadline))
    return answers


def answer_of(engine, process, deadline):
    if deadline:
        ready, _, _ = select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))
        if not ready:
            raise TimeoutError(f"The time ran out in a turn of {engine}.")
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{engine} ended with status {process.wait()}. Its error is above.")
    return json.loads(line)


def real_tokens(batches):
    """Of both sides, without padding."""
    return sum(int((batch[i] > 0).sum()) for batch in batches for i in (0, 2))


def flops(job, batches):
    """Of the products with weights, forward and backward, for real tokens only."""
    width, inner = job["width"], job["inner"]
    sources, targets = (sum(int((batch[i] > 0).sum()) for batch in batches) for i in (0, 2))
    block = 4 * width**2 + 2 * width * inner
    layers = job["layers"] * (block + 2 * width**2)  # Each side has half of the cross-attention.
    return 6 * ((sources + targets) * layers + targets * width * job["vocabulary"])


def report(title, job, batches, answers, peak_tflops):
    tokens = real_tokens(batches)
    peer = next(iter(answers))
    print(f"\n{title}: {tokens / len(batches) / 2:,.0f} real tokens a side in each step")
    print(f"| Engine | Tokens a second | Ratio to {peer} | GFLOP/s | Loss | Peak MB |")
    print("|---|---|---|---|---|---|")
    for engine, own in answers.items():
        seconds, peers = (np.array([x["seconds"] for x in xs]) for xs in (own, answers[peer]))
        ratios, rate = peers / seconds, flops(job, batches) / np.median(seconds)
        share = f", {rate / peak_tflops / 1e12:.0%} of the peak" if peak_tflops else ""
        print(
            f"| {engine} | {tokens / np.median(seconds):,.0f} | {np.median(ratios):.2f} "
            f"({ratios.min():.2f} to {ratios.max():.2f}) | {rate / 1e9:,.0f}{share} | "
            f"{own[-1]['loss']:.2f} | {own[-1]['peak'] / 1e6:,.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--engines", nargs="+", help="only these, with the peer first")
    parser.add_argument("--peak-tflops", type=float, help="the device's, from its data sheet")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40, help="in a round")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.cases:
        job, engines = CASES[name]
        job = job | SMALL if arguments.small else job
        if name == "memory":
            rows = 1 if arguments.small else 4
            runs = {f"length {n}": long_batches(job["vocabulary"], n, rows) for n in (512, 4096)}
        else:
            tokens = (500 if arguments.small else 25_000) if name == "base" else None
            runs = {
                name: corpus_batches(arguments.data, job["vocabulary"], arguments.steps, tokens)
            }
        for title, batches in runs.items():
            chosen = arguments.engines or engines
            answers = measure(job, batches, chosen, arguments.rounds)
            report(title, job, batches, answers, arguments.peak_tflops)


if __name__ == "__main__":
    main()
