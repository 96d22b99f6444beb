"""Sentence vectors, from a table of pairs to a search for the nearest text with an ONNX file.

python examples/sentence_encoder.py pairs.csv OUTPUT.onnx
"""

import sys

import keras_xformer as kx

data, output = sys.argv[1:]
first, second, scores = kx.read_scored_pairs(data)
tokenizer = kx.Tokenizer.train(first + second, vocabulary_size=4000, lowercase=True)
model = kx.SentenceEncoder(tokenizer)
model.compile()
model.fit((first, second), scores, epochs=10)

model.export(output, format="onnx")
encoder = kx.load(output)
cosines = encoder.embed(second) @ encoder.embed(first[:1])[0]
print(first[0], "->", second[cosines.argmax()])
