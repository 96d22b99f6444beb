"""Our blocks in a Keras model of your own: does a sequence hold its first number again?

python examples/own_model.py OUTPUT.onnx
"""

import sys

import keras
import numpy as np

import keras_xformer as kx


class RepeatFinder(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        # `mask_zero=True` is all that padding needs.
        self.embedding = keras.layers.Embedding(10, 32, mask_zero=True)
        self.positions = kx.PositionalEncoding(input_scale=32**0.5)
        self.encoder = kx.Encoder([kx.EncoderBlock(4, 64, dropout=0.0) for _ in range(2)])
        self.head = keras.layers.Dense(1, activation="sigmoid")

    def call(self, ids):
        return self.head(self.encoder(self.positions(self.embedding(ids)))[:, 0])


keras.utils.set_random_seed(0)
ids = np.random.randint(1, 10, (8000, 10))
ids[np.arange(10) >= np.random.randint(2, 11, (8000, 1))] = 0  # Lengths from 2 to 10.
repeats = (ids[:, 1:] == ids[:, :1]).any(axis=1)

model = RepeatFinder()
model.compile(keras.optimizers.Adam(0.003), "binary_crossentropy", metrics=["accuracy"])
model.fit(ids, repeats, batch_size=64, epochs=6, validation_split=0.1, verbose=2)

kx.export(model, sys.argv[1], format="onnx")
print(kx.load(sys.argv[1]).predict([[3, 1, 4, 3], [3, 1, 4, 0]]).round().ravel())
