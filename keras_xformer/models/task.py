"""What every task has: a tokenizer and a network, a training recipe, saving and exporting."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer import backend
from keras_xformer.backend import Tensor, checked
from keras_xformer.data.batching import PADDING, bucket
from keras_xformer.data.output import staged
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.models.fine_tuning import FineTuning
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.runtime.methods import Arrays, TextMethods
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.tokenizer import Tokenizer, restore
from keras_xformer.training.logits import loss_on_logits, metric_on_logits
from keras_xformer.training.recipe import PlanSchedule, default_optimizer, default_peak_rate


class Task(keras.Model, TextMethods, FineTuning):
    """A network on token ids, together with the tokenizer that turns text into them.

    A subclass supplies the methods that raise `NotImplementedError` here, a `dataset`, and a mixin
    of text methods from `runtime`. It ends its constructor with `self.build()`.
    """

    _default_max_length: ClassVar[int] = 1024
    _tiny: ClassVar[dict[str, Any]] = {}  # The task's own changes to that preset.
    _batch_sizes: ClassVar[tuple[int, int]] = (64, 32)  # From scratch, and from a checkpoint.
    _model_settings: ClassVar[tuple[str, ...]] = ()  # Stored, but of no use to an export.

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
            if tokenizer.settings():
                raise ValueError("A preset needs a tokenizer that `Tokenizer.train` made.")
            settings = preset_settings(preset or "tiny", self._tiny) | sizes
            network = self._new_network(**settings, dtype=self.dtype_policy)
        elif preset or sizes:
            raise ValueError("Pass either `network`, or a preset and its sizes, but not both.")
        elif not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model, but is {network!r:.60}.")
        self.network = network

        check_sizes(max_length=max_length)
        limit = self._inspect(network)
        if limit and max_length and max_length > limit:
            raise ValueError(
                f"`max_length` is {max_length}, but the network has {limit} positions."
            )
        self.max_length = max_length or limit or self._default_max_length

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **arguments: Any) -> Self:
        """This task on a checkpoint's network. See `keras_xformer.from_pretrained`."""
        from keras_xformer.pretrained.importing import import_checkpoint

        model: Self = import_checkpoint(name, cls, **arguments)
        return model

    def _new_network(self, **settings: Any) -> keras.Model:
        """The network of a preset."""
        raise NotImplementedError

    def _inspect(self, network: keras.Model) -> int | None:
        """Build the network by calling it, check its output, and return any limit on positions."""
        raise NotImplementedError

    def _default_loss(self) -> keras.Loss:
        raise NotImplementedError

    def _default_metrics(self) -> list[Any]:
        return []

    def infer(self, ids: Tensor, options: Any) -> dict[str, Tensor]:
        """What the text methods compile and what exports hold: from int32 ids to `output_axes`.

        `PADDING` stands for no token.
        """
        raise NotImplementedError

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        """The outputs of `call`, for ids that have been checked."""
        return self.network(inputs, training=training)

    def build(self, input_shape: Any = None) -> None:
        """A task is built when it is created."""

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        valid = [
            ops.all(ops.logical_and(ids >= 0, ids < len(self.tokenizer)))
            for ids in keras.tree.flatten(inputs)
        ]
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        return checked(
            functools.reduce(ops.logical_and, valid),
            self._outside_vocabulary(),
            lambda: self._compute(inputs, training),
        )

    @functools.cached_property
    def _compiled_infer(self) -> Any:
        return backend.compile_inference(self, self.infer)

    def _run(
        self, ids: NDArray[np.int32], options: SearchOptions | None = None, cache: Any = None
    ) -> Arrays:
        rows, length = ids.shape
        if backend.FIXED_SHAPES:  # Each shape compiles anew, so keep to a few.
            extra_rows = (1 << (rows - 1).bit_length()) - rows
            extra_length = min(bucket(length), self.max_input_length) - length
            ids = np.pad(ids, ((0, extra_rows), (0, extra_length)), constant_values=PADDING)
        count = rows * (options.num_return_sequences if options else 1)
        outputs = self._compiled_infer(ids, options, *(() if cache is None else (cache,)))
        return {
            name: ops.convert_to_numpy(x)[: count if name in self.output_axes else None]
            for name, x in outputs.items()
        }

    def _batch_size(self, given: int | None) -> int:
        return self._batch_sizes[self.fine_tuning_rate is not None] if given is None else given

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        """Check ids before they reach a compiled step, which may be unable to raise an error."""
        for ids in keras.tree.flatten(x):
            if isinstance(ids, np.ndarray):
                self._check_vocabulary(ids)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        learning_rate: float | None = None,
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
            metrics: By default the task's own.
            weighted_metrics: The same as `metrics`: all are weighted, so as to skip padding.
            **kwargs: Keras's other arguments, such as `jit_compile`.
        """
        if optimizer is None:
            if learning_rate is None:
                learning_rate = self._tuning_rate() or default_peak_rate(self._width())
            optimizer = default_optimizer(learning_rate, self._head_boost())
        elif learning_rate is not None:
            raise ValueError("`learning_rate` is for the default optimizer. Set yours on its own.")
        loss = self._default_loss() if loss is None else loss_on_logits(loss)
        if metrics is None and weighted_metrics is None:
            metrics = self._default_metrics()
        weighted = [*map(metric_on_logits, [*(metrics or ()), *(weighted_metrics or ())])]
        loss, *weighted = map(self._fitted, (loss, *weighted))
        super().compile(optimizer, loss, weighted_metrics=weighted or None, **kwargs)

    def _fitted(self, measure: Any) -> Any:
        """A loss or a metric, as this task needs it."""
        return measure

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
        reduction = getattr(self.loss, "reduction", "mean")
        if weights is not None and reduction != "mean_with_sample_weight":
            # Such a loss divides by all positions, padding included. A Keras mask would correct
            # that, but is lost on JAX. So the weights do, and the copy sheds any mask.
            weights = ops.cast(weights, "float32")
            if reduction in ("mean", "sum_over_batch_size"):
                weights = ops.divide_no_nan(weights, ops.mean(ops.cast(weights > 0, "float32")))
            y_pred = y_pred * 1
        weights = sample_weight if weights is None else weights
        return super().compute_loss(x, y, y_pred, weights, training)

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
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Keras's `fit`. It also fits the default learning-rate schedule to the run."""
        self._check_arrays(x, y)
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = [PlanSchedule(), *keras.tree.flatten(callbacks or [])]
        return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`."""
        self._check_arrays(x, y)
        return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`, on token ids."""
        self._check_arrays(x)
        return super().predict(x, *args, **kwargs)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, with the tokenizer included. A local file is replaced whole."""
        if zipped is False or "://" in str(filepath) or not overwrite:
            super().save(filepath, overwrite, zipped, **kwargs)
            return
        if Path(filepath).suffix != ".keras":
            raise ValueError(f"A model's file name must end in .keras, but is {filepath}.")
        with staged(filepath) as draft:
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
        return {
            **keras.layers.Layer.get_config(self),
            "format_version": FORMAT_VERSION,
            "network": network,
            **self.stored_settings(*self._model_settings),
            "fine_tuning": self._fine_tuning_config(),
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version"))
        network = keras.saving.deserialize_keras_object(config.pop("network"), custom_objects)
        tokenizer = restore(config.pop("tokenizer"), config.pop("tokenizer_settings", None))
        fine_tuning = config.pop("fine_tuning", {})
        model = cls(tokenizer, network=network, **config)
        model._restore_fine_tuning(**fine_tuning)
        return model
