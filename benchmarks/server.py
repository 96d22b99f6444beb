"""Measure `keras-xformer serve`, from clients on the same machine.

    python benchmarks/server.py DATA_FOLDER WORK_FOLDER [PART ...]

The folders are those of `serving.py`, whose files are used again. For llama.cpp's server, run that
first with --llama-cpp, and give a natively built `llama-server` in --llama-server.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jsonschema
from fairness import fairness
from http_client import connected, started
from model_files import convert, file_of
from serving import news_of, spread_over
from soak import soak
from turns import ratio

import keras_xformer as kx

ROOT = Path(__file__).parents[1]
SERVE = (sys.executable, "-m", "keras_xformer", "serve", "--threads", 2)
CHAT, NEW_TOKENS = "/v1/chat/completions", 96


def exported(name, arguments):
    return convert("onnx", name, arguments.work)


def asking(text, count=NEW_TOKENS, history=()):
    """Greedy. Each server has its own way to rule out an early end."""
    messages = [*history, {"role": "user", "content": text}]
    return {"messages": messages, "temperature": 0, "max_tokens": count, "min_tokens": count}


async def timed_reply(port, body, is_ours, delay=0):
    """The text, the seconds to its first piece, and the seconds to its last."""
    await asyncio.sleep(delay)
    async with connected(port) as connection:
        began = time.perf_counter()
        text, times = await connection.stream(
            CHAT, body if is_ours else body | {"ignore_eos": True}
        )
    return text, times[0] - began, times[-1] - began


async def chat_round(port, is_ours, news):
    """Each timed request has news of its own, which no cache holds."""
    bodies = [asking(f"Explain: {' '.join(line.split()[:12])}") for line in news[:20]]
    began = time.perf_counter()
    together = await asyncio.gather(*(timed_reply(port, x, is_ours) for x in bodies[:8]))
    eight = 8 * NEW_TOKENS / (time.perf_counter() - began)
    alone = [await timed_reply(port, body, is_ours) for body in bodies[16:]]
    again = [await timed_reply(port, body, is_ours) for body in bodies[:4]]
    short = [x | {"max_tokens": 40, "min_tokens": 40} for x in bodies[8:16]]
    *others, late = await asyncio.gather(
        *(timed_reply(port, x, is_ours) for x in short[:7]),
        timed_reply(port, short[7], is_ours, delay=0.3 * 8 * 40 / eight),
    )
    first = asking(news_of("smollm2", news[20:], 2000), 16)
    reply, cold, _ = await timed_reply(port, first, is_ours)
    history = [*first["messages"], {"role": "assistant", "content": reply}]
    _, warm, _ = await timed_reply(port, asking("Sum that up in a line.", 4, history), is_ours)
    return {
        "Tokens a second, 1 client": NEW_TOKENS / statistics.mean(x[2] for x in alone),
        "Tokens a second, 8 clients": eight,
        "Of 4 texts, the same as alone": sum(
            a[0] == b[0] for a, b in zip(together[:4], again, strict=True)
        ),
        "A late request's first token, s": late[1],
        "The others' end after it came, s": min(x[2] for x in others) - 0.3 * 8 * 40 / eight,
        "First token after 2,000 tokens, s": cold,
        "The next turn's, s": warm,
    }


async def chat(arguments, news):
    servers = {"onnx": (*SERVE, exported("smollm2", arguments))}
    if (int8 := file_of("onnx-int8", "smollm2", arguments.work)).exists():
        servers["onnx-int8"] = (*SERVE, int8)
    for kind in ("f32", "q8_0") if arguments.llama_server else ():
        model = file_of(f"llama.cpp-{kind}", "smollm2", arguments.work)
        settings = ("--threads", 2, "--parallel", 8, "--ctx-size", 8 * 2560, "--host", "127.0.0.1")
        servers[f"llama.cpp-{kind}"] = (arguments.llama_server, "--model", model, *settings)
    rounds = {name: [] for name in servers}
    for start in range(0, 200 * arguments.rounds, 200):
        for name, command in servers.items():
            async with started(*command, stderr=subprocess.DEVNULL) as (_, port):
                await timed_reply(port, asking("Hello", 4), is_ours := name.startswith("onnx"))
                rounds[name].append(await chat_round(port, is_ours, news[start:]))
    print(f"| SmolLM2 | {' | '.join(servers)} |")
    for title in rounds["onnx"][0]:
        medians = (statistics.median(x[title] for x in own) for own in rounds.values())
        print(f"| {title} | {' | '.join(f'{x:.3g}' for x in medians)} |")


async def embeddings(arguments, news):
    path = exported("minilm", arguments)
    texts = spread_over(kx.read_scored_pairs(arguments.data / "stsb/test.csv").first + news, 2048)
    model, direct, served, extra = kx.load(path, threads=2), [], [], []
    bodies = [json.dumps({"input": x, "encoding_format": "base64"}).encode() for x in texts]

    def seconds(function, *given, **options):
        began = time.perf_counter()
        function(*given, **options)
        return time.perf_counter() - began

    async def client(port, own):
        times = []
        async with connected(port) as connection:
            for body in own:
                began = time.perf_counter()
                await connection.ask("/v1/embeddings", body)
                times.append(time.perf_counter() - began)
                assert connection.status == 200
        return times

    unsorted = []
    async with started(*SERVE, path) as (_, port):
        for _ in range(arguments.rounds + 1):  # The first warms both up.
            direct.append(len(texts) / seconds(model.embed, texts, batch_size=32))
            batches = (texts[start : start + 32] for start in range(0, len(texts), 32))
            unsorted.append(len(texts) / sum(seconds(model.embed, x) for x in batches))
            calls = [seconds(model.embed, [text]) for text in texts[::8]]
            await asyncio.sleep(0.5)  # Until this process's threads have stopped spinning.
            began, queue = time.perf_counter(), iter(bodies)
            await asyncio.gather(*(client(port, queue) for _ in range(16)))
            served.append(len(texts) / (time.perf_counter() - began))
            requests = await client(port, bodies[::8])
            extra.append(statistics.median(requests) - statistics.median(calls))
            await asyncio.sleep(0.5)
    print(f"MiniLM, 16 clients: {statistics.median(served[1:]):.0f} sentences a second")
    print(f"To `embed` on each 32 as they come: {ratio(served[1:], unsorted[1:])}")
    print(f"To one `embed` of all, in sorted batches of 32: {ratio(served[1:], direct[1:])}")
    print(f"A lone request takes {1000 * statistics.median(extra[1:]):.2f} ms more than the call")


def fields(**properties):
    whole = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **whole}


WORD = {"type": "string", "maxLength": 16}
NODE = fields(name=WORD, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
SCHEMAS = {
    "a person": fields(
        name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}
    ),
    "a sentiment": fields(
        sentiment={"enum": ["good", "bad", "très bien"]}, sure={"type": "boolean"}
    ),
    "a list of fruit": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    "a price": fields(price={"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.5}),
    "an address": fields(place=fields(city=WORD, code={"type": "string", "pattern": r"^\d{5}$"})),
    "an event": fields(
        day={"type": "string", "format": "date"}, ip={"type": "string", "format": "ipv4"}
    ),
    "a linked list": {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    "a pet": {
        "oneOf": [
            fields(kind={"const": "cat"}, lives={"enum": [7, 9]}),
            fields(kind={"const": "dog"}),
        ]
    },
    "a point": {
        "type": "array",
        "prefixItems": [WORD, {"type": "integer", "multipleOf": 5}],
        "items": False,
    },
    "a book": fields(title=WORD, pages={"type": ["integer", "null"]}) | {"required": ["title"]},
}


async def schemas(arguments, news):
    """Samples until 20 replies for each schema have ended within their limit."""
    counts = Counter()

    async def sample(port, subject, schema):
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {
            "messages": [{"role": "user", "content": f"Write {subject} as JSON."}],
            **{"response_format": form, "temperature": 1.0, "max_tokens": 100},
        }
        async with connected(port) as connection:
            for seed in range(1000):
                (choice,) = json.loads(await connection.ask(CHAT, body | {"seed": seed}))["choices"]
                counts[subject, choice["finish_reason"]] += 1
                if choice["finish_reason"] == "stop":
                    text = choice["message"]["content"]
                    counts["valid"] += (is_valid := validator.is_valid(json.loads(text)))
                    if not is_valid:
                        print(f"Not {subject}: {text}", flush=True)
                if counts[subject, "stop"] == 20:
                    return

    async with started(*SERVE, exported("smollm2", arguments)) as (_, port):
        await asyncio.gather(*(sample(port, *item) for item in SCHEMAS.items()))
    ended, cut = (sum(counts[subject, x] for subject in SCHEMAS) for x in ("stop", "length"))
    print(
        f"{counts['valid']} of {ended} replies satisfy their schema. {cut} more reached the limit."
    )


async def light(arguments, news):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([f"{folder}/bin/pip", "install", "-q", ROOT / "light"], check=True)
        size = int(subprocess.check_output(["du", "-sB1", folder]).split()[0])
        command = (f"{folder}/bin/keras-xformer", "serve", arguments.translator)
        began = time.perf_counter()
        async with started(*command) as (_, port), connected(port) as connection:
            await connection.ask("/v1/predict", {"inputs": ["A dog runs."]})
            assert connection.status == 200
            seconds = time.perf_counter() - began
    print(f"The light install takes {size / 1e6:.0f} MB, and first answers after {seconds:.2f} s")


async def soaking(arguments, news):
    files = (exported(name, arguments) for name in ("smollm2", "minilm", "t5-small"))
    await soak((*SERVE, *files), news, 60 * arguments.minutes)


async def taking_turns(arguments, news):
    await fairness(arguments.work, news)


PARTS = {
    "chat": chat,
    "embeddings": embeddings,
    "schemas": schemas,
    "fairness": taking_turns,
    "light": light,
    "soak": soaking,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM")
    parser.add_argument(
        "--translator", default=ROOT / "tests/golden/2/translator.onnx", help="for light"
    )
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    news = kx.read_lines(arguments.data / "newstest2014/test.en")
    for part in arguments.parts or PARTS:
        asyncio.run(PARTS[part](arguments, news))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
