"""Refusing masks in other libraries' conventions, which would give wrong values and no error."""

import warnings

import keras
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, checked, is_concrete

_ADDITIVE = (
    "A mask has negative values, as an additive mask does. Here true or 1 means attend, and false "
    "or 0 hides a token. Convert an additive mask with `mask == 0`, or give it as `attention_bias`."
)
_BIAS = (
    "An attention mask holds numbers other than 0 and 1, but a mask only shows or hides a token. "
    "To add numbers to the scores, give them as `attention_bias`."
)
_EXPECTED = (
    "An `attention_mask` of two axes is (length, key_length), with a row for each query. Give a "
    "padding mask, (batch, length), as `mask`."
)
_SQUARE = "If it is meant for the queries, give it a first axis of size 1."


def check_masks(inputs: Tensor, *padding: Tensor | None, pairs: Tensor | None) -> Tensor:
    """`inputs`, if the masks are as `merge_masks` takes them. See `checked` for what XLA does."""
    for mask in (*padding, pairs):
        if mask is not None and _dtype(mask) != "bool":
            inputs = _requiring(ops.all(_tensor(mask) >= 0), _ADDITIVE, inputs)
    if pairs is None:
        return inputs
    if "float" in _dtype(pairs := _tensor(pairs)):
        is_flag = ops.logical_or(ops.equal(pairs, 0), ops.equal(pairs, 1))
        inputs = _requiring(ops.all(is_flag), _BIAS, inputs)
    if len(pairs.shape) != 2:
        return inputs

    (batch, length, _), (rows, columns) = ops.shape(inputs), ops.shape(pairs)
    if isinstance(rows, int) and isinstance(length, int):
        if rows not in (1, length):
            raise ValueError(
                f"`attention_mask` has shape {tuple(pairs.shape)}, but the inputs have length "
                f"{length}. {_EXPECTED}"
            )
    else:
        fits = ops.logical_or(ops.equal(rows, 1), ops.equal(rows, length))
        inputs = _requiring(fits, _EXPECTED, inputs, on_shapes=True)
    sizes = {size for size in (batch, length, rows, columns) if isinstance(size, int)}
    if len(sizes) > 1 or sizes == {1}:
        return inputs
    return _check_square(inputs, ops.cast(pairs, "bool"), ops.equal(batch, rows))


def checked_bias(bias: Tensor | None) -> Tensor | None:
    """A caller's `attention_bias` in float32, and finite: a masked key must still score lower."""
    if bias is None:
        return None
    if _dtype(bias := _tensor(bias)) == "bool":
        raise ValueError(
            "`attention_bias` is added to the scores, but holds booleans. Give those as "
            "`attention_mask`."
        )
    if len(bias.shape) > 4:
        raise ValueError(
            "`attention_bias` must broadcast to (batch, heads, length, key_length), but has shape "
            f"{tuple(bias.shape)}."
        )
    return ops.maximum(ops.cast(bias, "float32"), IMPOSSIBLE / 10)


def _check_square(inputs: Tensor, mask: Tensor, has_batch_rows: Tensor) -> Tensor:
    """With as many texts as tokens, only the values can tell which of the two a mask is."""
    on_right, on_left = _like_padding(mask), _like_padding(ops.flip(mask, (0, 1)))
    is_padding = ops.logical_and(has_batch_rows, ops.logical_or(on_right[0], on_left[0]))
    may_be = ops.logical_and(has_batch_rows, ops.logical_or(on_right[1], on_left[1]))
    inputs = _requiring(ops.logical_not(is_padding), f"{_EXPECTED} {_SQUARE}", inputs)
    if is_concrete(may_be) and may_be:
        warnings.warn(f"{_EXPECTED} This one could be either. {_SQUARE}", stacklevel=2)
    return inputs


def _like_padding(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Whether it surely hides the ends of texts, and whether it may.

    If its rows are queries that each see a beginning of the text, a later one never sees less, and
    each sees all that is before it. Rows that are all alike mean the same in either reading.
    A row that sees nothing is a query of padding, and tells nothing.
    """
    counts = ops.sum(ops.cast(mask, "int32"), axis=1)
    rows, columns = (ops.arange(size, dtype="int32") for size in ops.shape(mask))
    hides_ends = ops.all(ops.equal(mask, columns < ops.expand_dims(counts, 1)))
    sees = counts > 0
    differs = ops.logical_and(hides_ends, ops.any(ops.logical_and(sees, counts < ops.max(counts))))
    is_causal = ops.all(ops.logical_or(ops.equal(counts - rows, counts[0]), ops.equal(counts, 0)))
    falls = ops.concatenate([counts[:1], counts[:-1]]) > counts
    sees_less = ops.any(ops.logical_and(sees, ops.logical_or(falls, counts < rows)))
    return ops.logical_and(differs, sees_less), ops.logical_and(differs, ops.logical_not(is_causal))


def _tensor(mask: Tensor) -> Tensor:
    return ops.convert_to_tensor(mask)


def _dtype(mask: Tensor) -> str:
    return str(keras.backend.standardize_dtype(_tensor(mask).dtype))


def _requiring(condition: Tensor, message: str, inputs: Tensor, on_shapes: bool = False) -> Tensor:
    return checked(condition, message, lambda: inputs, on_shapes=on_shapes)
