"""Models that are not tasks, through our exporter and through Keras's own."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import ops
from marks import slow
from networks import PlainNetwork
from support import assert_close, normal, randomize

import keras_xformer as kx
from keras_xformer.exporting import ExportError

ACTIVATIONS = sorted(
    {name for name in dir(keras.activations) if name[0] != "_"}
    - {"get", "serialize", "deserialize", "threshold"}  # These take other arguments.
)
BATCHES = [np.array([[5, 6, 7]]), np.array([[5, 6, 7, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6, 9]])]

each_form = pytest.mark.parametrize("form", ["m.onnx", slow("m")])


def every_option():
    return [
        keras.layers.Embedding(10, 12, mask_zero=True),
        kx.PositionalEncoding(input_scale=2),
        kx.PositionalEncoding("learned", max_length=16),
        kx.MultiHeadSelfAttention(4, 5, num_key_value_heads=2, use_causal_mask=True, dropout=0.5),
        kx.EncoderBlock(3, 8, activation="gelu", use_bias=False, attention_dropout=0.5),
        kx.DecoderBlock(3, 8, cross_attention=False, normalize_first=True),
        keras.layers.GlobalAveragePooling1D(),
    ]


@pytest.mark.slow
def test_keras_own_onnx_export_runs_at_other_shapes(tmp_path):
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int64"), *every_option()]))
    model(np.ones((4, 5), "int64"))
    model.export(tmp_path / "m.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for ids in [*BATCHES, np.array([[3]])]:
        assert_close(session.run(None, {session.get_inputs()[0].name: ids})[0], model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_recurrent_layers_beside_ours(tmp_path, kind):
    layers = [
        keras.layers.Embedding(10, 12, mask_zero=True),
        kx.EncoderBlock(3, 8),
        keras.layers.Bidirectional(getattr(keras.layers, kind)(4)),
    ]
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int64"), *layers]))
    kx.export(model, tmp_path / "m.onnx")
    exported = kx.load(tmp_path / "m.onnx")
    for ids in BATCHES:
        assert_close(exported.predict(ids), model(ids))


@each_form
def test_a_sequential_model_gets_integer_ids_and_a_dynamic_length(tmp_path, form):
    model = keras.Sequential([*every_option(), keras.layers.Dense(3, "gelu")])
    model(np.ones((4, 5), "float32"))
    kx.export(randomize(model), tmp_path / form)
    exported = kx.load(tmp_path / form)
    assert exported.engine.dtypes == {"input_ids": np.int64}
    for ids in BATCHES:
        for given in (ids, ids.astype("int32"), ids.tolist()):
            assert_close(exported.predict(given), model.call(ops.array(ids)))
    assert_close(exported.predict(BATCHES[1])[:1], exported.predict(BATCHES[0]))
    with pytest.raises(Exception, match=r"out of data bounds|max_length|is not in"):
        exported.predict(np.ones((1, 17), "int64"))
    with pytest.raises(ValueError, match="must hold integers"):
        exported.predict([[1.5]])


@pytest.mark.slow
@each_form
def test_a_subclassed_model_gets_a_length_for_each_input(tmp_path, form):
    model = PlainNetwork(10)
    model([BATCHES[0], BATCHES[0]])
    kx.export(randomize(model), tmp_path / form)
    pair = [BATCHES[1], BATCHES[1][:, :2]]
    assert_close(kx.load(tmp_path / form).predict(pair), model(pair))


@each_form
def test_names_shared_lengths_and_float_inputs(tmp_path, form):
    inputs = {
        "ids": keras.Input((None,), dtype="int32", name="ids"),
        "features": keras.Input((None, 4), name="features"),
        "image": keras.Input((6, 6, 1), name="image"),
    }
    x = keras.layers.Embedding(10, 4)(inputs["ids"]) + inputs["features"]
    pixels = keras.layers.BatchNormalization()(keras.layers.Conv2D(2, 3)(inputs["image"]))
    model = keras.Model(inputs, {"tokens": x, "pixels": keras.layers.Flatten()(pixels)})
    kx.export(model, tmp_path / form)
    batch = {"ids": BATCHES[1], "features": normal(2, 7, 4), "image": normal(2, 6, 6, 1)}
    outputs = kx.load(tmp_path / form).predict(batch)
    for name, expected in model(batch).items():
        assert_close(outputs[name], expected)


class WithMask(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(10, 4)
        self.positions = kx.PositionalEncoding(max_length=7)
        self.block = kx.EncoderBlock(2, 4)

    def call(self, inputs):
        return self.block(self.positions(self.embedding(inputs["token-ids"])), mask=inputs["mask"])


def test_a_mask_input_and_few_positions_leave_the_length_dynamic(tmp_path):
    model = WithMask()
    model({"token-ids": BATCHES[0], "mask": BATCHES[0] > 0})
    kx.export(model, tmp_path / "m")
    ids = BATCHES[1]
    outputs = kx.load(tmp_path / "m").predict({"token_ids": ids, "mask": ids > 0})
    assert_close(outputs, model({"token-ids": ids, "mask": ids > 0}))


@pytest.mark.slow
def test_a_presets_network_exports_alone(tmp_path):
    network = kx.EncoderDecoder(10, 1, 8, 2, 8)
    kx.export(network, tmp_path / "m.onnx")
    pair = [BATCHES[1], BATCHES[1][:, :2]]
    assert_close(kx.load(tmp_path / "m.onnx").predict(pair), network(pair))


@pytest.mark.slow
def test_every_activation_exports(tmp_path):
    x = keras.Input((None, 4))
    blocks = {name: kx.EncoderBlock(1, 6, activation=name) for name in ACTIVATIONS}
    model = keras.Model(x, {name: block(x) for name, block in blocks.items()})
    kx.export(randomize(model), tmp_path / "m.onnx")
    outputs = kx.load(tmp_path / "m.onnx").predict(normal(2, 3, 4))
    for name, expected in model(normal(2, 3, 4)).items():
        assert_close(outputs[name], expected, 1e-4)


@pytest.mark.parametrize(
    ("form", "function", "operator"),
    [
        ("m.onnx", tf.math.digamma, "Digamma"),
        (
            "m",
            lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape),
            "PyFunc",
        ),
    ],
)
def test_what_cannot_convert_is_named_and_leaves_no_file(tmp_path, form, function, operator):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(function, output_shape=(3,))])
    with pytest.raises(ExportError, match=operator):
        kx.export(model, tmp_path / form)
    assert not list(tmp_path.iterdir())


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ExportError, match="inputs are unknown"):
        kx.export(PlainNetwork(10), tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="onnx, tf_saved_model"):
        kx.export(PlainNetwork(10), tmp_path / "m", format="coreml")
