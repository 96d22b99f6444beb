"""Our layers inside a user's model, and a user's layers inside ours."""

import keras
import numpy as np
import pytest
from keras import ops
from support import SMALL, array, assert_close, normal, randomize, tokenizer

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = np.array([[5, 6, 7, 0, 0], [8, 4, 0, 0, 0]])

BACKBONES = {
    "encoder": lambda: kx.EncoderOnly(9, 1, 8, 2, 8),
    "decoder": lambda: kx.DecoderOnly(9, 1, 8, 2, 8),
    "classifier": lambda: kx.Classifier(tokenizer(), ["a", "b"], **SMALL).network,
    "tagger": lambda: kx.Tagger(tokenizer(), ["PLACE"], **SMALL).network,
}


@pytest.mark.parametrize("make", BACKBONES.values(), ids=BACKBONES)
def test_a_backbone_hands_its_mask_to_a_pooling_layer(make):
    network, pool = make(), keras.layers.GlobalAveragePooling1D()
    expected = array(network(IDS[:1, :3])).mean(axis=1)
    ids = keras.Input((None,), dtype="int32")
    assert_close(pool(network(IDS))[:1], expected)
    assert_close(keras.Sequential([network, pool])(IDS)[:1], expected)
    assert_close(keras.Model(ids, pool(network(ids))).predict(IDS, verbose=0)[:1], expected)


def test_an_encoder_decoder_hands_on_the_mask_of_its_target():
    network, pool = kx.EncoderDecoder(9, 1, 8, 2, 8), keras.layers.GlobalAveragePooling1D()
    expected = array(network([IDS[1:, :2], IDS[:1, :3]])).mean(axis=1)
    assert_close(pool(network([IDS[1:], IDS[:1]])), expected)


@pytest.mark.parametrize("stacked", [False, True])
def test_the_summary_of_a_subclassed_model(stacked):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.decoder = kx.Decoder([kx.DecoderBlock(2, 4)]) if stacked else kx.DecoderBlock(2, 4)

        def call(self, inputs):
            return self.decoder(*inputs)

    network, lines = Own(), []
    network([normal(2, 4, 32), normal(2, 3, 5)])
    network.summary(print_fn=lines.append, expand_nested=True)
    (row,) = (x for x in "".join(lines).splitlines() if x.startswith("│ decoder"))
    assert "(2, 4, 32)" in row and f"{network.decoder.count_params():,}" in row


def test_attention_weights_as_outputs_of_a_functional_model(tmp_path):
    embedding = keras.layers.Embedding(9, 8, mask_zero=True)
    attention, cross = kx.MultiHeadSelfAttention(2), kx.MultiHeadCrossAttention(2)
    encoder, decoder = kx.Encoder([kx.EncoderBlock(2, 4)]), kx.DecoderBlock(2, 4)

    def outputs(ids):
        x = embedding(ids)
        return [
            encoder.attention_weights(x)[0],
            *decoder.attention_weights(x, encoder(x)).values(),
            attention.attention_weights(decoder(x, x), attention_bias=ops.eye(5)),
            cross.attention_weights(x, x),
        ]

    ids = keras.Input((5,), dtype="int32")
    model = randomize(keras.Model(ids, outputs(ids)))
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.count_params() == model.count_params()
    for found in (model.predict(IDS, verbose=0), loaded(IDS)):
        for weights, expected in zip(found, outputs(IDS), strict=True):
            assert_close(weights, expected)
            assert not array(weights)[0, ..., 3:].any()


class Centred(keras.layers.Layer):
    """Subtracts the mean of the real tokens."""

    def call(self, x, mask=None):
        real = ops.ones_like(x) if mask is None else ops.cast(mask[..., None], x.dtype)
        return x - ops.sum(x * real, axis=1, keepdims=True) / ops.sum(real, 1, keepdims=True)


@pytest.mark.parametrize("normalize_first", [False, True])
def test_an_own_feed_forward_gets_the_padding_mask(normalize_first):
    embedding = keras.layers.Embedding(9, 8, mask_zero=True)
    options = {"normalize_first": normalize_first, "feed_forward": Centred()}
    encoder, decoder = kx.Encoder([kx.EncoderBlock(2, **options)]), kx.DecoderBlock(2, **options)

    def run(ids):
        x = embedding(ids)
        return decoder(encoder(x, attention_mask=np.tri(ids.shape[1])[None]), x)

    assert_close(run(IDS)[:1, :3], run(IDS[:1, :3]))


def test_a_feed_forward_gets_a_mask_in_a_step_and_none_if_it_has_no_use_for_one():
    class Needy(keras.layers.Layer):
        def call(self, x, mask):
            return x * ops.cast(mask[..., None], x.dtype)

    x = keras.layers.Embedding(9, 8, mask_zero=True)(IDS[:1, :3])
    for layer in (Needy(), keras.Sequential([keras.layers.Conv1D(8, 1)])):  # Conv1D would warn.
        block = kx.DecoderBlock(2, cross_attention=False, feed_forward=layer)
        assert_close(block(x), block.step(x, block.empty_cache(1), 0)[0])


class Smoothing(kx.DecoderBlock):
    """Changes its context, and mixes each output with the earlier ones."""

    def call(self, inputs, context=None, **kwargs):
        return ops.cumsum(super().call(inputs, 2 * context, **kwargs), axis=1)


class Halving(kx.DecoderBlock):
    def call(self, x, context, context_mask=None):
        return super().call(x, context, context_mask=context_mask) / 2


class Shifted(kx.MultiHeadSelfAttention):
    def call(self, inputs, mask=None):
        return super().call(inputs + 1, mask=mask)


@pytest.mark.parametrize("capacity", [None, 7])
def test_steps_go_through_a_changed_call(capacity):
    shifted = kx.DecoderBlock(2, 4, attention=Shifted(2, use_causal_mask=True))
    x, context, keep = normal(4, 5, 6), normal(2, 3, 7), np.array([[1, 1, 1], [1, 0, 0]], bool)
    for block in (Smoothing(2, 4), Halving(2, 4), shifted):
        block(x[:2], context)
        expected = randomize(block)(x, context.repeat(2, 0), context_mask=keep.repeat(2, 0))
        memory, cache = block.project_context(ops.array(context)), block.empty_cache(4, capacity)
        for start, stop in ((0, 2), (2, 3), (3, 5)):
            output, cache = block.step(x[:, start:stop], cache, start, memory, context_mask=keep)
            assert_close(output, expected[:, start:stop])
