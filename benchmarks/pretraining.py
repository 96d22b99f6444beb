"""Does pretraining help? banking77, with 10 labelled texts for each class.

python benchmarks/pretraining.py DATA [--seeds 0 1 2]

Each seed draws its own labelled texts, and pretrains its own `tiny` encoder on all texts of the
training file. Both classifiers get the default recipe. `--validate` scores on training texts whose
labels were not drawn, and leaves the test file unread. Each count of epochs was chosen that way.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import keras

import keras_xformer as kx

PER_CLASS = 10


def drawn(labels, seed):
    by_label = defaultdict(list)
    for index, label in enumerate(labels):
        by_label[label].append(index)
    generator = random.Random(seed)
    return sorted(i for own in by_label.values() for i in generator.sample(own, PER_CLASS))


def accuracy(model, training, test, epochs):
    model.compile()
    model.fit(*training, epochs=epochs, batch_size=32, verbose=0)
    return model.score(*test)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pretraining-epochs", type=int, default=60)
    parser.add_argument("--epochs", type=int, nargs=2, default=[40, 20], help="Scratch, and tuned.")
    parser.add_argument("--validate", action="store_true")
    arguments = parser.parse_args()
    texts, labels = kx.read_classes(arguments.data / "banking77/train.csv")
    names, results = sorted(set(labels)), []
    tokenizer = kx.Tokenizer.train(texts, 2000, lowercase=True)
    for seed in arguments.seeds:
        keras.utils.set_random_seed(seed)
        chosen, began = drawn(labels, seed), time.monotonic()
        training, test = (
            ([texts[i] for i in part], [labels[i] for i in part])
            for part in (chosen, sorted(set(range(len(texts))) - set(chosen)))
        )
        if not arguments.validate:
            test = kx.read_classes(arguments.data / "banking77/test.csv")
        pretrained = kx.MaskedLanguageModel(tokenizer)
        pretrained.compile()
        pretrained.fit(texts, epochs=arguments.pretraining_epochs, verbose=0)
        seconds = time.monotonic() - began
        models = (
            kx.Classifier(tokenizer, names),
            kx.Classifier.from_pretrained(pretrained, labels=names),
        )
        plans = zip(models, arguments.epochs, strict=True)
        results.append([accuracy(model, training, test, epochs) for model, epochs in plans])
        scratch, tuned = results[-1]
        print(
            f"Seed {seed}: {scratch:.4f} from scratch, {tuned:.4f} after {seconds:.0f} s more",
            flush=True,
        )
    scratch, tuned = map(statistics.mean, zip(*results, strict=True))
    print(f"Mean: {scratch:.4f} and {tuned:.4f}, a gain of {100 * (tuned - scratch):.1f} points")


if __name__ == "__main__":
    main()
