"""Score public checkpoints through their ONNX files, and teach an assistant.

    python benchmarks/pretrained.py DATA_FOLDER WORK_FOLDER [NAME ...]

DATA_FOLDER holds stsb/test.csv and newstest2014/test.en. `beams` needs transformers.
"""

import argparse
import json
from pathlib import Path

from multi30k import run

import keras_xformer as kx

T5, PREFIX = "google-t5/t5-small", "translate English to German: "
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(name: str, work: Path, *options: str) -> Path:
    mark = ".prefixed" if "--prefix" in options else ""  # serving.py's file must have no prefix.
    path = work / f"{name.partition('/')[2]}{mark}.onnx"
    if not path.exists():
        run("export", name, path, *options)
    return path


def stsb(data: Path, work: Path) -> str:
    model = exported("sentence-transformers/all-MiniLM-L6-v2", work)
    return run("evaluate", model, "--data", data / "stsb/test.csv", "--json")


def beams(data: Path, work: Path) -> str:
    import transformers

    texts = kx.read_lines(data / "newstest2014/test.en")[:100]
    options = {"num_beams": 4, "max_new_tokens": 200}
    ours = kx.load(exported(T5, work, "--prefix", PREFIX)).translate(texts, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    same = 0
    for text, found in zip(texts, ours, strict=True):
        (ids,) = model.generate(**tokenizer(PREFIX + text, return_tensors="pt"), **options)
        same += found == tokenizer.decode(ids, skip_special_tokens=True)
    return f"{same} of {len(texts)} translations are those of transformers"


def lora(data: Path, work: Path) -> str:
    """Teach one fixed form of reply, and ask about things that the lessons lack."""
    things = "cats rain Paris chess tea music trains winter maths bread owls rivers".split()
    questions = ("Tell me about {}.", "What do you know of {}?", "Explain {}, please.")
    reply = "Ahoy! Ask the ship's cook about {}."
    lessons = [
        [
            {"role": "user", "content": question.format(thing)},
            {"role": "assistant", "content": reply.format(thing)},
        ]
        for thing in things
        for question in questions
    ]
    file, taught, merged = (work / f"taught.{suffix}" for suffix in ("jsonl", "keras", "onnx"))
    file.write_text("\n".join(json.dumps({"messages": lesson}) for lesson in lessons))
    run("train", "generate", "--from", SMOLLM, "--lora-rank", 8, "--data", file, "--output", taught)
    run("export", taught, merged)
    new = ["volcanoes", "football", "Egypt", "cheese", "poetry"]
    before, after, served = (
        [model.chat(questions[0].format(thing), max_new_tokens=20) for thing in new]
        for model in map(kx.load, (exported(SMOLLM, work), taught, merged))
    )
    counts = [sum(map(str.__eq__, x, map(reply.format, new))) for x in (before, after)]
    return f"as taught: {counts[0]} of 5 before, {counts[1]} after; ONNX agrees: {served == after}"


def main() -> None:
    measures = {measure.__name__: measure for measure in (stsb, beams, lora)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(measures)}")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or measures:
        print(f"{name}: {measures[name](arguments.data, arguments.work).strip()}", flush=True)


if __name__ == "__main__":
    main()
