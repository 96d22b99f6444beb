"""Time our ONNX files and Keras models beside their peers, in turns, on the same texts and threads.

    python benchmarks/serving.py DATA_FOLDER WORK_FOLDER [MODEL ...]

DATA_FOLDER holds newstest2014/test.{en,de} and stsb/{dev,test}.csv.
It needs Linux and the `benchmark` extra. Models in WORK_FOLDER are used again, so delete
our .onnx files there after a change to the exporter.

For llama.cpp, unpack the source package of llama-cpp-python, build it for this processor, and give
its folder in --llama-cpp:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-deps --target FOLDER/built FOLDER diskcache
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import sacrebleu
from engines import MODELS
from huggingface_hub import hf_hub_download
from multi30k import run
from tokenizers import Tokenizer

import keras_xformer as kx

PREFIX = "translate English to German: "
CONTEXTS = {"distilgpt2": (32, 512), "smollm2": (32, 512, 2048)}
NEW_TOKENS = 96

# After so long a prompt, the difference of two calls' times would be mostly noise. So all stream.
STREAMED_FROM = 1024

# What the peers of our other files are.
RIVALS = {"onnx-int8": ("ctranslate2-int8", "llama.cpp-q8_0"), "onnx-int4": ("llama.cpp-q4_0",)}

# The first of each is the peer to which the others' ratios refer.
_WRITERS = ("ctranslate2", "onnx", "ctranslate2-int8", "onnx-int8")
LLAMA_CPP = ("llama.cpp-q8_0", "llama.cpp-q4_0")
ENGINES = {
    "t5-small": _WRITERS,
    "distilgpt2": _WRITERS,
    "smollm2": (*_WRITERS, "onnx-int4", *LLAMA_CPP),
    "minilm": ("published", "onnx", "onnx-int8"),
}


def spread_over(texts, count):
    return texts[:: len(texts) // count][:count]


def cases(name, data):
    """The requests to time, by title."""
    news = kx.read_lines(data / "newstest2014/test.en")
    if name == "minilm":
        texts = spread_over(kx.read_scored_pairs(data / "stsb/test.csv").first + news, 512)
        return {"512 sentences, batch 32": {"texts": texts, "batch_size": 32}}
    if name == "t5-small":
        return {
            f"{beams} beam{'s' * (beams > 1)}, batch {size}": {
                "texts": [PREFIX + text for text in spread_over(news, count)],
                **{"batch_size": size, "beams": beams, "least": 0, "most": 200},
            }
            for beams in (4, 1)
            for size, count in ((1, 16), (32, 192))
        }
    return {
        f"{NEW_TOKENS} tokens after {length:,}": greedy(
            [news_of(name, news, length)], NEW_TOKENS + 1, stream=length >= STREAMED_FROM
        )
        for length in CONTEXTS[name]
    }


def greedy(texts, count, **more):
    return {"texts": texts, "batch_size": 1, "beams": 1, "least": count, "most": count} | more


def news_of(name, lines, length):
    """The first so many tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name], "tokenizer.json"))
    return tokenizer.decode(tokenizer.encode(" ".join(lines[:length])).ids[:length])


def file_of(engine, name, work):
    """That of an engine's weights."""
    if engine.startswith("onnx"):
        return work / f"{name}{engine.removeprefix('onnx').replace('-', '.')}.onnx"
    if engine in LLAMA_CPP:
        return work / f"{name}.{engine.partition('-')[2]}.gguf"
    return work / f"{name}.{engine}/model.bin"


def convert(name, work, engine, llama_cpp):
    if (path := file_of(engine, name, work)).exists():
        return
    if engine.startswith("onnx"):
        kind = engine.partition("-")[2]
        options = ("--quantize", kind, "--sample", work / f"{name}.sample.txt") if kind else ()
        run("export", MODELS[name], path, *options)
    elif engine.startswith("ctranslate2"):
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(MODELS[name], copy_files=["tokenizer.json"])
        converter.convert(str(path.parent), quantization=engine.partition("-")[2] or "float32")
    elif engine in LLAMA_CPP:
        if not (whole := work / f"{name}.f32.gguf").exists():
            folder = Path(hf_hub_download(MODELS[name], "model.safetensors")).parent
            script = llama_cpp / "vendor/llama.cpp/convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, script, folder, "--outtype", "f32", "--outfile", whole], check=True
            )
        import llama_cpp as library

        settings = library.llama_model_quantize_default_params()
        settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{engine.partition('-')[2].upper()}")
        if library.llama_model_quantize(bytes(whole), bytes(path), settings):
            sys.exit(f"llama.cpp could not write {path}.")


def bandwidth(threads):
    """The most bytes a second that so many threads read from memory, far beyond the caches."""
    parts, best = [np.ones(2**26, np.float32) for _ in range(threads)], math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - began)
    return sum(part.nbytes for part in parts) / best


def ask(process, request):
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def measure(name, request, processes, rounds):
    """For each engine: its speed in each round, and its last answer.

    A language model's speed is that of the tokens after the first, whose time is measured apart.
    """
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name], "tokenizer.json"))
    speeds, answers = {engine: [] for engine in processes}, {}
    for process in processes.values():  # To warm it up.
        ask(
            process,
            greedy(["The cat"], 3)
            if name in CONTEXTS
            else request | {"texts": request["texts"][:2]},
        )
    for _ in range(rounds):
        for engine, process in processes.items():
            first = 0
            if name in CONTEXTS and not request["stream"]:
                first = ask(process, greedy(request["texts"], 1))["seconds"]
            answers[engine] = answer = {"first": first} | ask(process, request)
            count = NEW_TOKENS if name in CONTEXTS else len(request["texts"])
            if name == "t5-small":
                count = sum(map(len, tokenizer.encode_batch(answer["results"])))
            speeds[engine].append(count / (answer["seconds"] - answer["first"]))
    return speeds, answers


def agreement(found, expected):
    if isinstance(found[0], str):
        same = sum(
            a.replace(" ", "") == b.replace(" ", "") for a, b in zip(found, expected, strict=True)
        )
        return f"{same} of {len(found)}"
    return f"cosine {(np.array(found) * expected).sum(axis=1).min():.4f}"


def ratio(own, peer):
    ratios = np.divide(own, peer)
    return f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def report(title, speeds, answers):
    peer = next(iter(speeds))
    print(
        f"\n{title}\n| Engine | Each second | Ratio to {peer} | To its rivals "
        "| Same as it | First token, ms | Peak MB |"
    )
    print("|---|---|---|---|---|---|---|")
    for engine, own in speeds.items():
        rivals = [f"{x}: {ratio(own, speeds[x])}" for x in RIVALS.get(engine, ()) if x in speeds]
        cells = (
            engine,
            f"{statistics.median(own):.1f}",
            ratio(own, speeds[peer]),
            ", ".join(rivals),
            agreement(answers[engine]["results"], answers[peer]["results"]),
            round(1000 * answers[engine]["first"]) or "",
            round(answers[engine]["peak"]),
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_files(name, arguments, processes):
    """Each file's size, the speed at which memory could deliver it, and its perplexity."""
    news, rate = (
        kx.read_lines(arguments.data / "newstest2014/test.en"),
        bandwidth(arguments.threads),
    )
    texts = [news_of(name, news[start:], 256) for start in range(1000, 3000, 250)]
    print(f"\n{name}, with memory read at {rate / 1e9:.1f} GB a second")
    print("| Engine | MB | Readings a second | Perplexity on news |\n|---|---|---|---|")
    for engine, process in processes.items():
        if (path := file_of(engine, name, arguments.work)).exists():
            size, perplexity = path.stat().st_size, ""
            if not engine.startswith("ctranslate2"):
                perplexity = f"{ask(process, {'texts': texts, 'perplexity': True})['results']:.2f}"
            print(f"| {engine} | {size / 1e6:.0f} | {rate / size:.0f} | {perplexity} |", flush=True)


def report_hosting(name, arguments, processes):
    """Streams against plain calls, a batch against its prompts one by one, and a long prompt."""
    news = kx.read_lines(arguments.data / "newstest2014/test.en")
    short = greedy([news_of(name, news, 32)], NEW_TOKENS)
    mixed = greedy([news_of(name, news[n:], n) for n in (301, 150, 40, 12, 1)], 24)
    pairs = {
        "streamed, to plain": (short, short | {"stream": True}),
        "in a batch, to singly": (mixed, mixed | {"batch_size": 32}),
    }
    if name == "smollm2" and "onnx" in processes:  # First, since a process's peak never falls.
        answer = ask(processes["onnx"], greedy([news_of(name, news, 8000)], 4))
        print(
            f"onnx: 8,000 tokens in {answer['seconds']:.0f} s, at a peak of {answer['peak']:.0f} MB"
        )
    for engine in (x for x in processes if x.startswith("onnx")):
        for title, requests in pairs.items():
            times = [
                [ask(processes[engine], x)["seconds"] for x in requests]
                for _ in range(arguments.rounds)
            ]
            print(f"{engine}: speed {title}: {ratio(*zip(*times, strict=True))}", flush=True)


def report_bleu(data, count, processes):
    sources, targets = kx.read_parallel(
        data / "newstest2014/test.en", data / "newstest2014/test.de"
    )
    texts, targets = [PREFIX + text for text in sources[:count]], targets[:count]
    request = {"texts": texts, "batch_size": 32, "beams": 4, "least": 0, "most": 200}
    for engine, process in processes.items():
        answer = ask(process, request)
        bleu = sacrebleu.corpus_bleu(answer["results"], [targets], force=True).score
        print(f"{engine}: BLEU {bleu:.2f}, in {answer['seconds']:.0f} s", flush=True)
        if engine == "onnx":
            whole = ask(process, request | {"shortlist": False})["results"]
            changed = sum(a != b for a, b in zip(answer["results"], whole, strict=True))
            bleu = sacrebleu.corpus_bleu(whole, [targets], force=True).score
            print(
                f"Without the shortlist: BLEU {bleu:.2f}, and {changed} results differ", flush=True
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--engines", nargs="+", help="only these, with the peer first")
    parser.add_argument(
        "--bleu",
        type=int,
        nargs="?",
        const=3003,
        help="score t5-small on newstest2014, or its start",
    )
    parser.add_argument("--hosting", action="store_true", help="time streams and mixed batches")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="see above")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    work = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    if arguments.llama_cpp:
        sys.path.append(built := str(arguments.llama_cpp / "built"))
        os.environ["PYTHONPATH"] = os.pathsep.join([built, os.environ.get("PYTHONPATH", "")])
    # Quantisation is fitted on other sentences than those that are timed or scored.
    sample = spread_over(kx.read_scored_pairs(arguments.data / "stsb/dev.csv").first, 32)
    for name in arguments.models or MODELS:
        lines = [PREFIX * (name == "t5-small") + text for text in sample]
        (work / f"{name}.sample.txt").write_text("\n".join(lines), encoding="utf-8")
        usual = [x for x in ENGINES[name] if arguments.llama_cpp or x not in LLAMA_CPP]
        for engine in (engines := arguments.engines or usual):
            convert(name, work, engine, arguments.llama_cpp)
        with contextlib.ExitStack() as stack:
            command = [sys.executable, Path(__file__).with_name("engines.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes = {
                engine: stack.enter_context(
                    subprocess.Popen(
                        [*command, engine, name, work, str(arguments.threads)], **pipes
                    )
                )
                for engine in engines
            }
            if arguments.bleu and name == "t5-small":
                report_bleu(arguments.data, arguments.bleu, processes)
                continue
            if arguments.hosting and name in CONTEXTS:
                report_hosting(name, arguments, processes)
                continue
            for title, request in cases(name, arguments.data).items():
                report(f"{name}, {title}", *measure(name, request, processes, arguments.rounds))
            if name in CONTEXTS:
                report_files(name, arguments, processes)


if __name__ == "__main__":
    main()
