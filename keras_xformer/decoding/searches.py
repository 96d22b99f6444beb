"""The searches of an encoder-decoder and of a decoder, and how they step through a network.

Inputs are int32 ids, with `PADDING` where there is no token.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
from keras import ops

from keras_xformer.backend import (
    FIXED_SHAPES,
    Bounded,
    Tensor,
    fill_padding,
    larger,
    pick,
    when,
    while_loop,
)
from keras_xformer.backend.kernels import may_be_converted
from keras_xformer.data.batching import PADDING, is_padding, is_token
from keras_xformer.decoding.beam_search import (
    Found,
    Prompts,
    Rows,
    Step,
    beam_search,
    first_position,
)
from keras_xformer.decoding.rules import SearchRules, is_among
from keras_xformer.generation.options import USUAL_NEW_TOKENS, SearchOptions
from keras_xformer.generation.window import window_start
from keras_xformer.inputs.tokenizer import Tokenizer

_TOKENS_IN_PIECE = 64


class ExternalNetwork(Protocol):
    """An encoder-decoder that keeps its cache out of the search's sight, as in an ONNX file."""

    def for_sources(self, memory: Any, beams: Tensor) -> Step:
        """Its step, for what `start_decoding` has made of the sources."""


def translate(
    network: keras.Model,
    tokenizer: Tokenizer,
    rules: SearchRules,
    source_ids: Tensor,
    options: SearchOptions,
    max_length: int,
    spare: int,
    external: ExternalNetwork | None = None,
) -> Found:
    """`beam_search` for an encoder-decoder.

    A result may have `spare` tokens more than twice its source's. With a `rules.wildcard`, the ids
    from column `score_input` on are a target to follow.
    """
    source_ids, options = _spread(source_ids, options)
    lengths = _count_words(source_ids, tokenizer)
    # A limit depends on its own source only, so that no text is affected by its batch.
    length = source_ids.shape[1]
    limits, longest = _limits(lengths, length, options, lambda n: 2 * n + spare, max_length)
    prompts = _start_tokens(tokenizer.start_id, limits, longest)
    if rules.wildcard:
        source_ids, prompts = _with_given_targets(source_ids, prompts, options.score_input)
    source_ids = fill_padding(source_ids, rules.filler_id)
    return _search_targets(network, source_ids, prompts, options, rules, max_length, external)


def transduce(
    network: keras.Model,
    start_id: int,
    rules: SearchRules,
    sources: Tensor,
    options: SearchOptions,
    max_length: int,
    pad_id: int | None,
    prompt: Sequence[int | Tensor] = (),
    external: ExternalNetwork | None = None,
) -> Found:
    """The same with no tokenizer, for sources of any shape. One that is all padding gets no result.

    Each result begins with the ids of `prompt`. If the rules have timestamps and the options do not
    ask for them, the token that says so follows. None of these count as new tokens.
    """
    sources, options = _spread(sources, options)
    lengths = ops.ones((ops.shape(sources)[0],), "int32")
    if pad_id is not None:
        lengths = ops.sum(ops.cast(ops.not_equal(sources, pad_id), "int32"), axis=1)
    given = len(prompt)
    if rules.timestamps:
        prompt = [
            *prompt,
            ops.where(options.timestamps > 0, PADDING, rules.timestamps.first_id - 1),
        ]
        given = len(prompt) - options.timestamps
    limits, longest = _limits(lengths, 1, options, lambda n: max_length, max_length - given)
    prompts = _start_tokens(start_id, limits, longest)
    if prompt:
        ones = ops.expand_dims(prompts.starts, 1)
        columns = [ones * ops.cast(token, "int32") for token in (start_id, *prompt)]
        tokens = _with_room(ops.concatenate(columns, axis=1), longest)
        prompts = Prompts(tokens, prompts.starts + given, limits, first=1)
    return _search_targets(network, sources, prompts, options, rules, max_length, external)


def _start_tokens(start_id: int | None, limits: Tensor, longest: Any) -> Prompts:
    starts = ops.ones_like(limits)
    return Prompts(_with_room(ops.expand_dims(starts * start_id, 1), longest), starts, limits)


def _with_given_targets(ids: Tensor, prompts: Prompts, first: Tensor) -> tuple[Tensor, Prompts]:
    """The sources, and prompts that hold the ids from column `first` on, if that is above 0."""
    length, room = ops.shape(ids)[1], ops.shape(prompts.tokens)[1]
    first = ops.where(first > 0, first, length)
    columns = ops.minimum(ops.arange(room - 1, dtype="int32") + first, length)
    targets = ops.take(_with_room(ids, 1), columns, axis=1)
    counts = ops.sum(ops.cast(is_token(targets), "int32"), axis=1)
    return ops.where(ops.arange(length, dtype="int32") < first, ids, PADDING), prompts._replace(
        tokens=ops.concatenate([prompts.tokens[:, :1], targets], axis=1),
        limits=ops.where(counts > 0, counts, prompts.limits),
    )


def _search_targets(
    network: keras.Model,
    sources: Tensor,
    prompts: Prompts,
    options: SearchOptions,
    rules: SearchRules,
    max_length: int,
    external: ExternalNetwork | None,
) -> Found:
    if external:
        step = external.for_sources(network.start_decoding(sources, 1)[0], options.num_beams)
        return beam_search(step, (), prompts, options, rules)
    if not has_cache(network):

        def forward(ids: Tensor, owners: Tensor) -> Tensor:
            return network([ops.take(sources, owners, axis=0), ids], training=False)

        return beam_search(uncached_step(forward, max_length), (), prompts, options, rules)
    batch = ops.shape(sources)[0]
    capacity = prompts.tokens.shape[1] - 1 if FIXED_SHAPES else None
    memory, cache = network.start_decoding(sources, batch * options.num_beams, capacity)
    # In ONNX a branch copies whatever it passes on, so holding the memory would save nothing.
    held = () if may_be_converted() else (ops.arange(batch, dtype="int32"), memory)
    return beam_search(target_step(network, memory), (held, cache), prompts, options, rules)


def generate(
    network: keras.Model,
    tokenizer: Tokenizer,
    rules: SearchRules,
    prompt_ids: Tensor,
    options: SearchOptions,
    context: int,
    known: Tensor | None = None,
) -> Found:
    """`beam_search` for a decoder, which reads at most `context` tokens.

    `known`, `(2 * blocks, key_heads, length, head_dim)`, holds the keys and values of tokens that
    all prompts begin with, which are then not read again.
    """
    prompt_ids, options = _spread(_as_prompts(prompt_ids, tokenizer), options)
    lengths = ops.sum(ops.cast(is_token(prompt_ids), "int32"), axis=1)
    words = _count_words(prompt_ids, tokenizer)
    limits, longest = _limits(words, 1, options, lambda n: USUAL_NEW_TOKENS, 2**30)
    scoring = options.score_input > 0
    prompts = Prompts(
        _with_room(prompt_ids, longest),
        starts=ops.where(scoring, options.score_input, ops.maximum(lengths, 1)),
        limits=ops.where(scoring, ops.maximum(lengths - options.score_input, 0), limits),
    )
    beams = ops.shape(prompt_ids)[0] * options.num_beams
    if has_cache(network) and not FIXED_SHAPES:
        first, cache, count = first_position(prompts), network.start_decoding(beams), 0
        if known is not None:
            count = ops.where(first < context, ops.minimum(ops.shape(known)[2], first), 0)
            copies = ops.zeros((beams,), "int32")
            parts = ops.split(known[:, :, :count], known.shape[0])
            cache = keras.tree.pack_sequence_as(cache, [ops.take(x, copies, 0) for x in parts])
        step = windowed_step(network, context, first, count)
    elif hasattr(network, "fixed_cache"):
        capacity = min(prompts.tokens.shape[1], context)
        cache = network.fixed_cache(beams, capacity)
        step = fixed_windowed_step(network, context, capacity, first_position(prompts))
    else:
        step, cache = uncached_step(lambda ids, _: network(ids, training=False), context), ()
    return beam_search(step, cache, prompts, options, rules)


def has_cache(network: keras.Model) -> bool:
    """Whether the network can be stepped."""
    return hasattr(network, "start_decoding") and hasattr(network, "decode_step")


def target_step(network: keras.Model, memory: Any) -> Step:
    """Reads one token of each target. The cache holds all earlier ones.

    Beside the cache, the state may hold the last step's sentences and their rows of the `memory`.
    Those are large, and are then copied only when a sentence has left.
    """

    def step(rows: Rows, state: Any) -> Any:
        held, cache = state
        if held:
            has_shrunk = ops.shape(rows.sentences)[0] < ops.shape(held[0])[0]
            own = when(has_shrunk, lambda: _take_rows(memory, rows.sentences), held[1])
            held = rows.sentences, own
        else:
            own = _take_rows(memory, rows.sentences)
        last = ops.expand_dims(ops.take(rows.prefixes, rows.position, axis=1), 1)
        cache = _take_rows(cache, rows.origins)
        logits, cache = network.decode_step(last, rows.position, own, cache)
        return ops.squeeze(logits, 1), (held, cache)

    return step


def windowed_step(network: keras.Model, context: int, first: Tensor, known: int | Tensor) -> Step:
    """Reads what the cache lacks of the window: the prompt, one token, or a window that has moved.

    In the first step, at position `first`, the cache holds `known` tokens.
    """

    def step(rows: Rows, cache: Any) -> Any:
        position, start = rows.position, _window_start(rows.position, context)
        has_stayed = ops.equal(_window_start(position - 1, context), start)
        cached = ops.where(position > first, ops.where(has_stayed, position - start, 0), known)
        # To empty the cache, take none of its rows. A slice would copy it in every step.
        size = ops.shape(rows.origins)[0]
        cache = keras.tree.map_structure(
            lambda x: ops.reshape(x, (size, x.shape[1], cached, *x.shape[3:])),
            _take_rows(cache, rows.origins[: size * ops.minimum(cached, 1)]),
        )
        return network.decode_step(rows.prefixes[:, start + cached : position + 1], cached, cache)

    return step


def fixed_windowed_step(network: keras.Model, context: int, capacity: int, first: Tensor) -> Step:
    """The same with fixed shapes."""

    def step(rows: Rows, cache: Any) -> Any:
        position, start = rows.position, _window_start(rows.position, context)
        last, has_stayed = position - start, ops.equal(_window_start(position - 1, context), start)
        cached = ops.where(ops.logical_and(position > first, has_stayed), last, 0)
        columns = ops.minimum(start + ops.arange(capacity, dtype="int32"), position)
        window = ops.take(rows.prefixes, columns, axis=1)
        return read_in_pieces(network, window, cached, last, _take_rows(cache, rows.origins))

    return step


def read_in_pieces(
    network: keras.Model, ids: Tensor, cached: Tensor, last: Tensor, cache: Any
) -> Any:
    """The logits after column `last` and the cache, whose capacity is the length of `ids`.

    What the cache lacks is read in pieces of one size, and then the last token. A piece may run
    past that token. What it leaves there is overwritten before it is seen.
    """
    capacity = ids.shape[1]
    size = min(_TOKENS_IN_PIECE, capacity)

    def read(place: Tensor, count: int, cache: Any) -> Any:
        columns = place + ops.arange(count, dtype="int32")
        return network.decode_step(ops.take(ids, columns, axis=1), place, cache)

    def read_piece(state: Any) -> Any:
        place = ops.minimum(state[0], capacity - size)
        return place + size, read(place, size, state[1])[1]

    return read(last, 1, while_loop(lambda state: state[0] < last, read_piece, (cached, cache))[1])


def uncached_step(forward: Callable[[Tensor, Tensor], Tensor], context: int) -> Step:
    """Reads the whole window again. `forward` takes ids, and the sentence of each of their rows."""

    def step(rows: Rows, cache: Any) -> Any:
        position, start = rows.position, _window_start(rows.position, context)
        length = min(context, rows.prefixes.shape[1]) if FIXED_SHAPES else position + 1 - start
        columns = ops.minimum(start + ops.arange(length, dtype="int32"), position)
        logits = forward(ops.take(rows.prefixes, columns, axis=1), rows.owners)
        return ops.take(logits, position - start, axis=1), cache

    return step


def _window_start(position: Tensor, context: int) -> Tensor:
    return window_start(position, context, ops.maximum)


def _take_rows(tensors: Any, rows: Tensor) -> Any:
    return keras.tree.map_structure(lambda x: ops.take(x, rows, axis=0), tensors)


def _as_prompts(ids: Tensor, tokenizer: Tokenizer) -> Tensor:
    """With padding moved from the left to the right, and without a closing token at the end.

    One between documents stays.
    """
    if tokenizer.pad_id is not None:
        ids = ops.where(ops.equal(ids, tokenizer.pad_id), PADDING, ids)
    length, begun = ops.shape(ids)[1], ops.cumsum(ops.cast(is_token(ids), "int32"), axis=1)
    leading = ops.sum(ops.cast(ops.equal(begun, 0), "int32"), axis=1, keepdims=True)
    columns = ops.minimum(ops.arange(length + 1, dtype="int32") + leading, length)
    moved = pick(_with_room(ids, 1), columns)
    ids, following = moved[:, :-1], moved[:, 1:]
    closes = ops.logical_and(is_among(ids, tokenizer.frame.closing), is_padding(following))
    return ops.where(closes, PADDING, ids)


def _spread(ids: Tensor, options: SearchOptions) -> tuple[Tensor, SearchOptions]:
    """Samples are drawn each in a row of its own, with one beam. Beams share a row."""
    count, sampling = options.num_return_sequences, options.do_sample
    # Arithmetic on the flag serves a tensor, and also keeps the Python integers that XLA needs.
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
    is_other = is_among(ids, others)
    if codes := tokenizer.languages.values():  # Any of them may open the frame.
        is_other = ops.logical_or(is_other, ops.logical_and(ids >= min(codes), ids <= max(codes)))
    return ops.sum(1 - ops.cast(is_other, "int32"), axis=1)


def _limits(
    lengths: Tensor, padded: int, options: SearchOptions, usual: Callable[[Any], Any], most: int
) -> tuple[Tensor, Any]:
    """The most new tokens for each input, which is 0 for a blank one, and a bound on them all.

    With fixed shapes, that bound is the one for `padded` tokens.
    """
    asked, least = options.max_new_tokens, options.min_new_tokens + 1
    asked, bound = asked if isinstance(asked, Bounded) else (asked, asked)
    limits = ops.where(asked > 0, asked, ops.maximum(usual(lengths), least))
    limits = ops.where(lengths > 0, ops.minimum(limits, most), 0)
    if FIXED_SHAPES:
        return limits, min(bound or max(usual(padded), least), most)
    return limits, ops.max(ops.concatenate([limits, ops.ones((1,), "int32")]))


def _with_room(tokens: Tensor, room: Any) -> Tensor:
    filling = ops.zeros((ops.shape(tokens)[0], room), "int32") + PADDING
    return ops.concatenate([tokens, filling], axis=1)
