"""Time our ONNX files and Keras models beside their peers, in turns, on the same texts and threads.

    python benchmarks/serving.py DATA_FOLDER WORK_FOLDER [MODEL ...]

DATA_FOLDER holds newstest2014/test.{en,de} and stsb/{dev,test}.csv.
It needs Linux and the `benchmark` extra. Models in WORK_FOLDER are used again, so delete
our .onnx files there after a change to the exporter.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import sacrebleu
from engines import MODELS
from huggingface_hub import hf_hub_download
from multi30k import run
from tokenizers import Tokenizer

import keras_xformer as kx

PREFIX = "translate English to German: "

# The first of each is the peer to which the others' ratios refer.
_WRITERS = ("ctranslate2", "onnx", "ctranslate2-int8", "onnx-int8", "transformers")
ENGINES = {
    "t5-small": (*_WRITERS, "keras"),
    "distilgpt2": _WRITERS,
    "smollm2": _WRITERS,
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
    greedy = {"texts": spread_over(news, 3), "batch_size": 1, "beams": 1}
    return {
        "48 tokens, batch 1": greedy | {"least": 48, "most": 48},
        "first token": greedy | {"texts": spread_over(news, 12), "least": 1, "most": 1},
    }


def convert(name, work, engines):
    for engine, options in (("onnx", ()), ("onnx-int8", ("--quantize", "int8"))):
        path = work / f"{name}{'.int8' * bool(options)}.onnx"
        if engine in engines and not path.exists():
            run("export", MODELS[name], path, *options, *sample_option(name, work, options))
    for engine, quantization in (("ctranslate2", None), ("ctranslate2-int8", "int8")):
        if engine in engines and not (folder := work / f"{name}.{engine}").exists():
            from ctranslate2.converters import TransformersConverter

            converter = TransformersConverter(MODELS[name], copy_files=["tokenizer.json"])
            converter.convert(str(folder), quantization=quantization)


def sample_option(name, work, quantizing):
    return ("--sample", work / f"{name}.sample.txt") if quantizing else ()


def ask(process, request):
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def measure(name, request, processes, rounds):
    """For each engine: its speed in each round, and its last answer."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name], "tokenizer.json"))
    speeds, answers = {engine: [] for engine in processes}, {}
    for process in processes.values():
        ask(process, request | {"texts": request["texts"][:2]})  # To warm it up.
    for _ in range(rounds):
        for engine, process in processes.items():
            answers[engine] = answer = ask(process, request)
            count = len(request["texts"]) * request.get("most", 1)
            if name == "t5-small":
                count = sum(map(len, tokenizer.encode_batch(answer["results"])))
            speeds[engine].append(count / answer["seconds"])
    return speeds, answers


def agreement(found, expected):
    if isinstance(found[0], str):
        same = sum(
            a.replace(" ", "") == b.replace(" ", "") for a, b in zip(found, expected, strict=True)
        )
        return f"{same} of {len(found)}"
    return f"cosine {(np.array(found) * expected).sum(axis=1).min():.4f}"


def report(title, speeds, answers):
    peer = next(iter(speeds))
    print(f"\n{title}\n| Engine | Each second | Ratio to {peer} | Same as it | Peak MB |")
    print("|---|---|---|---|---|")
    for engine, own in speeds.items():
        ratios = np.divide(own, speeds[peer])
        ratio = f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        same = agreement(answers[engine]["results"], answers[peer]["results"])
        cells = (
            engine,
            f"{statistics.median(own):.1f}",
            ratio,
            same,
            round(answers[engine]["peak"]),
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_bleu(data, processes):
    sources, targets = kx.read_parallel(
        data / "newstest2014/test.en", data / "newstest2014/test.de"
    )
    texts = [PREFIX + text for text in sources]
    for engine, process in processes.items():
        answer = ask(
            process, {"texts": texts, "batch_size": 32, "beams": 4, "least": 0, "most": 200}
        )
        bleu = sacrebleu.corpus_bleu(answer["results"], [targets], force=True).score
        print(f"{engine}: BLEU {bleu:.2f}, in {answer['seconds']:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--engines", nargs="+", help="only these, with the peer first")
    parser.add_argument("--bleu", action="store_true", help="score t5-small on all of newstest2014")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    work = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    # int8 is fitted on other sentences than those that are timed or scored.
    sample = spread_over(kx.read_scored_pairs(arguments.data / "stsb/dev.csv").first, 32)
    for name in arguments.models or MODELS:
        lines = [PREFIX * (name == "t5-small") + text for text in sample]
        (work / f"{name}.sample.txt").write_text("\n".join(lines), encoding="utf-8")
        engines = arguments.engines or ENGINES[name]
        convert(name, work, engines)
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
                report_bleu(arguments.data, processes)
                continue
            for title, request in cases(name, arguments.data).items():
                report(f"{name}, {title}", *measure(name, request, processes, arguments.rounds))


if __name__ == "__main__":
    main()
