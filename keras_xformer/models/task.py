"""The base of every task's Keras model: how it is made, what it runs, and its ways out."""

import functools
import os
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import Tensor, checked
from keras_xformer.data.batching import power_of_two
from keras_xformer.decoding.probing import Probe
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import Records, recording
from keras_xformer.lazy_numpy import Array
from keras_xformer.models.base import InferenceModel
from keras_xformer.models.fine_tuning import FineTuningMethods
from keras_xformer.models.fitting import FittingMethods
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.models.storing import StoringMethods
from keras_xformer.tasks.methods import Arrays


class Task(FittingMethods, FineTuningMethods, StoringMethods, InferenceModel):
    """A network, together with what turns a caller's inputs into its own, such as a tokenizer.

    A subclass supplies the methods that raise `NotImplementedError`, a `dataset`, and its mixin of
    methods from `tasks`. It ends its constructor with `self.build()`. The hooks for training
    are in `CompilingMethods` and `FittingMethods`.
    """

    _default_max_length: ClassVar[int] = 1024
    _tiny: ClassVar[dict[str, Any]] = {}  # The task's own changes to that preset.
    _input_settings: ClassVar[tuple[str, ...]] = ()  # Those that go wherever its network goes.

    def __init__(
        self,
        tokenizer: Tokenizer | None,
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
        if isinstance(tokenizer, Tokenizer):
            self.tokenizer = tokenizer
        elif self.has_tokenizer:
            raise TypeError(f"`tokenizer` must be a `kx.Tokenizer`, but is {tokenizer!r:.60}.")
        if network is None:
            if self._is_pretrained:
                raise ValueError("A preset needs a tokenizer that `Tokenizer.train` made.")
            settings = preset_settings(preset or "tiny", self._tiny, sizes)
            network = self._new_network(**settings, dtype=self.dtype_policy)
        elif preset or sizes:
            raise ValueError(
                f"`{next(iter(sizes), 'preset')}` is for a network that the task makes itself. "
                "A checkpoint or a `network` brings its own sizes and dropout."
            )
        elif not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model, but is {network!r:.60}.")
        self.network = network

        check_sizes(max_length=max_length)
        with recording() as records:  # The first call also builds it.
            outputs = network(self._first_inputs(), training=False)
        self._check_outputs(tuple(getattr(outputs, "shape", ())))
        limit, self._output_limit = self._most_positions(records), position_limit(records, 2)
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

    def _first_inputs(self) -> Any:
        """One row, with which the network is built. Any target has 2 tokens."""
        raise NotImplementedError

    def _check_outputs(self, shape: tuple[int, ...]) -> None:
        """Refuse the network if this is the wrong shape for those."""
        raise NotImplementedError

    def _most_positions(self, records: Records) -> int | None:
        """What limits `max_length`, from the records of that call. By default the target does."""
        return position_limit(records, 2)

    def infer(self, batch: Tensor, options: Any) -> dict[str, Tensor]:
        """What its methods compile and its exports hold: from a batch to `output_axes`."""
        raise NotImplementedError

    def _batch_of(self, inputs: dict[str, Tensor]) -> Tensor:
        """The way back from the processor's `feeds`, within an export."""
        return inputs[self.processor.specs[0].name]

    def _new_probe(self) -> Probe:
        return Probe(self.network)

    def _in_few_shapes(self, batch: Array) -> Array:
        """Filled up to one of a few sizes, for where each shape is compiled anew."""
        return batch[np.minimum(np.arange(power_of_two(len(batch))), len(batch) - 1)]

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        """The outputs of `call`, for inputs that have been checked."""
        return self.network(inputs, training=training)

    def _token_ids(self, inputs: Any) -> list[Tensor]:
        """Those of the inputs of `call` that are ids."""
        return []

    def _after_pooling(self) -> dict[str, str] | None:
        """If it pools its tokens and only dense layers follow: their paths and activations."""
        return None

    @property
    def _reads_first_token(self) -> bool:
        """Whether it reads no other of an encoder's outputs, so that an export may skip those."""
        return False

    def _network_to_reuse(self) -> dict[str, Any]:
        """The serialised network that another task starts from."""
        return dict(self.get_config()["network"])

    def _fold_into(self, values: dict[int, Any]) -> dict[str, Any]:
        """Fold weights that no checkpoint has into the others. Returns the settings that change."""
        return {}

    def _request_checks(self, batch: Tensor) -> dict[str, Tensor]:
        """What an export must require of a batch beside the usual limits, by error text."""
        return {}

    def _export_options(self) -> dict[str, float]:
        """The search options that an export takes, with their defaults."""
        return {}

    def _first_cache(self) -> Any:
        """The empty cache, if `infer` takes one and hands the next one on."""
        return None

    # Running.

    def build(self, input_shape: Any = None) -> None:
        """A task is built when it is created."""

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        given_ids = self._token_ids(inputs)
        if not given_ids or (training and self._ids_are_checked):
            return self._compute(inputs, training)
        valid = [ops.all(ops.logical_and(ids >= 0, ids < len(self.tokenizer))) for ids in given_ids]
        return checked(
            functools.reduce(ops.logical_and, valid),
            self._outside_vocabulary(),
            lambda: self._compute(inputs, training),
        )

    def _probed(self, refresh: bool = True) -> Probe:
        """What is known of the network. It is kept out of Keras's sight."""
        self._check_process()
        if (probe := self.__dict__.get("_probe")) is None or probe.network is not self.network:
            probe, refresh = self._new_probe(), True
            self.__dict__["_probe"] = probe
        return probe.refresh() if refresh else probe

    def _decoder(self) -> Any:
        return self._probed(refresh=False).decoder

    def _run(self, batch: Array, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        self._probed()
        return self._run_together(batch, options, cache)

    def _run_together(self, batch: Array, options: SearchOptions | None, cache: Any) -> Arrays:
        rows = len(batch)
        if backend.FIXED_SHAPES:
            batch = self._in_few_shapes(batch)
        count = rows * options.num_return_sequences if options else rows
        cache = self._first_cache() if cache is None else cache
        infer = self._compiled(self.infer, self.processor.free_axes)
        outputs = infer(batch, options, *(() if cache is None else (cache,)))
        return {
            name: ops.convert_to_numpy(x)[: count if name in self.output_axes else None]
            for name, x in outputs.items()
        }

    # Writing it for other programs.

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

    def save_adapter(
        self, folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None
    ) -> None:
        """Write the LoRA adapters and any head in PEFT's layout, without the checkpoint's weights.

        `kx.from_pretrained` and PEFT open the folder, on top of the checkpoint that it names.

        Args:
            folder: New, or without a checkpoint, or one that this method wrote. Its other files,
                such as a model card, stay.
            base: The checkpoint to name. By default, the one that the model began as, by the name
                that `from_pretrained` was given. A `.keras` file of format 3 or earlier has none.

        Raises:
            ValueError: If the model has no adapters or no checkpoint, or if the weights under the
                adapters are no longer the checkpoint's.
        """
        from keras_xformer.pretrained import save_adapter

        save_adapter(self, folder, base)
