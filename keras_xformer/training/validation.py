"""A task's own metrics on held-out text after each epoch, and which epoch is the best."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_xformer.tasks import TASKS
from keras_xformer.training.curves import Epochs

# In the order in which they are preferred.
_MEASURES = (
    *("val_bleu", "val_spearman", "val_f1", "val_ndcg_at_10"),
    *("val_perplexity", "val_loss", "val_rmse"),
)
# How the names of our figures and of Keras's end, where lower is better.
_COSTS = (
    *("loss", "perplexity", "error", "mse", "mae", "mape", "msle", "crossentropy", "divergence"),
    *("hinge", "poisson", "logcosh", "log_cosh", "huber", "false_positives", "false_negatives"),
    "_wer",
)


class TaskScores(keras.callbacks.Callback):
    """Adds the figures of `model.score(*data, **options)` to the logs, as in `val_bleu`.

    Put it before any Keras callback that monitors one of them.
    """

    def __init__(self, *data: Any, **options: Any) -> None:
        super().__init__()
        self._data = tuple(list(x) if isinstance(x, Iterator) else x for x in data)
        self._options = options

    def arguments(self) -> list[Any]:
        """Those that decide the scores: the columns, and then the options."""
        options = sorted(self._options.items())
        return [*self._data, {k: x for k, x in options if k not in ("batch_size", "progress")}]

    def _deciding_measure(self, model: Any) -> str | None:
        """The name in the logs of the figure by which the model's task would judge this data."""
        data = inspect.signature(model.score).bind(*self._data, **self._options).args
        name = TASKS[model.task].training.deciding_measure(data)
        return name and f"val_{name}"

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = self.model.score(*self._data, **self._options)
        logs.update({f"val_{name}": x for name, x in scores.items() if name != "classes"})


def best_epoch(epochs: Epochs, monitor: str | None) -> int | None:
    """Its number, or None while nothing held out has been measured.

    Of epochs with the same score, the one with the lowest validation loss wins, and then the first.
    A score of 0 says only that the model is not there yet, so among those the last wins.
    """
    names = {name for logs in epochs for name in logs}
    if monitor and monitor not in names and any(name.startswith("val_") for name in names):
        raise ValueError(f"`monitor` is {monitor!r}, but the logs hold {', '.join(sorted(names))}.")
    name = monitor or next(filter(names.__contains__, _MEASURES), "")
    is_cost = name.endswith(_COSTS)

    def rank(logs: dict[str, float]) -> tuple[float, float, float]:
        score, loss, number = logs[name], logs.get("val_loss", math.inf), logs["epoch"]
        if is_cost:
            return score, loss, number
        return -score, loss, number if score else -number

    measured = [logs for logs in epochs if math.isfinite(logs.get(name, math.nan))]
    return int(min(measured, key=rank)["epoch"]) if measured else None
