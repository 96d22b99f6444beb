"""Whole documents against their sentences, and against ten times themselves.

    python benchmarks/documents.py DATA_FOLDER WORK_FOLDER [news] [letters] [growth] [--threads N]

`news` joins the first 400 sentences of newstest2014 into paragraphs of 8, for t5-small.
`letters` translates all 3,003, and counts those in which the model writes its unknown token.
`growth` times only our own work, with a stand-in model that writes capitals.

Times are processor times.
"""

import argparse
import statistics
import time
from pathlib import Path

import sacrebleu
from pretrained import PREFIX, T5, exported

import keras_xformer as kx

SENTENCES, PER_PARAGRAPH, ROUNDS = 400, 8, 3


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def paragraphs(lines):
    return [" ".join(lines[i : i + PER_PARAGRAPH]) for i in range(0, len(lines), PER_PARAGRAPH)]


def news(model, folder):
    sources, references = (kx.read_lines(folder / f"test.{x}")[:SENTENCES] for x in ("en", "de"))
    document, ratios = "\n\n".join(paragraphs(sources)), []
    model.translate(sources[:8], num_beams=4)
    for _ in range(ROUNDS):
        alone, alone_seconds = timed(model.translate, sources, num_beams=4)
        whole, seconds = timed(model.translate_document, document, num_beams=4)
        ratios.append(seconds / alone_seconds)
    results = {
        "Sentences": paragraphs(alone),
        "Paragraphs": model.translate(paragraphs(sources), num_beams=4),
        "Document": whole.split("\n\n"),
    }
    for name, found in results.items():
        print(f"{name}: {sacrebleu.corpus_bleu(found, [paragraphs(references)]).score:.2f} BLEU")
    shown = ", ".join(f"{x:.2f}" for x in ratios)
    print(f"The document takes {statistics.median(ratios):.2f} times as long ({shown})")


def letters(model, folder):
    sources, references = (kx.read_lines(folder / f"test.{x}") for x in ("en", "de"))
    found = model.translate(sources, num_beams=4)
    model.finds_capitals = False
    print(f"{sacrebleu.corpus_bleu(found, [references]).score:.2f} BLEU")
    suspects = [x for x, y in zip(sources, found, strict=True) if {*"ÄÖ\ufffd"} & {*y}]
    unknown = sum("\ufffd" in x for x in model.translate(suspects, num_beams=4))
    model.finds_capitals = True
    left = sum("\ufffd" in x for x in found)
    print(f"{unknown} have an unknown token, and in {left} it is not made a capital")


def growth(model, folder):
    def cue(number, line, mark):
        clock = time.strftime("%H:%M:%S", time.gmtime(number))
        return f"{number}\n{clock}{mark}000 --> {clock}{mark}900\n<i>{line}</i>\n\n"

    forms = {
        "text": lambda i, line: f"{line} See http://a.example/{i}.\n",
        "markdown": lambda i, line: f"- {line} See [the `{i}` page](u).\n",
        "html": lambda i, line: f"<p>{line} See <a href=u>the page</a> {i}.\n",
        "srt": lambda i, line: cue(i, line, ","),
        "vtt": lambda i, line: "WEBVTT\n\n" * (i == 1) + cue(i, line, "."),
        "po": lambda i, line: f'msgid "{line} %d"\nmsgstr ""\n\n',
    }
    lines = [line.replace('"', "") for line in kx.read_lines(folder / "test.en")[:3000]]
    model.translate = lambda texts, **_: [text.upper() for text in texts]
    for name, form in forms.items():
        # Every tenth line, so that the short document is as hard as the long one.
        short, long = (
            "".join(form(i, line) for i, line in enumerate(part, 1))
            for part in (lines[::10], lines)
        )
        rounds = [
            [timed(model.translate_document, x, name)[1] for x in (short, long)] for _ in range(5)
        ]
        first, second = map(statistics.median, zip(*rounds, strict=True))
        ratio = 10 * (second / len(long)) / (first / len(short))
        print(f"{name}: {len(long) / second:,.0f} characters a second, and a ratio of {ratio:.1f}")
    del model.translate


def main():
    parts = {part.__name__: part for part in (news, letters, growth)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    model = kx.load(exported(T5, arguments.work, "--prefix", PREFIX), threads=arguments.threads)
    for name in arguments.parts or parts:
        parts[name](model, arguments.data / "newstest2014")


if __name__ == "__main__":
    main()
