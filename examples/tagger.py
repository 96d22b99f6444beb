"""A tagger of named entities, from a CoNLL file or JSON Lines to an ONNX file.

python examples/tagger.py train.conll OUTPUT.onnx
"""

import sys

import keras_xformer as kx

data, output = sys.argv[1:]
texts, entities, _ = kx.read_entities(data)
tokenizer = kx.Tokenizer.train(texts, vocabulary_size=8000, lowercase=True)
model = kx.Tagger(tokenizer, labels={span.label for spans in entities for span in spans})
model.compile()
model.fit(texts, entities, epochs=10)

model.export(output, format="onnx")
print(texts[0], kx.load(output).tag(texts[:1])[0])
