"""A task's own metrics on held-out text after each epoch, and which epoch is the best."""

import math
from typing import Any

import keras

from keras_xformer.training.curves import Epochs

# In the order in which they are preferred.
_MEASURES = ("val_bleu", "val_spearman", "val_f1", "val_ndcg_at_10", "val_perplexity", "val_loss")


class TaskScores(keras.callbacks.Callback):
    """Adds the figures of `model.score(*data, **options)` to the logs, as in `val_bleu`.

    Put it before any Keras callback that monitors one of them.
    """

    def __init__(self, *data: Any, **options: Any) -> None:
        super().__init__()
        self._data, self._options = data, options

    def arguments(self) -> list[Any]:
        """Those that decide the scores: the columns, and then the options."""
        options = sorted(self._options.items())
        return [*self._data, {k: x for k, x in options if k not in ("batch_size", "progress")}]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = self.model.score(*self._data, **self._options)
        logs.update({f"val_{name}": x for name, x in scores.items() if name != "classes"})


def best_epoch(epochs: Epochs, monitor: str | None) -> int | None:
    """The number of the first of the best, or None while nothing held out has been measured."""
    names = {name for logs in epochs for name in logs}
    if monitor and monitor not in names and any(name.startswith("val_") for name in names):
        raise ValueError(f"`monitor` is {monitor!r}, but the logs hold {', '.join(sorted(names))}.")
    name = monitor or next(filter(names.__contains__, _MEASURES), "")
    sign = 1 if name.endswith(("loss", "perplexity", "error", "mse", "mae")) else -1
    measured = (logs for logs in epochs if math.isfinite(logs.get(name, math.nan)))
    ranked = [(sign * logs[name], int(logs["epoch"])) for logs in measured]
    return min(ranked)[1] if ranked else None
