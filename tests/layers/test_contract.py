"""The one contract that every layer keeps."""

import itertools
import json

import keras
import numpy as np
import pytest
from keras import ops
from marks import rehearsed_on_jax, slow_except
from support import array, assert_close, randomize, run_code

import keras_xformer as kx
from keras_xformer.backend.private import layers_of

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
    "sandwich_block": lambda: kx.EncoderBlock(2, 11, normalize_first=True, norm=kx.SandwichNorm()),
    "unordered_block": lambda: kx.DecoderBlock(2, 11, use_causal_mask=False, drop_path=0.1),
    "cross_attention": lambda: kx.MultiHeadCrossAttention(2, 4, num_key_value_heads=1),
    "rms_norm": kx.RMSNorm,
    "gated_feed_forward": lambda: kx.GatedFeedForward(11),
    "encoder": lambda: kx.Encoder([kx.EncoderBlock(2, 11, **BLOCK)]),
    "decoder": lambda: kx.Decoder([kx.DecoderBlock(2, 11)]),
}
WITH_CONTEXT = ("decoder", "decoder_block", "cross_attention", "unordered_block")
NETWORKS = {
    "encoder_only": lambda: kx.EncoderOnly(10, 1, 6, 2, 11),
    "decoder_only": lambda: kx.DecoderOnly(10, 1, 6, 2, 11),
    "encoder_decoder": lambda: kx.EncoderDecoder(10, 1, 6, 2, 11),
}
STYLES = ("sequential", "functional", "subclassed")
IDS = np.array([[5, 6, 7, 0, 0], [1, 2, 3, 4, 8], [9, 0, 0, 0, 0]], "int32")

each_case = pytest.mark.parametrize("case", CASES)


def apply(layer, case, x):
    """Call a layer, or a network, with all the inputs that its case has."""
    if case == "encoder_decoder":
        return layer([x, x])
    if case == "unordered_block":
        scores = ops.matmul(x, ops.swapaxes(x, 1, 2))
        places = ops.cumsum(ops.ones_like(scores), axis=1)
        earlier = ops.greater_equal(places, ops.swapaxes(places, 1, 2))
        bias = ops.expand_dims(ops.tanh(scores), 1)
        return layer(x, x, attention_bias=bias, cross_attention_mask=earlier)
    return layer(x, x) if case in WITH_CONTEXT else layer(x)


def around(layer, case):
    """A functional model from ids, with the layer in it."""
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(10, 6, mask_zero=True)(ids)
    y = apply(layer, case, x)
    assert (y.shape, y.dtype) == ((None, None, 6), layer.compute_dtype)
    return keras.Model(ids, y)


class Front(keras.Layer):
    """From ids to the sum of what an embedding and each network make of them."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(10, 6, mask_zero=True)
        self.networks = [*map(make, NETWORKS)]

    def build(self, input_shape):
        self.embedding.build()

    def call(self, ids):
        pairs = zip(self.networks, NETWORKS, strict=True)
        outputs = [ops.cast(apply(*pair, ids), self.compute_dtype) for pair in pairs]
        return self.embedding(ids) + sum(x[..., :6] for x in outputs)

    def compute_mask(self, ids, previous_mask):
        return ops.not_equal(ids, 0)


class OneInput(keras.Layer):
    """`Sequential` takes a layer of two inputs only inside another."""

    def __init__(self, case, **kwargs):
        super().__init__(**kwargs)
        self.case, self.inner = case, make(case)

    def build(self, input_shape):
        if not self.inner.built:
            self.inner.build(input_shape, input_shape)

    def call(self, x):
        return apply(self.inner, self.case, x)

    def compute_mask(self, x, mask):
        return self.inner.compute_mask([x, x] if self.case in NETWORKS else x, mask)


class Subclassed(keras.Model):
    def __init__(self, cases, **kwargs):
        super().__init__(**kwargs)
        self.cases = tuple(cases)
        self.steps = [make(case) for case in self.cases]

    def call(self, x, training=None):
        for layer, case in zip(self.steps, self.cases, strict=True):
            x = apply(layer, case, x)
        return x

    def get_config(self):
        return {"cases": self.cases}


def make(case):
    return (CASES | NETWORKS | {"front": Front, "pool": keras.layers.GlobalAveragePooling1D})[
        case
    ]()


def in_style(style, *cases):
    """A model that takes ids through the layers of these cases, and then averages the tokens."""
    cases, ids = [*cases, "pool"], keras.Input((None,), dtype="int32")
    if style == "subclassed":
        model = Subclassed(cases)
        model(IDS)
    elif style == "functional":
        x = ids
        for case in cases:
            x = apply(make(case), case, x)
        model = keras.Model(ids, x)
    else:
        model = keras.Sequential([ids, *map(with_one_input, cases)])
    return randomize(model)


def with_one_input(case):
    return OneInput(case) if case in (*WITH_CONTEXT, "encoder_decoder") else make(case)


def with_every_layer(style):
    # These have no residual connection, so they would wash out a fault of any layer before them.
    bare = ["attention", "cross_attention", "gated_feed_forward"]
    return in_style(style, "front", *bare, *(case for case in CASES if case not in bare))


def assert_ignores_padding(predict):
    outputs = array(predict(IDS))
    assert np.abs(outputs[0] - outputs[1]).max() > 0.01
    assert_close(predict(IDS[:1, :3]), outputs[:1])


@pytest.fixture(scope="module", params=slow_except(["functional"], STYLES))
def styled(request):
    """A style, and a model in it that holds every layer."""
    return request.param, with_every_layer(request.param)


def test_the_cases_hold_every_public_layer(styled):
    public = [getattr(kx, name) for name in kx.__all__]
    classes = [x for x in public if isinstance(x, type) and issubclass(x, keras.Layer)]
    layers = {x for x in classes if not x.__module__.startswith("keras_xformer.models.")}
    assert kx.EncoderBlock in layers
    # Those that read sound keep the contract in `test_audio.py`.
    of_sound = layers_of(kx.SpeechEncoderDecoder(10, 1, 6, 2, 11))
    only_there = {type(x) for x in of_sound if type(x).__module__.endswith((".audio", ".speech"))}
    assert layers - {*map(type, layers_of(styled[1]))} == only_there


def test_each_style_keeps_the_contract(styled, tmp_path, policy):
    style, model = styled
    assert_ignores_padding(model)
    expected = model(IDS)

    lines = []
    model.summary(line_length=200, print_fn=lambda text, **_: lines.append(text))
    assert f"Total params: {model.count_params():,}" in "".join(lines)
    assert "unbuilt" not in "".join(lines)

    model.save(tmp_path / "m.keras")
    own = {"Front": Front, "OneInput": OneInput, "Subclassed": Subclassed}
    assert_close(keras.saving.load_model(tmp_path / "m.keras", own)(IDS), expected, 0)

    policy("mixed_float16")
    outputs = with_every_layer(style)(IDS)
    assert keras.backend.standardize_dtype(outputs.dtype) == "float16"
    assert_close(ops.cast(outputs, "float32"), expected, 0.02)


@pytest.mark.slow
@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="TensorFlow writes the exports.")
@pytest.mark.parametrize("form", ["m.onnx", "m"])
def test_each_style_exports(styled, form, tmp_path):
    kx.export(styled[1], tmp_path / form)
    exported = kx.load(tmp_path / form)
    assert_ignores_padding(exported.predict)
    assert_close(exported.predict(IDS), styled[1](IDS))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("style", slow_except(["sequential"], STYLES))
def test_a_network_hands_on_its_mask(style, network):
    model = in_style(style, network)
    assert_ignores_padding(model)
    model.summary(print_fn=lambda text, **_: None)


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
@rehearsed_on_jax
def test_save_and_load_in_a_new_process(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    expected = {}
    for case in CASES:
        model = randomize(around(make(case), case))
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
