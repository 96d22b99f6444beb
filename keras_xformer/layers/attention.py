"""Attention as pure functions: the equation, its masks (true means attend) and its cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor, few_rows, kernels

_LARGE_HALF = 2.0**15  # Within the range of float16.


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: Callable[[Tensor], Tensor],
    bias: Tensor | None = None,
    training: bool | None = None,
    is_step: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute `softmax(queries @ keys.T / sqrt(head_dim) + bias) @ values`.

    Args:
        queries: `(batch, heads, length, head_dim)`.
        keys: `(batch, key_heads, key_length, head_dim)`. Neighbouring heads share a key head.
        values: The same shape as `keys`.
        mask: Booleans that broadcast to `(batch, heads, length, key_length)`.
        dropout: Applied to the weights.
        bias: Numbers that broadcast as `mask` does.
        training: Whether gradients will be taken, for which another order of steps is quicker.
        is_step: Whether the queries are a few, such as the newest token of each beam.

    Returns:
        The outputs, shaped like `queries`, and the weights before dropout. A query that may
        attend to nothing has weights and outputs of zero.
    """
    heads, key_heads, head_dim = queries.shape[1], keys.shape[1], queries.shape[-1]
    queries, scale = _regroup(queries, key_heads), head_dim**-0.5
    matmul: Callable[..., Tensor] = functools.partial(kernels.matmul, training=training)
    if is_step and few_rows.is_quicker():
        matmul = few_rows.matmul_by_rows
    if kernels.takes_shortcuts(training) and queries.dtype == "float32":
        scores = matmul(queries, keys, transpose_b=True) * scale
    else:  # Scaling first keeps the products within the range of float16.
        scores = matmul(queries * scale, keys, transpose_b=True)
    scores = ops.cast(_regroup(scores, heads), "float32")  # (batch, heads, length, key_length)
    if bias is not None:
        scores = scores + ops.cast(bias, "float32")
    if mask is not None:
        allowed = ops.cast(mask, "float32")
        scores = scores + (1.0 - allowed) * IMPOSSIBLE
    weights = _softmax(scores)
    dropped = dropout(ops.cast(weights, values.dtype))
    outputs = _regroup(matmul(_regroup(dropped, key_heads), values), heads)
    if mask is None:
        return outputs, weights
    attends = ops.max(allowed, axis=3, keepdims=True)
    return outputs * ops.cast(attends, outputs.dtype), weights * attends


def flash_attend(
    queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None, causal: bool
) -> Tensor:
    """The outputs of `attend`, from the backend's kernel that needs no memory for weights.

    Such kernels take `causal` as a flag. A mask would turn them off, or take quadratic memory. So
    `padding`, `(batch, 1, 1, key_length)` and false where hidden, goes in as further channels,
    whose product is 0 for a real key and hugely negative for the others.

    `causal` is for as many keys as queries.
    """
    length, key_length, head_dim = queries.shape[2], keys.shape[2], queries.shape[-1]
    if kernels.NEEDS_EVEN_LENGTHS and (length % 2 or key_length % 2):
        if padding is None and key_length % 2 and not causal:  # Which would hide the added key.
            padding = ops.ones((1, 1, 1, key_length), "bool")
        padding = None if padding is None else _made_even(padding, axis=3)
        queries, keys, values = (_made_even(x, axis=2) for x in (queries, keys, values))
        return flash_attend(queries, keys, values, padding, causal)[:, :, :length]
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (queries, keys, values))
    if padding is not None:
        real = ops.cast(ops.transpose(padding, (0, 3, 1, 2)), q.dtype)  # (batch, key_length, 1, 1)
        q, k, v = _widened(q, 16.0), _widened(k, (real - 1) * _LARGE_HALF), _widened(v, 0.0)
    outputs = ops.dot_product_attention(q, k, v, scale=head_dim**-0.5, is_causal=causal)
    if padding is not None:
        seen = ops.cast(real, "float32")
        seen = ops.cumsum(seen, axis=1) if causal else ops.sum(seen, axis=1, keepdims=True)
        outputs = outputs[..., :head_dim] * ops.cast(seen > 0, outputs.dtype)
    return ops.transpose(outputs, (0, 2, 1, 3))


def _made_even(x: Tensor, axis: int) -> Tensor:
    """With a last place of zeros, if its size on this axis is odd."""
    return ops.pad(x, [(0, size % 2 if i == axis else 0) for i, size in enumerate(x.shape)])


def _widened(x: Tensor, value: Tensor) -> Tensor:
    """With channels up to the next multiple of 8, which the kernels ask for."""
    more = ops.zeros((*ops.shape(x)[:3], 8 - x.shape[-1] % 8), x.dtype) + value
    return ops.concatenate([x, more], axis=-1)


def _regroup(x: Tensor, heads: int) -> Tensor:
    """Trade heads for length, so that a group of heads meets its shared keys without a copy."""
    if x.shape[1] == heads:
        return x
    batch, own, length, last = ops.shape(x)
    if isinstance(last, int):
        return ops.reshape(x, (batch, heads, -1, last))
    return ops.reshape(x, (batch, heads, own * length // heads, -1))


def _softmax(scores: Tensor) -> Tensor:
    # `ops.softmax` warns about an axis of size 1, which a text of one token has.
    if scores.shape[-1] == 1:
        return ops.exp(ops.log_softmax(scores))
    return ops.softmax(scores)


def causal_mask(length: int | Tensor, key_length: int | Tensor, position: int | Tensor) -> Tensor:
    """Let the queries, of which the first is at `position`, see no key after their own."""
    rows = ops.arange(length, dtype="int32") + position
    columns = ops.arange(key_length, dtype="int32")
    return ops.greater_equal(ops.reshape(rows, (1, 1, -1, 1)), ops.reshape(columns, (1, 1, 1, -1)))


def window_mask(
    length: int | Tensor, key_length: int | Tensor, position: int | Tensor, window: int
) -> Tensor:
    """`(length, key_length)`: let those queries see only keys under `window` places away."""
    rows = ops.arange(length, dtype="int32") + position
    return ops.abs(ops.expand_dims(rows, 1) - ops.arange(key_length, dtype="int32")) < window


def merge_masks(*masks: Tensor | None, pairs: Tensor | None = None) -> Tensor | None:
    """Allow what all of the given masks allow, as `(batch, heads, length, key_length)` or less.

    Args:
        *masks: Each `(batch, key_length)`, or already merged.
        pairs: `(length, key_length)`, with or without a batch axis, or batch and heads axes, first.
    """
    if pairs is not None and len(ops.shape(pairs)) == 2:
        pairs = ops.expand_dims(pairs, 0)
    expanded = []
    for mask in (*masks, pairs):
        if mask is None:
            continue
        mask = ops.cast(mask, "bool")
        if not 2 <= len(mask.shape) <= 4:
            raise ValueError(f"A mask must have 2, 3 or 4 axes, but has shape {tuple(mask.shape)}.")
        while len(mask.shape) < 4:
            mask = ops.expand_dims(mask, 1)
        expanded.append(mask)
    return functools.reduce(ops.logical_and, expanded) if expanded else None


class KeyValues(NamedTuple):
    """Two tensors, `(batch, key_heads, length, head_dim)`. As a cache, it is a value that grows."""

    keys: Tensor
    values: Tensor


class PreallocatedKeyValues(KeyValues):
    """A cache with room for all of its tokens from the start, as XLA needs."""


def owners_of(rows: int | Tensor, shared: Tensor) -> Tensor:
    """For each of so many rows, such as beams, its row of `shared`. Neighbours share one."""
    return ops.arange(rows, dtype="int32") // (rows // ops.shape(shared)[0])


def write(cache: KeyValues, new: KeyValues, position: int | Tensor) -> KeyValues:
    """Return `cache`, which holds `position` tokens, with `new` after them."""
    pairs = zip(cache, new, strict=True)
    if not isinstance(cache, PreallocatedKeyValues):
        return KeyValues(*(ops.concatenate(pair, axis=2) for pair in pairs))
    room, length = cache.keys.shape[2], new.keys.shape[2]
    if isinstance(position, int) and position + length > room:
        raise ValueError(f"The cache has room for {room} tokens, but {position + length} came.")
    return PreallocatedKeyValues(*(ops.slice_update(a, (0, 0, position, 0), b) for a, b in pairs))
