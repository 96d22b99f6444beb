"""Pretrain an encoder on lines of text, and teach it classes from a few labelled examples.

python examples/pretraining.py unlabelled.txt labelled.csv OUTPUT.onnx
"""

import sys

import keras_xformer as kx

corpus, data, output = sys.argv[1:]
lines = kx.read_lines(corpus)
tokenizer = kx.Tokenizer.train(lines, vocabulary_size=2000, lowercase=True)
pretrained = kx.MaskedLanguageModel(tokenizer)
pretrained.compile()
pretrained.fit(lines, epochs=30)

texts, labels = kx.read_classes(data)
model = kx.Classifier.from_pretrained(pretrained, labels=set(labels))
model.compile()
model.fit(texts, labels, epochs=40, batch_size=32)
model.export(output, format="onnx")

masked = "[MASK] " + lines[0].partition(" ")[2]
print(masked, "->", pretrained.fill([masked])[0][0][0].text)
