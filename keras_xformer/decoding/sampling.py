"""Drawing tokens, with noise that is the same in every backend and runtime.

`keras.random` takes no tensor as a seed, and TensorFlow's generators do not convert to ONNX. So the
noise is a hash of the seed, the sentence, the position and the token, in wrapping int32 arithmetic.
"""

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, larger, smaller, when
from keras_xformer.generation.options import LOWEST_TEMPERATURE, SearchOptions
from keras_xformer.generation.sampling import NOISE_BITS, NOISE_MULTIPLIERS


def sample(scores: Tensor, position: Tensor, sentences: Tensor, options: SearchOptions) -> Tensor:
    """One token for each row of log-probabilities, as `(rows, 1)`."""
    size = scores.shape[-1]
    is_greedy = ops.less(options.temperature, LOWEST_TEMPERATURE)  # As a raw input of an export.
    tempered = scores / ops.where(is_greedy, 1.0, options.temperature)
    likely = when(options.top_k > 0, lambda: _top_k(tempered, options.top_k), tempered)
    nucleus = when(options.top_p < 1.0, lambda: _top_p(likely, options.top_p), likely)
    kept = when(options.min_p > 0.0, lambda: _min_p(nucleus, options.min_p), nucleus)

    seed = ops.cast(options.seed, "int32")
    key = _mix(_mix(_mix(seed + 1) + sentences + options.first_row) + position)
    bits = _mix(ops.expand_dims(key, 1) + _mix(ops.arange(size, dtype="int32") + 1))
    uniform = (ops.cast(_high_bits(bits, NOISE_BITS), "float32") + 0.5) / 2**NOISE_BITS
    # The largest log-probability plus Gumbel noise is an exact sample.
    noise = -ops.log(-ops.log(uniform)) * (1 - ops.cast(is_greedy, "float32"))
    return ops.cast(ops.top_k(kept + noise, 1)[1], "int32")


def _top_k(scores: Tensor, k: int | Tensor) -> Tensor:
    # A runtime that freezes the default, 0, checks this branch although it never runs.
    k = smaller(larger(k, 1), scores.shape[-1])
    return ops.where(scores < ops.top_k(scores, k)[0][:, -1:], IMPOSSIBLE, scores)


def _top_p(scores: Tensor, p: float | Tensor) -> Tensor:
    ordered = ops.top_k(scores, scores.shape[-1])[0]
    probabilities = ops.softmax(ordered)
    needed = ops.cumsum(probabilities, axis=1) - probabilities < p
    least = ops.min(ops.where(needed, ordered, ordered[:, :1]), axis=1, keepdims=True)
    return ops.where(scores < least, IMPOSSIBLE, scores)


def _min_p(scores: Tensor, p: float | Tensor) -> Tensor:
    shares = ops.exp(scores - ops.max(scores, axis=1, keepdims=True))
    return ops.where(shares < p, IMPOSSIBLE, scores)


def _mix(x: Tensor) -> Tensor:
    """A product moves bits upward, and the shift brings the high ones down again."""
    for multiplier in NOISE_MULTIPLIERS:
        x = ops.bitwise_xor(x, _high_bits(x, 16)) * multiplier
    return ops.bitwise_xor(x, _high_bits(x, 16))


def _high_bits(x: Tensor, count: int) -> Tensor:
    """The top `count` bits. Runtimes fill a shifted negative number differently, hence the mask."""
    return ops.bitwise_and(ops.right_shift(x, 32 - count), 2**count - 1)
