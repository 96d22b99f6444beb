"""`model.fit` with the command line's progress display."""

import contextlib
import math
import time
from typing import Any

import keras

from keras_xformer.cli.display import bar, say


def fit(model: keras.Model, dataset: Any, epochs: int, validation: Any = None) -> None:
    """Train with a bar during each epoch and a line after it."""
    with contextlib.ExitStack() as bars:
        callbacks = [_Report(bars)]
        model.fit(
            dataset, epochs=epochs, validation_data=validation, callbacks=callbacks, verbose=0
        )


class _Report(keras.callbacks.Callback):
    def __init__(self, bars: contextlib.ExitStack) -> None:
        super().__init__()
        self._bars = bars

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']}"
        self._advance = self._bars.enter_context(bar(self._title, self.params["steps"]))
        self._began = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss}. Try a lower `learning_rate`.")
        self._advance(1, f"loss {loss:.3f}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._bars.close()
        figures = "  ".join(f"{name} {float(value):.3f}" for name, value in logs.items())
        say(f"{self._title}  {time.monotonic() - self._began:.0f} s  {figures}")
