"""`model.fit` with the command line's progress display."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import keras

from keras_xformer._progress import showing
from keras_xformer.cli.display import say
from keras_xformer.training.runs import TrainingRun


def fit(
    model: keras.Model,
    dataset: Any,
    epochs: int,
    validation: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> None:
    """Train with a bar during each epoch and a line after it."""
    with contextlib.ExitStack() as bars:
        run = next((x for x in callbacks if isinstance(x, TrainingRun)), None)
        callbacks = [*callbacks, _Report(bars, run)]
        model.fit(
            dataset, epochs=epochs, validation_data=validation, callbacks=callbacks, verbose=0
        )


class _Report(keras.callbacks.Callback):
    async_safe = True  # So that the next step does not wait for this one's loss.

    def __init__(self, bars: contextlib.ExitStack, run: TrainingRun | None) -> None:
        super().__init__()
        self._bars, self._run = bars, run

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']}"
        self._steps = self._bars.enter_context(showing(self._title, self.params["steps"]))
        self._began = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps.skipped = self._run.first_step if self._run else 0
        self._steps.done = self._steps.skipped + batch + 1
        self._steps.note = f"loss {float(logs['loss']):.3f}"

    def on_test_begin(self, logs: Any = None) -> None:
        self._bars.close()
        self._bars.enter_context(showing(f"{self._title}: validating"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._bars.close()
        figures = "  ".join(f"{name} {float(value):.3f}" for name, value in logs.items())
        say(f"{self._title}  {time.monotonic() - self._began:.0f} s  {figures}")
