"""The base of every task's Keras model: how it is made, what it runs, and its ways out."""

import functools
import os
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import Tensor, checked
from keras_xformer.data.batching import PADDING, bucket, is_token, power_of_two
from keras_xformer.decoding.probing import SOURCE_LENGTH, Probe, padded_sources, trial_ids
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import recording
from keras_xformer.lazy_numpy import Array, Ids
from keras_xformer.models.base import InferenceModel
from keras_xformer.models.fine_tuning import FineTuningMethods
from keras_xformer.models.fitting import FittingMethods
from keras_xformer.models.presets import SIZES, preset_settings
from keras_xformer.models.storing import StoringMethods
from keras_xformer.tasks.methods import Arrays


class Task(FittingMethods, FineTuningMethods, StoringMethods, InferenceModel):
    """A network on token ids, together with the tokenizer that turns text into them.

    A subclass supplies the methods that raise `NotImplementedError`, a `dataset`, and its mixin of
    text methods from `tasks`. It ends its constructor with `self.build()`. The hooks for training
    are in `CompilingMethods` and `FittingMethods`.
    """

    _default_max_length: ClassVar[int] = 1024
    _tiny: ClassVar[dict[str, Any]] = {}  # The task's own changes to that preset.
    _probe_lengths: ClassVar[tuple[int, ...]] = (2,)  # To try each input with. They must differ.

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

    def _new_probe(self) -> Probe:
        return Probe(self.network, self._trial_sources(), self.tokenizer.filler_id)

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

    def _trial_sources(self) -> Ids:
        pad_id, length = self.tokenizer.filler_id, min(SOURCE_LENGTH, self.max_length)
        return padded_sources(trial_ids(len(self.tokenizer), [pad_id], 3, length), pad_id)

    def _probed(self, refresh: bool = True) -> Probe:
        """What is known of the network. It is kept out of Keras's sight."""
        self._check_process()
        if (probe := self.__dict__.get("_probe")) is None or probe.network is not self.network:
            probe, refresh = self._new_probe(), True
            self.__dict__["_probe"] = probe
        return probe.refresh() if refresh else probe

    def _decoder(self) -> Any:
        return self._probed(refresh=False).decoder

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if self._probed().sees_padding:
            return self._run_each(ids, options)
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

    def _run_each(self, ids: Ids, options: SearchOptions | None) -> Arrays:
        """One text at a time and with no padding, for a network that padding disturbs."""
        filler, found = self.tokenizer.filler_id, []
        for row in ids:
            length = np.flatnonzero(is_token(row) & (row != filler)).max(initial=0) + 1
            found.append(self._compiled(self.infer)(row[None, :length], options))
            if options and options.do_sample:
                options = options._replace(first_row=options.first_row + 1)
        return {
            name: _joined([ops.convert_to_numpy(x[name]) for x in found], filler)
            for name in self.output_axes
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


def _joined(batches: list[Array], filler_id: int) -> Array:
    """As one batch, in which shorter rows of ids are filled up with this id, and others with 0."""
    shape = np.max([x.shape for x in batches], axis=0)
    filler = filler_id if batches[0].dtype.kind == "i" else 0
    return np.concatenate(
        [np.pad(x, [(0, n) for n in shape - x.shape], constant_values=filler) for x in batches]
    )
