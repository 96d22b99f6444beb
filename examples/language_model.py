"""A language model of characters, from a text file to an ONNX file that streams samples.

python examples/language_model.py plays.txt OUTPUT.onnx
"""

import sys

import keras_xformer as kx

data, output = sys.argv[1:]
text = kx.read_text(data)
model = kx.LanguageModel(kx.Tokenizer.train([text], characters=True))
model.compile()
model.fit([text], epochs=2)

model.export(output, format="onnx")
print(text[:20], end="")
for piece in kx.load(output).generate(text[:20], stream=True, temperature=0.8, seed=0):
    print(piece, end="", flush=True)
print()
