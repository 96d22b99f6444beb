"""Each row's best next tokens, in as few passes over the vocabulary as the options allow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, pick, smaller
from keras_xformer.data.batching import is_token
from keras_xformer.decoding.rules import (
    RowState,
    SearchRules,
    forced_tokens,
    is_among,
    is_too_early,
    restrict,
    timed,
)
from keras_xformer.generation.options import SearchOptions

# A maximum is several times cheaper for each number than a top-k. So in a large vocabulary, only
# the blocks with the highest maxima are ranked.
_BLOCK, _MIN_BLOCKS = 64, 32


# A shortlist is for no more tokens than these in a row.
MAX_SHORTLISTED = 64


class Head(NamedTuple):
    """An output matmul that can give a row's best tokens without the logits of all.

    `run(is_short, count)` returns the logits, and the log-probabilities and ids of the best
    `count`. The first has no rows if `is_short`, and the other two have none otherwise. Any tokens
    that the rules have `singled_out` are not ranked, but follow those.
    """

    size: int
    run: Callable[[Tensor, Tensor], Sequence[Tensor]]


def best_tokens(
    head: Tensor | Head, count: Any, state: RowState, options: SearchOptions, rules: SearchRules
) -> tuple[Tensor, Tensor, Any]:
    """Scores and ids, `(rows, some)`, and `some`. Among them are each row's best `count`."""
    size = head.size if isinstance(head, Head) else head.shape[-1]
    apart = rules.singled_out(size)
    some = smaller(count + (0 if apart else len(rules.banned_ids) + len(rules.end_ids)), size)
    uses = [
        rules.renormalize,
        options.repetition_penalty != 1.0,
        options.no_repeat_ngram_size > 0,
        options.do_sample > 0,
    ]
    is_certain = any(use is True for use in uses)
    forces = ops.any(is_token(forced_tokens(state, rules)[0]))  # Last, as it alone varies by step.
    needs_all = functools.reduce(ops.logical_or, [*(x for x in uses if x is not False), forces])

    def banned_afterwards(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """If the only rules in force act on known tokens, they can be applied after ranking."""
        if apart:
            never = ops.take(_marks(rules.banned_ids, size), ids, axis=0)
        else:
            never = is_among(ids, rules.banned_ids)
        banned = ops.logical_or(never, is_too_early(ids, state, options, rules))
        scores = scores + ops.cast(banned, "float32") * IMPOSSIBLE
        if not apart:
            return scores, ids
        best, places = ops.top_k(timed(scores, ids, state, options, rules), some)
        return best, pick(ids, places)

    def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = ops.cast(logits, "float32")

        def restricted() -> tuple[Tensor, Tensor]:
            return _top(restrict(logits, state, options, rules), some)

        def plain() -> tuple[Tensor, Tensor]:
            return banned_afterwards(*_top_and(apart, ops.log_softmax(logits), some))

        scores, ids = restricted() if is_certain else ops.cond(needs_all, restricted, plain)
        return scores, ids

    if not isinstance(head, Head):
        return *ranked(head), some
    is_wanted = ops.logical_and(options.shortlist > 0, some <= MAX_SHORTLISTED)
    is_short = ops.logical_and(is_wanted, ops.logical_not(needs_all))
    logits, *shortlist = head.run(is_short, some)
    scores, ids = ops.cond(is_short, lambda: banned_afterwards(*shortlist), lambda: ranked(logits))
    return scores, ids, some


def _marks(ids: Sequence[int], size: int) -> Tensor:
    return ops.convert_to_tensor(np.isin(np.arange(size), ids))


def _top_and(apart: list[int], scores: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """The best of the tokens that are not set apart, and then those that are."""
    if not apart:
        return _top(scores, count)
    hiding = ops.cast(_marks(apart, scores.shape[-1]), "float32") * IMPOSSIBLE
    best, ids = _top(scores + hiding, count)
    own_ids = ops.convert_to_tensor(apart, "int32")
    return (
        ops.concatenate([best, ops.take(scores, own_ids, axis=1)], axis=1),
        ops.concatenate([ids, ids[:, :1] * 0 + own_ids], axis=1),
    )


def _top(scores: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    rows, size = ops.shape(scores)
    if size < _BLOCK * _MIN_BLOCKS:
        best, ids = ops.top_k(scores, count)
        return best, ops.cast(ids, "int32")
    if size % _BLOCK:
        filling = ops.zeros((rows, -size % _BLOCK), "float32") + 10 * IMPOSSIBLE
        scores = ops.concatenate([scores, filling], axis=1)
    blocks = ops.reshape(scores, (-1, -(-size // _BLOCK), _BLOCK))
    chosen = ops.cast(
        ops.top_k(ops.max(blocks, axis=2), smaller(count, blocks.shape[1]))[1], "int32"
    )
    best, places = ops.top_k(ops.reshape(pick(blocks, chosen), (rows, -1)), count)
    places = ops.cast(places, "int32")
    return best, (pick(chosen, places // _BLOCK) - places // _BLOCK) * _BLOCK + places
