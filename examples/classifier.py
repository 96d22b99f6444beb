"""A classifier, from a table of texts and labels to an ONNX file.

python examples/classifier.py train.csv OUTPUT.onnx
"""

import sys

import keras_xformer as kx

data, output = sys.argv[1:]
texts, labels = kx.read_classes(data)
tokenizer = kx.Tokenizer.train(texts, vocabulary_size=2000, lowercase=True)
model = kx.Classifier(tokenizer, labels=set(labels))
model.compile()
model.fit(texts, labels, epochs=20)

model.export(output, format="onnx")
print(texts[0], kx.load(output).classify(texts[:1], top_k=3)[0])
