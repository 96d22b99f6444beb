"""Drawing a token, as `decoding/sampling.py` does and with the same noise.

The noise is a hash of the seed, the row, the position and the token. So a sample does not depend on
its batch, or on whether its token was guessed beforehand.
"""

from typing import Any

from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.processors import log_sum_exp
from keras_xformer.lazy_numpy import Array, Floats, np

# Odd, with well-spread bits: the first 31 bits of the fractions of the roots of 2, 3 and 5.
NOISE_MULTIPLIERS = (0x3504F333, 0x5DB3D743, 0x1E3779B9)
NOISE_BITS = 23
_WORD = 2**32 - 1

# The noise lies between -2.9 and 16.7, so a token that is further behind the best cannot win.
_NOISE_RANGE = 20


def sample(logits: Floats, position: int, options: SearchOptions) -> int:
    """The token after the one at `position`. The largest score plus Gumbel noise is a sample."""
    scores = (logits - logits.max()) / np.float32(options.temperature)
    (kept,) = np.nonzero(scores >= max(_least_kept(scores, options), -_NOISE_RANGE))
    return int(kept[(scores[kept] + _noise(kept, position, options)).argmax()])


def _least_kept(scores: Floats, options: SearchOptions) -> float:
    """The lowest score that `top_k`, then `top_p`, then `min_p` leave. The best score is 0."""
    least = -np.inf
    if 0 < options.top_k < len(scores):
        least = np.partition(scores, -options.top_k)[-options.top_k]
    if options.top_p < 1:
        kept = scores[scores >= least]
        total = log_sum_exp(kept)
        # All tokens under this probability hold less than the nucleus leaves out.
        unlikely = min(total + np.log((1 - options.top_p) / len(kept)), 0)
        ordered = np.sort(kept[kept >= unlikely])[::-1]
        probabilities = np.exp(ordered - total)
        needed = np.count_nonzero(np.cumsum(probabilities) - probabilities < options.top_p)
        least = ordered[max(int(needed), 1) - 1]
    if options.min_p > 0:
        least = max(least, np.log(options.min_p))
    return float(least)


def _noise(tokens: Array, position: int, options: SearchOptions) -> Floats:
    """In wrapping arithmetic."""
    key = 0  # A Python integer, since NumPy is slow on one number.
    for part in (options.seed + 1, options.first_row, position):
        key = _mix((key + part) & _WORD)
    bits = _mix(key + _mix(tokens.astype(np.uint32) + 1))
    uniform = ((bits >> (32 - NOISE_BITS)).astype(np.float32) + 0.5) / 2**NOISE_BITS
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def _mix(x: Any) -> Any:
    """Of an integer under 2**32, or of an array of them."""
    for multiplier in NOISE_MULTIPLIERS:
        x = (x ^ (x >> 16)) * multiplier & _WORD
    return x ^ (x >> 16)
