"""Each row's best next tokens, in as few passes over the vocabulary as the options allow."""

import functools
from typing import Any

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, pick, smaller
from keras_xformer.data.batching import is_token
from keras_xformer.decoding.rules import RowState, SearchRules, forced_tokens, is_among, restrict
from keras_xformer.tasks.search_options import SearchOptions

# A maximum is several times cheaper for each number than a top-k. So in a large vocabulary, only
# the blocks with the highest maxima are ranked.
_BLOCK, _MIN_BLOCKS = 64, 32


def best_tokens(
    logits: Tensor, count: Any, state: RowState, options: SearchOptions, rules: SearchRules
) -> tuple[Tensor, Tensor]:
    """Scores and ids, `(rows, some)`, among which are each row's best `count` under `restrict`."""
    logits, size = ops.cast(logits, "float32"), logits.shape[-1]
    some = smaller(count + len(rules.banned_ids) + len(rules.end_ids), size)
    too_early = ops.expand_dims(state.lengths <= options.min_new_tokens, 1)

    def restricted() -> tuple[Tensor, Tensor]:
        return _top(restrict(logits, state, options, rules), some)

    def plain() -> tuple[Tensor, Tensor]:
        """The only rules in force ban a few tokens, which can be done after ranking."""
        scores, ids = _top(ops.log_softmax(logits), some)
        ends = ops.logical_and(is_among(ids, rules.end_ids), too_early)
        banned = ops.logical_or(is_among(ids, rules.banned_ids), ends)
        return scores + ops.cast(banned, "float32") * IMPOSSIBLE, ids

    uses = (
        options.repetition_penalty != 1.0,
        options.no_repeat_ngram_size > 0,
        options.do_sample > 0,
    )
    if rules.renormalize or any(use is True for use in uses):
        return restricted()
    forces = ops.any(is_token(forced_tokens(state, rules)[0]))
    scores, ids = ops.cond(functools.reduce(ops.logical_or, uses, forces), restricted, plain)
    return scores, ids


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
