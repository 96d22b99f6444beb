"""A vision transformer on Fashion-MNIST, with Keras's augmentation layers inside the model.

python examples/vision_transformer.py OUTPUT.onnx [--epochs 25]
"""

import argparse
import math

import keras

import keras_xformer as kx

WIDTH, BATCH_SIZE = 64, 128


class VisionTransformer(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.scale = keras.layers.Rescaling(1 / 127.5, offset=-1)
        self.augment = keras.Sequential(
            [
                keras.layers.RandomFlip("horizontal"),
                keras.layers.RandomTranslation(0.03, 0.03, "nearest", "nearest"),
            ]
        )
        # A grid of 4 by 4 patches, which overlap a little.
        self.patches = keras.layers.Conv2D(WIDTH, 11, strides=7, padding="same", activation="relu")
        self.flatten = keras.layers.Reshape((16, WIDTH))
        self.positions = kx.PositionalEncoding("learned", max_length=16)
        self.encoder = kx.Encoder(
            [kx.EncoderBlock(4, 2 * WIDTH, dropout=0.0, normalize_first=True) for _ in range(3)]
        )
        self.pool = keras.layers.GlobalAveragePooling1D()
        self.head = keras.layers.Dense(10)

    # Without `training`, Keras would leave the augmentation on in `predict` and `evaluate`.
    def call(self, images, training=None):
        images = self.augment(self.scale(images), training=training)
        x = self.flatten(self.patches(images))  # (batch, 16 patches, width)
        return self.head(self.pool(self.encoder(self.positions(x))))


parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=25)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
(images, labels), (test_images, test_labels) = keras.datasets.fashion_mnist.load_data()
images, test_images = images[..., None], test_images[..., None]  # One channel.

steps = arguments.epochs * math.ceil(0.9 * len(images) / BATCH_SIZE)
rate = keras.optimizers.schedules.CosineDecay(
    0.0, steps - steps // 10, warmup_target=0.003, warmup_steps=steps // 10
)
model = VisionTransformer()
model.compile(
    keras.optimizers.AdamW(rate, weight_decay=0.05),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model.fit(images, labels, BATCH_SIZE, arguments.epochs, validation_split=0.1, verbose=2)

kx.export(model, arguments.output, format="onnx")
for name, logits in [
    ("Keras", model.predict(test_images, BATCH_SIZE, verbose=0)),
    ("ONNX", kx.load(arguments.output).predict(test_images)),
]:
    print(f"Test accuracy in {name}: {(logits.argmax(axis=1) == test_labels).mean():.4f}")
