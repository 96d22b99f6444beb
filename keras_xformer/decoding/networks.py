"""Searching over an encoder-decoder network, with its cached step or with its plain `call`."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor
from keras_xformer.decoding.beam_search import beam_search
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.subwords import END_ID, PAD_ID


def search_network(
    network: keras.Model, source_ids: Tensor, options: SearchOptions, max_length: int
) -> tuple[Tensor, Tensor]:
    """The sequences and scores of `beam_search`, for int32 sources that are padded with 0."""
    limits, capacity = _limits(source_ids, options, max_length)
    if hasattr(network, "start_decoding") and hasattr(network, "decode_step"):
        rows = ops.shape(source_ids)[0] * options.num_beams
        memory, cache = network.start_decoding(source_ids, rows, capacity if FIXED_SHAPES else None)

        def step(prefixes: Tensor, position: Tensor, memory: Any, cache: Any) -> tuple[Tensor, Any]:
            last = ops.expand_dims(ops.take(prefixes, position, axis=1), 1)
            logits, cache = network.decode_step(last, position, memory, cache)
            return ops.squeeze(logits, 1), cache
    else:
        memory, cache = source_ids, ()

        def step(prefixes: Tensor, position: Tensor, memory: Any, cache: Any) -> tuple[Tensor, Any]:
            owners = ops.arange(ops.shape(prefixes)[0], dtype="int32") // options.num_beams
            targets = prefixes[:, :-1] if FIXED_SHAPES else prefixes[:, : position + 1]
            logits = network([ops.take(memory, owners, axis=0), targets], training=False)
            return ops.take(logits, position, axis=1), cache

    return beam_search(step, memory, cache, limits, capacity, options)


def _limits(source_ids: Tensor, options: SearchOptions, max_length: int) -> tuple[Tensor, Any]:
    """The most new tokens for each source, and a bound on them all.

    A limit depends on its own source only, so that no text is affected by its batch.
    """
    words = ops.logical_and(ops.not_equal(source_ids, PAD_ID), ops.not_equal(source_ids, END_ID))
    lengths = ops.sum(ops.cast(words, "int32"), axis=1)
    asked, least = options.max_new_tokens, options.min_new_tokens + 1
    limits = ops.where(asked > 0, asked, ops.maximum(_usual_limit(lengths), least))
    limits = ops.where(lengths > 0, ops.minimum(limits, max_length), 0)
    if FIXED_SHAPES:
        return limits, min(asked or max(_usual_limit(source_ids.shape[1]), least), max_length)
    return limits, ops.max(ops.concatenate([limits, ops.ones((1,), "int32")]))


def _usual_limit(source_length: Any) -> Any:
    return 2 * source_length + 50
