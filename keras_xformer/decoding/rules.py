"""Which tokens may come next: bans, repetition controls, sampling, and the rest of a prompt."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, when
from keras_xformer.data.batching import PADDING, is_token
from keras_xformer.decoding.sampling import sample
from keras_xformer.decoding.timestamps import Timestamps, with_timestamp_rules
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.subwords import END_ID, PAD_ID, START_ID

_FEW_BANNED = 16


class Wildcard(NamedTuple):
    """Each of the `groups` stands for its first token, and has the probability of all of them.

    The likeliest takes the place of `token`, if it has over `least_share` of the groups' total.
    """

    token: int
    groups: Sequence[Sequence[int]]
    least_share: float = 0.5


class SearchRules(NamedTuple):
    """What is fixed about a model's search, unlike its `SearchOptions`.

    Attributes:
        end_ids: The tokens that end an output.
        filler_id: What pads the network's inputs and the results.
        banned_ids: Tokens that are never chosen.
        forced_first_id: The token that every output begins with.
        forced_last_id: The token that an output gets when it reaches its limit.
        renormalize: Whether what banned tokens lose goes to the others' scores.
        early_stopping: Whether a sentence is done once it has as many results as beams. With
            `"never"`, it goes on while a beam could still win at the longest length allowed.
        wildcard: A token that stands for one of several others wherever it is given.
        banned_first_ids: Tokens that no output begins with.
        timestamps: Those that the option of this name asks for, if the model has any.
    """

    end_ids: Sequence[int] = (END_ID,)
    filler_id: int = PAD_ID
    banned_ids: Sequence[int] = (PAD_ID, START_ID)
    forced_first_id: int | Tensor | None = None
    forced_last_id: int | None = None
    renormalize: bool = False
    early_stopping: bool | Literal["never"] = False
    wildcard: Wildcard | None = None
    banned_first_ids: Sequence[int] = ()
    timestamps: Timestamps | None = None

    def singled_out(self, vocabulary_size: int) -> list[int]:
        """The tokens that these rules act on, unless they are only a few.

        The search always looks at them, and ranks only the others.
        """
        ids = {*self.end_ids, *self.banned_ids, *self.banned_first_ids}
        if self.timestamps:
            ids |= {*range(min(self.end_ids), vocabulary_size)}
        elif len(ids) <= _FEW_BANNED and not self.banned_first_ids:
            return []
        return sorted(x for x in ids if x < vocabulary_size)


class RowState(NamedTuple):
    """Where each of the network's rows stands in the search."""

    prefixes: Tensor  # (rows, room). After `position` they hold what is left of the prompt.
    position: Tensor  # That of the last token read.
    lengths: Tensor  # (rows,), how long the output is with the next token. Under 1 in a prompt.
    limits: Tensor  # (rows,), how long it may be.
    sentences: Tensor  # (rows,), the sentence that each row belongs to.


def is_among(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    """Whether each token is one of a few ids."""
    return functools.reduce(ops.logical_or, (ops.equal(tokens, i) for i in ids or [PADDING - 1]))


def restrict(logits: Tensor, state: RowState, options: SearchOptions, rules: SearchRules) -> Tensor:
    """What each token would add to its beam's score: its log-probability, or `IMPOSSIBLE`."""
    prefixes, position = state.prefixes, state.position
    size = logits.shape[-1]
    plain = ops.log_softmax(logits)
    ids = ops.arange(size, dtype="int32")
    scores = when(
        options.repetition_penalty != 1.0,
        lambda: _penalize_repeats(logits, plain, prefixes, position, options),
        plain,
    )
    never = ops.convert_to_tensor(np.isin(np.arange(size), rules.banned_ids))
    allowed = _ban(scores, ops.logical_or(never, is_too_early(ids, state, options, rules)))
    span = options.no_repeat_ngram_size
    fresh = when(span > 0, lambda: _ban(allowed, _repeats(prefixes, position, span, size)), allowed)
    fresh = timed(fresh, ids, state, options, rules)
    if rules.renormalize:
        fresh = ops.log_softmax(fresh)

    def draw() -> Tensor:
        return _ban(fresh, ops.not_equal(ids, sample(fresh, position, state.sentences, options)))

    chosen = when(options.do_sample > 0, draw, fresh)
    given, scored = forced_tokens(state, rules)

    def follow() -> Tensor:
        token = _likeliest(rules.wildcard, given, plain) if rules.wildcard else given
        forced = _ban(plain * ops.cast(scored, "float32"), ops.not_equal(ids, token))
        return ops.where(is_token(given), forced, chosen)

    return when(ops.any(is_token(given)), follow, chosen)


def is_too_early(
    ids: Tensor, state: RowState, options: SearchOptions, rules: SearchRules
) -> Tensor:
    """For each row and each of these tokens, whether the output is still too short for it."""
    lengths = ops.expand_dims(state.lengths, 1)
    ends = ops.logical_and(is_among(ids, rules.end_ids), lengths <= options.min_new_tokens)
    if not rules.banned_first_ids:
        return ends
    begins = ops.logical_and(is_among(ids, rules.banned_first_ids), ops.equal(lengths, 1))
    return ops.logical_or(ends, begins)


def timed(
    scores: Tensor, ids: Tensor, state: RowState, options: SearchOptions, rules: SearchRules
) -> Tensor:
    """The scores of these tokens under the rules for timestamps, if those are asked for."""
    if not (timestamps := rules.timestamps):
        return scores
    so_far = state.prefixes, state.position, state.lengths
    return when(
        options.timestamps > 0,
        lambda: with_timestamp_rules(scores, ids, *so_far, timestamps, min(rules.end_ids)),
        scores,
    )


def forced_tokens(state: RowState, rules: SearchRules) -> tuple[Tensor, Tensor]:
    """`(rows, 1)` each: the token that must come next or `PADDING`, and whether it is scored."""
    last = ops.shape(state.prefixes)[1] - 1  # Under XLA, finished rows run on past their room.
    given = ops.take(state.prefixes, ops.minimum(state.position + 1, last), axis=1)
    scored = ops.logical_and(is_token(given), state.lengths > 0)
    if rules.forced_first_id is not None:
        given = ops.where(ops.equal(state.lengths, 1), rules.forced_first_id, given)
    if rules.forced_last_id is not None:
        given = ops.where(state.lengths >= state.limits, rules.forced_last_id, given)
    return ops.expand_dims(given, 1), ops.expand_dims(scored, 1)


def _likeliest(wildcard: Wildcard, given: Tensor, log_probabilities: Tensor) -> Tensor:
    """`given`, with each wildcard replaced by the likeliest group, if that is likely enough."""
    groups = wildcard.groups
    members = ops.take(log_probabilities, np.concatenate(groups).astype("int32"), axis=1)
    owners = np.repeat(np.eye(len(groups), dtype="float32"), [*map(len, groups)], axis=0)
    shares = ops.matmul(ops.softmax(members), owners)  # (rows, groups)
    firsts = ops.convert_to_tensor([group[0] for group in groups], "int32")
    share, best = ops.top_k(shares, 1)
    choice = ops.where(share > wildcard.least_share, ops.take(firsts, best, axis=0), wildcard.token)
    return ops.where(ops.equal(given, wildcard.token), choice, given)


def _ban(scores: Tensor, banned: Tensor) -> Tensor:
    return scores + ops.cast(banned, "float32") * IMPOSSIBLE


def _penalize_repeats(
    logits: Tensor, plain: Tensor, prefixes: Tensor, position: Tensor, options: SearchOptions
) -> Tensor:
    """As in transformers, beams are penalised after the softmax, and a lone one before it."""
    read = ops.arange(ops.shape(prefixes)[1], dtype="int32") <= position
    seen = _as_set(ops.where(read, prefixes, PADDING), logits.shape[-1])

    def penalized(x: Tensor) -> Tensor:
        penalty = options.repetition_penalty
        return ops.where(seen, ops.where(x < 0, x * penalty, x / penalty), x)

    return ops.where(options.num_beams > 1, penalized(plain), ops.log_softmax(penalized(logits)))


def _repeats(prefixes: Tensor, position: Tensor, size: Any, vocabulary_size: int) -> Tensor:
    """The tokens that have already followed the last `size - 1` tokens."""
    columns = ops.arange(ops.shape(prefixes)[1], dtype="int32")
    back = ops.arange(size, dtype="int32")  # Step 0 is the token itself, and is not compared.
    before = ops.take(prefixes, ops.maximum(ops.expand_dims(columns, 1) - back, 0), axis=1)
    latest = ops.take(prefixes, ops.clip(position + 1 - back, 0, position), axis=1)
    differs = ops.logical_and(ops.not_equal(before, ops.expand_dims(latest, 1)), back > 0)
    whole = ops.logical_and(columns >= size - 1, columns <= position)
    matches = ops.logical_and(ops.logical_not(ops.any(differs, axis=2)), whole)
    return _as_set(ops.where(matches, prefixes, PADDING), vocabulary_size)


def _as_set(tokens: Tensor, vocabulary_size: int) -> Tensor:
    """`(rows, vocabulary)`: true for each of a row's tokens, padding apart."""
    # Padding gets a column of its own: in ONNX, updates of one place overwrite each other.
    rows, columns = ops.shape(tokens)[0], vocabulary_size + 1
    places = tokens - PADDING + ops.expand_dims(ops.arange(rows, dtype="int32") * columns, 1)
    places = ops.reshape(places, (-1, 1))
    counts = ops.scatter(places, ops.ones_like(places[:, 0], "float32"), (rows * columns,))
    return ops.reshape(counts, (rows, columns))[:, 1:] > 0
