"""The base of every task's Keras model: what it runs, how it trains, and how it is stored."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import NAME, Tensor, checked, devices, kernels
from keras_xformer.backend.private import layers_of, seed_states
from keras_xformer.data.batching import PADDING, BatchSize, bucket
from keras_xformer.data.output import staged
from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.projection import Projection, projections
from keras_xformer.layers.recording import recording
from keras_xformer.lazy_numpy import Ids
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.tasks.methods import Arrays, TextMethods
from keras_xformer.tasks.search_options import SearchOptions
from keras_xformer.text.tokenizer import Tokenizer, restore
from keras_xformer.training.datasets import TaskDataset
from keras_xformer.training.losses import loss_on_logits, metric_on_logits
from keras_xformer.training.recipe import PlanEpochs, default_optimizer
from keras_xformer.training.runs import TrainingRun

_RANDOM_STATES = "random_states.json"


class Task(keras.Model, TextMethods):
    """A network on token ids, together with the tokenizer that turns text into them.

    A subclass supplies the methods that raise `NotImplementedError`, a `dataset`, and its mixin of
    text methods from `tasks`. It ends its constructor with `self.build()`.
    """

    _default_max_length: ClassVar[int] = 1024
    _tiny: ClassVar[dict[str, Any]] = {}  # The task's own changes to that preset.
    _model_settings: ClassVar[tuple[str, ...]] = ()  # Stored, but of no use to an export.
    _batch_sizes: ClassVar[tuple[int, int]] = (64, 32)  # From scratch, and from a checkpoint.
    _probe_lengths: ClassVar[tuple[int, ...]] = (2,)  # To try each input with. They must differ.

    fine_tuning_rate: float | None = None  # A checkpoint's default peak rate.
    has_new_head = False
    lora_rank: int | None = None
    lora_alpha: float | None = None

    _ids_are_checked = False  # If so, a training step need not stop the device to check them.
    _step_skips_check = False  # Whether the compiled step was made then.
    train_function: Any

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        network: keras.Model | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        sizes = {name: size for name in SIZES if (size := kwargs.pop(name, None)) is not None}
        if network is not None:
            kwargs.setdefault("dtype", getattr(network, "dtype_policy", None))
        super().__init__(**kwargs)
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(f"`tokenizer` must be a `kx.Tokenizer`, but is {tokenizer!r:.60}.")
        self.tokenizer = tokenizer
        if network is None:
            if tokenizer.is_pretrained:
                raise ValueError("A preset needs a tokenizer that `Tokenizer.train` made.")
            settings = preset_settings(preset or "tiny", self._tiny, sizes)
            network = self._new_network(**settings, dtype=self.dtype_policy)
        elif preset or sizes:
            raise ValueError("Pass either `network`, or a preset and its sizes, but not both.")
        elif not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model, but is {network!r:.60}.")
        self.network = network

        check_sizes(max_length=max_length)
        with recording() as records:  # The first call also builds it.
            ids = [ops.ones((1, length), "int32") for length in self._probe_lengths]
            outputs = network(ids if len(ids) > 1 else ids[0], training=False)
        self._check_outputs(tuple(getattr(outputs, "shape", ())))
        limit, self._output_limit = (
            position_limit(records, n) for n in (self._probe_lengths[0], 2)
        )
        if limit and max_length and max_length > limit:
            raise ValueError(
                f"`max_length` is {max_length}, but the network has {limit} positions."
            )
        self.max_length = max_length or limit or self._default_max_length

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **arguments: Any) -> Self:
        """This task on a checkpoint's network. See `keras_xformer.from_pretrained`."""
        from keras_xformer.pretrained import import_checkpoint

        model: Self = import_checkpoint(name, cls, **arguments)
        return model

    # What a subclass supplies or changes.

    def _new_network(self, **settings: Any) -> keras.Model:
        """The network of a preset."""
        raise NotImplementedError

    def _check_outputs(self, shape: tuple[int, ...]) -> None:
        """Refuse the network if this is the wrong shape for one row of 2 tokens."""
        raise NotImplementedError

    def infer(self, ids: Tensor, options: Any) -> dict[str, Tensor]:
        """What the text methods compile and what exports hold: from int32 ids to `output_axes`.

        `PADDING` stands for no token.
        """
        raise NotImplementedError

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        """The outputs of `call`, for ids that have been checked."""
        return self.network(inputs, training=training)

    def _default_loss(self) -> keras.Loss:
        raise NotImplementedError

    def _default_metrics(self) -> list[Any]:
        return []

    def _with_own_pad_id(self, loss_or_metric: Any) -> Any:
        return loss_or_metric

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        """If there is a label for each token: weights, which are 0 where it does not count."""
        return None

    def _encoder_parts(self) -> list[keras.Layer]:
        """What `freeze_encoder` freezes."""
        return []

    def _export_options(self) -> dict[str, float]:
        """The search options that an export takes, with their defaults."""
        return {}

    def _first_cache(self) -> Any:
        """The empty cache, if `infer` takes one and hands the next one on."""
        return None

    def _attention_source(self, text: str) -> list[int]:
        """The ids in which `attention_maps` shows a text."""
        return self.tokenizer.encode(text)

    def _attention_target(self, source: list[int], limit: int) -> list[int] | None:
        """What is written for them, if the network has a second input."""
        return None

    # Running.

    def build(self, input_shape: Any = None) -> None:
        """A task is built when it is created."""

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        if training and self._ids_are_checked:
            return self._compute(inputs, training)
        valid = [
            ops.all(ops.logical_and(ids >= 0, ids < len(self.tokenizer)))
            for ids in keras.tree.flatten(inputs)
        ]
        return checked(
            functools.reduce(ops.logical_and, valid),
            self._outside_vocabulary(),
            lambda: self._compute(inputs, training),
        )

    @functools.cached_property
    def _compiled_infer(self) -> Any:
        return backend.compile_inference(self, self.infer)

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        rows, length = ids.shape
        if backend.FIXED_SHAPES:  # Each shape compiles anew, so keep to a few.
            extra_rows = (1 << (rows - 1).bit_length()) - rows
            extra_length = min(bucket(length), self.max_input_length) - length
            ids = np.pad(ids, ((0, extra_rows), (0, extra_length)), constant_values=PADDING)
        count = rows * options.num_return_sequences if options else rows
        cache = self._first_cache() if cache is None else cache
        outputs = self._compiled_infer(ids, options, *(() if cache is None else (cache,)))
        return {
            name: ops.convert_to_numpy(x)[: count if name in self.output_axes else None]
            for name, x in outputs.items()
        }

    # Training.

    def _batch_size(self, rows: int | None, tokens: int | None) -> BatchSize:
        from_scratch, from_checkpoint = self._batch_sizes
        usual = from_scratch if self.fine_tuning_rate is None else from_checkpoint
        return BatchSize.checked(rows, tokens, usual)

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
        weighted = [*map(metric_on_logits, [*(metrics or ()), *(weighted_metrics or ())])]
        loss, *weighted = map(self._with_own_pad_id, (loss, *weighted))
        super().compile(optimizer, loss, weighted_metrics=weighted or None, **kwargs)

    def set_precision(self, policy: str) -> None:
        """Compute in `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`. Call `compile` after."""
        if keras.dtype_policies.get(policy).variable_dtype != self.variable_dtype:
            raise ValueError(
                f"The weights are {self.variable_dtype}, which {policy} does not keep."
            )
        for layer in layers_of(self):
            layer.dtype_policy = policy
        self.__dict__.pop("_compiled_infer", None)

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
        is_ours = isinstance(x, TaskDataset)
        whole = x if is_ours and steps_per_epoch is None else None
        shuffle = shuffle and not is_ours  # It has its own order.
        with self._skipping_id_check(is_ours), contextlib.ExitStack() as open_runs:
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
    def _skipping_id_check(self, checked: bool) -> Iterator[None]:
        if checked != self._step_skips_check:
            self._step_skips_check, self.train_function = checked, None
        self._ids_are_checked = checked
        try:
            yield
        finally:
            self._ids_are_checked = False

    def make_train_function(self, force: bool = False) -> None:
        before: Any = self.train_function
        super().make_train_function(force)
        if self.train_function is not before:
            self.train_function = kernels.train_function(self, self.train_function)

    def _share(self, dataset: Any) -> None:
        if isinstance(dataset, TaskDataset):
            dataset.spread = devices.spread_of(self)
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

    # Fine-tuning.

    @property
    def encoder_frozen(self) -> bool:
        """Whether it is as `freeze_encoder` leaves it."""
        parts = self._encoder_parts()
        return bool(parts) and not any(weight.trainable for x in parts for weight in x.weights)

    def freeze_encoder(self) -> None:
        """Train only the head or, in a translator, the decoder. Call it before `compile`."""
        self._check_not_compiled("freeze_encoder")
        if not self._encoder_parts():
            raise ValueError("This model has no encoder to freeze. Try LoRA.")
        if self.lora_rank:
            raise ValueError(
                "That would freeze the LoRA adapters too. Call it before `enable_lora`."
            )
        for part in self._encoder_parts():
            # A loaded part may say that it is frozen while its sublayers are not, and TensorFlow
            # skips an assignment that changes nothing.
            part.trainable = True
            part.trainable = False

    def enable_lora(self, rank: int = 8, alpha: float | None = None) -> None:
        """Freeze the network, and train a low-rank update of each projection in its blocks.

        A head is still trained whole. Call it before `compile`. A `.keras` file keeps the updates
        apart, so that training can go on, and an export has them merged.

        Args:
            rank: That of each update.
            alpha: The updates are multiplied by `alpha / rank`. By default twice the rank.
        """
        check_sizes(rank=rank)
        self._check_not_compiled("enable_lora")
        if self.lora_rank:
            raise ValueError(f"The model has LoRA adapters already, of rank {self.lora_rank}.")
        alpha = 2 * rank if alpha is None else alpha
        if not alpha > 0:
            raise ValueError(f"`alpha` must be positive, but is {alpha!r}.")
        adapted = [layer for layer in projections(self.network) if layer.trainable]
        if not adapted:
            raise ValueError("LoRA needs a network with blocks of ours that are not frozen.")
        self._adapt(adapted, rank, alpha)

    def _adapt(self, layers: list[Projection], rank: int, alpha: float) -> None:
        for weight in self.network.weights:
            weight.trainable = False
        for layer in layers:
            layer.enable_lora(rank, alpha)
        self.lora_rank, self.lora_alpha = rank, alpha

    def _check_not_compiled(self, method: str) -> None:
        if self.compiled:
            raise ValueError(f"Call `{method}` before `compile`, or load with `compile=False`.")

    # Storing.

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, with the tokenizer included. A local file is replaced whole.

        Of several processes that train together, only the first writes.
        """
        if not devices.is_chief():
            return
        if zipped is False or "://" in str(filepath) or not overwrite:
            with devices.without_distribution():
                super().save(filepath, overwrite, zipped, **kwargs)
            return
        if Path(filepath).suffix != ".keras":
            raise ValueError(f"A model's file name must end in .keras, but is {filepath}.")
        with staged(filepath) as draft, devices.without_distribution():
            super().save(draft, **kwargs)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Write an ONNX file or a SavedModel that serves alone. See `keras_xformer.export`."""
        from keras_xformer.exporting import export

        export(self, filepath, format, verbose=verbose, input_signature=input_signature, **kwargs)

    def stored_settings(self, *more: str) -> dict[str, Any]:
        """The tokenizer's settings and ours, as plain values and not as Keras tracks them."""

        def plain(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: plain(item) for key, item in value.items()}
            return list(value) if isinstance(value, list | tuple) else value

        own = {name: plain(getattr(self, name)) for name in (*self.settings, *more)}
        return {**own, "tokenizer_settings": self.tokenizer.settings()}

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        # The task builds its network, on integer ids, and is the one that trains.
        network.pop("build_config", None)
        network.pop("compile_config", None)
        adapted = [i for i, layer in enumerate(projections(self.network)) if layer.lora_enabled]
        return {
            **keras.layers.Layer.get_config(self),
            "format_version": FORMAT_VERSION,
            "network": network,
            **self.stored_settings(*self._model_settings),
            "fine_tuning": {
                "rate": self.fine_tuning_rate,
                "new_head": self.has_new_head,
                "frozen": self.encoder_frozen,
                "lora": [adapted, self.lora_rank, self.lora_alpha] if self.lora_rank else None,
            },
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version"))
        network = keras.saving.deserialize_keras_object(config.pop("network"), custom_objects)
        tokenizer = restore(config.pop("tokenizer"), config.pop("tokenizer_settings", None))
        tuning = config.pop("fine_tuning", {})
        model = cls(tokenizer, network=network, **config)
        model.fine_tuning_rate = tuning.get("rate")
        model.has_new_head = tuning.get("new_head", False)
        if tuning.get("frozen"):
            model.freeze_encoder()
        if tuning.get("lora"):
            (indices, rank, alpha), layers = tuning["lora"], projections(network)
            model._adapt([layers[i] for i in indices], rank, alpha)
        return model

    def random_states(self) -> list[keras.Variable]:
        """Those of the generators behind dropout, which are not among the weights."""
        return seed_states(self)

    def save_assets(self, dir_path: str) -> None:
        """Keras stores no generator's state, without which dropout would start over."""
        states = [ops.convert_to_numpy(x).tolist() for x in self.random_states()]
        Path(dir_path, _RANDOM_STATES).write_text(json.dumps(states))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path and (path := Path(dir_path, _RANDOM_STATES)).is_file():
            states = json.loads(path.read_text())
            for variable, state in zip(self.random_states(), states, strict=False):
                variable.assign(np.array(state).astype(variable.dtype))
