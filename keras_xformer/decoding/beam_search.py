"""Beam search in `keras.ops`. With one beam it is greedy search.

Candidates are ranked, finished and given up on by the rules of transformers' `generate`.

The bookkeeping is small and keeps a row for every sentence. The network's state is large, so a
finished sentence leaves it, on the backends that let shapes change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_xformer import backend
from keras_xformer.backend import IMPOSSIBLE, Tensor
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.subwords import END_ID, PAD_ID, START_ID

# `step(prefixes, position, memory, cache)` returns the logits of the token that follows
# `prefixes[:, position]`, `(rows * beams, vocabulary)`, and the updated cache.
Step = Callable[[Tensor, Tensor, Any, Any], tuple[Tensor, Any]]


class _Beams(NamedTuple):
    tokens: Tensor  # (batch, beams, 1 + capacity), from the start token on
    scores: Tensor  # (batch, beams), best first


class _State(NamedTuple):
    position: Tensor
    active: Tensor  # (batch,)
    running: _Beams
    finished: _Beams
    rows: Tensor  # (rows,): the sentences that the network still holds
    slots: Tensor  # (batch,): where in `rows` each active sentence is
    memory: Any
    cache: Any


def beam_search(
    step: Step, memory: Any, cache: Any, limits: Tensor, capacity: Any, options: SearchOptions
) -> tuple[Tensor, Tensor]:
    """Find the best continuations of the start token.

    Args:
        step: The network.
        memory: Tensors with a row for each sentence, which `step` only reads.
        cache: Tensors with a row for each beam, which `step` replaces.
        limits: `(batch,)`, the most tokens for each sentence. 0 gives an empty result.
        capacity: At least 1, and at least the largest limit.
        options: The beams, the length penalty and the least length.

    Returns:
        Sequences, `(batch * num_return_sequences, length)`, without the start token and padded
        after the end token, and their scores.
    """

    def advance(state: _State) -> _State:
        length = state.position + 1
        candidates, parents, tokens, cache = _extend(step, state, options)
        ends = ops.logical_or(ops.equal(tokens, END_ID), ops.expand_dims(length >= limits, 1))
        penalty = _length_penalty(length, options)
        finished = _finish(state, candidates, ends, penalty, options.num_beams)

        scores, kept = ops.top_k(ops.where(ends, IMPOSSIBLE, candidates.scores), options.num_beams)
        running = _Beams(_pick(candidates.tokens, kept), scores)
        promising = ops.logical_and(
            _possible(scores[:, 0]), scores[:, 0] / penalty > finished.scores[:, -1]
        )
        state = state._replace(
            position=length,
            active=ops.logical_and(state.active, promising),
            running=running,
            finished=finished,
            cache=cache,
        )
        return _follow(state, _pick(parents, kept), options.num_beams)

    start = _start(memory, cache, limits, capacity, options.num_beams)
    end = backend.while_loop(lambda state: ops.any(state.active), advance, start)

    count = options.num_return_sequences
    sequences = ops.reshape(end.finished.tokens[:, :count, 1:], (-1, capacity))
    scores = ops.where(ops.expand_dims(limits > 0, 1), end.finished.scores[:, :count], 0.0)
    if not backend.FIXED_SHAPES:
        used = ops.sum(ops.cast(ops.any(ops.not_equal(sequences, PAD_ID), axis=0), "int32"))
        sequences = sequences[:, : ops.maximum(used, 1)]
    return sequences, ops.reshape(scores, (-1,))


def _start(memory: Any, cache: Any, limits: Tensor, capacity: Any, beams: Any) -> _State:
    batch = ops.shape(limits)[0]
    rows = ops.arange(batch, dtype="int32")
    blank = ops.zeros((batch, beams, capacity + 1), "int32")
    zeros = ops.zeros((batch, beams), "float32")
    tokens = ops.where(ops.equal(ops.arange(capacity + 1, dtype="int32"), 0), START_ID, blank)
    # All beams start alike, so only the first may count.
    scores = ops.where(ops.equal(ops.arange(beams, dtype="int32"), 0), zeros, IMPOSSIBLE)
    position = ops.convert_to_tensor(0, "int32")
    running, finished = _Beams(tokens, scores), _Beams(blank, zeros + IMPOSSIBLE)
    return _State(position, limits > 0, running, finished, rows, rows, memory, cache)


def _extend(
    step: Step, state: _State, options: SearchOptions
) -> tuple[_Beams, Tensor, Tensor, Any]:
    """Each sentence's best one-token extensions, their parent beams, their tokens, and the cache.

    There are two for each beam, so that enough go on even if every beam also ends.
    """
    room = ops.shape(state.running.tokens)[2]
    prefixes = ops.reshape(ops.take(state.running.tokens, state.rows, axis=0), (-1, room))
    logits, cache = step(prefixes, state.position, state.memory, state.cache)
    vocabulary_size = logits.shape[-1]

    ids = ops.arange(vocabulary_size, dtype="int32")
    too_early = ops.logical_and(ops.equal(ids, END_ID), state.position < options.min_new_tokens)
    banned = ops.logical_or(
        ops.logical_or(ops.equal(ids, PAD_ID), ops.equal(ids, START_ID)), too_early
    )
    totals = ops.log_softmax(ops.cast(logits, "float32")) + ops.cast(banned, "float32") * IMPOSSIBLE
    totals = totals + ops.reshape(ops.take(state.running.scores, state.rows, axis=0), (-1, 1))
    totals = ops.reshape(totals, (-1, options.num_beams * vocabulary_size))
    scores, best = (
        ops.take(x, state.slots, axis=0) for x in ops.top_k(totals, 2 * options.num_beams)
    )

    best = ops.cast(best, "int32")  # (batch, 2 * beams)
    parents = best // vocabulary_size
    tokens = best - parents * vocabulary_size
    here = ops.equal(ops.arange(room, dtype="int32"), state.position + 1)
    extended = ops.where(here, ops.expand_dims(tokens, 2), _pick(state.running.tokens, parents))
    return _Beams(extended, scores), parents, tokens, cache


def _finish(state: _State, candidates: _Beams, ends: Tensor, penalty: Tensor, beams: Any) -> _Beams:
    """The best of the finished beams and of the leading candidates that end here."""
    leading = ops.arange(2 * beams, dtype="int32") < beams
    eligible = ops.logical_and(
        ops.logical_and(ends, leading),
        ops.logical_and(ops.expand_dims(state.active, 1), _possible(candidates.scores)),
    )
    scores = ops.where(eligible, candidates.scores / penalty, IMPOSSIBLE)
    tokens = ops.where(ops.expand_dims(eligible, 2), candidates.tokens, PAD_ID)
    scores, kept = ops.top_k(ops.concatenate([state.finished.scores, scores], axis=1), beams)
    return _Beams(_pick(ops.concatenate([state.finished.tokens, tokens], axis=1), kept), scores)


def _follow(state: _State, parents: Tensor, beams: Any) -> _State:
    """Give each beam the cache of its parent, and drop the sentences that are done."""
    rows, slots, memory = state.rows, state.slots, state.memory
    previous = slots
    if not backend.FIXED_SHAPES:
        rows = ops.cast(ops.nonzero(state.active)[0], "int32")
        previous = ops.take(slots, rows, axis=0)
        slots = ops.maximum(ops.cumsum(ops.cast(state.active, "int32"), axis=0) - 1, 0)
        memory = _take_rows(memory, previous)
    origins = ops.expand_dims(previous, 1) * beams + ops.take(parents, rows, axis=0)
    cache = _take_rows(state.cache, ops.reshape(origins, (-1,)))
    return state._replace(rows=rows, slots=slots, memory=memory, cache=cache)


def _length_penalty(length: Tensor, options: SearchOptions) -> Tensor:
    offset = options.length_penalty_offset
    return ops.power(
        (ops.cast(length, "float32") + offset) / (offset + 1.0), options.length_penalty
    )


def _possible(scores: Tensor) -> Tensor:
    return scores > IMPOSSIBLE / 2


def _pick(x: Tensor, indices: Tensor) -> Tensor:
    """`x[i, indices[i, j]]` for each row `i`."""
    batch, count, *rest = ops.shape(x)
    offsets = ops.expand_dims(ops.arange(batch, dtype="int32") * count, 1)
    return ops.take(ops.reshape(x, (-1, *rest)), ops.cast(indices, "int32") + offsets, axis=0)


def _take_rows(tensors: Any, rows: Tensor) -> Any:
    return keras.tree.map_structure(lambda x: ops.take(x, rows, axis=0), tensors)
