"""An image classifier, from a folder for each class to an ONNX file.

python examples/image_classifier.py FOLDER OUTPUT.onnx
"""

import sys

import keras_xformer as kx

folder, output = sys.argv[1:]
images, labels = kx.read_images(folder)
model = kx.ImageClassifier(labels=set(labels), image_size=32)
model.compile()
model.fit(images, labels, epochs=20, validation_split=0.1)

model.export(output, format="onnx")
print(images[0], kx.load(output).classify(images[:1], top_k=3)[0])
