"""Scaled dot-product attention, as a pure function."""

from collections.abc import Callable

from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: Callable[[Tensor], Tensor],
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `softmax(queries @ keys.T / sqrt(head_dim) + bias) @ values`.

    Args:
        queries: `(batch, heads, length, head_dim)`.
        keys: `(batch, key_heads, key_length, head_dim)`. Neighbouring heads share a key head.
        values: The same shape as `keys`.
        mask: Booleans that broadcast to `(batch, heads, length, key_length)`.
        dropout: Applied to the weights.
        bias: Numbers that broadcast as `mask` does.

    Returns:
        The outputs, shaped like `queries`, and the weights before dropout. A query that may
        attend to nothing has weights and outputs of zero.
    """
    heads, key_heads, head_dim = queries.shape[1], keys.shape[1], queries.shape[-1]
    # Scaling first keeps the products within the range of float16.
    queries = _regroup(queries * head_dim**-0.5, key_heads)
    scores = _regroup(ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2))), heads)
    scores = ops.cast(scores, "float32")  # (batch, heads, length, key_length)
    if bias is not None:
        scores = scores + ops.cast(bias, "float32")
    if mask is not None:
        allowed = ops.cast(mask, "float32")
        scores = scores + (1.0 - allowed) * IMPOSSIBLE
    weights = _softmax(scores)
    dropped = dropout(ops.cast(weights, values.dtype))
    outputs = _regroup(ops.matmul(_regroup(dropped, key_heads), values), heads)
    if mask is None:
        return outputs, weights
    attends = ops.max(allowed, axis=3, keepdims=True)
    return outputs * ops.cast(attends, outputs.dtype), weights * attends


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
