"""Translate with a SavedModel, TensorFlow and tensorflow-text, and nothing of keras_xformer.

python export/saved_model_client.py FOLDER "The cat got fat." ...
"""

import sys

import tensorflow as tf
import tensorflow_text  # noqa: F401 (registers the tokenizer's operators)

path, *texts = sys.argv[1:]
model = tf.saved_model.load(path)
for text in model.serve(tf.constant(texts))["text"].numpy():
    print(text.decode())
