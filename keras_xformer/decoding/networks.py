"""Searching over a network, with its cached step or with its plain `call`.

Inputs are int32 ids, with `PADDING` where there is no token.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor, larger, pick
from keras_xformer.data.batching import PADDING
from keras_xformer.decoding.beam_search import Found, Prompts, Rows, beam_search, first_position
from keras_xformer.decoding.rules import SearchRules, is_among
from keras_xformer.runtime.options import USUAL_NEW_TOKENS, SearchOptions
from keras_xformer.text.tokenizer import Tokenizer


def translate(
    network: keras.Model,
    tokenizer: Tokenizer,
    rules: SearchRules,
    source_ids: Tensor,
    options: SearchOptions,
    max_length: int,
) -> Found:
    """`beam_search` for an encoder-decoder."""
    source_ids, options = _spread(source_ids, options)
    lengths = _count_words(source_ids, tokenizer)
    # A limit depends on its own source only, so that no text is affected by its batch.
    limits, longest = _limits(lengths, source_ids, options, lambda n: 2 * n + 50, max_length)
    starts = ops.ones_like(lengths)
    first = ops.expand_dims(starts * tokenizer.start_id, 1)
    prompts = Prompts(_with_room(first, longest), starts, limits)
    source_ids = ops.where(source_ids < 0, rules.filler_id, source_ids)
    if has_cache(network):
        count = ops.shape(source_ids)[0] * options.num_beams
        memory, cache = network.start_decoding(source_ids, count, longest if FIXED_SHAPES else None)

        def step(rows: Rows, cache: Any) -> tuple[Tensor, Any]:
            last = ops.expand_dims(ops.take(rows.prefixes, rows.position, axis=1), 1)
            context = memory if FIXED_SHAPES else _take_rows(memory, rows.sentences)
            cache = _take_rows(cache, rows.origins)
            logits, cache = network.decode_step(last, rows.position, context, cache)
            return ops.squeeze(logits, 1), cache
    else:
        cache = ()

        def step(rows: Rows, cache: Any) -> tuple[Tensor, Any]:
            prefixes, position = rows.prefixes, rows.position
            sources = ops.take(source_ids, rows.owners, axis=0)
            targets = prefixes[:, :-1] if FIXED_SHAPES else prefixes[:, : position + 1]
            return ops.take(network([sources, targets], training=False), position, axis=1), cache

    return beam_search(step, cache, prompts, options, rules)


def generate(
    network: keras.Model,
    tokenizer: Tokenizer,
    rules: SearchRules,
    prompt_ids: Tensor,
    options: SearchOptions,
    context: int,
    known: Tensor | None = None,
) -> Found:
    """`beam_search` for a decoder.

    The network reads at most `context` tokens. When they are full, the oldest quarter is dropped
    and the rest read again. So what it sees depends on the position alone, however the text came.

    `known`, `(2 * blocks, key_heads, length, head_dim)`, holds the keys and values of tokens that
    all prompts begin with, which are then not read again.
    """
    prompt_ids, options = _spread(_as_prompts(prompt_ids, tokenizer), options)
    lengths = ops.sum(ops.cast(prompt_ids >= 0, "int32"), axis=1)
    words = _count_words(prompt_ids, tokenizer)
    limits, longest = _limits(words, prompt_ids, options, lambda n: USUAL_NEW_TOKENS, 2**30)
    scoring = options.score_input > 0
    prompts = Prompts(
        _with_room(prompt_ids, longest),
        starts=ops.where(scoring, options.score_input, ops.maximum(lengths, 1)),
        limits=ops.where(scoring, ops.maximum(lengths - options.score_input, 0), limits),
    )
    hop, first = max(context // 4, 1), first_position(prompts)

    def window_start(position: Tensor) -> Tensor:
        return ops.maximum(position - context + hop, 0) // hop * hop

    beams = ops.shape(prompt_ids)[0] * options.num_beams
    if has_cache(network) and not FIXED_SHAPES:
        cache, count = network.start_decoding(beams), 0
        if known is not None:
            count = ops.where(first < context, ops.minimum(ops.shape(known)[2], first), 0)
            copies = ops.zeros((beams,), "int32")
            parts = [
                ops.take(x, copies, axis=0) for x in ops.split(known[:, :, :count], known.shape[0])
            ]
            cache = keras.tree.pack_sequence_as(cache, parts)

        def step(rows: Rows, cache: Any) -> tuple[Tensor, Any]:
            position, start = rows.position, window_start(rows.position)
            cached = ops.where(ops.equal(window_start(position - 1), start), position - start, 0)
            cached = ops.where(position > first, cached, count)
            # To empty the cache, take none of its rows. A slice would copy it in every step.
            size = ops.shape(rows.origins)[0]
            cache = keras.tree.map_structure(
                lambda x: ops.reshape(x, (size, x.shape[1], cached, *x.shape[3:])),
                _take_rows(cache, rows.origins[: size * ops.minimum(cached, 1)]),
            )
            unread = rows.prefixes[:, start + cached : position + 1]
            logits, cache = network.decode_step(unread, cached, cache)
            return logits, cache
    elif hasattr(network, "fixed_cache") and (room := prompts.tokens.shape[1]) <= context:
        # Whatever the padded prompts leave in the cache is overwritten before it can be seen.
        given = ops.repeat(ops.maximum(prompt_ids, 0), options.num_beams, axis=0)
        cache = network.decode_step(given, 0, network.fixed_cache(beams, room))[1]

        def step(rows: Rows, cache: Any) -> tuple[Tensor, Any]:
            last = ops.expand_dims(ops.take(rows.prefixes, rows.position, axis=1), 1)
            logits, cache = network.decode_step(
                last, rows.position, _take_rows(cache, rows.origins)
            )
            return logits, cache
    else:
        cache = ()

        def step(rows: Rows, cache: Any) -> tuple[Tensor, Any]:
            prefixes, position, start = rows.prefixes, rows.position, window_start(rows.position)
            length = min(context, prefixes.shape[1]) if FIXED_SHAPES else position + 1 - start
            columns = ops.minimum(start + ops.arange(length, dtype="int32"), position)
            logits = network(ops.take(prefixes, columns, axis=1), training=False)
            return ops.take(logits, position - start, axis=1), cache

    return beam_search(step, cache, prompts, options, rules)


def _take_rows(tensors: Any, rows: Tensor) -> Any:
    return keras.tree.map_structure(lambda x: ops.take(x, rows, axis=0), tensors)


def has_cache(network: keras.Model) -> bool:
    """Whether the network can be stepped."""
    return hasattr(network, "start_decoding") and hasattr(network, "decode_step")


def _as_prompts(ids: Tensor, tokenizer: Tokenizer) -> Tensor:
    """With padding moved from the left to the right, and without a closing token at the end.

    One between documents stays.
    """
    if tokenizer.pad_id is not None:
        ids = ops.where(ops.equal(ids, tokenizer.pad_id), PADDING, ids)
    length, begun = ops.shape(ids)[1], ops.cumsum(ops.cast(ids >= 0, "int32"), axis=1)
    leading = ops.sum(ops.cast(ops.equal(begun, 0), "int32"), axis=1, keepdims=True)
    columns = ops.minimum(ops.arange(length + 1, dtype="int32") + leading, length)
    moved = pick(_with_room(ids, 1), columns)
    ids, following = moved[:, :-1], moved[:, 1:]
    closes = ops.logical_and(is_among(ids, tokenizer.frame.closing), following < 0)
    return ops.where(closes, PADDING, ids)


def _spread(ids: Tensor, options: SearchOptions) -> tuple[Tensor, SearchOptions]:
    """Samples are drawn each in a row of its own, with one beam. Beams share a row."""
    count, sampling = options.num_return_sequences, options.do_sample
    copies = sampling * (count - 1) + 1
    beams = (1 - sampling) * (larger(options.num_beams, count) - 1) + 1
    owners = ops.arange(ops.shape(ids)[0] * copies, dtype="int32") // copies
    return ops.take(ids, owners, axis=0), options._replace(
        num_beams=beams, num_return_sequences=count // copies, first_row=options.first_row * copies
    )


def _count_words(ids: Tensor, tokenizer: Tokenizer) -> Tensor:
    """The tokens that are neither padding nor what the tokenizer puts around every text."""
    frame, pad_id = tokenizer.frame, tokenizer.pad_id
    others = [*frame.opening, *frame.closing, PADDING, *([] if pad_id is None else [pad_id])]
    return ops.sum(1 - ops.cast(is_among(ids, others), "int32"), axis=1)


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
    filling = ops.zeros((ops.shape(tokens)[0], room), "int32") + PADDING
    return ops.concatenate([tokens, filling], axis=1)
