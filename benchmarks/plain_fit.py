"""Train on banking77 with a plain `fit(texts, labels, validation_split=0.1)`.

    python benchmarks/plain_fit.py DATA_FOLDER

The vocabulary, the epochs and the seed are those of `keras-xformer train classify`, whose result
`benchmarks/tasks.py` gives. The training file's rows are grouped by label.
"""

import argparse
from pathlib import Path

import keras

import keras_xformer as kx

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("data", type=Path)
folder = parser.parse_args().data / "banking77"

texts, labels = kx.read_classes(folder / "train.csv")
keras.utils.set_random_seed(0)
model = kx.Classifier(kx.Tokenizer.train(texts, 2000, lowercase=True), labels=set(labels))
model.compile()
history = model.fit(texts, labels, validation_split=0.1, epochs=20, verbose=0).history

_, held_out = model.dataset(texts, labels).split(0.1)
classes = {int(label) for i in range(len(held_out)) for label in held_out[i][1]}
print(f"Held out: {held_out.num_examples:,} texts, of {len(classes)} of {len(model.labels)} labels")
print(f"Validation accuracy {history['val_accuracy'][-1]:.4f}")
print(f"Test accuracy {model.score(*kx.read_classes(folder / 'test.csv'))['accuracy']:.4f}")
