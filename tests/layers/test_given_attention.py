"""A block's attention is a part that can be given."""

import keras
import numpy as np
import pytest
from keras import ops
from support import array, assert_close, normal, randomize

import keras_xformer as kx


@keras.saving.register_keras_serializable("tests")
class Windowed(kx.MultiHeadSelfAttention):
    def position_mask(self, length, key_length, position):
        return ops.arange(length)[:, None] + position - ops.arange(key_length) < 3


def decoder_block(**options):
    block = kx.DecoderBlock(2, 7, cross_attention=False, **options)
    block.build((None, None, 6))
    return randomize(block)


def test_a_sliding_window_equals_its_mask_whole_and_in_steps():
    x, ahead = normal(2, 8, 6), np.subtract.outer(np.arange(8), np.arange(8))
    block = decoder_block(attention=Windowed(2, use_causal_mask=True))
    expected = decoder_block()(x, attention_mask=ahead < 3)
    assert_close(block(x), expected)
    assert ((array(block.attention_weights(x)["self"]) > 0) == ((ahead >= 0) & (ahead < 3))).all()
    for capacity in (None, 9):
        cache, outputs = block.empty_cache(2, capacity), []
        for start, stop in ((0, 4), (4, 5), (5, 8)):
            output, cache = block.step(x[:, start:stop], cache, start)
            outputs.append(array(output))
        assert_close(np.hstack(outputs), expected)


def test_it_is_saved_with_the_block(tmp_path):
    attention = Windowed(2, head_dim=4, positions=kx.RotaryPositions())
    model = keras.Sequential([keras.Input((None, 6)), kx.EncoderBlock(2, 7, attention=attention)])
    randomize(model).save(tmp_path / "m.keras")
    loaded, x = keras.saving.load_model(tmp_path / "m.keras"), normal(2, 8, 6)
    assert type(loaded.layers[0].self_attention) is Windowed
    assert_close(loaded(x), model(x), 0)


def test_an_own_call_is_run_and_no_step_skips_it():
    class Silent(kx.MultiHeadSelfAttention):
        def call(self, inputs, **masks):
            return inputs * 0

    block, x = decoder_block(attention=Silent(2, use_causal_mask=True)), normal(1, 4, 6)
    assert_close(block(x)[:, 3:], block(x[:, 3:]))  # No token sees another.
    assert_close(block.step(x, block.empty_cache(1), 0)[0], block(x))
    attention = block.self_attention
    with pytest.raises(TypeError, match="`Silent` changes `call` but not `step`"):
        attention.step(x, attention.empty_cache(1), 0)


@pytest.mark.parametrize(
    ("block", "options", "message"),
    [
        (kx.DecoderBlock, {}, "needs `use_causal_mask=True`"),
        (kx.EncoderBlock, {"num_heads": 4}, "`num_heads` is 4, but .* has 2"),
        (kx.EncoderBlock, {"attention_dropout": 0.5}, "`dropout` is 0.5"),
        (kx.EncoderBlock, {"positions": kx.RotaryPositions()}, "`positions` is"),
    ],
)
def test_no_argument_of_the_block_is_ignored(block, options, message):
    arguments = {"num_heads": 2, "intermediate_dim": 7} | options
    with pytest.raises(ValueError, match=message):
        block(**arguments, attention=kx.MultiHeadSelfAttention(2))


def test_subclasses_with_a_plain_call_keep_their_weights():
    class Plain(kx.MultiHeadSelfAttention):
        def call(self, inputs, mask=None, training=None):
            self.seen = self.attention_weights(inputs, mask=mask)
            return super().call(inputs, mask=mask, training=training)

    block, x = kx.EncoderBlock(2, 7, attention=Plain(2)), normal(1, 4, 6)
    block(x, mask=np.array([[1, 1, 1, 0]], bool))
    assert_close(block.self_attention.seen, block.attention_weights(x, mask=[[1, 1, 1, 0]]))


def test_weights_heed_a_keras_mask_and_one_given_by_hand():
    context = keras.layers.Embedding(9, 6, mask_zero=True)(np.array([[4, 5, 6, 0]]))
    by_hand = np.array([[0, 1, 1, 1]], bool)
    weights = kx.DecoderBlock(2, 7).attention_weights(
        normal(1, 2, 6), context, context_mask=by_hand
    )
    assert (array(weights["cross"])[0, 0, 0] > 0).tolist() == [False, True, True, False]
