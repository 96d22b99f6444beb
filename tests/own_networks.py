"""Networks drawn from our layers and Keras's, and a search that knows nothing of caches."""

import keras
import numpy as np
from keras import ops
from support import array, randomize

import keras_xformer as kx

WIDTH = 8


class Function(keras.layers.Layer):
    """Any function of one tensor, which keeps its mask."""

    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return self.function(x)


class Part(keras.layers.Layer):
    """`use(layer, x, context)`, with the mask of `x` kept."""

    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use, self.supports_masking = layer, use, True

    def call(self, x, context=None):
        return self.use(self.layer, x, context)


class Gated(kx.DecoderBlock):
    def call(self, inputs, context=None, **kwargs):
        return super().call(inputs, context, **kwargs) * ops.sigmoid(inputs)


def behind(x):
    """`(1, length, length)`: how far each key lies behind each query."""
    places = ops.arange(ops.shape(x)[1], dtype="int32")
    return (places[:, None] - places)[None]


def alone(layer):
    return Part(layer, lambda layer, x, context: layer(x))


def decoder_block(context, kind=kx.DecoderBlock, call=lambda x, context: {}, **options):
    options = {"intermediate_dim": None if "feed_forward" in options else 6} | options
    block = kind(2, cross_attention=context, **options)
    return Part(block, lambda layer, x, context: layer(x, context, **call(x, context)))


def convolution(padding, **options):
    layer = keras.layers.Conv1D(WIDTH, 2, padding=padding, **options)
    return Part(layer, lambda layer, x, context: x + layer(x * 1))


def windowed():
    return kx.MultiHeadSelfAttention(2, use_causal_mask=True, sliding_window=2)


# Each takes whether there is a context. Those of the first table leave a cache possible.
CACHEABLE = {
    "block": decoder_block,
    "llama": lambda c: decoder_block(
        c,
        positions=kx.RotaryPositions(),
        norm=kx.RMSNorm(),
        normalize_first=True,
        num_key_value_heads=1,
        feed_forward=kx.GatedFeedForward(6),
    ),
    "distances": lambda c: decoder_block(c, positions=kx.RelativePositionBias(4, 6)),
    "window": lambda c: decoder_block(c, attention=windowed()),
    "subclass": lambda c: decoder_block(c, Gated),
    "attention": lambda c: alone(kx.MultiHeadSelfAttention(2, use_causal_mask=True)),
    "causal by hand": lambda c: Part(
        kx.EncoderBlock(2, 6), lambda layer, x, _: layer(x, attention_mask=behind(x) >= 0)
    ),
    "cross": lambda c: Part(
        kx.MultiHeadCrossAttention(2), lambda layer, x, y: x if y is None else x + layer(x, y)
    ),
    "Keras's cross": lambda c: Part(
        keras.layers.MultiHeadAttention(2, 4),  # It takes the mask off its context, so gets a copy.
        lambda layer, x, y: x if y is None else x + layer(x, Function(lambda y: y * 1)(y)),
    ),
    "positions": lambda c: alone(kx.PositionalEncoding("learned", max_length=40)),
    "dense": lambda c: alone(keras.layers.Dense(WIDTH, "tanh")),
    "norm": lambda c: alone(keras.layers.LayerNormalization()),
}
MIXING = {
    "convolution": lambda c: convolution("causal"),
    "far convolution": lambda c: convolution("causal", dilation_rate=9),
    "running sum": lambda c: Function(lambda x: ops.tanh(ops.cumsum(x, axis=1))),
    "band": lambda c: decoder_block(c, call=lambda x, _: {"attention_mask": behind(x) < 9}),
    "bias": lambda c: decoder_block(
        c, call=lambda x, _: {"attention_bias": ops.cast(-behind(x), "float32")}
    ),
    "own positions": lambda c: Part(
        keras.layers.Embedding(40, WIDTH),
        lambda layer, x, _: x + layer(ops.arange(ops.shape(x)[1], dtype="int32")),
    ),
    "Keras's attention": lambda c: Part(
        keras.layers.MultiHeadAttention(2, 4),
        lambda layer, x, _: x + layer(x, x, use_causal_mask=True),
    ),
}
LEAKING = {
    "encoder block": lambda c: alone(kx.EncoderBlock(2, 6)),
    "unordered": lambda c: decoder_block(c, use_causal_mask=False),
    "centred convolution": lambda c: convolution("same"),
}
ON_TARGET = CACHEABLE | MIXING | LEAKING

MASKED = {
    "block": lambda: kx.EncoderBlock(2, 6),
    "stack": lambda: kx.Encoder([kx.EncoderBlock(2, 6, normalize_first=True)]),
    "dense": lambda: keras.layers.Dense(WIDTH, "tanh"),
}
UNMASKED = {
    "product": lambda: lambda x: x * 2,
    "centred convolution": lambda: convolution("same"),
}
ON_SOURCE = MASKED | UNMASKED


class Drawn(keras.Model):
    """A language model, or with a list of `source` parts a translator."""

    def __init__(self, size, target, source=None):
        super().__init__()
        self.embedding = keras.layers.Embedding(size, WIDTH, mask_zero=True)
        self.positions = kx.PositionalEncoding()
        self.on_source = [ON_SOURCE[name]() for name in source or ()]
        self.on_target = [ON_TARGET[name](source is not None) for name in target]
        self.head = keras.layers.Dense(size)
        self.has_source = source is not None

    def call(self, inputs):
        context = self.positions(self.embedding(inputs[0])) if self.has_source else None
        for layer in self.on_source:
            context = layer(context)
        x = self.positions(self.embedding(inputs[1] if self.has_source else inputs))
        for layer in self.on_target:
            x = layer(x, context) if isinstance(layer, Part) else layer(x)
        return self.head(x)


def drawn(size, target, source=None):
    network, ids = Drawn(size, target, source), np.ones((1, 2), "int32")
    network(ids if source is None else [ids, ids])
    return randomize(network, 0.5)


def log_probabilities(network, source, target):
    """After each token of one target, from one pass over the whole of it."""
    inputs = [np.array([target], "int32")]
    if source is not None:
        inputs.insert(0, np.asarray(source)[None])
    logits = array(network(inputs if len(inputs) > 1 else inputs[0]))[0].astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def score_of(network, source, given, written):
    """The mean log-probability of the tokens that were written after the given ones."""
    table = log_probabilities(network, source, [*given, *written[:-1]])[len(given) - 1 :]
    return table[np.arange(len(written)), written].mean()
