"""Time our ONNX files beside their peers, in turns, on the same texts and threads.

    python benchmarks/serving.py DATA_FOLDER WORK_FOLDER [PART ...]

DATA_FOLDER holds newstest2014/test.{en,de}, stsb/{dev,test}.csv and xquad/xquad.en.json.
It needs Linux and the `benchmark` extra. Models in WORK_FOLDER are used again, so delete
our .onnx files there after a change to the exporter.

For llama.cpp, unpack the source package of llama-cpp-python, build it for this processor, and give
its folder in --llama-cpp:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-deps --target FOLDER/built FOLDER diskcache

To compare with another release of this package, give a Python that has it in --baseline. It makes
and runs its own files, in WORK_FOLDER/baseline.
"""

import argparse
import collections
import functools
import json
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import sacrebleu
from model_files import checkpoint, size_of
from tokenizers import Tokenizer
from turns import UNSPECULATED, in_turn, ratio, report, running

import keras_xformer as kx

PREFIX = "translate English to German: "
LENGTHS = {"distilgpt2": (32, 512), "smollm2": (32, 512, 2048)}

# Their search is inside their graph, and a stream would slow it down.
UNSTREAMED = ("baseline", "onnx-portable")

CHATS_IN_A_ROUND = 2
CHATS = {
    "Rewriting": "Rewrite this paragraph:\n\n{paragraph}",
    "Proofreading": "Correct any spelling mistakes in this paragraph:\n\n{paragraph}",
    "Summarising": "Summarise this paragraph:\n\n{paragraph}",
    "Essays": "Write an essay about {topic}.",
}


def spread_over(texts, count):
    return texts[:: len(texts) // count][:count]


@functools.cache
def tokenizer_of(name):
    return Tokenizer.from_file(str(checkpoint(name) / "tokenizer.json"))


def news_of(name, lines, length):
    """The first so many tokens."""
    tokenizer = tokenizer_of(name)
    return tokenizer.decode(tokenizer.encode(" ".join(lines[:length])).ids[:length])


def greedy(texts, count, **more):
    request = {"texts": texts, "batch_size": 1, "beams": 1, "least": count, "most": count}
    return request | {"speculate": False} | more


def new_table():
    return collections.defaultdict(lambda: collections.defaultdict(list))


def afresh(engine, request):
    """An engine may keep its last prompt's KV cache, so it is first given another."""
    engine(greedy(["#"], 1, stream=True))
    return engine(request)


def steps(engines, name, news, arguments):
    """A language model's speed after prompts of news, without speculation, and its memory."""
    writing, reading, peaks = new_table(), new_table(), new_table()
    for length in arguments.lengths or LENGTHS[name]:
        for turn in range(arguments.rounds):
            prompt = [news_of(name, news[200 * turn :], length)]
            for label, engine in in_turn(engines, turn):
                if label.startswith(UNSTREAMED):
                    first = afresh(engine, greedy(prompt, 1))["seconds"]
                    answer = afresh(engine, greedy(prompt, 1 + arguments.tokens))
                else:
                    answer = afresh(engine, greedy(prompt, 1 + arguments.tokens, stream=True))
                    first = answer["first"]
                speed = arguments.tokens / (answer["seconds"] - first)
                writing[f"After {length:,}"][label].append(speed)
                reading[f"Of {length:,}"][label].append(length / first)
                peaks[f"After {length:,}"][label] = [answer["peak"]]
    report("New tokens a second", writing)
    report("Prompt tokens a second", reading, digits=0)
    report("Peak MB", peaks, digits=0)
    opening = {label: [engine.opening] for label, engine in engines.items()}
    report("Seconds", {"To import, open and write 3 tokens": opening}, digits=2)


def chat_subjects(data, count):
    """From so many of XQuAD's articles, the title and the paragraph nearest to 80 words."""
    articles = json.loads((data / "xquad/xquad.en.json").read_bytes())["data"]
    for article in spread_over(articles[::-1], count):
        paragraphs = (x["context"] for x in article["paragraphs"])
        paragraph = min(paragraphs, key=lambda text: abs(len(text.split()) - 80))
        yield {"paragraph": paragraph, "topic": article["title"].replace("_", " ")}


def chat(engines, name, news, arguments):
    """Greedy replies, with speculation and without. Each round has prompts of its own."""
    players = {label: (engine, {}) for label, engine in engines.items()}
    for label in (x for x in engines if x.startswith("onnx")):
        players[label + UNSPECULATED] = (engines[label], {"speculate": False})
    subjects = list(chat_subjects(arguments.data, CHATS_IN_A_ROUND * arguments.rounds))
    request = {"chat": True, "stream": True, "beams": 1, "most": 1 + arguments.tokens}
    writing, whole, texts = new_table(), new_table(), collections.defaultdict(list)

    def count(answers, key):
        return sum(max(len(tokenizer_of(name).encode("".join(x[key]))), 1) for x in answers)

    for turn in range(arguments.rounds):
        for kind, wording in CHATS.items():
            answers = collections.defaultdict(list)
            for index, subject in enumerate(subjects[turn :: arguments.rounds]):
                asked = request | {"texts": [wording.format(**subject)]}
                for label, (engine, options) in in_turn(players, index):
                    answers[label].append(afresh(engine, asked | options))
            for label, own in answers.items():
                seconds, first = (sum(x[key] for x in own) for key in ("seconds", "first"))
                tokens = count(own, "results")
                writing[kind][label].append((tokens - count(own, "first_text")) / (seconds - first))
                whole[kind][label].append(tokens / seconds)
                texts[label] += (x["results"] for x in own)
    report("New tokens a second, after the first", writing)
    report("The same, with the prompt's time", whole)
    for label in (x for x in engines if x + UNSPECULATED in players):
        same = sum(a == b for a, b in zip(texts[label], texts[label + UNSPECULATED], strict=True))
        print(f"{label}: {same} of {len(texts[label])} replies are the same without speculation")


def bandwidth(threads):
    """The most bytes a second that so many threads read from memory, far beyond the caches."""
    parts, best = [np.ones(2**26, np.float32) for _ in range(threads)], math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - began)
    return sum(part.nbytes for part in parts) / best


def perplexity(engines, name, news, arguments):
    """Of 2,048 tokens of news. Also each file's size, and how often memory could deliver it."""
    rate, table = bandwidth(arguments.threads), new_table()
    texts = [news_of(name, news[start:], 256) for start in range(1000, 3000, 250)]
    for label, engine in engines.items():
        table["Perplexity"][label] = [engine({"texts": texts, "perplexity": True})["results"]]
        table["MB"][label] = [size_of(engine.path) / 1e6]
        table["Bandwidth limit, tokens a second"][label] = [rate / size_of(engine.path)]
    report(f"With memory read at {rate / 1e9:.1f} GB a second", table, digits=2)
    if "onnx" in engines:
        own = table["Perplexity"]
        print(
            *(f"{x}: {ratio(own[x], own['onnx'])} of float32's perplexity" for x in own), sep="\n"
        )


def batches(engines, name, news, arguments):
    """A long prompt, streams against plain calls, and a batch against its prompts one by one."""
    short = greedy([news_of(name, news, 32)], arguments.tokens)
    mixed = greedy([news_of(name, news[n:], n) for n in (301, 150, 40, 12, 1)], 24)
    pairs = {
        "streamed, to plain": (short, short | {"stream": True}),
        "in a batch, to singly": (mixed, mixed | {"batch_size": 32}),
    }
    if name == "smollm2" and "onnx" in engines:  # First, since a process's peak never falls.
        answer = engines["onnx"](greedy([news_of(name, news, 8000)], 4))
        print(
            f"onnx: 8,000 tokens in {answer['seconds']:.0f} s, peaking at {answer['peak']:.0f} MB"
        )
    for label, engine in engines.items():
        for title, requests in pairs.items():
            rounds = range(arguments.rounds)
            times = [[afresh(engine, x)["seconds"] for x in requests] for _ in rounds]
            print(f"{label}: speed {title}: {ratio(*zip(*times, strict=True))}", flush=True)


def translating(texts, beams=4, batch_size=32):
    texts = [PREFIX + text for text in texts]
    return {"texts": texts, "batch_size": batch_size, "beams": beams, "least": 0, "most": 200}


def translate(engines, name, news, arguments):
    speeds, peaks, agreement = new_table(), new_table(), []
    for beams in (4, 1):
        for size, count in ((1, min(16, arguments.sentences)), (32, arguments.sentences)):
            title, texts = f"{beams} beam{'s' * (beams > 1)}, batch {size}", {}
            for turn in range(arguments.rounds):
                for label, engine in in_turn(engines, turn):
                    answer = engine(translating(spread_over(news, count), beams, size))
                    tokens = sum(map(len, tokenizer_of(name).encode_batch(answer["results"])))
                    speeds[title][label].append(tokens / answer["seconds"])
                    peaks["Peak"][label] = [answer["peak"]]
                    texts[label] = [text.replace(" ", "") for text in answer["results"]]
            first, *others = texts
            for label in others:
                same = sum(map(str.__eq__, texts[first], texts[label]))
                agreement.append(f"{title}: {same} of {label}'s {count} are the same as {first}'s")
    report("Tokens a second", speeds)
    report("MB", peaks, digits=0)
    print(*agreement, sep="\n")


def bleu(engines, name, news, arguments):
    """On all of newstest2014."""
    references = [kx.read_lines(arguments.data / "newstest2014/test.de")]
    for label, engine in engines.items():
        found = engine(translating(news))["results"]
        print(f"{label}: BLEU {sacrebleu.corpus_bleu(found, references, force=True).score:.2f}")
        if label == "onnx":
            exact = engine(translating(news) | {"shortlist": False})["results"]
            changed = sum(a != b for a, b in zip(found, exact, strict=True))
            score = sacrebleu.corpus_bleu(exact, references, force=True).score
            print(f"Without the shortlist: BLEU {score:.2f}, and {changed} results differ")


def embed(engines, name, news, arguments):
    texts = spread_over(kx.read_scored_pairs(arguments.data / "stsb/test.csv").first + news, 512)
    speeds, vectors = new_table(), {}
    for turn in range(arguments.rounds):
        for label, engine in in_turn(engines, turn):
            answer = engine({"texts": texts, "batch_size": 32})
            speeds["Batch 32"][label].append(len(texts) / answer["seconds"])
            vectors[label] = np.array(answer["results"])
    report("Sentences a second", speeds)
    first, *others = vectors
    for label in others:
        cosine = (vectors[label] * vectors[first]).sum(axis=1).min()
        print(f"{label}: a cosine of {cosine:.4f} with {first}, at worst")


# Each part's model, which is None for --language-model, and its usual engines.
_WRITERS = ("onnx", "onnx-int8", "llama.cpp-q8_0", "genai-int8")
PARTS = {
    steps: (None, (*_WRITERS, "baseline", "onnx-portable")),
    chat: (None, ("onnx", "onnx-int8", "llama.cpp-q8_0", "llama.cpp+lookup-q8_0")),
    perplexity: (None, _WRITERS),
    batches: (None, ("onnx", "onnx-int8")),
    translate: ("t5-small", ("onnx", "baseline", "ctranslate2")),
    bleu: ("t5-small", ("onnx",)),
    embed: ("minilm", ("published", "onnx", "onnx-int8")),
}
USUAL_PARTS = ("steps", "chat", "perplexity", "translate")


def parsed():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(x.__name__ for x in PARTS)}")
    parser.add_argument("--engines", nargs="+", help="like onnx-int4 or genai-int4")
    parser.add_argument("--skip", nargs="+", default=[], help="engines to leave out")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="see above")
    parser.add_argument("--baseline", type=os.path.abspath, metavar="PYTHON", help="see above")
    parser.add_argument("--language-model", choices=LENGTHS, default="smollm2")
    parser.add_argument("--lengths", type=int, nargs="+", help="of the prompts in `steps`")
    parser.add_argument("--tokens", type=int, default=96, help="to write after the first")
    parser.add_argument("--sentences", type=int, default=192, help="to translate at batch 32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    return parser.parse_args()


def main():
    arguments, parts = parsed(), {part.__name__: part for part in PARTS}
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.llama_cpp:
        sys.path.append(built := str(arguments.llama_cpp.absolute() / "built"))
        paths = [built, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    given = {"llama.cpp": arguments.llama_cpp, "baseline": arguments.baseline}
    absent = tuple(family for family, value in given.items() if not value)
    news = kx.read_lines(arguments.data / "newstest2014/test.en")
    # Quantisation is fitted on other sentences than those that are timed or scored.
    sample = spread_over(kx.read_scored_pairs(arguments.data / "stsb/dev.csv").first, 32)
    for part in [parts[title] for title in arguments.parts or USUAL_PARTS]:
        name, usual = PARTS[part]
        name = name or arguments.language_model
        lines = [PREFIX * (name == "t5-small") + text for text in sample]
        (arguments.work / f"{name}.sample.txt").write_text("\n".join(lines), encoding="utf-8")
        labels = arguments.engines or [x for x in usual if not x.startswith(absent)]
        labels = [label for label in labels if label not in arguments.skip]
        first_request = {
            "t5-small": translating(sample[:2]),
            "minilm": {"texts": sample, "batch_size": 32},
        }.get(name, greedy(["The cat"], 3))
        with running(labels, name, first_request, arguments) as engines:
            print(f"\n{name}: {part.__name__}", flush=True)
            part(engines, name, news, arguments)


if __name__ == "__main__":
    main()
