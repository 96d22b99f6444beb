"""Searching over a network, with its cached step or with its plain `call`."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor
from keras_xformer.decoding.beam_search import Prompts, beam_search, first_position
from keras_xformer.runtime.options import USUAL_NEW_TOKENS, SearchOptions
from keras_xformer.text.subwords import END_ID, PAD_ID, START_ID


def translate(
    network: keras.Model, source_ids: Tensor, options: SearchOptions, max_length: int
) -> tuple[Tensor, Tensor]:
    """The results of `beam_search` for an encoder-decoder, from int32 sources padded with 0."""
    source_ids, options = _spread(source_ids, options)
    lengths = _count_words(source_ids)
    # A limit depends on its own source only, so that no text is affected by its batch.
    limits, longest = _limits(lengths, source_ids, options, lambda n: 2 * n + 50, max_length)
    starts = ops.ones_like(lengths)
    prompts = Prompts(_with_room(ops.expand_dims(starts * START_ID, 1), longest), starts, limits)
    if _has_cache(network):
        rows = ops.shape(source_ids)[0] * options.num_beams
        memory, cache = network.start_decoding(source_ids, rows, longest if FIXED_SHAPES else None)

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

    return beam_search(step, memory, cache, prompts, options)


def generate(
    network: keras.Model, prompt_ids: Tensor, options: SearchOptions, context: int
) -> tuple[Tensor, Tensor]:
    """The results of `beam_search` for a decoder, from int32 prompts padded with 0.

    The network reads at most `context` tokens. When they are full, the oldest quarter is dropped
    and the rest read again. So what it sees depends on the position alone, however the text came.
    """
    prompt_ids, options = _spread(prompt_ids, options)
    # The end token that the tokenizer appends is dropped. One between documents stays.
    is_last = ops.equal(_with_room(prompt_ids, 1)[:, 1:], PAD_ID)
    prompt_ids = ops.where(
        ops.logical_and(ops.equal(prompt_ids, END_ID), is_last), PAD_ID, prompt_ids
    )
    lengths = ops.sum(ops.cast(ops.not_equal(prompt_ids, PAD_ID), "int32"), axis=1)
    limits, longest = _limits(lengths, prompt_ids, options, lambda n: USUAL_NEW_TOKENS, 2**30)
    scoring = options.score_input > 0
    prompts = Prompts(
        _with_room(prompt_ids, longest),
        starts=ops.where(scoring, 1, ops.maximum(lengths, 1)),
        limits=ops.where(scoring, ops.maximum(lengths - 1, 0), limits),
    )
    hop, first = max(context // 4, 1), first_position(prompts)

    def window_start(position: Tensor) -> Tensor:
        return ops.maximum(position - context + hop, 0) // hop * hop

    if _has_cache(network) and not FIXED_SHAPES:  # Reading a window again changes the shapes.
        cache = network.start_decoding(ops.shape(prompt_ids)[0] * options.num_beams)

        def step(prefixes: Tensor, position: Tensor, memory: Any, cache: Any) -> tuple[Tensor, Any]:
            start = window_start(position)
            goes_on = ops.logical_and(
                position > first, ops.equal(window_start(position - 1), start)
            )
            cached = ops.where(goes_on, position - start, 0)
            cache = keras.tree.map_structure(lambda x: x[:, :, :cached], cache)
            unread = prefixes[:, start + cached : position + 1]
            logits, cache = network.decode_step(unread, cached, cache)
            return logits, cache
    else:
        cache = ()

        def step(prefixes: Tensor, position: Tensor, memory: Any, cache: Any) -> tuple[Tensor, Any]:
            start = window_start(position)
            length = min(context, prefixes.shape[1]) if FIXED_SHAPES else position + 1 - start
            columns = ops.minimum(start + ops.arange(length, dtype="int32"), position)
            logits = network(ops.take(prefixes, columns, axis=1), training=False)
            return ops.take(logits, position - start, axis=1), cache

    return beam_search(step, (), cache, prompts, options)


def _has_cache(network: keras.Model) -> bool:
    return hasattr(network, "start_decoding") and hasattr(network, "decode_step")


def _spread(ids: Tensor, options: SearchOptions) -> tuple[Tensor, SearchOptions]:
    """Samples are drawn each in a row of its own, with one beam. Beams share a row."""
    count, sampling = options.num_return_sequences, options.do_sample
    copies = sampling * (count - 1) + 1
    larger = max if isinstance(count, int) else ops.maximum
    beams = (1 - sampling) * (larger(options.num_beams, count) - 1) + 1
    owners = ops.arange(ops.shape(ids)[0] * copies, dtype="int32") // copies
    return ops.take(ids, owners, axis=0), options._replace(
        num_beams=beams, num_return_sequences=count // copies, first_row=options.first_row * copies
    )


def _count_words(ids: Tensor) -> Tensor:
    words = ops.logical_and(ops.not_equal(ids, PAD_ID), ops.not_equal(ids, END_ID))
    return ops.sum(ops.cast(words, "int32"), axis=1)


def _limits(
    lengths: Tensor, ids: Tensor, options: SearchOptions, usual: Callable[[Any], Any], most: int
) -> tuple[Tensor, Any]:
    """The most new tokens for each input, which is 0 for a blank one, and a bound on them all."""
    asked, least = options.max_new_tokens, options.min_new_tokens + 1
    limits = ops.where(asked > 0, asked, ops.maximum(usual(lengths), least))
    limits = ops.where(lengths > 0, ops.minimum(limits, most), 0)
    if FIXED_SHAPES:
        return limits, min(asked or max(usual(ids.shape[1]), least), most)
    return limits, ops.max(ops.concatenate([limits, ops.ones((1,), "int32")]))


def _with_room(tokens: Tensor, room: Any) -> Tensor:
    return ops.concatenate([tokens, ops.zeros((ops.shape(tokens)[0], room), "int32")], axis=1)
