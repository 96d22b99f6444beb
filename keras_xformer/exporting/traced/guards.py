"""A task's limits, as part of its exported graph."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.traced.passes.repairs import GUARD
from keras_xformer.generation.options import OPTIONS, SearchOptions
from keras_xformer.tasks.limits import MAX_REQUEST_TOKENS, most_sequences, search_size
from keras_xformer.tasks.sequences import SOURCES

_UNBOUNDED = ("seed", "first_row")


def guarded(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A request's inputs, which nothing can compute with until they have passed every check."""
    if model.processor.takes_ids:
        return _guarded_ids(model, inputs)
    batch, options = model._batch_of(inputs), {k: x for k, x in inputs.items() if k in OPTIONS}
    checks = model._request_checks(batch)
    if options:
        rows, length = tf.shape(batch, "int64")[0], tf.ones((), "int64")
        most_new, size = model._most_new_tokens, len(model.tokenizer)
        checks |= _search_checks(options, rows, length, most_new, size)
    return _after(checks, inputs, (tf.int64, tf.float32)) if checks else inputs


def _guarded_ids(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Padding beyond the longest text that the model takes is cut off."""
    ids, is_real = inputs["input_ids"], inputs["attention_mask"] != 0
    rows, length = (tf.cast(size, "int64") for size in tf.unstack(tf.shape(ids)))
    limit, size = model.max_input_length, len(model.tokenizer)
    keeps_length = any("length" in axes for axes in model.output_axes.values())
    fits = length <= limit if keeps_length else _count(is_real[:, limit:]) == 0
    checks = {
        f"A text is longer than the {limit} tokens that the model takes": fits,
        f"An id is outside the vocabulary of {size} tokens": (
            _count(is_real & ((ids < 0) | (ids >= size))) == 0
        ),
        f"A request may hold {MAX_REQUEST_TOKENS} tokens with its padding": (
            rows * length <= MAX_REQUEST_TOKENS
        ),
    }
    checks |= model._request_checks(ids)
    options = {name: x for name, x in inputs.items() if name in OPTIONS}
    if options:
        checks |= _search_checks(
            options, rows, tf.minimum(length, limit), model._most_new_tokens, size
        )
    inputs = inputs | {name: inputs[name][:, :limit] for name in ("input_ids", "attention_mask")}
    return _after(checks, inputs)


def guarded_sources(
    inputs: dict[str, Tensor], takes_ids: bool, max_length: int, vocabulary_size: int
) -> dict[str, Tensor]:
    """The same for a search with no tokenizer."""
    sources, options = inputs[SOURCES], {name: x for name, x in inputs.items() if name in OPTIONS}
    sizes = tf.shape(sources, "int64")
    length = sizes[1] if takes_ids else tf.ones((), "int64")
    checks = _search_checks(options, sizes[0], length, max_length, vocabulary_size)
    if takes_ids:  # In ONNX, a lookup would count a negative id from the end.
        fits = (sources >= 0) & (tf.cast(sources, "int64") < 2**31)
        checks["An id is negative or too large"] = _count(~fits) == 0
    return _after(checks, inputs)


def _after(
    checks: Mapping[str, Tensor], inputs: dict[str, Tensor], dtypes: Sequence[Any] = (tf.int64,)
) -> dict[str, Tensor]:
    """The inputs, of which those of these types wait for the checks."""
    zero = functools.reduce(tf.add, (_zero_if(holds, text) for text, holds in checks.items()))
    return {k: x + tf.cast(zero, x.dtype) if x.dtype in dtypes else x for k, x in inputs.items()}


def _search_checks(
    options: Mapping[str, Tensor], rows: Tensor, length: Tensor, most_new: int, vocabulary_size: int
) -> dict[str, Tensor]:
    checks = {}
    for name, value in options.items():
        if name not in _UNBOUNDED:
            default, low, high, _ = OPTIONS[name]
            if isinstance(default, int) and default == 0 and high > 1:
                low = -1  # Like 0, it turns the option off.
            checks[f"{name} must be from {low} to {high}"] = (value >= low) & (value <= high)
    chosen = SearchOptions(**options)
    sequences, tokens = search_size(chosen, length, most_new, tf.maximum, tf.minimum)
    most = most_sequences(vocabulary_size)
    return checks | {
        f"A search may hold {most} sequences. Send fewer texts or beams": (
            rows * sequences <= most
        ),
        f"A search may hold {MAX_REQUEST_TOKENS} tokens. Lower max_new_tokens or send less": (
            rows * sequences * tokens <= MAX_REQUEST_TOKENS
        ),
    }


def _count(flags: Tensor) -> Tensor:
    return tf.reduce_sum(tf.cast(flags, "int32"))


def _zero_if(holds: Tensor, message: str) -> Tensor:
    """0, or else an error with this message.

    ONNX has no assertion, and tf2onnx drops TensorFlow's. There the lookup fails, and the runtime
    quotes its name. See `harden_guards`.
    """
    index = tf.cast(tf.logical_not(holds), "int64")
    name = "/".join([GUARD, *message.split()])
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=holds, data=[tf.constant(f"{message}.")])]
    ):
        return tf.gather(tf.zeros([1], "int64"), index, name=name)
