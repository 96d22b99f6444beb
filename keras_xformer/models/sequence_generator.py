"""Our search for a network that has its own vocabulary, or reads something other than text."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import Tensor, register
from keras_xformer.data.batching import bucket, power_of_two
from keras_xformer.decoding.discovery import Discovery, discover
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.decoding.searches import transduce
from keras_xformer.generation.options import SearchOptions
from keras_xformer.layers.base import check_sizes
from keras_xformer.lazy_numpy import Array
from keras_xformer.models.base import InferenceModel
from keras_xformer.models.storing import plain, staged_for_keras
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.sequences import SequenceMethods


@register
class SequenceGenerator(InferenceModel, SequenceMethods):
    """Beam search and sampling for any network that maps `[sources, target_ids]` to logits.

    It needs no tokenizer. Sources are ids, or any array with a batch axis, such as pictures or
    spectrograms. The network is shared and not copied, so it may go on training.

    Args:
        network: Gives `(batch, target_length, vocabulary)`: logits, or else probabilities.
        start_id: The first token of every target. It is never written.
        end_id: The token that ends a result.
        pad_id: What pads ids, if anything does. It is never written.
        max_length: The most tokens in a result, with its end. A network that has fewer
            positions lowers it.
        search_options: Defaults for `generate` and for exports, such as `{"num_beams": 4}`.
    """

    _known: Discovery  # From the first sources that it is given.

    def __init__(
        self,
        network: keras.Model,
        start_id: int,
        end_id: int,
        pad_id: int | None = 0,
        max_length: int = 64,
        *,
        search_options: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model, but is {network!r:.60}.")
        super().__init__(**kwargs | {"autocast": False})
        check_sizes(max_length=max_length)
        for name, token in (("start_id", start_id), ("end_id", end_id), ("pad_id", pad_id or 0)):
            if not (isinstance(token, Integral) and int(token) >= 0):
                raise ValueError(f"`{name}` must be an id, which is 0 or more, but is {token!r}.")
        self.network = network
        self.start_id, self.end_id, self.max_length = int(start_id), int(end_id), int(max_length)
        self.pad_id = None if pad_id is None else int(pad_id)
        self.search_options = SearchOptions().updated(**(search_options or {})).as_defaults()
        self.supports_masking = True
        self.build()

    def build(self, input_shape: Any = None) -> None:
        """The network builds itself."""

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        """The network's own outputs."""
        return self.network(inputs, training=training)

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        network.pop("compile_config", None)
        own = {name: plain(getattr(self, name)) for name in self.settings}
        return {"name": self.name, "format_version": FORMAT_VERSION, "network": network, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version"))
        network = keras.saving.deserialize_keras_object(config.pop("network"), custom_objects)
        return cls(network, **config)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`. A local file is replaced whole."""
        with staged_for_keras(filepath, ".keras", overwrite, zipped is not False) as path:
            super().save(path, overwrite, zipped, **kwargs)

    def infer(
        self, sources: Tensor, options: SearchOptions, known: Discovery | None = None
    ) -> dict[str, Tensor]:
        """What `generate` compiles and what exports hold."""
        known = known or self._known
        pad_id = self.pad_id if known.takes_ids else None
        decoder, rules = known.probe.decoder, self._rules()
        found = transduce(decoder, self.start_id, rules, sources, options, known.max_length, pad_id)
        return {"sequences": found.sequences, "scores": found.scores}

    def _rules(self) -> SearchRules:
        filler_id = self.end_id if self.pad_id is None else self.pad_id
        banned = sorted({self.start_id, filler_id} - {self.end_id})
        return SearchRules((self.end_id,), filler_id, banned)

    def _discover(self, source: Array) -> Discovery:
        rules = self._rules()
        return discover(self.network, source, self.start_id, self.pad_id, rules, self.max_length)

    def _decoder(self) -> Any:
        return self._known.probe.decoder

    def _vocabulary_size(self) -> int:
        return self._known.vocabulary_size

    def _prepared(self, rows: list[Array]) -> tuple[list[Array], bool]:
        self._check_process()
        if not hasattr(self, "_known"):
            self._known = self._discover(max(rows, key=np.count_nonzero))
        known = self._known
        probe = known.probe.refresh()
        if probe.sees_later_tokens:
            probe.refuse_faults()
        if not known.takes_ids:
            return rows, False
        fitted = self._fitted_ids(rows, known.fixed_length)
        # Such a network may or may not have been meant to see the padding that it is given.
        if probe.sees_padding and any(len(a) > len(b) for a, b in zip(rows, fitted, strict=True)):
            probe.refuse_faults()
        return fitted, self.pad_id is not None and not probe.sees_padding

    def _run(self, sources: Array, options: SearchOptions) -> Arrays:
        known, rows = self._known, len(sources)
        if backend.FIXED_SHAPES:  # Each shape compiles anew, so keep to a few.
            sources = sources[np.minimum(np.arange(power_of_two(rows)), rows - 1)]
            if known.source_positions and not known.probe.sees_padding:
                length = sources.shape[1]
                more = max(min(bucket(length), known.source_positions) - length, 0)
                sources = np.pad(sources, ((0, 0), (0, more)), constant_values=self.pad_id or 0)
        count = rows * options.num_return_sequences
        outputs = self._compiled(self.infer, 2 if known.traces_any_length else 1)(sources, options)
        return {name: ops.convert_to_numpy(x)[:count] for name, x in outputs.items()}
