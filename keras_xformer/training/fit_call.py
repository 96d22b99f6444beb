"""One call of a task's `fit`: its arguments, and the callbacks that go around the caller's."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.finite import RequireFinite
from keras_xformer.training.pipelines import ReadEachEpoch, Reread
from keras_xformer.training.recipe import PlanEpochs
from keras_xformer.training.runs import TrainingRun


@dataclasses.dataclass
class FitArguments:
    """Those of Keras's `fit`, in its order. They are changed in place on their way there."""

    x: Any
    y: Any
    batch_size: int | None
    epochs: int
    verbose: Any
    callbacks: Any
    validation_split: float
    validation_data: Any
    shuffle: bool
    class_weight: Any
    sample_weight: Any
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: Any


@contextlib.contextmanager
def own_callbacks(model: keras.Model, call: FitArguments) -> Iterator[None]:
    """Add the callbacks that plan the epochs and watch the loss, and open any `TrainingRun`."""
    has_whole_epochs = isinstance(call.x, TaskDataset) and call.steps_per_epoch is None
    dataset = call.x if has_whole_epochs else None
    with contextlib.ExitStack() as open_runs:
        if not isinstance(call.callbacks, keras.callbacks.CallbackList):
            given = keras.tree.flatten(call.callbacks or [])
            runs = [callback for callback in given if isinstance(callback, TrainingRun)]
            others = [callback for callback in given if callback not in runs]
            own: list[Any] = [PlanEpochs(model, dataset, others)]
            if isinstance(call.x, Reread):
                own.insert(0, ReadEachEpoch(call.x, call.initial_epoch, call.steps_per_epoch))
            for run in runs:
                open_runs.callback(run.close)
                call.initial_epoch = run.open(
                    model,
                    dataset,
                    call.epochs,
                    initial_epoch=call.initial_epoch,
                    validation_data=call.validation_data,
                    callbacks=given,
                )
            if not any(isinstance(x, keras.callbacks.TerminateOnNaN) for x in others):
                own.append(RequireFinite(model))
            # A run goes last, so that it sees all that the others add to the logs.
            call.callbacks = [*own, *others, *runs]
        yield
