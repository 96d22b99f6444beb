"""The paper's equations in float64 NumPy, one head and one position at a time."""

import math

import numpy as np


def dense(layer, x):
    y = x @ layer.kernel.numpy().astype("float64")
    return y + layer.bias.numpy() if layer.use_bias else y


def norm(layer, x):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + layer.epsilon)
    return y * layer.gamma.numpy() + (layer.beta.numpy() if layer.center else 0)


def attention(layer, x, context, keep, causal=False):
    """The outputs and the weights. `keep` is `(batch, context_length)`."""
    q = dense(layer.query_dense, x)
    k, v = dense(layer.key_dense, context), dense(layer.value_dense, context)
    size = q.shape[-1] // layer.num_heads
    group = q.shape[-1] // k.shape[-1]
    outputs = np.zeros_like(q)
    weights = np.zeros((len(x), layer.num_heads, x.shape[1], context.shape[1]))
    for row, head, i in np.ndindex(weights.shape[:3]):
        own = slice(head * size, (head + 1) * size)
        shared = slice(head // group * size, (head // group + 1) * size)
        seen = [j for j in range(context.shape[1]) if keep[row, j] and not (causal and j > i)]
        scores = np.exp(k[row, seen, shared] @ q[row, i, own] / math.sqrt(size))
        weights[row, head, i, seen] = scores / scores.sum()
        outputs[row, i, own] = weights[row, head, i] @ v[row, :, shared]
    return dense(layer.output_dense, outputs), weights


def block(layer, x, keep, context=None, context_keep=None, causal=False, activation="relu"):
    def residual(layer_norm, x, sublayer):
        if layer.normalize_first:
            return x + sublayer(norm(layer_norm, x))
        return norm(layer_norm, x + sublayer(x))

    def feed_forward(x):
        h = dense(layer.feed_forward.intermediate_dense, x)
        gelu = h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2
        return dense(
            layer.feed_forward.output_dense, {"relu": h * (h > 0), "gelu": gelu}[activation]
        )

    def to_self(x):
        return attention(layer.self_attention, x, x, keep, causal)[0]

    def to_context(x):
        return attention(layer.context_attention, x, context, context_keep)[0]

    x = residual(layer.self_attention_norm, x.astype("float64"), to_self)
    if context is not None:
        x = residual(layer.context_attention_norm, x, to_context)
    return residual(layer.feed_forward_norm, x, feed_forward)


def sinusoids(length, width):
    table = np.zeros((length, width))
    for position, channel in np.ndindex(table.shape):
        angle = position / 10000 ** (2 * (channel // 2) / width)
        table[position, channel] = math.cos(angle) if channel % 2 else math.sin(angle)
    return table
