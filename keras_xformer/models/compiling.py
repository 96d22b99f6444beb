"""What a task learns by: Keras's `compile`, with a loss and metrics that skip padding."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import NAME, Tensor, devices
from keras_xformer.backend.private import ModelWithoutAutotuning, layers_of
from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.training.keras_losses_and_metrics import (
    OutputKind,
    inputs_for,
    loss_on_logits,
    metric_on_logits,
)
from keras_xformer.training.recipe import default_optimizer


class CompilingMethods(ModelWithoutAutotuning):
    """The part of `Task` that chooses its optimizer, loss, metrics and precision."""

    # What a task supplies or changes.

    def _default_loss(self) -> keras.Loss:
        raise NotImplementedError

    def _default_metrics(self) -> list[Any]:
        return []

    def _output_kind(self) -> OutputKind | None:
        """What `call` returns, if Keras's own metrics cannot all read that as it is."""
        return None

    def _with_own_pad_id(self, loss_or_metric: Any) -> Any:
        return loss_or_metric

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        """If there is a label for each token: weights, which are 0 where it does not count."""
        return None

    # Keras's methods.

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        learning_rate: float | None = None,
        gradient_accumulation_steps: int | None = None,
        metrics: Sequence[Any] | None = None,
        weighted_metrics: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `compile`, with a default for everything. Losses and metrics skip padding.

        Args:
            optimizer: By default AdamW, whose rate warms up over the first tenth of each `fit` and
                then falls to 0 on a cosine.
            loss: By default the task's own. It is given the outputs of `call`, such as logits.
            learning_rate: The default optimizer's peak rate, which otherwise follows the width, or
                the checkpoint and how it is fine-tuned.
            gradient_accumulation_steps: How many batches make one update of the default optimizer.
            metrics: By default the task's own. Keras's own are given the form that each expects,
                such as probabilities for `F1Score`. Yours are given the outputs of `call`.
            weighted_metrics: The same as `metrics`: all are weighted, so as to skip padding.
            **kwargs: Keras's other arguments, such as `jit_compile`.
        """
        check_sizes(gradient_accumulation_steps=gradient_accumulation_steps)
        if optimizer is None:
            optimizer = default_optimizer(self, learning_rate, gradient_accumulation_steps)
        elif learning_rate is not None or gradient_accumulation_steps:
            name = "gradient_accumulation_steps" if learning_rate is None else "learning_rate"
            raise ValueError(f"`{name}` is for the default optimizer. Set yours on its own.")
        mirrored = NAME == "tensorflow" and devices.spread_of(self).replicas > 1
        accumulates = getattr(optimizer, "gradient_accumulation_steps", None)
        if mirrored and (accumulates or self.compute_dtype == "float16"):
            # The first fails in Keras. For the second, it looks for overflows on one device only.
            raise ValueError(
                "On several TensorFlow devices, Keras can neither accumulate gradients nor train "
                "safely in float16. Use KERAS_BACKEND=jax, or set `devices` to 1."
            )
        loss = self._default_loss() if loss is None else loss_on_logits(loss)
        if metrics is None and weighted_metrics is None:
            metrics = self._default_metrics()
        given = [*(metrics or ()), *(weighted_metrics or ())]
        weighted = [metric_on_logits(metric, self._output_kind()) for metric in given]
        loss, *weighted = map(self._with_own_pad_id, (loss, *weighted))
        super().compile(optimizer, loss, weighted_metrics=weighted or None, **kwargs)

    def set_precision(self, policy: str) -> None:
        """Compute in `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`. Call `compile` after."""
        if keras.dtype_policies.get(policy).variable_dtype != self.variable_dtype:
            raise ValueError(
                f"The weights are {self.variable_dtype}, which {policy} does not keep."
            )
        if quantization_of(self):
            raise ValueError("Call `set_precision` before `quantize`.")
        for layer in layers_of(self):
            layer.dtype_policy = policy
        self.__dict__.pop("_compiled_methods", None)

    def get_compile_config(self) -> dict[str, Any]:
        """With any loss scaling of float16, without which a float32 copy loses Adam's state."""
        config: dict[str, Any] = super().get_compile_config()
        if config and isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            config["optimizer"] = keras.saving.serialize_keras_object(self.optimizer)
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        super().compile(**config)
        self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        weights = self._token_weights(y, sample_weight)
        if weights is None and devices.spread_of(self).replicas > 1:
            weights = sample_weight  # Rows that fill up a device's share have none.
        reduction = getattr(self.loss, "reduction", "mean")
        y, y_pred = inputs_for(self.loss, self._output_kind(), y, y_pred)
        if weights is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        counted = weights = ops.cast(weights, "float32")
        if reduction != "mean_with_sample_weight":
            # Such a loss divides by all positions, padding included. A Keras mask would correct
            # that, but is lost on JAX. So the weights do, and the copy sheds any mask.
            counted, y_pred = ops.cast(weights > 0, "float32"), y_pred * 1
            if reduction not in ("mean", "sum_over_batch_size"):
                return super().compute_loss(x, y, y_pred, weights, training)
            weights = ops.divide_no_nan(weights, ops.mean(counted))
        loss = super().compute_loss(x, y, y_pred, weights, training)
        if devices.replicas_in_step() == 1:
            return loss
        own = ops.sum(counted)  # Keras averages the devices' means as if each had as many tokens.
        return loss * ops.divide_no_nan(own, *devices.mean_over_replicas([own]))

    def compute_metrics(
        self, x: Any, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Any:
        weights = self._token_weights(y, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight if weights is None else weights)
