"""The tasks of `everyday.py`: each one's checkpoint, inputs and peer, and its files."""

import csv
import json
import random
import re
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from engines import MODELS
from huggingface_hub import snapshot_download
from model_files import checkpoint, convert
from speech import synthesise

PREFIX = "translate English to German: "
PUBLISHED = "Xenova/all-MiniLM-L6-v2"
LABELS = ["O", *(f"{mark}-{kind}" for kind in ("PER", "ORG", "LOC") for mark in "BI")]
LABELLED = {"id2label": dict(enumerate(LABELS))}


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def paragraphs(data):
    """XQuAD's, of 100 to 150 words, each with its first question and that question's answer."""
    articles = json.loads((data / "xquad/xquad.en.json").read_bytes())["data"]
    for paragraph in (x for article in articles for x in article["paragraphs"]):
        text, asked = " ".join(paragraph["context"].split()), paragraph["qas"][0]
        if 100 <= len(text.split()) <= 150:
            yield text, asked["question"].strip(), asked["answers"][0]["text"]


def news(data, least, most):
    """Pairs of English and German, where the English has so many words."""
    sides = [(data / f"newstest2014/test.{x}").read_text("utf-8").split("\n") for x in ("en", "de")]
    return [pair for pair in zip(*sides, strict=True) if least <= len(pair[0].split()) <= most]


def texts(data, long):
    return [x[0] for x in (paragraphs(data) if long else news(data, 8, 12))]


def prompts(data, long):
    """They stop within a sentence. After a whole one, the model writes only line ends."""
    return [text.rsplit(" ", 3)[0] for text in texts(data, long)]


def masked(data, long):
    return [text.replace(" the ", " [MASK] ", 1) for text in texts(data, long) if " the " in text]


def questions(data, long):
    """With a whole paragraph, or with its first 20 words."""
    words = None if long else 20
    return [[asked, " ".join(text.split()[:words])] for text, asked, _ in paragraphs(data)]


def sources(data, long):
    return [PREFIX + x for x, _ in (news(data, 30, 40) if long else news(data, 8, 12))]


def photos(data, long, work):
    """JPEG files cut from scikit-learn's two, at 500 by 375 pixels, which is usual in ImageNet."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    whole, paths = load_sample_images().images, [work / f"photo-{i}.jpg" for i in range(8)]
    for index, path in enumerate(paths):
        part = whole[index % 2][5 * index :, 15 * index :][:375, :500]
        Image.fromarray(part).save(path, quality=90)
    return [*map(str, paths)]


def recordings(data, long, work):
    """One sentence of news, or two minutes of them, read out by piper."""
    minutes = 2 if long else 0
    if not (path := work / f"speech-{minutes}.flac").exists():
        synthesise(data / "newstest2014/test.en", path, minutes)
    return [str(path)]


def scored_pairs(data):
    return [[first, second, float(x)] for first, second, x in table(data / "stsb/test.csv")]


def valued_pairs(data):
    return [[pair, score] for *pair, score in scored_pairs(data)]


def unlabelled(data):
    return [[text] for text in texts(data, long=False)]


def tagged(data):
    """Each capitalised word stands in for a name."""
    names = re.compile(r"(?<= )[A-Z][a-z]+\b")
    return [[x, [[*y.span(), "PER"] for y in names.finditer(x)]] for x in texts(data, long=False)]


def answered(data):
    """The context is the answer, with up to 15 words on each side."""
    for text, asked, answer in paragraphs(data):
        around = re.search(rf"(\S+ ){{0,15}}\S*{re.escape(answer)}\S*( \S+){{0,15}}", text)
        if around:
            yield [asked, around[0], answer]


def translated(data):
    return [[PREFIX + source, target] for source, target in news(data, 8, 12)]


class Task(NamedTuple):
    model: str  # Among `MODELS`.
    method: str
    peer: str  # A function in `task_sides.py`.
    inputs: Callable[..., list]  # From the data folder: the long ones, or the short ones.
    counts: tuple[int, ...]  # The inputs of a round, for each of `SIZES` that it is timed at.
    options: dict = {}  # noqa: RUF012
    reads_files: bool = False  # Then `inputs` writes them into the work folder. Node decodes none.


TASKS = {
    "embed": Task("minilm", "embed", "sentence_transformers", texts, (20, 24, 256)),
    "classify": Task("minilm", "classify", "transformers", texts, (20, 24)),
    "tag": Task("minilm", "tag", "transformers", texts, (20, 24)),
    "fill": Task("minilm", "fill", "transformers", masked, (20, 24)),
    "regress": Task("reranker", "estimate", "sentence_transformers", questions, (20, 24)),
    "answer": Task("answerer", "answer", "transformers", questions, (8, 6)),
    "translate": Task("t5-small", "translate", "ctranslate2", sources, (2, 4), {"num_beams": 4}),
    "generate": Task(
        "distilgpt2", "generate", "ctranslate2", prompts, (1, 4), {"max_new_tokens": 16}
    ),
    "classify-image": Task("vit", "classify", "transformers", photos, (4, 8), reads_files=True),
    "transcribe": Task(
        "whisper-base", "transcribe", "faster_whisper", recordings, (1, 1), {"num_beams": 5}, True
    ),
}

# A call on each short input, one call on all the long ones, and one on sentences of mixed length.
SIZES = ("one", "long", "many")

# For the tasks whose checkpoint needs another head: transformers' class, and its settings.
HEADS = {
    "classify": ("AutoModelForSequenceClassification", LABELLED),
    "tag": ("AutoModelForTokenClassification", LABELLED),
    "fill": ("AutoModelForMaskedLM", {}),
    "regress": ("AutoModelForSequenceClassification", {"problem_type": "regression"}),
}

# What makes a task's examples for `fit`, the size of a batch, and the steps in a round.
# The rows `fine-tune` and `lora` are those of the other two tasks.
FITS = {
    "embed": (scored_pairs, 32, 3),
    "tag": (tagged, 32, 5),
    "fill": (unlabelled, 32, 4),
    "regress": (valued_pairs, 32, 3),
    "answer": (answered, 8, 2),
    "translate": (translated, 16, 2),
}


def rounds_of(name, size, data, work):
    """Yields each round's calls. Each round has other texts, so that no cache can help."""
    task, chance = TASKS[name], random.Random(0)
    if size == "many":
        inputs = [first for first, *_ in scored_pairs(data)]
    elif task.reads_files:
        inputs = task.inputs(data, size == "long", work)
    else:
        inputs = task.inputs(data, size == "long")
    if size == "one":
        yield [[chance.choice(inputs)]]  # A cold start ends with the first result.
    while True:
        chosen = chance.sample(inputs, task.counts[SIZES.index(size)])
        yield [[x] for x in chosen] if size == "one" else [chosen]


def checkpoint_of(name, work):
    """A folder that both sides open, so that neither waits for the Hub. A new head is random."""
    task, folder = TASKS[name], work / f"{name}.checkpoint"
    if name not in HEADS:
        return checkpoint(task.model)
    if not folder.exists():
        import transformers

        transformers.set_seed(0)
        (kind, settings), hub_name = HEADS[name], MODELS[task.model]
        model = getattr(transformers, kind).from_pretrained(hub_name, **settings)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(hub_name).save_pretrained(folder)
    return folder


def file_of(name, form, work):
    """The task's "checkpoint", or its "onnx" or "savedmodel", or a peer's. Each is made once."""
    if form == "checkpoint":
        return checkpoint_of(name, work)
    if form == "transformers_js":
        return snapshot_download(PUBLISHED, allow_patterns=["*.json", "onnx/model.onnx"])
    if form == "ctranslate2":
        return convert(form, TASKS[name].model, work)
    path = work / (f"{name}.onnx" if form == "onnx" else f"{name}-{form}")
    if not path.exists():
        command = ["-m", "keras_xformer", "export", checkpoint_of(name, work), path]
        subprocess.run([sys.executable, *command, "--task", name], stdout=sys.stderr, check=True)
    return path
