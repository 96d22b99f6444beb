"""Whisper's rules for the tokens that say when each segment of a transcript begins and ends."""

from typing import NamedTuple

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor


class Timestamps(NamedTuple):
    """Where they lie in the vocabulary. The words come first, and then the end token.

    Attributes:
        first_id: That of time 0. Every later id is a later time, and the id before it is the token
            that asks for a transcript without timestamps.
        latest_start: How many ids after `first_id` a transcript may begin.
    """

    first_id: int
    latest_start: int


def with_timestamp_rules(
    scores: Tensor,
    ids: Tensor,
    prefixes: Tensor,
    position: Tensor,
    lengths: Tensor,
    timestamps: Timestamps,
    end_id: int,
) -> Tensor:
    """The scores, with `IMPOSSIBLE` for each token that may not come next.

    A segment is a timestamp, some words and a later timestamp. Time never goes back. And if the
    timestamps together are likelier than any other token, one of them comes next.

    Args:
        scores: `(rows, candidates)`. They hold every timestamp, and the best other tokens.
        ids: Those of the candidates. They broadcast to `scores`.
        prefixes: As in `RowState`, like the next two.
        position: That of the last token.
        lengths: `(rows,)`.
        timestamps: Their ids.
        end_id: The first id that is not a word.
    """
    first = timestamps.first_id

    def is_timestamp(column: Tensor) -> Tensor:
        return _count(ops.take(prefixes, ops.maximum(column, 0), axis=1) >= first)

    # Each of these is 0 or 1 for a row.
    is_first, after_one = _count(lengths <= 1), is_timestamp(position)
    has_opened = after_one * ops.maximum(is_timestamp(position - 1), _count(lengths <= 2))
    has_closed = after_one - has_opened

    # The next segment may begin when the last one ends, but may not end when it begins.
    earliest = ops.max(prefixes, axis=1) + 1 - has_closed
    latest = (1 - has_opened) * (first + timestamps.latest_start + (1 - is_first) * 2**30)
    lowest_other = is_first * first + has_closed * end_id
    earliest, latest, lowest_other = (
        ops.expand_dims(x, 1) for x in (earliest, latest, lowest_other)
    )

    is_time, is_other = ids >= first, ids < first - 1
    is_allowed = ops.logical_or(
        ops.logical_and(is_time, ops.logical_and(ids >= earliest, ids <= latest)),
        ops.logical_and(is_other, ids >= lowest_other),
    )
    scores = scores + (1 - ops.cast(is_allowed, "float32")) * IMPOSSIBLE

    shares, others = ops.softmax(scores), ops.cast(is_other, "float32")
    of_others = shares * others
    of_times = ops.sum(shares - of_others, axis=1, keepdims=True)
    is_due = of_times > ops.max(of_others, axis=1, keepdims=True)
    return scores + ops.cast(is_due, "float32") * IMPOSSIBLE * others


def _count(flags: Tensor) -> Tensor:
    return ops.cast(flags, "int32")
