"""Beam search in `keras.ops`. With one beam it is greedy search, or sampling.

Candidates are ranked, finished and given up on by the rules of transformers' `generate`.

The bookkeeping is small and keeps a row for every sentence. The network's state is large, so a
finished sentence leaves it, on the backends that let shapes change. There, a sentence also has a
single row in the first step, when its beams are all alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_xformer import backend
from keras_xformer.backend import IMPOSSIBLE, Tensor, fill_padding, pick
from keras_xformer.data.batching import PADDING, is_token
from keras_xformer.decoding.candidates import best_tokens
from keras_xformer.decoding.rules import RowState, SearchRules, is_among
from keras_xformer.generation.options import SearchOptions


class Rows(NamedTuple):
    """The beams that the network is asked to extend. Those of a sentence are neighbours."""

    prefixes: Tensor  # (rows, room)
    position: Tensor  # That of the last token to read.
    sentences: Tensor  # Those that are not done. Each has the same number of rows.
    owners: Tensor  # (rows,): the sentence of each
    origins: Tensor  # (rows,): the row of the last step's cache from which each goes on


# `step(rows, cache)` returns the next token's logits, `(rows, vocabulary)`, and the updated cache.
# In place of the logits it may return a `candidates.Head`.
Step = Callable[[Rows, Any], tuple[Tensor, Any]]


class Prompts(NamedTuple):
    """What each sentence's search starts from."""

    tokens: Tensor  # (batch, room): the given tokens, then `PADDING`. These are followed.
    starts: Tensor  # (batch,): the index of the first token that is scored and returned
    limits: Tensor  # (batch,): the most tokens from there on. 0 gives an empty result.
    # If the network reads one token at a time: the column from which on the given tokens are
    # stepped through. They are returned too, but are neither scored nor counted.
    first: int | None = None


class Found(NamedTuple):
    """The results of a search."""

    sequences: Tensor  # (batch * num_return_sequences, length), filled up after the end token
    scores: Tensor  # (batch * num_return_sequences,)
    cache: Any  # As the last step left it.


class _Beams(NamedTuple):
    tokens: Tensor  # (batch, beams, room)
    scores: Tensor  # (batch, beams), best first


class _Sizes(NamedTuple):
    """They are the same in every step."""

    batch: Any
    beams: Any
    candidates: Any  # A beam has one more than there are end tokens, so that enough go on.
    room: Any


class _State(NamedTuple):
    position: Tensor
    active: Tensor  # (batch,)
    running: _Beams
    finished: _Beams
    sentences: Tensor  # Those that the network still holds.
    members: Tensor  # (rows,): the beam in each of the network's rows, counted through the batch
    rows: Tensor  # (batch, beams): the row of each beam of an active sentence
    origins: Tensor
    cache: Any


def beam_search(
    step: Step,
    cache: Any,
    prompts: Prompts,
    options: SearchOptions,
    rules: SearchRules,
) -> Found:
    """Find the best continuations of the prompts.

    It begins at the first column in which a prompt ends. The others have their last tokens forced.

    Args:
        step: The network.
        cache: Tensors with a row for each beam, which `step` replaces.
        prompts: With room for each start plus its limit.
        options: `num_return_sequences` of the beams are returned.
        rules: The model's special tokens.
    """
    (batch, room), beams = ops.shape(prompts.tokens), options.num_beams
    sizes = _Sizes(batch, beams, (1 + len(rules.end_ids)) * beams, room)

    def advance(state: _State) -> _State:
        lengths = state.position + 2 - prompts.starts  # With the token that is chosen now.
        candidates, parents, tokens, cache = _extend(
            step, state, prompts, lengths, options, rules, sizes
        )
        full = ops.expand_dims(lengths >= prompts.limits, 1)
        ends = ops.logical_and(is_among(tokens, rules.end_ids), ops.expand_dims(lengths > 0, 1))
        ends = ops.logical_or(ends, full)
        penalty = _length_penalty(ops.expand_dims(ops.maximum(lengths, 1), 1), options)
        finished = _finish(state, candidates, ends, penalty, sizes)

        scores, kept = ops.top_k(ops.where(ends, IMPOSSIBLE, candidates.scores), beams)
        if rules.early_stopping == "never":
            at_limit = _length_penalty(ops.expand_dims(ops.maximum(prompts.limits, 1), 1), options)
            penalty = ops.where(beams > 1, ops.maximum(penalty, at_limit), penalty)
        promising = ops.logical_and(
            _possible(scores[:, 0]), (scores / penalty)[:, 0] > finished.scores[:, -1]
        )
        if rules.early_stopping and rules.early_stopping != "never":
            promising = ops.logical_and(
                promising, ops.logical_not(_possible(finished.scores[:, -1]))
            )
        following = state._replace(
            position=state.position + 1,
            active=ops.logical_and(state.active, promising),
            running=_Beams(pick(candidates.tokens, kept, (batch, sizes.candidates, room)), scores),
            finished=finished,
            cache=cache,
        )
        parents = pick(parents, kept, (batch, sizes.candidates))
        return _follow(following, parents, sizes)

    start = _start(cache, prompts, beams)
    end = backend.while_loop(lambda state: ops.any(state.active), advance, start)

    count = options.num_return_sequences
    firsts = prompts.starts if prompts.first is None else prompts.starts * 0 + prompts.first
    columns = ops.expand_dims(firsts, 1) + ops.arange(room, dtype="int32")
    best = ops.transpose(end.finished.tokens[:, :count], (0, 2, 1))  # (batch, room, count)
    shifted = ops.where(
        ops.expand_dims(columns < room, 2), pick(best, ops.minimum(columns, room - 1)), PADDING
    )
    sequences = ops.reshape(ops.transpose(shifted, (0, 2, 1)), (-1, room))
    scores = ops.where(ops.expand_dims(prompts.limits > 0, 1), end.finished.scores[:, :count], 0.0)
    if not backend.FIXED_SHAPES:
        used = ops.sum(ops.cast(ops.any(is_token(sequences), axis=0), "int32"))
        sequences = sequences[:, : ops.maximum(used, 1)]
    sequences = fill_padding(sequences, rules.filler_id)
    return Found(sequences, ops.reshape(scores, (-1,)), end.cache)


def _start(cache: Any, prompts: Prompts, beams: Any) -> _State:
    batch, room = ops.shape(prompts.tokens)
    sentences = ops.arange(batch, dtype="int32")
    blank, zeros = ops.zeros((batch, beams, room), "int32"), ops.zeros((batch, beams), "float32")
    # All beams start alike, so only the first may count.
    scores = ops.where(ops.equal(ops.arange(beams, dtype="int32"), 0), zeros, IMPOSSIBLE)
    running = _Beams(blank + ops.expand_dims(prompts.tokens, 1), scores)
    finished = _Beams(blank + PADDING, zeros + IMPOSSIBLE)
    active = prompts.limits > 0
    members, rows = sentences * beams, ops.expand_dims(sentences, 1) + ops.cast(zeros, "int32")
    if backend.FIXED_SHAPES:
        rows = _beams_of(sentences, beams)
        members = ops.reshape(rows, (-1,))
    position = first_position(prompts)
    return _State(position, active, running, finished, sentences, members, rows, members, cache)


def _beams_of(sentences: Tensor, beams: Any) -> Tensor:
    return ops.expand_dims(sentences * beams, 1) + ops.arange(beams, dtype="int32")


def first_position(prompts: Prompts) -> Tensor:
    """The position with which `step` is first called."""
    if prompts.first is not None:
        return ops.convert_to_tensor(prompts.first - 1, "int32")
    room = ops.shape(prompts.tokens)[1]
    starts = ops.where(prompts.limits > 0, prompts.starts, room)
    return ops.min(ops.concatenate([starts, ops.full((1,), room, "int32")])) - 1


def _extend(
    step: Step,
    state: _State,
    prompts: Prompts,
    lengths: Tensor,
    options: SearchOptions,
    rules: SearchRules,
    sizes: _Sizes,
) -> tuple[_Beams, Tensor, Tensor, Any]:
    """Each sentence's best one-token extensions, their parent beams and tokens, and the cache."""
    batch, beams, count, room = sizes
    prefixes = ops.take(ops.reshape(state.running.tokens, (-1, room)), state.members, axis=0)
    filled, owners = fill_padding(prefixes, rules.filler_id), state.members // beams
    rows = Rows(filled, state.position, state.sentences, owners, state.origins)
    logits, cache = step(rows, state.cache)

    lengths, limits = (ops.take(x, owners, axis=0) for x in (lengths, prompts.limits))
    row_state = RowState(prefixes, state.position, lengths, limits, owners)
    totals, ids, some = best_tokens(logits, count, row_state, options, rules)
    totals, ids = (ops.take(x, state.rows, axis=0) for x in (totals, ids))  # (batch, beams, some)
    totals = totals + ops.expand_dims(state.running.scores, 2)
    totals, ids = (ops.reshape(x, (-1, beams * some)) for x in (totals, ids))
    scores, best = ops.top_k(totals, count)  # (batch, count)
    parents, tokens = ops.cast(best, "int32") // some, pick(ids, best, (batch, beams * some))
    here = ops.equal(ops.arange(room, dtype="int32"), state.position + 1)
    earlier = pick(state.running.tokens, parents, (batch, beams, room))
    extended = ops.where(here, ops.expand_dims(tokens, 2), earlier)
    return _Beams(extended, scores), parents, tokens, cache


def _finish(
    state: _State, candidates: _Beams, ends: Tensor, penalty: Tensor, sizes: _Sizes
) -> _Beams:
    """The best of the finished beams and of the leading candidates that end here."""
    batch, beams, count, room = sizes
    leading = ops.arange(count, dtype="int32") < beams
    eligible = ops.logical_and(
        ops.logical_and(ends, leading),
        ops.logical_and(ops.expand_dims(state.active, 1), _possible(candidates.scores)),
    )
    scores = ops.where(eligible, candidates.scores / penalty, IMPOSSIBLE)
    tokens = ops.where(ops.expand_dims(eligible, 2), candidates.tokens, PADDING)
    scores, kept = ops.top_k(ops.concatenate([state.finished.scores, scores], axis=1), beams)
    tokens = ops.concatenate([state.finished.tokens, tokens], axis=1)
    return _Beams(pick(tokens, kept, (batch, beams + count, room)), scores)


def _follow(state: _State, parents: Tensor, sizes: _Sizes) -> _State:
    """Point each beam at the cache of its parent, and drop the sentences that are done."""
    batch, beams = sizes.batch, sizes.beams
    origins = ops.reshape(pick(state.rows, parents, (batch, beams)), (-1,))
    if backend.FIXED_SHAPES:
        return state._replace(origins=origins)
    sentences = ops.cast(ops.nonzero(state.active)[0], "int32")
    members = ops.reshape(_beams_of(sentences, beams), (-1,))
    slots = ops.maximum(ops.cumsum(ops.cast(state.active, "int32"), axis=0) - 1, 0)
    rows, origins = _beams_of(slots, beams), ops.take(origins, members, axis=0)
    return state._replace(sentences=sentences, members=members, rows=rows, origins=origins)


def _length_penalty(length: Tensor, options: SearchOptions) -> Tensor:
    offset = options.length_penalty_offset
    return ops.power(
        (ops.cast(length, "float32") + offset) / (offset + 1.0), options.length_penalty
    )


def _possible(scores: Tensor) -> Tensor:
    return scores > IMPOSSIBLE / 2
