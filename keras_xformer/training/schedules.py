"""Learning rates that warm up and then decay."""

import math
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register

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

    def __call__(self, step: Tensor) -> Tensor:
        done = ops.maximum(ops.cast(step // self.batches_per_step, "float32") - self.start, 0.0)
        if self.steps is None:
            return self.peak * _inverse_root(done + 1, _UNPLANNED_WARMUP_STEPS)
        warmup = math.ceil(self.steps * _WARMUP_SHARE)
        decayed = ops.clip((done - warmup) / max(self.steps - warmup, 1), 0.0, 1.0)
        return self.peak * ops.minimum((done + 1) / warmup, (1 + ops.cos(math.pi * decayed)) / 2)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "start": self.start, "steps": self.steps}


def _inverse_root(step: Tensor, warmup_steps: int) -> Tensor:
    """Rises to 1 at `warmup_steps`, then falls as the inverse square root."""
    return ops.minimum(step / warmup_steps, ops.sqrt(warmup_steps / step))
