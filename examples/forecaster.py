"""A forecaster: from a week of a made-up hourly series, the next day.

python examples/forecaster.py OUTPUT.onnx [--epochs 6] [--days 365]
"""

import argparse

import keras
import numpy as np
from keras import ops

import keras_xformer as kx

DAY, WEEK, WIDTH = 24, 168, 32


class Forecaster(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.patches = keras.layers.Conv1D(WIDTH, 12, strides=12)  # A token for each half day.
        self.positions = kx.PositionalEncoding("learned", max_length=WEEK // 12)
        self.encoder = kx.Encoder(
            [kx.EncoderBlock(4, 2 * WIDTH, normalize_first=True) for _ in range(2)]
        )
        self.flatten = keras.layers.Flatten()
        self.head = keras.layers.Dense(DAY)

    def call(self, past, training=None):
        level = ops.mean(past, axis=1)  # The network sees only the week's shape, so it can drift.
        x = self.positions(self.patches(past - level[:, None]))  # (batch, 14 patches, width)
        return level + self.head(self.flatten(self.encoder(x, training=training)))


def windows(series):
    """Each week as `(168, 1)`, and the day after it as `(24,)`."""
    rows = np.lib.stride_tricks.sliding_window_view(series.astype("float32"), WEEK + DAY)
    return rows[:, :WEEK, None], rows[:, WEEK:]


parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--days", type=int, default=365)
arguments = parser.parse_args()

# A daily cycle that is weaker at weekends, on a level that wanders, with noise.
keras.utils.set_random_seed(0)
hours = np.arange(arguments.days * DAY)
cycle = np.sin(2 * np.pi * hours / DAY) * np.where(hours % WEEK < 5 * DAY, 1.0, 0.3)
series = (
    cycle + np.random.normal(0, 0.02, len(hours)).cumsum() + np.random.normal(0, 0.2, len(hours))
)

# Split by time, so that the model is tested on later hours than it learned from.
train, validation, test = map(windows, np.split(series, [len(hours) * n // 10 for n in (6, 8)]))

model = Forecaster()
model.compile(keras.optimizers.Adam(0.002), "mae")
model.fit(*train, batch_size=64, epochs=arguments.epochs, validation_data=validation, verbose=2)

kx.export(model, arguments.output, format="onnx")
past, future = test
for name, forecast in [
    ("the day before", past[:, -DAY:, 0]),
    ("the same day a week before", past[:, :DAY, 0]),
    ("the model in Keras", model.predict(past, verbose=0)),
    ("the model in ONNX", kx.load(arguments.output).predict(past)),
]:
    print(f"Mean absolute error of {name}: {np.abs(forecast - future).mean():.3f}")
