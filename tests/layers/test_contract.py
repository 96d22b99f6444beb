"""The one contract that every layer keeps."""

import itertools
import json

import keras
import numpy as np
import pytest
from support import array, assert_close, randomize, run_code

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BLOCK = {
    "dropout": 0.2,
    "activation": "gelu",
    "normalize_first": True,
    "head_dim": 5,
    "num_key_value_heads": 1,
    "attention_dropout": 0.1,
    "use_bias": False,
    "layer_norm_epsilon": 1e-3,
}
CASES = {
    "attention": lambda: kx.MultiHeadSelfAttention(
        4, 3, num_key_value_heads=2, use_causal_mask=True, dropout=0.1, use_bias=False
    ),
    "sinusoidal": lambda: kx.PositionalEncoding(input_scale=2.0),
    "learned": lambda: kx.PositionalEncoding("learned", max_length=9),
    "encoder_block": lambda: kx.EncoderBlock(2, 11, **BLOCK),
    "decoder_block": lambda: kx.DecoderBlock(2, 11),
    "decoder_only_block": lambda: kx.DecoderBlock(2, 11, cross_attention=False, **BLOCK),
    "rotary_gated_block": lambda: kx.DecoderBlock(
        3,
        cross_attention=False,
        positions=kx.RotaryPositions(100.0, slowdown=[2.0]),
        norm=kx.RMSNorm(1e-3),
        feed_forward=kx.GatedFeedForward(11),
    ),
    "biased_block": lambda: kx.EncoderBlock(2, 11, positions=kx.RelativePositionBias(8, 6)),
    "encoder": lambda: kx.Encoder([kx.EncoderBlock(2, 11, **BLOCK)]),
    "decoder": lambda: kx.Decoder([kx.DecoderBlock(2, 11)]),
}
IDS = np.array([[5, 6, 7, 0, 0], [1, 2, 3, 4, 8], [9, 0, 0, 0, 0]], "int32")

each_case = pytest.mark.parametrize("case", CASES)


def around(layer, case):
    """A functional model from ids, with the layer in it."""
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(10, 6, mask_zero=True)(ids)
    y = layer(x, x) if case in ("decoder", "decoder_block") else layer(x)
    assert (y.shape, y.dtype) == ((None, None, 6), layer.compute_dtype)
    return keras.Model(ids, y)


@each_case
def test_config_rebuilds_the_same_function(case):
    layer = CASES[case]()
    twin = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    assert twin.get_config() == layer.get_config()
    assert_close(randomize(around(twin, case))(IDS), randomize(around(layer, case))(IDS), 0)


@each_case
def test_compiled_equals_eager_and_the_mask_passes_through(case):
    model = randomize(around(CASES[case](), case))
    outputs = array(model(IDS))
    assert_close(model.predict(IDS, verbose=0), outputs)
    pooled = keras.Model(model.input, keras.layers.GlobalAveragePooling1D()(model.output))
    assert_close(pooled(IDS)[0], outputs[0, :3].mean(axis=0))


@each_case
def test_fit_moves_every_weight(case):
    model = randomize(around(CASES[case](), case))
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.05), "mse")
    # Unlike arrays, a generator needs no new iterator for each epoch.
    batches = ((IDS, np.ones((3, 5, 6), "float32")) for _ in itertools.count())
    history = model.fit(batches, epochs=20, steps_per_epoch=1, shuffle=False, verbose=0).history
    losses = history["loss"]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    for weight, old in zip(model.weights, before, strict=True):
        # Softmax cancels a bias on the keys.
        assert "key/bias" in weight.path or not np.array_equal(weight.numpy(), old), weight.path


@each_case
@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(case, name, policy):
    expected = randomize(around(CASES[case](), case))(IDS)
    policy(name)
    model = randomize(around(CASES[case](), case))
    outputs = model(IDS)
    assert keras.backend.standardize_dtype(outputs.dtype) == name.removeprefix("mixed_")
    assert {weight.dtype for weight in model.weights} == {"float32"}
    assert_close(keras.ops.cast(outputs, "float32"), expected, 0.02 if "bf" not in name else 0.2)


@pytest.mark.slow
def test_save_and_load_in_a_new_process(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    expected = {}
    for case, make in CASES.items():
        model = randomize(around(make(), case))
        model.save(tmp_path / f"{case}.keras")
        expected[case] = model(IDS)
    code = """
        import pathlib, keras_xformer, keras, numpy as np
        for path in pathlib.Path().glob("*.keras"):
            outputs = keras.saving.load_model(path)(np.load("ids.npy"))
            np.save(path.stem, keras.ops.convert_to_numpy(outputs))
    """
    run_code(code, cwd=tmp_path)
    for case, outputs in expected.items():
        assert_close(np.load(tmp_path / f"{case}.npy"), outputs, 1e-6)


def test_positions_that_blocks_share_stay_shared_in_a_file(tmp_path):
    bias = kx.RelativePositionBias()
    blocks = [kx.EncoderBlock(2, 11, positions=bias) for _ in range(2)]
    model = keras.Sequential([keras.layers.Embedding(10, 6, mask_zero=True), *blocks])
    model(IDS)
    randomize(model).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    first, second = (block.self_attention.positions for block in loaded.layers[1:])
    assert first is second
    assert_close(loaded(IDS), model(IDS), 0)
