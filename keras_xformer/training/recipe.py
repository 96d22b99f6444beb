"""The default optimizer, and the callback that fits its schedule to a call of `fit`."""

import math
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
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
        self.head_boost = head_boost
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        # On TensorFlow this is the backend's variable, whose name is the Keras path.
        if getattr(variable, "path", variable.name).split("/")[-2:-1] == ["head"]:
            learning_rate = learning_rate * self.head_boost
        super().update_step(gradient, variable, learning_rate)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "head_boost": self.head_boost}


def default_optimizer(peak_rate: float, head_boost: float = 1.0) -> RecipeAdamW:
    """The optimizer of `compile()`."""
    if not 0 < peak_rate < math.inf:
        raise ValueError(f"`learning_rate` must be a positive number, but is {peak_rate}.")
    return RecipeAdamW(
        PlannedSchedule(peak_rate),
        head_boost=head_boost,
        weight_decay=0.05,
        beta_2=0.98,
        global_clipnorm=1.0,
    )


def default_peak_rate(width: int) -> float:
    """0.003 up to width 128, and inversely to the width above: about the paper's at 512."""
    return 0.003 * min(1.0, 128 / width)


class PlanSchedule(keras.callbacks.Callback):
    """Stretches the default optimizer's schedule over the epochs of this `fit`.

    A run that starts at a later epoch takes up the schedule where that epoch begins.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self._planned = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._planned:
            return
        self._planned = True
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if not isinstance(optimizer, RecipeAdamW):
            return
        schedule, steps = optimizer.schedule, self.params["steps"]
        plan: tuple[int, int | None] = (0, None)
        if steps:
            done = int(ops.convert_to_numpy(optimizer.iterations))
            plan = (done - epoch * steps, self.params["epochs"] * steps)
        if plan != (schedule.start, schedule.steps):
            schedule.start, schedule.steps = plan
            self.model.make_train_function(force=True)  # The old plan is compiled into it.
