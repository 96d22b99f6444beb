"""Known examples, in each tool's layout and in each format that holds it, come back exactly."""

import bz2
import json
import lzma
import random
from xml.sax.saxutils import escape

import pyarrow
import pytest
from pyarrow import parquet

import keras_xformer as kx

WORDS = "the cat, Größe it's 12 <b> & 猫 \U0001f408 Oslo #1 Lima".split()
CLASSES = ["0", "1", "2"]


def sentence(chance):
    return " ".join(["so", *chance.sample(WORDS, chance.randint(3, 6))])


def pair(chance):
    return sentence(chance), sentence(chance)


def classed(chance):
    return sentence(chance), chance.choice(CLASSES)


def multi_labelled(chance):
    return sentence(chance), sorted(chance.sample(CLASSES, chance.randint(1, 2)))


def tagged(chance):
    """A text and its spans: an entity of one to three words, and a word outside on each side."""
    before, inside, after = (chance.sample(WORDS, chance.randint(1, 3)) for _ in range(3))
    start = len(" ".join(before)) + 1
    span = (start, start + len(" ".join(inside)), chance.choice(["LOC", "PER"]))
    return " ".join([*before, *inside, *after]), [span]


def tags(text, spans, scheme):
    ((start, end, label),) = spans
    before, inside, after = (len(x.split()) for x in (text[:start], text[start:end], text[end:]))
    prefixes = {
        "IOB2": ["B-", *["I-"] * (inside - 1)],
        "BMES": ["B-", *["M-"] * (inside - 2), "E-"] if inside > 1 else ["S-"],
        "bare": [""] * inside,
    }[scheme]
    return ["O"] * before + [prefix + label for prefix in prefixes] + ["O"] * after


def in_utf16(text, index):
    return len(text[:index].encode("utf-16-le")) // 2


def studio_spans(text, spans):
    return [
        {"start": in_utf16(text, a), "end": in_utf16(text, b), "text": text[a:b], "labels": [x]}
        for a, b, x in spans
    ]


def studio(text, values):
    return {"data": {"text": text}, "annotations": [{"result": [{"value": x} for x in values]}]}


READERS = {
    pair: kx.read_pairs,
    classed: kx.read_classes,
    multi_labelled: kx.read_classes,
    tagged: kx.read_entities,
}

# For each layout, the kind of example and how one becomes a record.
RECORDS = {
    "translation": (pair, lambda a, b: {"translation": {"en": a, "de": b}}),
    "alpaca": (pair, lambda a, b: {"instruction": a, "input": "", "output": b}),
    "prodigy classes": (classed, lambda a, b: {"text": a, "label": b, "answer": "accept"}),
    "studio classes": (classed, lambda a, b: studio(a, [{"choices": [b]}])),
    "doccano classes": (multi_labelled, lambda a, b: {"text": a, "label": b}),
    "vectors": (multi_labelled, lambda a, b: {"text": a, "labels": [int(x in b) for x in CLASSES]}),
    "tokens": (tagged, lambda a, b: {"tokens": a.split(), "ner_tags": tags(a, b, "IOB2")}),
    "studio spans": (tagged, lambda a, b: studio(a, studio_spans(a, b))),
    "studio short": (tagged, lambda a, b: {"text": a, "label": studio_spans(a, b)}),
    "doccano spans": (
        tagged,
        lambda a, b: {
            "text": a,
            "entities": [{"start_offset": i, "end_offset": j, "label": x} for i, j, x in b],
        },
    ),
    "prodigy spans": (
        tagged,
        lambda a, b: {
            "text": a,
            "answer": "accept",
            "spans": [{"start": i, "end": j, "label": x} for i, j, x in b],
        },
    ),
}


def conll(scheme):
    def lines(text, spans):
        rows = zip(text.split(), tags(text, spans, scheme), strict=True)
        return "".join(f"{word}\t{tag}\n" for word, tag in rows)

    return tagged, lines


def tmx_unit(*texts):
    sides = zip(("en", "de"), map(escape, texts), strict=True)
    return f"<tu>{''.join(f'<tuv xml:lang={x!r}><seg>{y}</seg></tuv>' for x, y in sides)}</tu>"


# The same for the layouts that are a format of their own.
TEXTS = {
    **{scheme: conll(scheme) for scheme in ("IOB2", "BMES", "bare")},
    "fasttext": (classed, lambda a, b: f"__label__{b} {a}"),
    "tmx": (pair, tmx_unit),
}
PACKING = {"": bytes, ".xz": lzma.compress, ".bz2": bz2.compress}


def read_back(kind, path):
    return list(zip(*READERS[kind](path)[:2], strict=True))


@pytest.mark.parametrize("layout", RECORDS)
@pytest.mark.parametrize("form", [".jsonl", ".jsonl.xz", ".json", ".parquet"])
def test_records(tmp_path, layout, form):
    (kind, as_record), path = RECORDS[layout], tmp_path / f"a{form}"
    chance = random.Random(layout + form)
    for with_ids in [False, True] * 3:
        examples = [kind(chance) for _ in range(chance.choice([4, 30]))]
        records = [as_record(*x) | ({"id": i} if with_ids else {}) for i, x in enumerate(examples)]
        order = chance.sample(list(records[0]), len(records[0]))
        records = [{key: record[key] for key in order} for record in records]
        if form == ".parquet":
            parquet.write_table(pyarrow.Table.from_pylist(records), path)
        else:
            text = json.dumps(records) if form == ".json" else "\n".join(map(json.dumps, records))
            path.write_bytes(PACKING.get(path.suffix, bytes)(text.encode()))
        assert read_back(kind, path) == examples, records[0]


@pytest.mark.parametrize("layout", TEXTS)
@pytest.mark.parametrize("packing", PACKING)
def test_texts(tmp_path, layout, packing):
    (kind, as_text), path = TEXTS[layout], tmp_path / f"a.txt{packing}"
    chance = random.Random(layout + packing)
    for _ in range(6):
        examples = [kind(chance) for _ in range(chance.choice([4, 30]))]
        text = "\n".join(as_text(*example) for example in examples)
        if layout == "tmx":
            text = f'<tmx version="1.4"><header srclang="en"/><body>{text}</body></tmx>'
        path.write_bytes(PACKING[packing](text.encode()))
        assert read_back(kind, path) == examples, text[:300]
