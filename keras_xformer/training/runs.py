"""A long `fit` that keeps checkpoints and logs in a folder, and can be stopped and resumed."""

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend.devices import (
    computing_in_float32,
    from_chief,
    highest_of_all,
    in_cluster,
    is_chief,
    scope_of,
)
from keras_xformer.data.locks import owning_folder
from keras_xformer.data.output import check_output
from keras_xformer.data.run_files import (
    BEST_MODEL,
    CHECKPOINT,
    EPOCH_WEIGHTS,
    epoch_files,
    set_aside,
)
from keras_xformer.training.curves import Curves, Epochs, Losses
from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.finite import check_weights
from keras_xformer.training.interrupts import Interrupts
from keras_xformer.training.recipe import RecipeAdamW, inner_optimizer, plan_schedule
from keras_xformer.training.run_settings import first_difference, run_settings
from keras_xformer.training.snapshots import Snapshot
from keras_xformer.training.validation import TaskScores, best_epoch

_STEPS_PER_LOSS = 100


@dataclasses.dataclass
class _Progress:
    """All that a checkpoint holds beside the variables."""

    settings: dict[str, Any]  # What a resumed run must share with this one.
    seed: int  # The dataset's.
    epoch: int  # How many are done, and how many steps of the next, in which order.
    step: int = 0
    order: int = 0
    schedule: tuple[int, int | None] | None = None
    fixed_rate: float | None = None  # What a callback has put in place of the schedule.
    stopped: bool = False
    epochs: Epochs = dataclasses.field(default_factory=list)
    losses: Losses = dataclasses.field(default_factory=list)


class TrainingRun(keras.callbacks.Callback):
    """A callback for a task's `fit` on text or a `dataset`: checkpoints, logs, early stopping.

    A run that is resumed ends as it would have without the break. Ctrl-C and SIGTERM save a
    checkpoint before they end it. Of several processes, only the first uses the folder. While
    `fit` runs, another run in that folder is refused.

    Args:
        folder: Gets `checkpoint.npz`, `history.csv` and, if anything is validated, `best.keras`.
            With the `plots` extra, it also gets `curves.png` and `tensorboard/`.
        resume: Whether to go on from the folder's checkpoint, if it has one.
        monitor: The figure that picks the best epoch. By default the task's own, from a
            `TaskScores`, or else `val_perplexity` or `val_loss`. `val_loss` settles ties.
        patience: Stop after so many epochs without a new best, and end with the best one's weights.
        average: End with the mean of the weights of so many epochs: the last or, with `patience`,
            those that lead up to the best.
        save_minutes: The time between checkpoints within an epoch. Each epoch also ends in one.
        depends_on: Anything else that a resumed run must share with the stopped one, by name, as
            values that JSON holds. The data, the model and the recipe are compared anyway.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume: bool = False,
        monitor: str | None = None,
        patience: int | None = None,
        average: int = 1,
        save_minutes: float = 10.0,
        depends_on: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if min(average, 1 if patience is None else patience) < 1 or not save_minutes >= 0:
            raise ValueError("`patience`, `average` and `save_minutes` must be positive.")
        self.folder = Path(folder)
        self.resume = resume
        self.monitor = self._measure = monitor
        self.patience = patience
        self.average = average
        self.save_minutes = save_minutes
        self.depends_on = dict(depends_on or {})
        self.is_locked = False  # Whether the caller holds the folder's lock.
        self._lock = contextlib.ExitStack()
        self.first_step = 0  # Where this epoch was taken up.
        self._curves: Curves | None = None
        self._interrupts = Interrupts()

    @property
    def best_epoch(self) -> int | None:
        """Its number, from 1."""
        return best_epoch(self._progress.epochs, self._measure)

    @property
    def final_epochs(self) -> list[int]:
        """Those of whose weights the finished model is the mean."""
        return self._up_to((self.patience and self.best_epoch) or self._progress.epoch)

    def open(
        self,
        model: keras.Model,
        dataset: TaskDataset | None,
        epochs: int,
        *,
        initial_epoch: int = 0,
        validation_data: Any = None,
        callbacks: Any = (),
    ) -> int:
        """Restore any checkpoint, and return the epoch to begin with. A task's `fit` calls it."""
        if dataset is None:
            raise ValueError(
                "A `TrainingRun` needs text or the task's `dataset`, and no `steps_per_epoch`."
            )
        if is_chief() and not self.is_locked:
            self._lock.enter_context(owning_folder(self.folder))
        self.set_model(model)
        self._dataset, path = dataset, self.folder / CHECKPOINT
        scores = [x for x in callbacks if isinstance(x, TaskScores)]
        self._measure = self.monitor or (scores[-1]._deciding_measure(model) if scores else None)
        settings = {
            **run_settings(model, dataset, epochs, validation_data, callbacks),
            "patience or averaging": [self.patience, self.average, self.monitor],
            **self.depends_on,
        }
        self._progress = _Progress(settings, dataset.seed, initial_epoch)
        if is_chief():
            check_output(path)
            if not path.exists():
                set_aside(self.folder)
        if data := from_chief(path.read_bytes() if is_chief() and path.exists() else b""):
            if not self.resume:
                raise FileExistsError(
                    f"{self.folder} holds a run. Resume it, or delete the folder."
                )
            self._restore(Snapshot.parse(data, path))
        progress = self._progress
        if is_chief():
            self._curves = Curves(self.folder, progress.epochs, progress.losses)
        self._saved_at = time.monotonic()
        self._interrupts.hold()
        return epochs if progress.stopped else progress.epoch

    def close(self) -> None:
        """However `fit` ends."""
        self._interrupts.release()
        with self._lock:
            curves, self._curves = self._curves, None
            if curves:
                curves.close()

    def remove_checkpoints(self) -> None:
        """Once the finished model is saved. The logs and the best model stay."""
        if is_chief():
            for path in (self.folder / CHECKPOINT, *epoch_files(self.folder)):
                path.unlink(missing_ok=True)

    def _variables(self) -> list[keras.Variable]:
        model = self.model
        if not model.optimizer.built:
            with scope_of(model):
                model.optimizer.build(model.trainable_variables)
        return [*model.weights, *model.random_states(), *model.optimizer.variables]

    def _restore(self, snapshot: Snapshot) -> None:
        stored = _Progress(**snapshot.notes)
        if name := first_difference(stored.settings, self._progress.settings):
            raise ValueError(
                f"The run in {self.folder} had another {name}. Resume it as it was started."
            )
        if stored.fixed_rate is not None:
            self.model.optimizer.learning_rate = stored.fixed_rate
        snapshot.assign_to(self._variables())
        self._progress, self._dataset.seed = stored, stored.seed

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if not is_chief():
            return
        if isinstance(optimizer := inner_optimizer(self.model), RecipeAdamW):
            self._progress.schedule = (optimizer.schedule.start, optimizer.schedule.steps)
            self._progress.fixed_rate = optimizer.fixed_rate
        check_weights(self.model)
        snapshot = Snapshot.of(self._variables(), **dataclasses.asdict(self._progress))
        snapshot.write(self.folder / CHECKPOINT)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._interrupts.is_holding:
            raise ValueError("A `TrainingRun` works only in the `fit` of a task.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        progress, self._loss_sums = self._progress, (0.0, 0.0)
        if progress.schedule:
            plan_schedule(self.model, *progress.schedule)
        if progress.step:
            self._dataset.seek(progress.order, progress.step)
        self.first_step, progress.order = progress.step, self._dataset.order

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Unlike the end of a batch, its beginning does not wait for the device to report a loss.
        progress = self._progress
        if not batch or self.first_step + batch >= self._dataset.steps:
            return
        progress.step = self.first_step + batch
        if progress.step % _STEPS_PER_LOSS == 0:
            self._note_loss()
        # Processes must stop at the same step, and asking them all is too slow for every one.
        can_stop = not in_cluster() or progress.step % _STEPS_PER_LOSS == 0
        signal = highest_of_all(self._interrupts.pending) if can_stop else 0
        if signal or time.monotonic() - self._saved_at >= 60 * self.save_minutes:
            self._save()
            self._interrupts.deliver(signal)

    def _note_loss(self) -> None:
        (mean,) = (metric for metric in self.model.metrics if metric.name == "loss")
        total, count = (float(ops.convert_to_numpy(x)) for x in (mean.total, mean.count))
        loss = (total - self._loss_sums[0]) / (count - self._loss_sums[1])
        step = self._progress.epoch * self._dataset.steps + self._progress.step
        self._loss_sums = (total, count)
        self._progress.losses.append((step, loss))
        if self._curves:
            self._curves.add_loss(step, loss)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        progress, number = self._progress, epoch + 1
        figures = {name: float(x) for name, x in logs.items() if np.ndim(x) == 0}
        figures = json.loads(from_chief(json.dumps(figures).encode()))  # All must decide alike.
        progress.epochs.append({"epoch": number, "step": number * self._dataset.steps, **figures})
        progress.epoch, progress.step, best = number, 0, self.best_epoch
        progress.stopped = self.model.stop_training or (
            best is not None and number - best >= (self.patience or math.inf)
        )
        self.model.stop_training = progress.stopped
        if best == number:
            with computing_in_float32(self.model):
                self.model.save(self.folder / BEST_MODEL)
        if self._curves:
            if self.patience or self.average > 1:
                Snapshot.of(self.model.weights).write(self._weights_of(number))
            self._save()
            self._curves.add_epoch(progress.epochs, progress.losses)
            wanted = {self._weights_of(x) for x in (*self._up_to(number), *self.final_epochs)}
            for path in set(epoch_files(self.folder)) - wanted:
                path.unlink()
        self._interrupts.deliver(highest_of_all(self._interrupts.pending))

    def _weights_of(self, epoch: int) -> Path:
        return self.folder / EPOCH_WEIGHTS.replace("*", str(epoch))

    def _up_to(self, last: int) -> list[int]:
        numbers = [int(logs["epoch"]) for logs in self._progress.epochs if logs["epoch"] <= last]
        return numbers[-self.average :]

    def _read_weights(self, epoch: int) -> Snapshot:
        path, weights = self._weights_of(epoch), self.model.weights
        snapshot = Snapshot.parse(from_chief(path.read_bytes() if is_chief() else b""), path)
        if len(snapshot.arrays) == len(weights):
            return snapshot
        trained = iter(snapshot.arrays)  # Files of format 3 hold only the trainable weights.
        present = zip(weights, Snapshot.of(weights).arrays, strict=True)
        return Snapshot([next(trained) if x.trainable else value for x, value in present], {})

    def on_train_end(self, logs: Any = None) -> None:
        if (self.patience or self.average > 1) and self.final_epochs:
            Snapshot.mean(map(self._read_weights, self.final_epochs)).assign_to(self.model.weights)
