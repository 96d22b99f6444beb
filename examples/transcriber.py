"""Speech recognition, from a table of recordings and their texts to one ONNX file.

python examples/transcriber.py recordings.csv transcriber.onnx

The table's columns are `path` and `text`. Its paths are relative to the table.
"""

import argparse
import csv
from pathlib import Path

import keras_xformer as kx

parser = argparse.ArgumentParser()
parser.add_argument("table", type=Path)
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=40)
arguments = parser.parse_args()

with arguments.table.open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file))
recordings = [arguments.table.parent / row["path"] for row in rows]
texts = [row["text"] for row in rows]

model = kx.Transcriber(kx.Tokenizer.train(texts, vocabulary_size=1000))
model.compile()
model.fit(recordings, texts, epochs=arguments.epochs, validation_split=0.1)
model.export(arguments.output)

(transcript,) = kx.load(arguments.output).transcribe(recordings[:1])
print(f"{rows[0]['path']}: {transcript.text}")
