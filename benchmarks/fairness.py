"""The largest request of each route: how long it holds up small ones, and how it ends.

    python benchmarks/fairness.py DATA_FOLDER WORK_FOLDER [CASE ...]

The folders are those of `server.py`. It needs Linux. For each case it prints:

- The most that a small request takes longer than on the idle server: one to the same model, and
  one to another. That is a chat of 16 tokens, or beside a language model a translation.
- The seconds from the hang-up until the process uses no CPU.
- The resident memory before, at its peak, and a second after the hang-up.
- The seconds to exit, from SIGTERM and a hang-up, and from a second Ctrl-C.
"""

import argparse
import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from http_client import connected, resident_megabytes, started
from model_files import convert

import keras_xformer as kx

GOLDEN = Path(__file__).parents[1] / "tests/golden"
SERVE = (sys.executable, "-m", "keras_xformer", "serve")
PREDICT, CHAT, COMPLETIONS = "/v1/predict", "/v1/chat/completions", "/v1/completions"
TINY = {"tagger": GOLDEN / "3/tagger.onnx", "filler": GOLDEN / "3/masked_language_model.onnx"}
SENTENCE, QUESTION = "The museum opens at nine.", "When does it open?"
TO_GERMAN = "translate English to German: "


class Case(NamedTuple):
    """`small` has the fields that make the `large` request a small one."""

    model: str
    path: str
    large: dict
    small: dict


def asking(text):
    return [{"role": "user", "content": text}]


def cases(news):
    whole = " ".join(news * 12)

    def texts(count, characters):
        return [whole[i * characters : (i + 1) * characters] for i in range(count)]

    def tokens(count):
        return {"min_tokens": count, "max_tokens": count}

    def predict(model, large, small=SENTENCE, **options):
        few = {"max_new_tokens": 16} if "num_beams" in options else {}
        fields = {"inputs": large, "options": options}
        return Case(model, PREDICT, fields, {"inputs": [small], "options": few})

    (longest,), (prompt,) = texts(1, 499_000), texts(1, 33_000)  # Near SmolLM2's 8,192 tokens.
    most = {"num_beams": 16, "min_new_tokens": 8192, "max_new_tokens": 8192}
    one_reply = {"n": 1, **tokens(16)}
    return {
        "answer": predict("answerer", [[QUESTION, longest]] * 7, [QUESTION, SENTENCE]),
        "tag": predict("tagger", ["red cat and big dog " * 12_000] * 16, "red cat"),
        "fill": predict("filler", ["red [MASK] " * 12] * 2048, "red [MASK]", top_k=10),
        "embed": Case(
            "minilm", "/v1/embeddings", {"input": texts(2048, 1800)}, {"input": SENTENCE}
        ),
        "rerank": Case(
            "reranker",
            "/v1/rerank",
            {"query": QUESTION, "documents": texts(2048, 1800), "truncate": True},
            {"documents": [SENTENCE]},
        ),
        "beams": predict("t5-small", texts(32, 1800), TO_GERMAN + SENTENCE, truncate=True, **most),
        "document": Case(
            "t5-small",
            "/v1/translate_document",
            {"text": longest.replace(". ", ".\n\n**A** ")[:499_000], "format": "markdown"},
            {"text": SENTENCE},
        ),
        "generate": predict("smollm2", texts(2048, 60), **most),
        "prompts": Case(
            "smollm2",
            COMPLETIONS,
            {"prompt": texts(128, 29_000), "truncate": True, **tokens(512)},
            {"prompt": SENTENCE, **one_reply},
        ),
        "choices": Case(
            "smollm2",
            CHAT,
            {"messages": asking(prompt), "n": 16, **tokens(64)},
            {"messages": asking(QUESTION), **one_reply},
        ),
        "reply": Case(
            "smollm2",
            CHAT,
            {"messages": asking(SENTENCE), "n": 16, **tokens(8000)},
            {"messages": asking(QUESTION), **one_reply},
        ),
        "responses": Case(
            "smollm2",
            "/v1/responses",
            {"input": prompt, "max_output_tokens": 8192},
            {"input": QUESTION, "max_output_tokens": 16},
        ),
    }


def bystander_of(model):
    """A small request to another model, which needs the cores for a while."""
    if model == "smollm2":
        return PREDICT, {"model": "t5-small", "inputs": [TO_GERMAN + SENTENCE]}
    return CHAT, {"model": "smollm2", "messages": asking(QUESTION), "max_tokens": 16}


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


async def seconds_for(port, path, body):
    async with connected(port) as connection:
        began = time.perf_counter()
        reply = await connection.ask(path, body)
        assert connection.status == 200, reply
        return time.perf_counter() - began


@contextlib.asynccontextmanager
async def running(port, path, body):
    """The request is sent again whenever it is answered. At the end, its client hangs up."""

    async def ask():
        while True:
            await seconds_for(port, path, body)

    task = asyncio.create_task(ask())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError, OSError, EOFError):
            await task


async def seconds_until_idle(process):
    """Until the first quarter of a second in which it uses under a tenth of a core."""
    began, samples = time.perf_counter(), []
    while len(samples) < 6 or samples[-1][1] - samples[-6][1] > 0.025:
        samples.append((time.perf_counter() - began, cpu_seconds(process)))
        await asyncio.sleep(0.05)
    return samples[-6][0]


async def seconds_until_exit(process):
    began = time.perf_counter()
    while process.poll() is None:
        await asyncio.sleep(0.01)
    assert process.returncode == 0, process.returncode
    return time.perf_counter() - began


async def measured(case, work, seconds):
    """The figures of one row."""
    large = case.path, {"model": case.model, **case.large}
    small = [(case.path, large[1] | case.small), bystander_of(case.model)]
    names = [body["model"] for _, body in small]
    files = [f"{name}={TINY.get(name) or convert('onnx', name, work)}" for name in names]
    quiet = {"stderr": subprocess.DEVNULL}

    async with started(*SERVE, *files, **quiet) as (process, port):
        alone = [min([await seconds_for(port, *x) for _ in range(2)]) for x in small]
        await seconds_until_idle(process)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak of loading.
        before, worst = resident_megabytes(process), [0, 0]
        async with running(port, *large):
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                for place, request in enumerate(small):
                    await asyncio.sleep(0.3)
                    extra = await seconds_for(port, *request) - alone[place]
                    worst[place] = max(worst[place], extra)
        idle, _ = await asyncio.gather(seconds_until_idle(process), asyncio.sleep(1))
        memory = before, peak_megabytes(process), resident_megabytes(process)
        async with running(port, *large):
            await asyncio.sleep(1)
            process.send_signal(signal.SIGTERM)
        terminated = await seconds_until_exit(process)

    async with started(*SERVE, files[0], **quiet) as (process, port), running(port, *large):
        for pause in (1, 0.2):
            await asyncio.sleep(pause)
            process.send_signal(signal.SIGINT)
        interrupted = await seconds_until_exit(process)
    return [
        *(f"{x:.2f}" for x in (*worst, idle)),
        " / ".join(f"{x:,.0f}" for x in memory),
        *(f"{x:.2f}" for x in (terminated, interrupted)),
    ]


async def fairness(work, news, names=(), seconds=5):
    """Prints a table, with a row for each case."""
    known = cases(news)
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no case {min(unknown)}. There are: {', '.join(known)}.")
    waits = "Extra wait, same model, s | Another model, s | Idle after, s"
    print(f"| Case | Route | {waits} | Memory, MB | SIGTERM, s | Two Ctrl-C, s |")
    for name in names or known:
        figures = await measured(known[name], work, seconds)
        print(f"| {name} | `{known[name].path}` | {' | '.join(figures)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases(['']))}")
    parser.add_argument("--seconds", type=float, default=5, help="before the client hangs up")
    arguments = parser.parse_args()
    news = kx.read_lines(arguments.data / "newstest2014/test.en")
    asyncio.run(fairness(arguments.work, news, arguments.cases, arguments.seconds))


if __name__ == "__main__":
    main()
