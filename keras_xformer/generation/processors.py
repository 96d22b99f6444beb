"""Logit processors: biases, repetition controls and bans. Each works on one row, in place.

They repeat `decoding/rules.py` in NumPy, and a test holds the two to the same results.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.generation.decoder import Decoder
from keras_xformer.generation.options import SearchOptions
from keras_xformer.lazy_numpy import Floats, np

_MAX_BIAS, _MAX_PENALTY = 100, 2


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


def add_biases(logits: Floats, new: Sequence[int], biases: Biases) -> None:
    """`new` are the reply's tokens so far."""
    logits[list(biases.logit_bias)] += np.array(list(biases.logit_bias.values()), np.float32)
    if new and (biases.frequency_penalty or biases.presence_penalty):
        ids, counts = np.unique(new, return_counts=True)
        logits[ids] -= counts * biases.frequency_penalty + biases.presence_penalty


def penalize_repeats(scores: Floats, ids: list[int], penalty: float) -> None:
    """Of every token in the text."""
    if penalty != 1:
        seen = scores[ids]
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def ban(
    scores: Floats, ids: list[int], written: int, options: SearchOptions, decoder: Decoder
) -> None:
    """Rule out what may not follow `ids`, of which the last `written` are new."""
    banned = list(decoder.rules.banned_ids)
    if written < options.min_new_tokens:
        banned += decoder.tokenizer.end_ids
    if options.no_repeat_ngram_size:
        banned += _repeats(ids, options.no_repeat_ngram_size)
    if banned:
        scores[banned] = -np.inf


def _repeats(ids: list[int], size: int) -> list[int]:
    """The tokens that have already followed the last `size - 1` tokens."""
    latest = ids[len(ids) - size + 1 :]
    return [ids[end] for end in range(size - 1, len(ids)) if ids[end - size + 1 : end] == latest]


def forced_token(written: int, options: SearchOptions, decoder: Decoder) -> int | None:
    """The token that must follow so many new ones, if any. It adds nothing to a score."""
    rules = decoder.rules
    if rules.forced_last_id is not None and written + 1 >= options.max_new_tokens:
        return rules.forced_last_id
    return None if written else rules.forced_first_id


def ranks_plainly(options: SearchOptions) -> bool:
    """Whether only the model's few best tokens can be chosen, so that a shortlist will do."""
    changes = options.do_sample, options.no_repeat_ngram_size, options.repetition_penalty != 1
    return bool(options.shortlist) and not any(changes)


def log_sum_exp(scores: Floats) -> float:
    """What a softmax subtracts."""
    most = scores.max()
    return float(most + np.log(np.exp(scores - most).sum()))


def length_penalty(length: int, options: SearchOptions) -> float:
    """What the log-probability of so many tokens is divided by."""
    offset = options.length_penalty_offset
    return float(((max(length, 1) + offset) / (offset + 1)) ** options.length_penalty)
