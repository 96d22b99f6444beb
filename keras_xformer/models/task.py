"""The base of every task's Keras model: what it runs, how it trains, and how it is stored."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import NAME, Tensor, checked, devices, kernels
from keras_xformer.backend.private import layers_of, seed_states
from keras_xformer.data.batching import PADDING, BatchSize, bucket, power_of_two
from keras_xformer.data.output import staged
from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.projection import Projection, projections
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.layers.recording import recording
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.models import storing
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.tasks.methods import Arrays, TextMethods, check_finite
from keras_xformer.tasks.search_options import SearchOptions
from keras_xformer.text.keras_forms import inspected
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training import feeding
from keras_xformer.training.datasets import Batches, TaskDataset
from keras_xformer.training.finite import check_weights
from keras_xformer.training.fit_call import FitArguments, own_callbacks
from keras_xformer.training.recipe import compiled_plan, default_optimizer
from keras_xformer.training.stock import OutputKind, inputs_for, loss_on_logits, metric_on_logits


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
    _needs_labels: ClassVar[bool] = True  # Whether `fit` must have a `y` beside its texts.

    dataset: Callable[..., TaskDataset]

    fine_tuning_rate: float | None = None  # A checkpoint's default peak rate.
    has_new_head = False
    lora_rank: int | None = None
    lora_alpha: float | None = None

    _ids_are_checked = False  # If so, a training step need not stop the device to check them.
    _step_skips_check = False  # Whether the compiled step was made then.
    _step_plan: Any = None  # The learning rates that are compiled into it.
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
        self._has_more_positions = limit is None or self.max_length < limit

    @classmethod
    def from_pretrained(cls, name: "str | os.PathLike[str] | Task", **arguments: Any) -> Self:
        """This task on a checkpoint, or on another model's encoder. See `kx.from_pretrained`."""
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

    def _output_kind(self) -> OutputKind | None:
        """What `call` returns, if Keras's stock metrics cannot all read that as it is."""
        return None

    def _text_dataset(self, texts: Iterable[Any], labels: Any, **options: Any) -> TaskDataset:
        """`dataset`, from the `x` and `y` of `fit` or `evaluate`."""
        if labels is None:
            names = list(inspect.signature(self.dataset).parameters)[:2]
            raise ValueError(f"The texts came alone. Give two columns: `({', '.join(names)})`.")
        return self.dataset(texts, labels, **options)

    def _class_weights(self, class_weight: Any, from_text: bool) -> Floats:
        """`class_weight`, as an array with a place for each of the last axis of `call`."""
        raise ValueError(
            "`class_weight` needs a task in which a text or a word has one class. Use "
            "`sample_weight`."
        )

    def _learn_from(self, x: Any, y: Any) -> None:
        """Take from the data of `fit` what is not learned by gradients."""

    def _with_own_pad_id(self, loss_or_metric: Any) -> Any:
        return loss_or_metric

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        """If there is a label for each token: weights, which are 0 where it does not count."""
        return None

    def _encoder_parts(self) -> list[keras.Layer]:
        """What `freeze_encoder` freezes."""
        return []

    def _token_ids(self, inputs: Any) -> list[Tensor]:
        """Those of the inputs of `call` that are ids."""
        return list(keras.tree.flatten(inputs))

    def _after_pooling(self) -> dict[str, str] | None:
        """If it pools its tokens and only dense layers follow: their paths and activations."""
        return None

    def _network_to_reuse(self) -> dict[str, Any]:
        """The serialised network that another task starts from."""
        return dict(self.get_config()["network"])

    def _fold_into(self, values: dict[int, Any]) -> dict[str, Any]:
        """Fold weights that no checkpoint has into the others. Returns the settings that change."""
        return {}

    def _request_checks(self, ids: Tensor) -> dict[str, Tensor]:
        """What an export must require of its ids beside the usual limits, by the error's text."""
        return {}

    def _export_options(self) -> dict[str, float]:
        """The search options that an export takes, with their defaults."""
        return {}

    def _first_cache(self) -> Any:
        """The empty cache, if `infer` takes one and hands the next one on."""
        return None

    def _padded_length(self, length: int) -> int:
        """That of the inputs of `infer`, where each shape is compiled anew."""
        return bucket(length)

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        """The ids of each window in which a text is read, and a note for the user, or ""."""
        return self._tokenize(self.tokenizer, [text]), ""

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
            for ids in self._token_ids(inputs)
        ]
        return checked(
            functools.reduce(ops.logical_and, valid),
            self._outside_vocabulary(),
            lambda: self._compute(inputs, training),
        )

    def _compiled(self, method: Any) -> Any:
        """A method like `infer`, compiled once. It is kept out of Keras's sight."""
        compiled = self.__dict__.setdefault("_compiled_methods", {})
        if method.__name__ not in compiled:
            check_weights(self)  # A ReLU can turn NaN into 0, so the results may not show it.
            compiled[method.__name__] = backend.compile_inference(self, method)
        return compiled[method.__name__]

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        rows, length = ids.shape
        if backend.FIXED_SHAPES:  # Each shape compiles anew, so keep to a few.
            extra_rows = power_of_two(rows) - rows
            extra_length = min(self._padded_length(length), self.max_input_length) - length
            ids = np.pad(ids, ((0, extra_rows), (0, extra_length)), constant_values=PADDING)
        count = rows * options.num_return_sequences if options else rows
        cache = self._first_cache() if cache is None else cache
        outputs = self._compiled(self.infer)(ids, options, *(() if cache is None else (cache,)))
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
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        """Keras's `fit`, on text, on a `dataset` or on ids.

        It also plans the default schedule, and resumes a `TrainingRun`. The arguments that are not
        listed are Keras's own.

        Args:
            x: Strings or pairs of them: a list, an array, a data frame's column, or a
                `tf.data.Dataset` that also holds the labels.
            y: Their labels, as the task's `dataset` takes them.
            batch_size: For text, that of `dataset`.
            validation_split: The share of the examples to hold out, drawn from all over them.
            validation_data: `(x, y)` or `(x, y, sample_weight)`, in any of these forms.
            class_weight: A weight for each label, by its name or as `y` gives it.
            sample_weight: A weight for each text.
        """
        arguments = FitArguments(
            x,
            y,
            batch_size,
            epochs,
            verbose,
            callbacks,
            validation_split,
            validation_data,
            shuffle,
            class_weight,
            sample_weight,
            initial_epoch,
            steps_per_epoch,
            validation_steps,
            validation_batch_size,
            validation_freq,
        )
        feeding.prepare_data(self, arguments)
        self._check_arrays(arguments.x, arguments.y)
        self._learn_from(arguments.x, arguments.y)
        for dataset in (arguments.x, arguments.validation_data):
            self._share(dataset)
        is_ours = isinstance(arguments.x, TaskDataset)
        with self._skipping_id_check(is_ours), own_callbacks(self, arguments):
            return super().fit(**vars(arguments))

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
        plan = compiled_plan(self)
        super().make_train_function(force or plan != self._step_plan)
        if self.train_function is not before:
            self.train_function = kernels.train_function(self, self.train_function)
            self._step_plan = plan

    def _share(self, dataset: Any) -> None:
        if isinstance(dataset, TaskDataset):
            dataset.spread = devices.spread_of(self)
            dataset.seek(dataset.order)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`, on what `fit` takes. `score` gives the task's own metrics."""
        if not kwargs:  # Keras's `fit` adds an argument, and is already reading its data.
            feed = feeding.Feed(x, y, sample_weight)
            x, y, sample_weight = feeding.as_feed(self, feed, batch_size, steps, seed=0)
        self._check_arrays(x, y)
        self._share(x)
        if isinstance(x, TaskDataset):
            x.seek(0)  # A mean over batches depends a little on how they are mixed.
        return super().evaluate(
            x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Keras's `predict`: the outputs of `call`, for ids, a `dataset` or texts, in their order.

        A task whose outputs are for tokens takes no texts here. Use its text method.
        """
        x, is_text = inspected(x)
        if is_text:
            x = feeding.batches_to_predict(self, x, batch_size, steps)
        self._check_arrays(x)
        if not isinstance(x, Batches):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        batches = x.with_same_lengths() if self.has_token_outputs else x
        self._share(batches)
        numbers = batches.example_numbers()
        outputs = super().predict(batches, None, verbose, steps, callbacks)
        return feeding.in_given_order(check_finite(outputs), batches, numbers)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        feeding.refuse_text(x, "fit")
        return super().train_on_batch(x, *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        feeding.refuse_text(x, "evaluate")
        return super().test_on_batch(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        feeding.refuse_text(x, "predict")
        return super().predict_on_batch(x)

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

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `quantize`, in place, as in `quantize("int8")`. The optimizer starts afresh.

        For a file to serve, leave the model as it is and use `export(quantize="int8")`.
        """
        report = super().quantize(*args, **kwargs)
        self.__dict__.pop("_compiled_methods", None)
        if self.compiled:  # Its state is that of weights which are gone.
            self.compile_from_config(self.get_compile_config())
        return report

    # Storing.

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, with the tokenizer included. A local file is replaced whole.

        Of several processes that train together, only the first writes.
        """
        check_weights(self)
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

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        check_weights(self)
        super().save_weights(filepath, *args, **kwargs)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Write ONNX, a SavedModel or LiteRT, to serve alone. See `keras_xformer.export`."""
        from keras_xformer.exporting import export

        export(self, filepath, format, verbose=verbose, input_signature=input_signature, **kwargs)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, like: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a model that began as a checkpoint as a folder for transformers.

        A sentence encoder's is for sentence-transformers. Weights are float32, with any LoRA
        adapters merged. `kx.from_pretrained` opens it too.

        Args:
            folder: New, or without a checkpoint, or one that this method wrote. Its other files,
                such as a model card, stay.
            like: The checkpoint that the model began as. Only a model from a `.keras` file of
                format 2 needs it.
        """
        from keras_xformer.pretrained import save_checkpoint

        save_checkpoint(self, folder, like)

    @property
    def checkpoint_files(self) -> dict[str, bytes]:
        """The config and the tokenizer files of the checkpoint that it began as, by name."""
        files: dict[str, bytes] = self.__dict__.setdefault("_checkpoint_files", {})
        return files

    def stored_settings(self, *more: str) -> dict[str, Any]:
        """The tokenizer's settings and ours, as plain values and not as Keras tracks them."""
        own = {name: storing.plain(getattr(self, name)) for name in (*self.settings, *more)}
        return {**own, "tokenizer_settings": self.tokenizer.settings()}

    def get_config(self) -> dict[str, Any]:
        return storing.config_of(self)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        model: Self = storing.rebuild(cls, dict(config), custom_objects)
        return model

    def random_states(self) -> list[keras.Variable]:
        """Those of the generators behind dropout, which are not among the weights."""
        return seed_states(self)

    def save_assets(self, dir_path: str) -> None:
        """Keras stores no generator's state, without which dropout would start over."""
        storing.write_random_states(self.random_states(), Path(dir_path))
        storing.write_checkpoint_files(self.checkpoint_files, Path(dir_path))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path:
            storing.read_random_states(self.random_states(), Path(dir_path))
            self.checkpoint_files.update(storing.read_checkpoint_files(Path(dir_path)))
