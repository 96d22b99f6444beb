"""Faults that users meet in transformer layers."""

import keras
import numpy as np
import pytest
import reference
from keras import ops
from marks import slow
from support import array, assert_close, normal, randomize

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ids(*rows):
    return np.array(rows, "int32")


def encoder(width=12, heads=3, positions=None, pool=()):
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(10, width, mask_zero=True),
        positions or kx.PositionalEncoding(),
        kx.MultiHeadSelfAttention(heads),
        kx.EncoderBlock(heads, 13),
        kx.EncoderBlock(heads, 13, normalize_first=True),
    ]
    return randomize(keras.Sequential([*layers, *pool]))


def translator():
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embed = keras.layers.ReversibleEmbedding(10, 12, mask_zero=True)
    context = kx.EncoderBlock(3, 13)(kx.PositionalEncoding()(embed(source)))
    x = kx.PositionalEncoding()(embed(target))
    for _ in range(2):
        x = kx.DecoderBlock(3, 13)(x, context)
    return randomize(keras.Model([source, target], embed(x, reverse=True)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("width", "heads"), [(12, 3), slow(15, 5), slow(7, 1)])
def test_padding_changes_nothing(compiled, width, heads):
    def run(model, x):
        return array(model.predict_on_batch(x) if compiled else model(x))

    model = encoder(width, heads)
    assert_close(run(model, ids([5, 6, 7, 0, 0]))[:, :3], run(model, ids([5, 6, 7])))
    model = encoder(width, heads, pool=[keras.layers.GlobalAveragePooling1D()])
    assert_close(run(model, ids([5, 6, 7, 0, 0])), run(model, ids([5, 6, 7])))


def test_an_attention_mask_does_not_displace_the_padding_mask():
    embed, block = keras.layers.Embedding(10, 12, mask_zero=True), kx.EncoderBlock(3, 13)
    padded = block(embed(ids([5, 6, 7, 0, 0])), attention_mask=ops.ones((1, 5, 5), "bool"))
    assert_close(padded[:, :3], block(embed(ids([5, 6, 7]))))


def test_attention_weights_follow_the_keras_mask():
    embed = keras.layers.Embedding(10, 12, mask_zero=True)
    x, context = embed(ids([5, 6, 0])), embed(ids([1, 2, 3, 0, 0]))
    weights = kx.DecoderBlock(3, 13).attention_weights(x, context)
    assert ((array(weights["cross"]) > 0) == [1, 1, 1, 0, 0]).all()
    assert ((array(weights["self"]) > 0) == [[1, 0, 0], [1, 1, 0], [1, 1, 0]]).all()
    stack = kx.Encoder([kx.EncoderBlock(3, 13) for _ in range(2)])
    for weights in stack.attention_weights(x):
        assert_close(array(weights)[..., :2].sum(-1), np.ones((1, 3, 3)))


def test_the_decoder_is_causal_and_uses_the_source_mask():
    model = translator()
    outputs = array(model([ids([5, 6, 7]), ids([1, 2, 3, 4, 5, 6])]))
    changed = array(model([ids([5, 6, 7, 0, 0, 0, 0]), ids([1, 2, 3, 4, 9, 6])]))
    assert_close(changed[:, :4], outputs[:, :4])
    assert np.abs(changed[:, 4] - outputs[:, 4]).max() > 1e-3
    other_source = array(model([ids([5, 6, 8]), ids([1, 2, 3, 4, 5, 6])]))
    assert np.abs(other_source[:, 0] - outputs[:, 0]).max() > 1e-4


@pytest.mark.parametrize("name", [slow("float32"), "mixed_float16"])
def test_rows_of_padding_stay_finite(name, policy):
    policy(name)
    model = translator()
    model.compile(keras.optimizers.SGD(0.1), kx.TokenCrossentropy(0.1), auto_scale_loss=False)
    for batch in (ids([5, 6, 0], [0, 0, 0]), ids([0, 0, 0], [0, 0, 0])):
        assert np.isfinite(array(model([batch, batch]))).all()
        assert np.isfinite(model.train_on_batch([batch, batch], batch))
        assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_one_token_prints_no_warning():
    assert translator()([ids([5]), ids([1])]).shape == (1, 1, 10)


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16", "float16", "bfloat16"])
def test_half_precision_keeps_ids_positions_and_the_tied_output(name, policy):
    sizes = (5000, 1, 8, 2, 8)
    pair = [ids([4097, 4099, 2049]), ids([1, 4095, 257])]
    expected = randomize(kx.EncoderDecoder(*sizes))(pair)
    policy(name)
    assert_close(ops.cast(randomize(kx.EncoderDecoder(*sizes))(pair), "float32"), expected, 0.15)
    positions = ops.cast(kx.PositionalEncoding()(np.zeros((1, 3000, 4), "float32")), "float32")
    assert_close(positions[0], reference.sinusoids(3000, 4), 2**-8)


@pytest.mark.parametrize("jit_compile", [False, "auto", slow(True)])
def test_a_position_past_the_table_is_an_error(jit_compile):
    if jit_compile is True and keras.config.backend() == "torch":
        pytest.skip("torch.compile needs a C++ compiler")
    model = encoder(positions=kx.PositionalEncoding("learned", max_length=4))
    model.compile(jit_compile=jit_compile)
    assert model.predict_on_batch(ids([1, 2, 3, 4])).shape == (1, 4, 12)
    with pytest.raises(Exception, match=r"max_length[=_]4"):
        model.predict_on_batch(ids([1, 2, 3, 4, 5]))
    with pytest.raises(ValueError, match="max_length=4"):
        model.layers[1](normal(1, 2, 12), position=ops.convert_to_tensor(3))


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="The others raise an error.")
def test_under_xla_a_position_that_is_a_tensor_and_past_the_table_gives_nan():
    import tensorflow as tf

    layer, x = kx.PositionalEncoding("learned", max_length=4), normal(1, 2, 12)
    expected = layer(x, position=2)
    compiled = tf.function(lambda position: layer(x, position=position), jit_compile=True)
    assert_close(compiled(tf.constant(2)), expected)
    assert np.isnan(compiled(tf.constant(3))).all()


@pytest.mark.parametrize("capacity", [None, 15])
@pytest.mark.parametrize("chunks", [[12], [1] * 12, [5, 4, 3]])
def test_cached_steps_equal_the_whole(chunks, capacity):
    x, context, keep = normal(2, 12, 8), normal(2, 7, 8), np.arange(7) < [[7], [3]]
    blocks = [kx.DecoderBlock(4, 13, num_key_value_heads=2, normalize_first=True) for _ in range(2)]
    decoder, positions = kx.Decoder(blocks), kx.PositionalEncoding()
    decoder(x, context)
    expected = randomize(decoder)(positions(x), context, context_mask=keep)
    memory, cache = decoder.project_context(context), decoder.empty_cache(2, capacity)
    start = 0
    for size in chunks:
        chunk = positions(x[:, start : start + size], position=start)
        outputs, cache = decoder.step(chunk, cache, start, memory, context_mask=keep)
        assert_close(outputs, expected[:, start : start + size])
        start += size


def test_dropout_acts_only_in_training():
    x = normal(2, 5, 12)
    for layer in (
        kx.MultiHeadSelfAttention(3, dropout=0.5),
        kx.EncoderBlock(3, 13),
        kx.DecoderBlock(3, 13, cross_attention=False, dropout=0.0, attention_dropout=0.5),
    ):
        assert_close(layer(x), layer(x), 0)
        assert np.abs(array(layer(x, training=True) - layer(x))).max() > 0.01


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: kx.MultiHeadSelfAttention(5)(x), r"\(12\) is not a multiple .* \(5\)"),
        (lambda x: kx.MultiHeadSelfAttention(0), "`num_heads` must be a positive integer"),
        (lambda x: kx.MultiHeadSelfAttention(4, num_key_value_heads=3), "must divide"),
        (lambda x: kx.EncoderBlock(3, 8, dropout=1.5), "`dropout` must be"),
        (lambda x: kx.EncoderBlock(3, 8)(x[0]), r"\(batch, length, width\)"),
        (lambda x: kx.DecoderBlock(3, 8)(x), "needs a context"),
        (lambda x: kx.DecoderBlock(3, 8)(x, x[:1]), "2 rows, but `context` has 1"),
        (lambda x: kx.DecoderBlock(3, 8, cross_attention=False)(x, x), "got a context"),
        (lambda x: kx.PositionalEncoding("learned"), "need `max_length`"),
        (lambda x: kx.PositionalEncoding("rotary"), "'sinusoidal' or 'learned'"),
        (lambda x: kx.Encoder(6), "must be like"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(normal(2, 5, 12))
