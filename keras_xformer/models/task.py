"""What every task has: a tokenizer and a network, inference, saving and exporting."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer import backend
from keras_xformer.backend import Tensor, checked
from keras_xformer.backend.devices import alone, is_chief
from keras_xformer.data.batching import PADDING, bucket
from keras_xformer.data.output import staged
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.models.trainable import Trainable
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.runtime.methods import Arrays
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.tokenizer import Tokenizer, restore


class Task(Trainable):
    """A network on token ids, together with the tokenizer that turns text into them.

    A subclass supplies the methods that raise `NotImplementedError`, a `dataset`, and a mixin of
    text methods from `runtime`. It ends its constructor with `self.build()`.
    """

    _default_max_length: ClassVar[int] = 1024
    _tiny: ClassVar[dict[str, Any]] = {}  # The task's own changes to that preset.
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
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        if training and self._fits_checked_ids:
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

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, with the tokenizer included. A local file is replaced whole.

        Of several processes that train together, only the first writes.
        """
        if not is_chief():
            return
        if zipped is False or "://" in str(filepath) or not overwrite:
            with alone():
                super().save(filepath, overwrite, zipped, **kwargs)
            return
        if Path(filepath).suffix != ".keras":
            raise ValueError(f"A model's file name must end in .keras, but is {filepath}.")
        with staged(filepath) as draft, alone():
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
