"""Learning rate schedules, the default optimizer, and the callback that fits both to `fit`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.callbacks import LearningRateScheduler, ReduceLROnPlateau

from keras_xformer.backend import Tensor, jax_gpu, kernels, register
from keras_xformer.backend.devices import mean_over_replicas, replicas_in_step
from keras_xformer.backend.private import AdamWWithHooks
from keras_xformer.backend.train_step import Adjustable
from keras_xformer.training.datasets import TaskDataset

# Adapters start at zero, and need a higher rate than the weights that they stand in for.
_LORA_SPEEDUP = 10

# The default peak rate of a new head on a checkpoint, which has much further to go than the rest.
_HEAD_RATE = 0.003


_WARMUP_SHARE = 0.1
_UNPLANNED_WARMUP_STEPS = 400


@register
class TransformerSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """The paper's rate, `width ** -0.5 * min(step ** -0.5, step * warmup_steps ** -1.5)`.

    Steps count from 1, so the rate is finite at an optimizer's step 0.
    """

    def __init__(self, width: int, warmup_steps: int = 4000) -> None:
        if width < 1 or warmup_steps < 1:
            raise ValueError(
                f"`width` and `warmup_steps` must be positive, but are {width} and {warmup_steps}."
            )
        self.width = width
        self.warmup_steps = warmup_steps

    def __call__(self, step: Tensor) -> Tensor:
        peak = (self.width * self.warmup_steps) ** -0.5
        return peak * _inverse_root(ops.cast(step, "float32") + 1, self.warmup_steps)

    def get_config(self) -> dict[str, Any]:
        return {"width": self.width, "warmup_steps": self.warmup_steps}


@register
class PlannedSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to `peak` over a tenth of the `steps` after `start`, then falls to 0 on a cosine.

    Until the number of steps is known, it has the shape of the paper's schedule.
    """

    def __init__(self, peak: float, start: int = 0, steps: int | None = None) -> None:
        self.peak = peak
        self.start = start
        self.steps = steps
        self.batches_per_step = 1  # Keras counts batches, also when it accumulates them.
        # On PyTorch, Keras's weight decay asks the schedule, even once a number has replaced it.
        self.fixed_rate: float | None = None
        self._adjustable = Adjustable()

    def plan(self, start: int, steps: int | None, adjustably: bool) -> None:
        """Set both. Once that was done `adjustably`, a traced step follows each later plan."""
        self.start, self.steps = start, steps
        if steps is not None and (adjustably or self.is_adjustable):
            self._adjustable.set(*self._numbers(steps))

    @property
    def is_adjustable(self) -> bool:
        """Whether a step reads the plan as it runs."""
        return self.steps is not None and self._adjustable.is_set

    def _numbers(self, steps: int) -> tuple[float, ...]:
        warmup = math.ceil(steps * _WARMUP_SHARE)
        return self.peak, self.start, warmup, max(steps - warmup, 1)

    def __call__(self, step: Tensor) -> Tensor:
        if self.fixed_rate is not None:
            return ops.convert_to_tensor(self.fixed_rate)
        updates = ops.cast(step // self.batches_per_step, "float32")
        if self.steps is None:
            done = ops.maximum(updates - self.start, 0.0)
            return self.peak * _inverse_root(done + 1, _UNPLANNED_WARMUP_STEPS)
        numbers = self._adjustable.get() if self.is_adjustable else self._numbers(self.steps)
        peak, start, warmup, decline = numbers
        done = ops.maximum(updates - start, 0.0)
        decayed = ops.clip((done - warmup) / decline, 0.0, 1.0)
        return peak * ops.minimum((done + 1) / warmup, (1 + ops.cos(math.pi * decayed)) / 2)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "start": self.start, "steps": self.steps}


def _inverse_root(step: Tensor, warmup_steps: int) -> Tensor:
    """Rises to 1 at `warmup_steps`, then falls as the inverse square root."""
    return ops.minimum(step / warmup_steps, ops.sqrt(warmup_steps / step))


class _Step(NamedTuple):
    """What all weights share in one update. Keras would compute it again for each."""

    rate: Tensor  # The schedule's.
    corrected_rate: Tensor  # With Adam's correction for its moments' bias.
    adam: Callable[..., None] | None


@register
class RecipeAdamW(AdamWWithHooks):
    """AdamW whose schedule can be reached, and which decays no bias and no norm.

    Unlike Keras's own optimizers with a schedule, it takes a number as its `learning_rate`, as
    callbacks set it. The schedule then ends, and the rate stays as it was last set.

    Args:
        learning_rate: The schedule.
        head_boost: Multiplies the rate of a task's `head`.
        fixed_rate: The number that has replaced the schedule, if any.
    """

    _step: _Step | None = None  # While an update is applied.

    def __init__(
        self,
        learning_rate: PlannedSchedule,
        *,
        head_boost: float = 1.0,
        fixed_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.schedule = learning_rate
        self.schedule.batches_per_step = self.gradient_accumulation_steps or 1
        self.own_schedule: Any = None  # One that the user has set in its place.
        self.head_boost = head_boost
        self.fixed_rate = self.schedule.fixed_rate = fixed_rate
        self._rate: keras.Variable | None = None  # Holds it, so that a change compiles nothing.
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self._add_rate()

    def _add_rate(self) -> None:
        """Only once it is needed, and last, so that other stored variables keep their places."""
        if self.built and self.fixed_rate is not None and self._rate is None:
            value = keras.initializers.Constant(self.fixed_rate)
            self._rate = self.add_variable((), value, "float32", "only_first_replica", name="rate")

    def load_own_variables(self, store: Any) -> None:
        """Stored weights, such as a backup's, may hold a rate that this has yet to be given."""
        place = len(self.variables) - (self._rate is not None)
        if self.built and len(store.keys()) == place + 1:
            self.learning_rate = np.array(store[str(place)])
        super().load_own_variables(store)

    @property
    def learning_rate(self) -> Tensor:
        if self.fixed_rate is None:
            return super().learning_rate if self._step is None else self._step.rate
        return ops.convert_to_tensor(self.fixed_rate) if self._rate is None else self._rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if callable(rate):
            if self.fixed_rate is not None:
                raise ValueError("The rate has been set to a number. `compile` with your schedule.")
            AdamWWithHooks.learning_rate.fset(self, rate)
            self.own_schedule = rate
            return
        self.fixed_rate = self.schedule.fixed_rate = float(ops.convert_to_numpy(rate))
        self._add_rate()
        if self._rate is not None:
            self._rate.assign(self.fixed_rate)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self.fixed_rate is None and replicas_in_step() == 1:
            count = ops.cast(self.iterations + 1, "float32")
            first, second = (1 - ops.power(beta, count) for beta in (self.beta_1, self.beta_2))
            rate, adam = self.learning_rate, None
            if kernels.is_unfused() and not self.amsgrad:
                adam = kernels.adam(self.beta_1, self.beta_2, self.epsilon)
            self.__dict__["_step"] = _Step(rate, rate * ops.sqrt(second) / first, adam)
        try:
            super().apply(grads, trainable_variables)
        finally:
            self.__dict__.pop("_step", None)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        # On TensorFlow this is the backend's variable, whose name is the Keras path.
        is_head = getattr(variable, "path", variable.name).split("/")[-2:-1] == ["head"]
        if (step := self._step) and step.adam and kernels.suits_adam(gradient, variable):
            rate = step.corrected_rate * self.head_boost if is_head else step.corrected_rate
            step.adam(variable, *self.moments_of(variable), gradient, rate)
        else:
            rate = learning_rate * self.head_boost if is_head else learning_rate
            super().update_step(gradient, variable, rate)

    def _takes_shortcuts(self, tensors: list[Any]) -> bool:
        is_plain = self._step is not None and kernels.is_unfused()
        return is_plain and all(x is not None and x.dtype == "float32" for x in tensors)

    def decay(self, variables: list[keras.Variable]) -> None:
        if not self._takes_shortcuts(variables):
            super().decay(variables)
            return
        kept = 1 - self.learning_rate * (self.weight_decay or 0.0)
        for variable in filter(self.decays, variables):  # One pass, where Keras has three.
            self.assign(variable, variable.value * kept)

    def clip(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.global_clipnorm and self._takes_shortcuts(gradients):
            return kernels.clip_by_global_norm(gradients, self.global_clipnorm)
        # Under `MirroredStrategy`, Keras would clip each device's part before it adds them up. Here
        # each device holds an equal part of the sum, which it scales up, clips and scales back.
        if (count := replicas_in_step()) == 1:
            return super().clip(gradients)
        parts = mean_over_replicas(gradients)
        return [x / count for x in super().clip([x * count for x in parts])]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "head_boost": self.head_boost,
            "fixed_rate": self.fixed_rate,
        }


def default_optimizer(
    model: keras.Model, peak_rate: float | None, accumulation: int | None
) -> RecipeAdamW:
    """The optimizer of a task's `compile()`."""
    usual_rate, head_boost = _usual_peak_rate(model), 1.0
    if model.fine_tuning_rate and model.has_new_head:
        head_boost = max(_HEAD_RATE / usual_rate, 1.0)
    peak_rate = usual_rate if peak_rate is None else peak_rate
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


def _usual_peak_rate(model: keras.Model) -> float:
    """A checkpoint's own. From scratch, 0.003 up to width 128 and inversely to the width above."""
    if rate := model.fine_tuning_rate:
        return float(rate * _LORA_SPEEDUP if model.lora_rank else rate)
    widths = (weight.shape[1] for weight in model.network.weights if weight.name == "embeddings")
    return 0.003 * min(1.0, 128 / int(next(widths, 512)))  # About the paper's at 512.


def inner_optimizer(model: keras.Model) -> Any:
    """The model's optimizer, without the loss scaling that float16 wraps it in."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def plan_schedule(model: keras.Model, start: int, steps: int | None) -> None:
    """Set the updates that the default optimizer's schedule runs over. Others are left alone."""
    optimizer = inner_optimizer(model)
    if isinstance(optimizer, RecipeAdamW):
        optimizer.schedule.plan(start, steps, Adjustable.suits(model))


def compiled_plan(model: keras.Model) -> Any:
    """All that a compiled training step takes for constant about the default optimizer's rate."""
    optimizer = inner_optimizer(model)
    if not isinstance(optimizer, RecipeAdamW):
        return None
    if optimizer.fixed_rate is not None:
        return "fixed"
    if optimizer.own_schedule is not None:
        return optimizer.own_schedule
    schedule = optimizer.schedule
    return "adjustable" if schedule.is_adjustable else (schedule.start, schedule.steps)


class PlanEpochs(keras.callbacks.Callback):
    """Stretches the default schedule over the epochs of this `fit`, and picks each one's order.

    Both follow the optimizer's step, so a run that starts at a later epoch goes on alike.

    Keras's two callbacks that set the rate work from the one that they find, which must then be
    the peak. For `ReduceLROnPlateau`, the rate first warms up over one epoch.

    On a GPU, it also has JAX compile for all of the dataset's shapes before the first step.

    Args:
        model: The task. Reading `self.model` in every step would be slow on JAX.
        dataset: The task's own, if each epoch goes through all of it.
        others: The caller's callbacks.
    """

    def __init__(
        self,
        model: keras.Model,
        dataset: TaskDataset | None,
        others: Sequence[keras.callbacks.Callback],
    ) -> None:
        super().__init__()
        self._task, self._dataset = model, dataset
        self._planned = False
        self._step: Any = None  # The train function that has been told of the dataset's shapes.
        self._is_scheduled = any(isinstance(x, LearningRateScheduler) for x in others)
        self._waits_for_plateau = any(isinstance(x, ReduceLROnPlateau) for x in others)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer = inner_optimizer(self.model)
        done = int(ops.convert_to_numpy(optimizer.iterations))
        if self._dataset:
            self._dataset.seek(done + epoch)  # An epoch may pass without an update.
        if self._planned:
            return
        self._planned = True
        steps, each = self.params["steps"], optimizer.gradient_accumulation_steps or 1
        if self._is_scheduled:
            self._hold_peak()
        elif not steps:
            plan_schedule(self.model, 0, None)
        elif self._waits_for_plateau:
            plan_schedule(self.model, done, round(math.ceil(steps / each) / _WARMUP_SHARE))
        else:
            total = math.ceil(self.params["epochs"] * steps / each)
            plan_schedule(self.model, done - epoch * steps // each, total)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._task.make_train_function()  # A new one only if `compiled_plan` has changed.
        if (step := self._task.train_function) is not self._step:
            self._step = step
            if self._dataset and isinstance(step, jax_gpu.Step):
                step.expect(self._dataset)

    def on_test_begin(self, logs: Any = None) -> None:
        self._task.test_function = jax_gpu.test_function(self._task, self._task.test_function)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._waits_for_plateau:
            self._hold_peak()

    def _hold_peak(self) -> None:
        optimizer = inner_optimizer(self.model)
        if isinstance(optimizer, RecipeAdamW) and optimizer.fixed_rate is None:
            optimizer.learning_rate = optimizer.schedule.peak
