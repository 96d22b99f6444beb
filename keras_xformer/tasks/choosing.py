"""Choosing one text's next token from its logits, outside the network.

A server's rows each have options of their own, and a grammar cannot enter a graph. So this repeats
the one-beam case of `decoding/rules.py` and `decoding/sampling.py` in NumPy, with the same noise.
A test holds the two to the same tokens.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.generation.options import SearchOptions
from keras_xformer.lazy_numpy import Array, Floats, np

# Odd, with well-spread bits: the first 31 bits of the fractions of the roots of 2, 3 and 5.
NOISE_MULTIPLIERS = (0x3504F333, 0x5DB3D743, 0x1E3779B9)
NOISE_BITS = 23

_MAX_BIAS, _MAX_PENALTY = 100, 2


class TokenRules(NamedTuple):
    """Those of a model's `SearchRules` that decide a single token."""

    banned_ids: Sequence[int]
    forced_first_id: int | None
    forced_last_id: int | None


class Biases(NamedTuple):
    """What OpenAI's API adds to logits. The penalties count the reply's tokens alone."""

    logit_bias: Mapping[int, float]
    frequency_penalty: float
    presence_penalty: float


def checked_biases(arguments: Mapping[str, Any], vocabulary_size: int) -> Biases:
    """From a caller's arguments. The ids of `logit_bias` may be digits, as JSON has them."""
    by_id = {}
    for key, bias in (arguments.get("logit_bias") or {}).items():
        digits = str(key)
        if not (digits.isdecimal() and len(digits) < 10 and int(digits) < vocabulary_size):
            raise ValueError(
                f"`logit_bias` takes token ids under {vocabulary_size}, but has {key!r:.20}."
            )
        by_id[int(digits)] = _within("logit_bias", bias, _MAX_BIAS)
    names = ("frequency_penalty", "presence_penalty")
    return Biases(by_id, *(_within(x, arguments.get(x) or 0, _MAX_PENALTY) for x in names))


def _within(name: str, value: Any, most: int) -> float:
    if not (isinstance(value, int | float | np.floating | np.integer) and -most <= value <= most):
        raise ValueError(f"`{name}` must be from -{most} to {most}, but is {value!r:.20}.")
    return float(value)


def biased(logits: Floats, new_ids: Sequence[int], biases: Biases) -> Floats:
    """A copy of the logits, with the biases."""
    logits = logits.copy()
    logits[list(biases.logit_bias)] += np.array(list(biases.logit_bias.values()), np.float32)
    if new_ids and (biases.frequency_penalty or biases.presence_penalty):
        ids, counts = np.unique(new_ids, return_counts=True)
        logits[ids] -= counts * biases.frequency_penalty + biases.presence_penalty
    return logits


def choose(logits: Floats, ids: list[int], allowed: Array, options: SearchOptions) -> int:
    """The token after `ids`, among those that are `allowed`."""
    if (penalty := options.repetition_penalty) != 1:
        logits, seen = logits.copy(), np.unique(ids)
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    scores = np.where(allowed, log_softmax(logits), -np.inf)
    if options.no_repeat_ngram_size:
        scores[_repeats(ids, options.no_repeat_ngram_size)] = -np.inf
    if scores.max() == -np.inf:
        raise ValueError(
            "No token can come next: `min_new_tokens`, `no_repeat_ngram_size` or the reply's "
            "format has ruled out every one."
        )
    if not options.do_sample:
        return int(scores.argmax())
    scores /= options.temperature
    (kept,) = np.nonzero(scores >= _least_kept(scores, options))
    # The largest log-probability plus Gumbel noise is an exact sample.
    return int(kept[(scores[kept] + _noise(kept, len(ids) - 1, options)).argmax()])


def log_softmax(logits: Floats) -> Floats:
    """Of one row."""
    shifted = logits - logits.max()
    scores: Floats = shifted - np.log(np.exp(shifted).sum())
    return scores


def _repeats(ids: list[int], size: int) -> list[int]:
    """The tokens that have already followed the last `size - 1` tokens."""
    latest = ids[len(ids) - size + 1 :]
    return [ids[end] for end in range(size - 1, len(ids)) if ids[end - size + 1 : end] == latest]


def _least_kept(scores: Floats, options: SearchOptions) -> float:
    """The lowest score that `top_k`, then `top_p`, then `min_p` leave."""
    least = -np.inf
    if 0 < options.top_k < len(scores):
        least = np.partition(scores, -options.top_k)[-options.top_k]
    if options.top_p < 1:
        ordered = np.sort(scores[scores >= least])[::-1]
        probabilities = np.exp(log_softmax(ordered))
        needed = np.count_nonzero(np.cumsum(probabilities) - probabilities < options.top_p)
        least = ordered[max(int(needed), 1) - 1]
    if options.min_p > 0:
        least = max(least, scores.max() + np.log(options.min_p))
    return float(least)


def _noise(tokens: Array, position: int, options: SearchOptions) -> Floats:
    """A hash of the seed, the row, the position and each token, in wrapping arithmetic."""
    key = functools.reduce(
        lambda key, part: _mix(key + np.uint32(part)),
        (options.seed + 1, options.first_row, position),
        np.zeros(1, np.uint32),
    )
    bits = _mix(key + _mix(tokens.astype(np.uint32) + 1))
    uniform = ((bits >> (32 - NOISE_BITS)).astype(np.float32) + 0.5) / 2**NOISE_BITS
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def _mix(x: Array) -> Array:
    for multiplier in NOISE_MULTIPLIERS:
        x = (x ^ (x >> 16)) * multiplier
    mixed: Array = x ^ (x >> 16)
    return mixed
