"""What TensorFlow leaves out of a step, or does by other kernels, changes no result."""

import platform

import keras
import numpy as np
import pytest
from support import array, assert_close, normal, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.backend import kernels, onednn, private
from keras_xformer.layers.feed_forward import exact_gelu
from keras_xformer.networks.shapes import AssembledEncoder, StackInput
from keras_xformer.runtime import memory
from keras_xformer.training.finite import check_weights
from keras_xformer.training.recipe import PlannedSchedule, RecipeAdamW

if keras.config.backend() != "tensorflow":
    pytest.skip("These are TensorFlow's.", allow_module_level=True)

import tensorflow as tf

# Padding on the right, on the left, in the middle, and throughout.
IDS = np.array([[5, 6, 7, 0, 0], [0, 0, 8, 9, 5], [6, 0, 7, 0, 4], [0, 0, 0, 0, 0]], "int32")

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It needs oneDNN.")


@pytest.fixture
def default_environment(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    onednn.is_usable.cache_clear()
    yield
    onednn.is_usable.cache_clear()


def classifier(pooling="mean", **options):
    block = kx.EncoderBlock(2, 7, dropout=0.0, positions=kx.RotaryPositions(), **options)
    embedding = keras.layers.Embedding(len(tokenizer()), 12)
    network = AssembledEncoder(embedding, StackInput(), kx.Encoder([block]), pad_id=0)
    return randomize(kx.Classifier(tokenizer(), ["a", "b"], network=network, pooling=pooling))


def outputs_and_gradients(model, training):
    with tf.GradientTape() as tape:
        outputs = model(IDS, training=training)
        total = tf.reduce_sum(outputs * normal(*outputs.shape))
    return [outputs, *map(tf.convert_to_tensor, tape.gradient(total, model.trainable_weights))]


def rows_given_to(layer, monkeypatch):
    rows, call = [], layer.call
    monkeypatch.setattr(layer, "call", lambda x, **_: rows.append(x.shape[0]) or call(x))
    return rows


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_training_skips_padding_and_gives_the_same_gradients(pooling, monkeypatch):
    model = classifier(pooling, num_key_value_heads=1)
    traced = tf.function(lambda: outputs_and_gradients(model, True), autograph=False)()
    rows = rows_given_to(model.network.encoder.blocks[0].self_attention.key_dense, monkeypatch)
    eager, plain = (outputs_and_gradients(model, training) for training in (True, False))
    assert rows == [9 + 2, 20]  # Each row keeps its first place.
    for found in (traced, eager):
        for actual, expected in zip(found, plain, strict=True):
            assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("options", [{"drop_path": 0.1}, {"norm": keras.layers.BatchNormalization}])
def test_what_depends_on_rows_keeps_its_padding(options, monkeypatch):
    model = classifier(**{name: x() if callable(x) else x for name, x in options.items()})
    rows = rows_given_to(model.network.encoder.blocks[0].self_attention.key_dense, monkeypatch)
    model(IDS, training=True)
    assert rows == [20]


@on_x86
@pytest.mark.parametrize("stack", [(), (2, 11)])
def test_the_matmul_of_onednn_has_first_and_second_gradients(stack):
    def derivatives(matmul, a, b):
        with tf.GradientTape() as outer:
            outer.watch([a, b])
            with tf.GradientTape() as inner:
                inner.watch([a, b])
                product = tf.sin(matmul(a, b, transpose_b=True))
            first = inner.gradient(product, [a, b])
            total = sum(map(tf.nn.l2_loss, first))
        return [product, *first, *outer.gradient(total, [a, b])]

    a, b = (tf.constant(0.3 * normal(*stack, rows, 5)) for rows in (3, 7))
    found = tf.function(derivatives, autograph=False)(onednn.matmul, a, b)
    for actual, expected in zip(found, derivatives(tf.matmul, a, b), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("traced", [False, True])
def test_gelu_has_first_and_second_gradients(traced):
    def derivatives(gelu):
        x = tf.linspace(-9.0, 9.0, 37)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(gelu(x))
            first = inner.gradient(y, x)
        return y, first, outer.gradient(first, x)

    found = (tf.function(derivatives, autograph=False) if traced else derivatives)(exact_gelu)
    for actual, expected in zip(found, derivatives(tf.nn.gelu), strict=True):
        assert_close(actual, expected)


def test_grappler_is_off_inside_and_on_again_after():
    logarithm = tf.function(lambda x: tf.math.log(1 + x), autograph=False)
    with private.without_grappler():
        assert logarithm(tf.constant([1e-10])) == 0
    assert logarithm(tf.constant([1e-10])) > 0  # Grappler has made it `log1p`.


@on_x86
def test_onednn_is_named_only_to_learn_and_unless_it_is_turned_off(
    default_environment, monkeypatch
):
    def names_it(taped):
        def run(x):
            with tf.GradientTape() as tape:
                if taped:
                    return kernels.matmul(x, x, training=True)
                with tape.stop_recording():
                    return kernels.matmul(x, x, training=True)

        graph = tf.function(run, autograph=False).get_concrete_function(tf.eye(2)).graph
        return "_MklMatMul" in {operation.type for operation in graph.get_operations()}

    assert names_it(taped=True)
    assert not names_it(taped=False)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    onednn.is_usable.cache_clear()
    assert not names_it(taped=True)


def test_the_users_own_tuning_of_malloc_stands(monkeypatch):
    assert memory._may_tune.__wrapped__()
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    assert not memory._may_tune.__wrapped__()


def test_a_lookups_gradient_makes_the_update_of_a_dense_one():
    options = {"global_clipnorm": 1.0, "weight_decay": 0.5, "beta_2": 0.98}
    ours = RecipeAdamW(PlannedSchedule(0.1, steps=3), **options)
    theirs = keras.optimizers.AdamW(PlannedSchedule(0.1, steps=3), **options)
    weights = [[keras.Variable(normal(n, 3), name="kernel") for n in (7, 2)] for _ in range(2)]
    for step, rows in enumerate(([1, 1, 4], [0, 4, 4], [2, 3, 5])):
        sparse = tf.IndexedSlices(*map(tf.constant, (normal(3, 3, seed=step), rows, [7, 3])))
        other = tf.constant(normal(2, 3, seed=step))
        ours.apply([sparse, other], weights[0])
        theirs.apply([tf.convert_to_tensor(sparse), other], weights[1])
    for actual, expected in zip(*weights, strict=True):
        assert_close(actual, expected, 1e-6)


def test_a_second_fit_traces_nothing_and_follows_its_own_schedule(monkeypatch):
    model, traces, moves = classifier(), [], []
    compute = model._compute
    monkeypatch.setattr(model, "_compute", lambda *x: traces.append(x[1]) or compute(*x))
    model.compile(learning_rate=0.01)
    model.fit(["cat", "dog"], ["a", "b"], verbose=0)
    assert traces.count(True) == 1

    table = model.network.embedding.embeddings  # Only weight decay moves the rows of unused ids.
    unused = tokenizer().encode("Katze")[0]
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: moves.append(array(table)[unused].astype(float))
    )
    texts = word_pairs(12)[0]
    model.fit(texts, ["a", "b"] * 6, batch_size=3, verbose=0, callbacks=[watch])
    assert traces.count(True) == 1
    rates = [np.mean(1 - moves[i + 1] / moves[i]) / 0.05 for i in range(3)]
    assert rates == pytest.approx([0.01, 0.01, 0.0075], rel=0.01)


def test_a_tied_head_and_adapters_give_the_same_gradients():
    model = kx.LanguageModel(tokenizer(), num_layers=1, width=12, num_heads=2, dropout=0.0)
    model.enable_lora(3)
    model.network.embedding.embeddings.trainable = True
    randomize(model)
    traced = tf.function(lambda: outputs_and_gradients(model, True), autograph=False)()
    for actual, expected in zip(traced, outputs_and_gradients(model, False), strict=True):
        assert_close(actual, expected, 1e-4)


def test_a_large_weight_that_is_not_finite_is_named():
    layer = keras.Layer()
    table = layer.add_weight((400, 400), keras.initializers.Constant(1e38), name="table")
    check_weights(layer)  # Only its sum overflows.
    table.assign(np.pad([[np.nan]], (0, 399)))
    with pytest.raises(ValueError, match="table is not finite"):
        check_weights(layer)


def test_a_layer_that_is_frozen_between_two_fits_stays_as_it_is():
    model = classifier()
    model.compile(learning_rate=0.01)
    model.fit(["cat", "dog"], ["a", "b"], verbose=0)
    model.network.embedding.trainable = False
    before = array(model.network.embedding.embeddings)
    model.fit(["cat", "dog"], ["a", "b"], verbose=0)
    np.testing.assert_array_equal(array(model.network.embedding.embeddings), before)


def test_a_schedule_that_is_set_between_two_fits_is_followed():
    model = classifier()
    model.compile(learning_rate=0.01)
    model.fit(["cat", "dog"], ["a", "b"], verbose=0)
    model.optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.0, 1, 1.0)
    before = array(model.head.kernel)
    model.fit(["cat", "dog"], ["a", "b"], verbose=0)
    np.testing.assert_array_equal(array(model.head.kernel), before)


def test_fit_reads_its_batches_without_the_thread_that_tunes_tf_data(monkeypatch):
    options, start = [], tf.data.Dataset.__iter__
    monkeypatch.setattr(
        tf.data.Dataset, "__iter__", lambda x: options.append(x.options()) or start(x)
    )
    model = classifier()
    model.compile(run_eagerly=True)
    data = ["cat", "dog"], ["a", "b"]
    model.fit(*data, epochs=2, validation_data=data, verbose=0)
    assert len(options) >= 4
    assert {x.autotune.enabled for x in options} == {False}
