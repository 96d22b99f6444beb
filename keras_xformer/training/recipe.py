"""The default optimizer, and the callback that fits its schedule and the shuffling to `fit`."""

import math
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.backend.devices import mean_over_replicas, replicas_in_step
from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.schedules import PlannedSchedule


@register
class RecipeAdamW(keras.optimizers.AdamW):
    """AdamW whose schedule can be reached, and which decays no bias and no norm.

    `head_boost` multiplies the rate of a task's `head`.
    """

    def __init__(
        self, learning_rate: PlannedSchedule, *, head_boost: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.schedule = learning_rate
        self.schedule.batches_per_step = self.gradient_accumulation_steps or 1
        self.head_boost = head_boost
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        # On TensorFlow this is the backend's variable, whose name is the Keras path.
        if getattr(variable, "path", variable.name).split("/")[-2:-1] == ["head"]:
            learning_rate = learning_rate * self.head_boost
        super().update_step(gradient, variable, learning_rate)

    def _clip_gradients(self, grads: list[Tensor]) -> Any:
        # Under `MirroredStrategy`, Keras would clip each device's part before it adds them up. Here
        # each device holds an equal part of the sum, which it scales up, clips and scales back.
        if (count := replicas_in_step()) == 1:
            return super()._clip_gradients(grads)
        parts = mean_over_replicas(grads)
        return [x / count for x in super()._clip_gradients([x * count for x in parts])]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "head_boost": self.head_boost}


def default_optimizer(peak_rate: float, head_boost: float, accumulation: int | None) -> RecipeAdamW:
    """The optimizer of `compile()`."""
    if not 0 < peak_rate < math.inf:
        raise ValueError(f"`learning_rate` must be a positive number, but is {peak_rate}.")
    return RecipeAdamW(
        PlannedSchedule(peak_rate),
        head_boost=head_boost,
        weight_decay=0.05,
        beta_2=0.98,
        global_clipnorm=1.0,
        gradient_accumulation_steps=None if accumulation == 1 else accumulation,
    )


def default_peak_rate(width: int) -> float:
    """0.003 up to width 128, and inversely to the width above: about the paper's at 512."""
    return 0.003 * min(1.0, 128 / width)


def inner_optimizer(model: keras.Model) -> Any:
    """The model's optimizer, without the loss scaling that float16 wraps it in."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def plan_schedule(model: keras.Model, start: int, steps: int | None) -> None:
    """Set the updates that the default optimizer's schedule runs over. Others are left alone."""
    optimizer = inner_optimizer(model)
    if isinstance(optimizer, RecipeAdamW):
        schedule = optimizer.schedule
        if (start, steps) != (schedule.start, schedule.steps):
            schedule.start, schedule.steps = start, steps
            model.make_train_function(force=True)  # The old plan is compiled into it.


class PlanEpochs(keras.callbacks.Callback):
    """Stretches the default schedule over the epochs of this `fit`, and picks each one's order.

    Both follow the optimizer's step, so a run that starts at a later epoch goes on alike.
    """

    def __init__(self, dataset: TaskDataset | None) -> None:
        super().__init__()
        self._dataset = dataset
        self._planned = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer = inner_optimizer(self.model)
        done = int(ops.convert_to_numpy(optimizer.iterations))
        if self._dataset:
            self._dataset.seek(done + epoch)  # An epoch may pass without an update.
        if self._planned:
            return
        self._planned = True
        steps, each = self.params["steps"], optimizer.gradient_accumulation_steps or 1
        if steps:
            total = math.ceil(self.params["epochs"] * steps / each)
            plan_schedule(self.model, done - epoch * steps // each, total)
        else:
            plan_schedule(self.model, 0, None)
