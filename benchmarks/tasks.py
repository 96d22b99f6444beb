"""Train each task with the command line's defaults, and score its ONNX file on the test set.

    python benchmarks/tasks.py DATA_FOLDER WORK_FOLDER [NAME ...]

docs/benchmarks.md lists the files that DATA_FOLDER must hold. The baselines need scikit-learn.
A model that is already in WORK_FOLDER is not trained again.
"""

import argparse
import json
import time
from pathlib import Path

from multi30k import run

import keras_xformer as kx

MINILM, DISTILROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilroberta-base"

# For each data set: the task, its training file, its test file, and further options.
SETS = {
    "banking77": ("classify", "train.csv", "test.csv"),
    "uner_en_ewt": ("tag", "train.iob2", "test.iob2"),
    "wnut17": ("tag", "train.conll", "test.conll"),
    "tinyshakespeare": ("generate", "input.txt", "input.txt", "--characters"),
    "stsb": ("embed", "train.csv", "test.csv"),
    "banking77.tuned": ("classify", "train.csv", "test.csv", "--from", MINILM, "--epochs", "5"),
    "uner_en_ewt.tuned": ("tag", "train.iob2", "test.iob2", "--from", DISTILROBERTA),
    "stsb.tuned": ("regress", "train.csv", "test.csv", "--from", MINILM),
}


def hold_out_last_tenth(path: Path, work: Path) -> tuple[Path, Path]:
    text = kx.read_text(path)
    cut = len(text) * 9 // 10
    train, test = work / "train.txt", work / "held-out.txt"
    train.write_text(text[:cut], encoding="utf-8")
    test.write_text(text[cut:], encoding="utf-8")
    return train, test


def print_embedding_baselines(train: Path, test: Path, trained: Path) -> None:
    import keras
    from scipy.stats import spearmanr
    from sklearn.feature_extraction.text import TfidfVectorizer

    known, (first, second, scores) = kx.read_scored_pairs(train), kx.read_scored_pairs(test)
    words = TfidfVectorizer().fit(known.first + known.second)
    cosines = words.transform(first).multiply(words.transform(second)).sum(axis=1).A1
    print(f"  TF-IDF cosine: spearman {spearmanr(cosines, scores).statistic:.4f}")
    keras.utils.set_random_seed(0)  # As the command line does.
    untrained = kx.SentenceEncoder(kx.load(trained).tokenizer)
    print(f"  untrained start: spearman {untrained.score(first, second, scores)['spearman']:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SETS)}")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or SETS:
        task, train, test, *options = SETS[name]
        folder = arguments.data / name.removesuffix(".tuned")
        train, test = folder / train, folder / test
        if train == test:
            train, test = hold_out_last_tenth(train, arguments.work)
        model, exported = arguments.work / f"{name}.keras", arguments.work / f"{name}.onnx"
        if not model.exists():
            began = time.monotonic()
            run("train", task, "--data", train, "--output", model, *options)
            print(f"{name}: trained in {(time.monotonic() - began) / 60:.1f} minutes")
        files = {exported: ()}
        if name.endswith(".tuned"):
            files[exported.with_suffix(".int8.onnx")] = ("--quantize", "int8")
        for path, quantizing in files.items():
            run("export", model, path, *quantizing)
            scores = json.loads(run("evaluate", path, "--data", test, "--json"))
            figures = ", ".join(f"{key} {x:.4f}" for key, x in scores.items() if key != "classes")
            print(f"{path.name}: {figures}; {path.stat().st_size / 1e6:.1f} MB", flush=True)
        if task == "embed":
            print_embedding_baselines(train, test, exported)


if __name__ == "__main__":
    main()
