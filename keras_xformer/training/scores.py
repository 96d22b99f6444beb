"""A task's own metrics, on held-out text, after each epoch."""

from typing import Any

import keras


class TaskScores(keras.callbacks.Callback):
    """Adds the figures of `model.score(*data, **options)` to the logs, as in `val_bleu`.

    Put it before any Keras callback that monitors one of them.
    """

    def __init__(self, *data: Any, **options: Any) -> None:
        super().__init__()
        self._data, self._options = data, options

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = self.model.score(*self._data, **self._options)
        logs.update({f"val_{name}": x for name, x in scores.items() if name != "classes"})
