"""Cross-attention as a layer, biases, masks over a context, unordered queries and `drop_path`."""

import numpy as np
import pytest
import reference
from keras import ops
from support import array, assert_close, normal, randomize

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, CONTEXT = normal(2, 3, 8), normal(2, 5, 7)
KEEP = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], bool)


def built(layer, *inputs):
    layer(*inputs)
    return randomize(layer)


@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention_equals_the_equation(causal):
    layer = kx.MultiHeadCrossAttention(4, 3, num_key_value_heads=2, use_causal_mask=causal)
    built(layer, X, CONTEXT)
    outputs, weights = reference.attention(layer, X, CONTEXT, KEEP, causal)
    assert_close(layer(X, CONTEXT, context_mask=KEEP), outputs)
    assert_close(layer.attention_weights(X, CONTEXT, context_mask=KEEP), weights)


@pytest.mark.parametrize("positions", [kx.RotaryPositions, kx.RelativePositionBias])
def test_cross_attention_to_the_inputs_is_self_attention(positions):
    options = {"sliding_window": 2, "query_key_norm": kx.RMSNorm(), "use_output_bias": False}
    own = built(kx.MultiHeadSelfAttention(2, positions=positions(), **options), X)
    cross = built(kx.MultiHeadCrossAttention(2, positions=positions(), **options), X, X)
    assert_close(cross(X, X), own(X))


@pytest.mark.parametrize("shape", [(3,), (3, 3), (4, 3, 3), (2, 1, 1, 3), (2, 4, 3, 3)])
def test_a_bias_is_added_to_the_scores(shape):
    layer, bias = built(kx.MultiHeadSelfAttention(4), X), normal(*shape)
    scaled = reference.attention(layer, X, X, KEEP[:, :3])[1] * np.exp(bias)
    weights = layer.attention_weights(X, mask=KEEP[:, :3], attention_bias=bias)
    assert_close(weights, scaled / scaled.sum(-1, keepdims=True))


def blocks():
    encoder, decoder = kx.EncoderBlock(2, 4), kx.DecoderBlock(2, 4, cross_attention=False)
    return [kx.MultiHeadSelfAttention(2), encoder, kx.Encoder([encoder]), kx.Decoder([decoder])]


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_bias_of_minus_infinity_hides_as_a_mask_does(dtype, policy):
    policy(dtype)
    allowed = np.array([[1, 0, 1], [0, 1, 0], [0, 1, 1]], bool)
    bias = np.where(allowed, 0, -np.inf).astype("float32")
    for layer in blocks():
        built(layer, X)
        assert_close(layer(X, attention_bias=bias), layer(X, attention_mask=allowed), 0.01)
        assert np.isfinite(array(layer(X, attention_bias=bias - np.inf))).all()


def test_no_bias_shows_the_padding():
    layer, bias = built(kx.MultiHeadSelfAttention(2), X), np.float32([-np.inf, -np.inf, 50])
    assert not array(layer.attention_weights(X, mask=KEEP[:, :3], attention_bias=bias))[
        1, ..., 2
    ].any()


def test_a_mask_and_a_bias_are_not_taken_for_each_other():
    for layer in blocks():
        with pytest.raises(ValueError, match="give them as `attention_bias`"):
            layer(X, attention_mask=np.abs(normal(3, 3)))
        with pytest.raises(ValueError, match="Give those as `attention_mask`"):
            layer(X, attention_bias=np.eye(3, dtype=bool))


def test_each_token_has_its_own_view_of_the_context():
    block = built(kx.DecoderBlock(2, 4), X, CONTEXT)
    allowed = np.random.default_rng(0).random((2, 3, 5)) < 0.5
    allowed[..., 0] = True
    outputs = kx.Decoder([block])(X, CONTEXT, context_mask=KEEP, cross_attention_mask=allowed)
    for i in range(3):
        expected = reference.block(block, X, np.ones((2, 3)), CONTEXT, KEEP & allowed[:, i], True)
        assert_close(outputs[:, i], expected[:, i])
    weights = block.attention_weights(X, CONTEXT, cross_attention_mask=allowed)["cross"]
    assert ((array(weights) > 0) == allowed[:, None]).all()


def test_a_decoder_block_that_is_not_causal():
    block = built(kx.DecoderBlock(2, 4, use_causal_mask=False), X, CONTEXT)
    expected = reference.block(block, X, np.ones((2, 3)), CONTEXT, KEEP, causal=False)
    copy = built(kx.DecoderBlock.from_config(block.get_config()), X, CONTEXT)
    assert_close(copy(X, CONTEXT, context_mask=KEEP), expected)
    with pytest.raises(ValueError, match="A cache needs `use_causal_mask=True`"):
        block.step(ops.array(X), block.empty_cache(2), 0, block.project_context(ops.array(CONTEXT)))
    causal = kx.MultiHeadSelfAttention(2, use_causal_mask=True)
    with pytest.raises(ValueError, match="its `attention` is causal"):
        kx.DecoderBlock(2, 4, use_causal_mask=False, attention=causal)


@pytest.mark.parametrize("kind", [kx.EncoderBlock, kx.DecoderBlock])
def test_drop_path_skips_each_sublayer_for_whole_examples(kind):
    given = [np.repeat(x[:1], 2000, 0) for x in ([X] if kind is kx.EncoderBlock else [X, CONTEXT])]
    block = kind(2, 4, dropout=0.0, drop_path=0.4, normalize_first=True)
    block = built(kind.from_config(block.get_config()), *given)
    outputs, sublayers = array(block(*given, training=True)), 1 + len(given)
    assert len(np.unique(outputs.round(3), axis=0)) == 2**sublayers
    assert (outputs == given[0]).all((1, 2)).mean() == pytest.approx(0.4**sublayers, abs=0.03)
    assert_close(block(*given), built(kind(2, 4, normalize_first=True), *given)(*given), 0)


def test_a_subclass_need_not_know_the_new_options():
    class Older(kx.DecoderBlock):
        def call(
            self,
            inputs,
            context=None,
            mask=None,
            inputs_mask=None,
            context_mask=None,
            attention_mask=None,
            training=None,
        ):
            return super().call(inputs, context, context_mask=context_mask)

    assert kx.Decoder([Older(2, 4)])(X, CONTEXT).shape == X.shape
    assert not {"drop_path", "use_causal_mask"} & {*Older(2, 4).get_config()}
