"""Canaries: each fails first when Keras changes something that `backend/private.py` relies on."""

import json
import zipfile

import keras
import numpy as np
import pytest
from keras import ops
from support import array

import keras_xformer as kx
from keras_xformer.backend import private
from keras_xformer.backend.copying import rebuilt

pytestmark = pytest.mark.every_backend


def test_the_order_of_layers_which_stored_lora_adapters_index():
    block = kx.EncoderBlock(2, 4, name="block")
    block.build((None, None, 4))
    names = [layer.name for layer in private.layers_of(block) if "dropout" not in layer.name]
    assert (
        names
        == """
        block self_attention output value key query self_attention_norm
        feed_forward output intermediate feed_forward_norm
    """.split()
    )


def test_the_states_of_dropout_are_found():
    layer = keras.layers.Dropout(0.5, seed=7)
    (state,) = private.seed_states(layer)
    layer(np.ones(4, "float32"), training=True)
    assert array(state).tolist() == [7, 1]


def test_masks_are_read_and_attached():
    x = keras.layers.Embedding(3, 1, mask_zero=True)(np.array([[1, 0]]))
    assert array(private.mask_of(x)).tolist() == [[True, False]]
    masked = private.with_mask(ops.array([[[2.0], [4.0]]]), private.mask_of(x))
    assert array(keras.layers.GlobalAveragePooling1D()(masked)).tolist() == [[2.0]]


def test_parts_are_marked_in_a_file_and_not_in_a_config(tmp_path):
    block = kx.EncoderBlock(2, 4, positions=kx.RotaryPositions())
    assert "shared_object_id" not in block.get_config()["positions"]
    keras.Sequential([keras.Input((3, 4)), block]).save(tmp_path / "m.keras")
    stored = json.loads(zipfile.ZipFile(tmp_path / "m.keras").read("config.json"))
    assert "shared_object_id" in stored["config"]["layers"][1]["config"]["positions"]


def test_a_shared_part_stays_shared_in_a_copy():
    positions = kx.RotaryPositions()
    stack = kx.Encoder([kx.EncoderBlock(2, 4, positions=positions) for _ in range(2)])
    first, second = rebuilt(stack, lambda: keras.saving.serialize_keras_object(stack)).blocks
    assert first.self_attention.positions is second.self_attention.positions is not positions


def test_keras_clips_through_the_hook():
    seen = []

    class Watched(private.AdamWWithHooks):
        def clip(self, gradients):
            seen.extend(clipped := super().clip(gradients))
            return clipped

    Watched(global_clipnorm=1.0).apply([ops.array([3.0, 4.0])], [keras.Variable([0.0, 0.0])])
    assert array(seen[0]) == pytest.approx([0.6, 0.8])


def test_keras_decays_through_the_hook():
    seen = []

    class Watched(private.AdamWWithHooks):
        def decay(self, variables):
            seen.extend(map(self.decays, variables))
            super().decay(variables)

    weights = [keras.Variable([1.0], name=name) for name in ("kernel", "bias")]
    optimizer = Watched(0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([ops.zeros(1)] * 2, weights)
    assert seen == [True, False]
    assert [array(x)[0] for x in weights] == [0.75, 1]


def test_callbacks_follow_a_metrics_direction():
    metric = keras.metrics.MeanSquaredError("mine")
    private.set_direction(metric, private.direction_of(keras.metrics.F1Score()))
    callback = keras.callbacks.EarlyStopping("mine")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss="mse", metrics=[metric])
    model.compute_metrics(None, ops.ones((1, 1)), ops.ones((1, 1)))
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, figure in enumerate([0.1, 0.3, 0.2]):
        callback.on_epoch_end(epoch, {"mine": figure})
    assert callback.best == 0.3


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="It asks TensorFlow.")
def test_tracing_for_xla_is_noticed():
    import tensorflow as tf

    for compiled in (False, True):
        traced = tf.function(lambda: tf.constant(private.under_xla()), jit_compile=compiled)
        assert bool(traced()) == compiled


def test_only_kernels_made_inside_begin_as_zeros():
    blocks = [kx.EncoderBlock(2, 4) for _ in range(2)]
    with private.zero_kernels():
        blocks[0].build((None, None, 4))
    blocks[1].build((None, None, 4))
    drawn = [{x.name for x in block.weights if array(x).any()} for block in blocks]
    assert drawn == [{"gamma"}, {"gamma", "kernel"}]
    assert array(blocks[0](np.ones((1, 2, 4), "float32"), training=True)).shape == (1, 2, 4)
