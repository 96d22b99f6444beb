"""A translator, from two text files to both exports.

python examples/translator.py train.en train.de OUTPUT_FOLDER
"""

import argparse
from pathlib import Path

import keras_xformer as kx

parser = argparse.ArgumentParser()
parser.add_argument("source")
parser.add_argument("target")
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

sources, targets = kx.read_parallel(arguments.source, arguments.target)
tokenizer = kx.Tokenizer.train(sources + targets, vocabulary_size=5000)
model = kx.Translator(tokenizer, preset="tiny", search_options={"num_beams": 4})
model.compile()
model.fit(sources, targets, epochs=arguments.epochs)

model.save(arguments.output / "translator.keras")
model.export(arguments.output / "translator.onnx", format="onnx")
model.export(arguments.output / "translator", format="tf_saved_model")

for name in ("translator.keras", "translator.onnx", "translator"):
    print(f"{name}: {kx.load(arguments.output / name).translate(sources[:1])[0]}")
