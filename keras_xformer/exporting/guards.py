"""A task's limits, as part of its exported graph."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.onnx_graph.repairs import GUARD
from keras_xformer.tasks.limits import MAX_REQUEST_TOKENS, most_sequences, search_size
from keras_xformer.tasks.search_options import OPTIONS, SearchOptions

_UNBOUNDED = ("seed", "first_row")


def guarded(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A request's inputs, which nothing can compute with until they have passed every check.

    Padding beyond the longest text that the model takes is cut off.
    """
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
        checks |= _search_checks(model, options, rows, tf.minimum(length, limit))
    zero = functools.reduce(tf.add, (_zero_if(holds, text) for text, holds in checks.items()))
    inputs = inputs | {name: inputs[name][:, :limit] for name in ("input_ids", "attention_mask")}
    return {name: x + zero if x.dtype == tf.int64 else x for name, x in inputs.items()}


def _search_checks(
    model: Any, options: Mapping[str, Tensor], rows: Tensor, length: Tensor
) -> dict[str, Tensor]:
    checks = {}
    for name, value in options.items():
        if name not in _UNBOUNDED:
            default, low, high, _ = OPTIONS[name]
            if isinstance(default, int) and default == 0 and high > 1:
                low = -1  # Like 0, it turns the option off.
            checks[f"{name} must be from {low} to {high}"] = (value >= low) & (value <= high)
    chosen, most_new = SearchOptions(**options), model._most_new_tokens
    sequences, tokens = search_size(chosen, length, most_new, tf.maximum, tf.minimum)
    most = most_sequences(len(model.tokenizer))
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
