"""A user's own model is exported as its `predict` computes, with its sizes and its names."""

import collections

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops
from marks import slow, slow_except
from support import assert_close, normal, randomize, run_code

import keras_xformer as kx
from keras_xformer.backend.inputs import known_inputs
from keras_xformer.exporting import ExportError
from keras_xformer.exporting.traced.any_model import describe_model

IDS = np.array([[5, 6, 7, 0], [1, 2, 3, 4]])
TEXTS = ["The red cat!", "a big, big zebra and a dog", "猫"]

each_form = pytest.mark.parametrize("form", ["m.onnx", slow("m"), slow("m.tflite")])


def exported(model, path):
    kx.export(randomize(model), path)
    return kx.load(path)


def predict(model, inputs):
    return model.predict(inputs, verbose=0)


def shapes_of(model):
    return [spec.shape for spec in describe_model(model, None).inputs]


class Chain(keras.Model):
    """A subclassed model of the given layers and functions, called once on `inputs`."""

    def __init__(self, inputs, *steps):
        super().__init__()
        self.steps = list(steps)
        self(inputs)

    def call(self, x, training=None):
        for step in self.steps:
            x = step(x)
        return x


class ChainWithoutTraining(Chain):
    def call(self, x):
        return super().call(x)


class DoubledInTraining(keras.Layer):
    def call(self, x, training=True):
        return 2 * x if training else x


def functional(inputs, *steps):
    x = inputs
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x)


def augmentation():
    return [layers.RandomFlip(), layers.RandomRotation(0.2), DoubledInTraining()]


IMAGES = normal(2, 6, 6, 1)
AUGMENTED = {
    "functional": lambda: functional(keras.Input((6, 6, 1)), *augmentation()),
    "sequential": lambda: keras.Sequential([keras.Input((6, 6, 1)), *augmentation()]),
    "nested": lambda: functional(keras.Input((6, 6, 1)), keras.Sequential(augmentation())),
    "subclassed": lambda: Chain(IMAGES, keras.Sequential(augmentation())),
}


@pytest.mark.parametrize("style", slow_except(["nested"], AUGMENTED))
@each_form
def test_layers_that_train_by_default_are_off(tmp_path, style, form):
    model = AUGMENTED[style]()
    assert_close(predict(model, IMAGES), IMAGES)
    assert_close(exported(model, tmp_path / form).predict(IMAGES), IMAGES)


@pytest.mark.slow
@each_form
def test_layers_that_draw_numbers_which_inference_does_not_use(tmp_path, form):
    steps = [layers.RandAugment(), layers.RandomGrayscale(), layers.RandomHue(0.1), layers.MixUp()]
    model, images = functional(keras.Input((6, 6, 3)), *steps), abs(normal(2, 6, 6, 3))
    assert_close(exported(model, tmp_path / form).predict(images), images)


def test_a_call_that_does_not_take_training(tmp_path, capsys):
    model = ChainWithoutTraining(IMAGES, DoubledInTraining())
    assert_close(exported(model, tmp_path / "a.onnx").predict(IMAGES), predict(model, IMAGES))
    assert "random" not in capsys.readouterr().err

    model = ChainWithoutTraining(IMAGES, layers.RandomFlip())
    assert_close(exported(model, tmp_path / "b.onnx").predict(IMAGES), IMAGES)
    assert "the argument `training=None`" in capsys.readouterr().err


def test_an_own_predict_step_is_exported(tmp_path):
    class Squared(Chain):
        def predict_step(self, data):
            return super().predict_step(data) ** 2

    assert_close(exported(Squared(IMAGES, ops.abs), tmp_path / "m.onnx").predict(IMAGES), IMAGES**2)


def test_a_graph_that_differs_from_predict_is_refused(tmp_path):
    model = Chain(IMAGES, lambda x: x + tf.executing_eagerly())
    with pytest.raises(ExportError, match="disagrees with the model"):
        kx.export(model, tmp_path / "m.onnx")
    x = keras.Input((4,))
    with pytest.raises(ExportError, match="draws random numbers"):
        kx.export(keras.Model(x, layers.Dropout(0.5)(x, training=True)), tmp_path / "m.onnx")


def embedded():
    return [layers.Embedding(10, 4), layers.GlobalAveragePooling1D()]


def called(model, inputs):
    model(inputs)
    return model


def patches():
    return [layers.Conv2D(4, 2, 2), layers.GlobalAveragePooling2D()]


SERIES, SOUND = normal(2, 20, 3), normal(2, 300)
SIZES = {
    "image": (lambda: functional(keras.Input((16, 16, 3)), *patches()), (16, 16, 3)),
    "any_image": (
        lambda: functional(keras.Input((None, None, 3)), layers.Conv2D(2, 32, 32)),
        ("length", "axis_2", 3),
    ),
    "ids": (lambda: functional(keras.Input((4,), dtype="int32"), *embedded()), (4,)),
    "sequential": (lambda: keras.Sequential([keras.Input((4,)), *embedded()]), (4,)),
    "batch": (lambda: keras.Sequential([keras.Input(batch_shape=(2, 4)), *embedded()]), (4,)),
    "called": (lambda: called(keras.Sequential(embedded()), IDS), ("length",)),
    "built": (lambda: called(keras.Sequential(embedded()), keras.Input((4,))), ("length",)),
    "own_image": (lambda: Chain(IMAGES, *patches()), (6, 6, 1)),
    "own_grey": (lambda: Chain(IMAGES[..., 0], lambda x: x[..., None], *patches()), (6, 6)),
    "own_series": (lambda: Chain(SERIES, layers.Conv1D(2, 3)), ("length", 3)),
    "own_logarithm": (lambda: Chain(SERIES, ops.log), ("length", 3)),
    "own_flattened": (
        lambda: Chain(SERIES, layers.Conv1D(2, 8, 8), layers.Flatten(), layers.Dense(1)),
        (20, 3),
    ),
    "own_table": (
        lambda: Chain(normal(1, 32, 3), layers.Conv1D(2, 8, 8, "same"), lambda x: x + normal(4, 2)),
        (32, 3),
    ),
    "own_few_positions": (
        lambda: Chain(normal(1, 2, 4), kx.PositionalEncoding(max_length=3)),
        ("length", 4),
    ),
    "own_patches": (lambda: Chain(SERIES, layers.Reshape((-1, 6))), (20, 3)),
    "own_features": (lambda: Chain(SERIES[:, 0], lambda x: x[..., None]), (3,)),
    "own_sound": (lambda: Chain(SOUND, layers.MelSpectrogram(64, 32)), ("length",)),
}


@pytest.mark.parametrize("case", SIZES)
def test_which_sizes_stay(case):
    make, shape = SIZES[case]
    assert shapes_of(make()) == [("batch", *shape)]


def test_one_input_may_vary_while_another_cannot():
    embedding, dense = keras.Sequential(embedded()), layers.Dense(4)
    model = Chain([IDS, SERIES], lambda x: embedding(x[0]) + dense(ops.reshape(x[1], (-1, 60))))
    assert shapes_of(model) == [("batch", "input_0_length"), ("batch", 20, 3)]


@pytest.mark.parametrize(("case", "declared"), [("sequential", True), ("called", False)])
def test_a_file_tells_whether_a_sequential_model_declared_its_input(tmp_path, case, declared):
    SIZES[case][0]().save(tmp_path / "m.keras")
    assert known_inputs(kx.load(tmp_path / "m.keras")).declared is declared


@pytest.mark.slow
def test_sizes_from_another_backend(tmp_path):
    code = """
        import keras, keras_xformer as kx
        model = keras.Sequential([keras.layers.Embedding(10, 4)])
        model.build((None, 4))
        kx.export(model, "m.onnx")
        print(kx.load("m.onnx").predict([[1, 2]]).shape)
    """
    assert run_code(code, cwd=tmp_path, KERAS_BACKEND="jax").strip() == "(1, 2, 4)"


@each_form
def test_declared_sizes_and_named_outputs(tmp_path, form):
    frames = keras.Input((3, 4, 4, 1), name="frames")
    x = layers.TimeDistributed(layers.Conv2DTranspose(2, 2, 2))(frames)
    x = layers.TimeDistributed(layers.Flatten())(x)
    outputs = [layers.Dense(2, name="urgency")(x), layers.Dense(3, name="topic")(x), x + 1]
    model, batch = keras.Model(frames, outputs), normal(2, 3, 4, 4, 1)
    loaded = exported(model, tmp_path / form)
    found = loaded.predict(batch)
    assert list(found) == ["urgency", "topic", "output_2"]
    assert set(loaded.engine.run({"frames": batch})) == set(found)
    for got, expected in zip(found.values(), predict(model, batch), strict=True):
        assert_close(got, expected)
    with pytest.raises(ValueError, match=r"shape \(batch, 3, 4, 4, 1\), but has \(2, 2, 4, 4, 1\)"):
        loaded.predict(batch[:, :2])


@pytest.mark.slow
@each_form
def test_a_chain_of_transposed_convolutions(tmp_path, form):
    steps = [layers.Conv2DTranspose(2, 3, 2, "same"), layers.Conv2DTranspose(1, 3, 2)]
    for model in (functional(keras.Input((6, 6, 1)), *steps), Chain(IMAGES, *steps)):
        assert_close(exported(model, tmp_path / form).predict(IMAGES), predict(model, IMAGES))


def test_the_names_of_outputs(tmp_path):
    def names(model):
        return list(describe_model(model, None).outputs)

    pair, x = collections.namedtuple("Pair", "mean spread"), keras.Input((3,), name="x")
    assert names(keras.Sequential([x, layers.Dense(1, name="price")])) == ["price"]
    assert names(keras.Sequential([x, layers.LayerNormalization()])) == ["output_0"]
    assert names(Chain(SERIES, lambda x: pair(x, x))) == ["mean", "spread"]
    assert names(Chain(SERIES, lambda x: {"a": {"b": x}, "c": [x, x]})) == ["a_b", "c_0", "c_1"]
    head = layers.Dense(1, name="head")
    assert names(keras.Model(x, [head(x), head(-x), x])) == ["head_0", "head_1", "output_2"]
    with pytest.raises(ExportError, match="cannot both be named `x`"):
        kx.export(keras.Model(x, {"x": -x}), tmp_path / "m.onnx")


SPECTROGRAMS = {
    "mel": lambda: [layers.MelSpectrogram(400, 160, num_mel_bins=8), layers.Permute((2, 1))],
    "default_mel": lambda: [layers.MelSpectrogram(), layers.Permute((2, 1))],
    "convolved": lambda: [layers.Reshape((-1, 1)), layers.STFTSpectrogram("log", 64, 32)],
    "uncentred": lambda: [lambda x: ops.concatenate(ops.stft(x, 48, 20, 64, center=False), -1)],
    "magnitude": lambda: [layers.Lambda(lambda x: tf.abs(tf.signal.stft(x, 48, 20)))],
}


@pytest.mark.parametrize("case", slow_except(["mel"], SPECTROGRAMS))
def test_a_spectrogram_in_front_of_blocks(tmp_path, case):
    steps = [*SPECTROGRAMS[case](), layers.Dense(4), kx.EncoderBlock(2, 4, activation="gelu")]
    if case == "default_mel":
        model = Chain(normal(1, 4000), *steps)
    else:
        model = functional(keras.Input((None,)), *steps)
    loaded = exported(model, tmp_path / "m.onnx")
    onnx.checker.check_model(proto := onnx.load(tmp_path / "m.onnx"), full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    tone = np.sin(np.arange(5000, dtype="float32") / 7)[None] + 0.01 * normal(1, 5000)
    for sound in (normal(2, 1777), tone):
        assert_close(loaded.predict(sound), predict(model, sound), 1e-3)


@pytest.mark.parametrize("length", [30, slow(64), slow(45)])
def test_a_fourier_transform_equals_numpys(tmp_path, length):
    model = functional(keras.Input((2, 40)), lambda x: list(ops.rfft(x, length)))
    real, imaginary = exported(model, tmp_path / "m.onnx").predict(x := normal(3, 2, 40)).values()
    assert_close(real + 1j * imaginary, np.fft.rfft(x, length))


def reader(**options):
    vectorization = layers.TextVectorization(**options)
    vectorization.adapt(["the red cat", "a big dog and a cat"])
    embedding = layers.Embedding(vectorization.vocabulary_size(), 4, mask_zero=True)
    return [vectorization, embedding, kx.EncoderBlock(2, 4), layers.GlobalAveragePooling1D()]


READERS = {
    "functional": lambda: functional(keras.Input((1,), dtype="string"), *reader()),
    "sequential": lambda: called(
        keras.Sequential(reader(output_sequence_length=5)), tf.constant(TEXTS)
    ),
    "subclassed": lambda: Chain(tf.constant(TEXTS), *reader(split="character")),
    "own_cleaning": lambda: Chain(tf.constant(TEXTS), tf.strings.strip, *reader()),
    "weighted": lambda: Chain(tf.constant(TEXTS), reader(output_mode="tf_idf", ngrams=2)[0]),
}


@pytest.mark.parametrize("style", slow_except(["functional"], READERS))
def test_a_saved_model_takes_the_strings_of_text_vectorization(tmp_path, style):
    model = READERS[style]()
    loaded = exported(model, tmp_path / "m")
    assert_close(loaded.predict(TEXTS), predict(model, tf.constant(TEXTS)))
    with pytest.raises(ValueError, match="`text` must hold strings"):
        loaded.predict([1, 2])
    for name in ("m.onnx", "m.tflite"):
        with pytest.raises(ExportError, match=r"takes strings.*SavedModel.*TextVectorization"):
            kx.export(model, tmp_path / name)


@pytest.mark.slow
def test_lookups_of_several_inputs_and_of_the_output_in_a_new_process(tmp_path):
    colours = layers.StringLookup(vocabulary=["red", "green"], num_oov_indices=0)
    years = layers.IntegerLookup(vocabulary=[1990, 2020], num_oov_indices=0)
    labels = layers.StringLookup(vocabulary=["a", "b", "c"], num_oov_indices=0, invert=True)
    colour = keras.Input((1,), dtype="string", name="colour")
    year = keras.Input((1,), dtype="int64", name="year")
    kx.export(keras.Model([colour, year], labels(colours(colour) + years(year))), tmp_path / "m")
    code = """
        import tensorflow as tf
        served = tf.saved_model.load("m").serve([["red"], ["green"]], [[2020], [2020]])
        print(served["output_0"].numpy().tolist())
    """
    assert run_code(code, cwd=tmp_path).strip() == "[[b'b'], [b'c']]"


@pytest.mark.parametrize("length", [5, None])
def test_a_float_mask_over_pairs_as_an_input(length, tmp_path):
    ids, allowed = keras.Input((length,), dtype="int32"), keras.Input((length, length))
    outputs = kx.EncoderBlock(2, 4)(keras.layers.Embedding(9, 8)(ids), attention_mask=allowed)
    model, inputs = (
        keras.Model([ids, allowed], outputs),
        [np.array([[3, 1, 4, 1, 5]]), np.tri(5)[None]],
    )
    kx.export(model, tmp_path / "m.onnx")
    assert_close(kx.load(tmp_path / "m.onnx").predict(inputs), model(inputs), 1e-4)
