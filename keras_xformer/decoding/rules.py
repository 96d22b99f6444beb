"""Which tokens may come next: bans, repetition controls, sampling, and the rest of a prompt."""

from typing import Any

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, when
from keras_xformer.decoding.sampling import sample
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.subwords import END_ID, PAD_ID, START_ID


def restrict(
    logits: Tensor,
    prefixes: Tensor,
    position: Tensor,
    lengths: Tensor,
    sentences: Tensor,
    options: SearchOptions,
) -> Tensor:
    """What each token would add to its beam's score: its log-probability, or `IMPOSSIBLE`.

    Args:
        logits: `(rows, vocabulary)`.
        prefixes: `(rows, room)`. After `position` they hold what is left of the prompt.
        position: That of the last token read.
        lengths: `(rows,)`, how long the output is with the next token. Under 1 in a prompt.
        sentences: `(rows,)`, the sentence that each row belongs to.
        options: The rules.
    """
    logits = ops.cast(logits, "float32")
    plain = ops.log_softmax(logits)
    ids = ops.arange(logits.shape[-1], dtype="int32")
    lengths = ops.expand_dims(lengths, 1)
    scores = when(
        options.repetition_penalty != 1.0,
        lambda: _penalize_repeats(logits, plain, prefixes, position, options),
        plain,
    )
    never = ops.logical_or(ops.equal(ids, PAD_ID), ops.equal(ids, START_ID))
    too_early = ops.logical_and(ops.equal(ids, END_ID), lengths <= options.min_new_tokens)
    allowed = _ban(scores, ops.logical_or(never, too_early))
    size = options.no_repeat_ngram_size
    fresh = when(
        size > 0,
        lambda: _ban(allowed, _repeats(prefixes, position, size, logits.shape[-1])),
        allowed,
    )

    def draw() -> Tensor:
        return _ban(fresh, ops.not_equal(ids, sample(fresh, position, sentences, options)))

    chosen = when(options.do_sample > 0, draw, fresh)
    last = ops.shape(prefixes)[1] - 1  # Under XLA, finished rows run on past their room.
    given = ops.expand_dims(ops.take(prefixes, ops.minimum(position + 1, last), axis=1), 1)
    prompted = ops.not_equal(given, PAD_ID)

    def follow() -> Tensor:
        forced = _ban(plain * ops.cast(lengths > 0, "float32"), ops.not_equal(ids, given))
        return ops.where(prompted, forced, chosen)

    return when(ops.any(prompted), follow, chosen)


def _ban(scores: Tensor, banned: Tensor) -> Tensor:
    return scores + ops.cast(banned, "float32") * IMPOSSIBLE


def _penalize_repeats(
    logits: Tensor, plain: Tensor, prefixes: Tensor, position: Tensor, options: SearchOptions
) -> Tensor:
    """As in transformers, beams are penalised after the softmax, and a lone one before it."""
    read = ops.arange(ops.shape(prefixes)[1], dtype="int32") <= position
    seen = _as_set(ops.where(read, prefixes, PAD_ID), logits.shape[-1])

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
    return _as_set(ops.where(matches, prefixes, PAD_ID), vocabulary_size)


def _as_set(tokens: Tensor, vocabulary_size: int) -> Tensor:
    """`(rows, vocabulary)`: true for each of a row's tokens, padding apart."""
    rows = ops.shape(tokens)[0]
    offsets = ops.expand_dims(ops.arange(rows, dtype="int32") * vocabulary_size, 1)
    present = ops.reshape(ops.cast(ops.not_equal(tokens, PAD_ID), "float32"), (-1,))
    counts = ops.scatter(ops.reshape(tokens + offsets, (-1, 1)), present, (rows * vocabulary_size,))
    return ops.reshape(counts, (rows, vocabulary_size)) > 0
