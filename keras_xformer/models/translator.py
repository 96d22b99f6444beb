"""The translation task."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer import backend
from keras_xformer.backend import Tensor, register
from keras_xformer.data.batching import bucket
from keras_xformer.decoding.networks import search_network
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import recording
from keras_xformer.models.encoder_decoder import PRESETS, EncoderDecoder
from keras_xformer.models.task import Task
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.runtime.translation import TranslationMethods, paired
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training.datasets import PairDataset


@register
class Translator(Task, TranslationMethods):
    """Learns to turn one text into another. Called on `[source_ids, target_ids]`, it gives logits.

    Args:
        tokenizer: Used for both sides.
        preset: `"tiny"` (the default), or the paper's `"base"` or `"big"`.
        network: Your own Keras model in place of a preset. It maps `[source_ids, target_ids]`, in
            which 0 pads, to logits of shape `(batch, target_length, len(tokenizer))`.
        num_layers: Overrides the preset's, like the next four. See `EncoderDecoder`.
        width: The size of each token's vector.
        num_heads: The number of attention heads.
        intermediate_dim: The inner width of the feed-forward networks.
        dropout: The share of activations dropped in training.
        max_length: The most tokens in a source or a target. By default 1,024, or as many as the
            network's `PositionalEncoding` allows.
        search_options: Defaults for `translate` and for exports, such as `{"num_beams": 4}`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        network: keras.Model | None = None,
        num_layers: int | None = None,
        width: int | None = None,
        num_heads: int | None = None,
        intermediate_dim: int | None = None,
        dropout: float | None = None,
        max_length: int | None = None,
        search_options: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if network is not None:
            kwargs.setdefault("dtype", getattr(network, "dtype_policy", None))
        super().__init__(tokenizer, **kwargs)
        sizes = {
            "num_layers": num_layers,
            "width": width,
            "num_heads": num_heads,
            "intermediate_dim": intermediate_dim,
            "dropout": dropout,
        }
        sizes = {name: size for name, size in sizes.items() if size is not None}
        source_limit = target_limit = None
        if network is None:
            if preset not in (None, *PRESETS):
                raise ValueError(f"`preset` must be one of {', '.join(PRESETS)}, not {preset!r}.")
            settings = {**PRESETS[preset or "tiny"], **sizes}
            network = EncoderDecoder(len(tokenizer), **settings, dtype=self.dtype_policy)
        elif preset or sizes:
            raise ValueError("Pass either `network`, or a preset and its sizes, but not both.")
        else:
            source_limit, target_limit = _build_and_check(network, len(tokenizer))
        self.set_search_options(**(search_options or {}))
        self._adopt(network, max_length, source_limit)
        self._max_output_length = target_limit or self.max_length

    @property
    def search_options(self) -> SearchOptions:  # type: ignore[override]
        """The defaults of `translate` and of exports."""
        return SearchOptions().updated(**self._search_defaults)

    def set_search_options(self, **options: float | None) -> None:
        """Change `search_options`. They are saved and exported with the model."""
        current = getattr(self, "_search_defaults", {})
        self._search_defaults = SearchOptions().updated(**current).updated(**options).as_defaults()

    def dataset(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        batch_size: int = 64,
        *,
        seed: int | None = None,
    ) -> PairDataset:
        """Batches for `fit` and `evaluate`, bucketed by length.

        A pair that is blank on a side is left out and counted in the result's `num_dropped`.

        Args:
            sources: The texts to translate from.
            targets: Their translations.
            batch_size: Pairs in a batch. Above 64 tokens, longer pairs come in smaller batches.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        sources, targets = paired(sources, targets)
        return PairDataset(
            self._encode(sources, "Source"), self._encode(targets, "Target"), batch_size, seed
        )

    def compute_mask(self, inputs: tuple[Tensor, Tensor], mask: Any = None) -> Tensor:
        """Marks the logits of padding, so that Keras's own losses skip them."""
        return ops.not_equal(inputs[1], 0)

    def search(self, source_ids: Tensor, options: SearchOptions) -> tuple[Tensor, Tensor]:
        """The search on tensors, as `translate` compiles it and as exports hold it."""
        return search_network(self.network, source_ids, options, self._max_output_length)

    @functools.cached_property
    def _compiled_search(self) -> Any:
        return backend.compile_inference(self, self.search)

    def _search(
        self, ids: NDArray[np.int32], options: SearchOptions
    ) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
        rows, length = ids.shape
        if backend.FIXED_SHAPES:  # Each shape compiles anew, so keep to a few.
            extra_rows = (1 << max(rows - 1, 0).bit_length()) - rows
            extra_length = min(bucket(length), self.max_length) - length
            ids = np.pad(ids, ((0, extra_rows), (0, extra_length)))
        sequences, scores = (
            ops.convert_to_numpy(x)[: rows * options.num_return_sequences]
            for x in self._compiled_search(ids, options)
        )
        return sequences[:, : max(1, sequences.any(axis=0).sum())], scores

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "search_options": dict(self._search_defaults)}


def _build_and_check(network: Any, vocabulary_size: int) -> tuple[int | None, int | None]:
    """Returns how many source and target positions the network has, where they are limited."""
    if not isinstance(network, keras.Layer):
        raise TypeError(f"`network` must be a Keras model, but is {network!r:.60}.")
    with recording() as records:
        logits = network([ops.ones((1, 3), "int32"), ops.ones((1, 2), "int32")], training=False)
    shape = tuple(getattr(logits, "shape", ()))
    if shape != (1, 2, vocabulary_size):
        raise ValueError(
            "`network([source_ids, target_ids])` must return logits of shape (batch, "
            f"target_length, len(tokenizer)), here (1, 2, {vocabulary_size}), but gave {shape}."
        )
    return position_limit(records, 3), position_limit(records, 2)
