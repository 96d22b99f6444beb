"""What every task has: a tokenizer and a network, a training recipe, saving and exporting."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, checked
from keras_xformer.data.output import staged
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training import Perplexity, TokenAccuracy, TokenCrossentropy
from keras_xformer.training.logits import loss_on_logits, metric_on_logits
from keras_xformer.training.losses import token_weights
from keras_xformer.training.recipe import PlanSchedule, default_optimizer, default_peak_rate

DEFAULT_MAX_LENGTH = 1024


class Task(keras.Model):
    """A network on token ids, together with the tokenizer that turns text into them."""

    def __init__(self, tokenizer: Tokenizer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(f"`tokenizer` must be a `kx.Tokenizer`, but is {tokenizer!r:.60}.")
        self.tokenizer = tokenizer

    def _adopt(self, network: keras.Model, max_length: int | None, limit: int | None) -> None:
        """Take a built network, which has positions for `limit` tokens."""
        check_sizes(max_length=max_length)
        if limit and max_length and max_length > limit:
            raise ValueError(
                f"`max_length` is {max_length}, but the network has {limit} positions."
            )
        self.network = network
        self.max_length = max_length or limit or DEFAULT_MAX_LENGTH
        self.build()

    def build(self, input_shape: Any = None) -> None:
        """A task is built when it is created."""

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        valid = [
            ops.all(ops.logical_and(ids >= 0, ids < len(self.tokenizer)))
            for ids in keras.tree.flatten(inputs)
        ]
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        return checked(
            ops.all(ops.stack(valid)),
            self._outside_vocabulary(),
            lambda: self.network(inputs, training=training),
        )

    def _outside_vocabulary(self) -> str:
        return f"An id is outside the vocabulary, which runs from 0 to {len(self.tokenizer) - 1}."

    def _check_arrays(self, *data: Any) -> None:
        """Check ids before they reach a compiled step, which may be unable to raise an error."""
        for ids in keras.tree.flatten(data):
            if isinstance(ids, np.ndarray) and ((ids < 0) | (ids >= len(self.tokenizer))).any():
                raise ValueError(self._outside_vocabulary())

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
            loss: By default cross-entropy with label smoothing 0.1. It is given logits.
            learning_rate: The default optimizer's peak rate, which otherwise follows the width.
            metrics: By default accuracy and perplexity.
            weighted_metrics: The same as `metrics`: all are weighted, so as to skip padding.
            **kwargs: Keras's other arguments, such as `jit_compile`.
        """
        if optimizer is None:
            rate = default_peak_rate(self._width()) if learning_rate is None else learning_rate
            optimizer = default_optimizer(rate)
        elif learning_rate is not None:
            raise ValueError("`learning_rate` is for the default optimizer. Set yours on its own.")
        loss = TokenCrossentropy(label_smoothing=0.1) if loss is None else loss_on_logits(loss)
        if metrics is None and weighted_metrics is None:
            metrics = [TokenAccuracy(), Perplexity()]
        weighted = [*map(metric_on_logits, [*(metrics or ()), *(weighted_metrics or ())])]
        super().compile(optimizer, loss, weighted_metrics=weighted or None, **kwargs)

    def _width(self) -> int:
        """The width of the network's embedding."""
        shapes = (tuple(w.shape) for w in self.network.weights if len(w.shape) == 2)
        return next((width for rows, width in shapes if rows == len(self.tokenizer)), 512)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        super().compile(**config)
        self.optimizer.build(self.trainable_variables)

    def compute_metrics(
        self, x: Any, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Any:
        return super().compute_metrics(x, y, y_pred, token_weights(y, sample_weight))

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

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        # The task builds its network, on integer ids, and is the one that trains.
        network.pop("build_config", None)
        network.pop("compile_config", None)
        return {
            **keras.layers.Layer.get_config(self),
            "format_version": FORMAT_VERSION,
            "network": network,
            "max_length": self.max_length,
            "tokenizer": self.tokenizer.to_json(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version"))
        network = keras.saving.deserialize_keras_object(config.pop("network"), custom_objects)
        return cls(Tokenizer(config.pop("tokenizer")), network=network, **config)
