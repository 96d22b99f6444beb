"""The part of every task that `compile` and `fit` run."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import NAME, Tensor, kernels, layers_of
from keras_xformer.backend.devices import mean_over_replicas, replicas_in_step, spread_of
from keras_xformer.data.batching import MAX_BATCH_TOKENS, BatchSize, check_batch_size
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.models.fine_tuning import FineTuning
from keras_xformer.runtime.methods import TextMethods
from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.logits import loss_on_logits, metric_on_logits
from keras_xformer.training.recipe import PlanEpochs, default_optimizer, default_peak_rate
from keras_xformer.training.runs import TrainingRun

_RANDOM_STATES = "random_states.json"


class Trainable(keras.Model, TextMethods, FineTuning):
    """Keras's training, with a default recipe, and with padding left out of losses and metrics."""

    _batch_sizes: ClassVar[tuple[int, int]] = (64, 32)  # From scratch, and from a checkpoint.
    _fits_checked_ids = False  # If so, a training step need not stop the device to check them.
    _step_trusts_ids = False  # Whether the compiled step was made then.
    train_function: Any

    def _default_loss(self) -> keras.Loss:
        raise NotImplementedError

    def _default_metrics(self) -> list[Any]:
        return []

    def _batch_size(self, rows: int | None, tokens: int | None) -> BatchSize:
        if tokens is not None:
            if rows is not None:
                raise ValueError("Give `batch_size` or `batch_tokens`, but not both.")
            check_batch_size(tokens, "batch_tokens", MAX_BATCH_TOKENS)
        rows = self._batch_sizes[self.fine_tuning_rate is not None] if rows is None else rows
        check_batch_size(rows)
        return BatchSize(rows, tokens)

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        """Check ids before they reach a compiled step, which may be unable to raise an error."""
        for ids in keras.tree.flatten(x):
            if isinstance(ids, np.ndarray):
                self._check_vocabulary(ids)
            elif isinstance(ids, TaskDataset):
                self._check_vocabulary(np.array(ids.highest))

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
            metrics: By default the task's own.
            weighted_metrics: The same as `metrics`: all are weighted, so as to skip padding.
            **kwargs: Keras's other arguments, such as `jit_compile`.
        """
        check_sizes(gradient_accumulation_steps=gradient_accumulation_steps)
        if optimizer is None:
            if learning_rate is None:
                learning_rate = self._tuning_rate() or default_peak_rate(self._width())
            optimizer = default_optimizer(
                learning_rate, self._head_boost(), gradient_accumulation_steps
            )
        elif learning_rate is not None or gradient_accumulation_steps:
            name = "gradient_accumulation_steps" if learning_rate is None else "learning_rate"
            raise ValueError(f"`{name}` is for the default optimizer. Set yours on its own.")
        mirrored = NAME == "tensorflow" and spread_of(self).replicas > 1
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
        weighted = [*map(metric_on_logits, [*(metrics or ()), *(weighted_metrics or ())])]
        loss, *weighted = map(self._fitted, (loss, *weighted))
        super().compile(optimizer, loss, weighted_metrics=weighted or None, **kwargs)

    def _fitted(self, measure: Any) -> Any:
        """A loss or a metric, as this task needs it."""
        return measure

    def set_precision(self, policy: str) -> None:
        """Compute in `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`. Call `compile` after."""
        if keras.dtype_policies.get(policy).variable_dtype != self.variable_dtype:
            raise ValueError(
                f"The weights are {self.variable_dtype}, which {policy} does not keep."
            )
        for layer in layers_of(self):
            layer.dtype_policy = policy
        self.__dict__.pop("_compiled_infer", None)

    def _width(self) -> int:
        """The width of the network's embedding."""
        tables = (w.shape[1] for w in self.network.weights if w.name == "embeddings")
        return int(next(tables, 512))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        super().compile(**config)
        self.optimizer.build(self.trainable_variables)

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        """If there is a label for each token: weights, which are 0 where it does not count."""
        return None

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        weights = self._token_weights(y, sample_weight)
        if weights is None and spread_of(self).replicas > 1:
            weights = sample_weight  # Rows that fill up a device's share have none.
        reduction = getattr(self.loss, "reduction", "mean")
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
        if replicas_in_step() == 1:
            return loss
        own = ops.sum(counted)  # Keras averages the devices' means as if each had as many tokens.
        return loss * ops.divide_no_nan(own, *mean_over_replicas([own]))

    def compute_metrics(
        self, x: Any, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Any:
        weights = self._token_weights(y, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight if weights is None else weights)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Keras's `fit`. It also plans the default schedule, and resumes a `TrainingRun`."""
        self._check_arrays(x, y)
        for dataset in (x, validation_data):
            self._share(dataset)
        whole = x if isinstance(x, TaskDataset) and steps_per_epoch is None else None
        shuffle = shuffle and not isinstance(x, TaskDataset)  # It has its own order.
        with self._trusting(isinstance(x, TaskDataset)), contextlib.ExitStack() as open_runs:
            if not isinstance(callbacks, keras.callbacks.CallbackList):
                given = keras.tree.flatten(callbacks or [])
                runs = [callback for callback in given if isinstance(callback, TrainingRun)]
                for run in runs:
                    open_runs.callback(run.close)
                    initial_epoch = run.open(self, whole, range(initial_epoch, epochs))
                # A run goes last, so that it sees all that the others add to the logs.
                callbacks = [PlanEpochs(whole), *(c for c in given if c not in runs), *runs]
            leading = (x, y, batch_size, epochs, verbose, callbacks, validation_split)
            more = (validation_data, shuffle, class_weight, sample_weight, initial_epoch)
            return super().fit(*leading, *more, steps_per_epoch, *args, **kwargs)

    @contextlib.contextmanager
    def _trusting(self, checked: bool) -> Iterator[None]:
        if checked != self._step_trusts_ids:
            self._step_trusts_ids, self.train_function = checked, None
        self._fits_checked_ids = checked
        try:
            yield
        finally:
            self._fits_checked_ids = False

    def make_train_function(self, force: bool = False) -> None:
        before: Any = self.train_function
        super().make_train_function(force)
        if self.train_function is not before:
            self.train_function = kernels.train_function(self, self.train_function)

    def _share(self, dataset: Any) -> None:
        if isinstance(dataset, TaskDataset):
            dataset.spread = spread_of(self)
            dataset.seek(dataset.order)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`."""
        self._check_arrays(x, y)
        self._share(x)
        if isinstance(x, TaskDataset):
            x.seek(0)  # A mean over batches depends a little on how they are mixed.
        return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`, on token ids."""
        self._check_arrays(x)
        return super().predict(x, *args, **kwargs)

    def random_states(self) -> list[keras.Variable]:
        """Those of the generators behind dropout, which are not among the weights."""
        return [x for x in self.variables if x.name == "seed_generator_state"]

    def save_assets(self, dir_path: str) -> None:
        """Keras stores no generator's state, without which dropout would start over."""
        states = [ops.convert_to_numpy(x).tolist() for x in self.random_states()]
        Path(dir_path, _RANDOM_STATES).write_text(json.dumps(states))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path and (path := Path(dir_path, _RANDOM_STATES)).is_file():
            states = json.loads(path.read_text())
            for variable, state in zip(self.random_states(), states, strict=False):
                variable.assign(np.array(state).astype(variable.dtype))
