"""The shorter ways of training give what the plain ones do."""

import keras
import numpy as np
import pytest
from keras import ops
from support import array, assert_close, gradients, normal, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.backend import NAME, devices, jax_gpu, kernels
from keras_xformer.layers import multi_head_base
from keras_xformer.layers.attention import attend, causal_mask, flash_attend, merge_masks
from keras_xformer.layers.norm_and_dropout import Dropout, LayerNorm
from keras_xformer.training.finite import check_weights
from keras_xformer.training.recipe import PlannedSchedule, RecipeAdamW

# Padding on the right, on the left, in the middle, and throughout.
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


@pytest.fixture
def flash(monkeypatch):
    """Turns the fused path on or off, on any backend, and lists the calls of the kernel."""
    calls, kernel = [], ops.dot_product_attention

    def watched(*arguments, **options):
        calls.append((arguments[0].shape[-1], options))
        return kernel(*arguments, **options)

    def switch(on):
        monkeypatch.setattr(multi_head_base, "has_flash_attention", lambda dtype: on)
        return calls

    monkeypatch.setattr(kernels, "_SHORTEST_FOR_CUDNN", 1)
    monkeypatch.setattr(ops, "dot_product_attention", watched)
    return switch


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("options", [{}, {"num_key_value_heads": 2, "head_dim": 8}])
def test_flash_attention_equals_the_explicit_path(flash, masked, options):
    block = kx.DecoderBlock(4, 7, dropout=0.0, positions=kx.RotaryPositions(), **options)
    x, context = normal(4, 5, 24), normal(4, 3, 11)
    masks = {"inputs_mask": MASK, "context_mask": MASK[:, :3]} if masked else {}
    block.build(x.shape, context.shape)
    randomize(block)

    def run(x, context):
        return block(x, context, **masks, training=True)

    results = []
    for on in (False, True):
        calls = flash(on)
        results.append([run(x, context), *gradients(run, x, context)])
        assert bool(calls) == on
    for fused, explicit in zip(*results, strict=True):
        assert_close(fused, explicit, 2e-5)
    # A mask would turn the kernel off, and so would an odd size.
    assert [given["is_causal"] for _, given in calls[:2]] == [True, False]
    assert all("mask" not in given and (size % 8 == 0 or not masked) for size, given in calls)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(
    ("length", "key_length", "causal"),
    [(5, 5, True), (4, 4, True), (5, 5, False), (4, 4, False), (3, 4, False), (4, 5, False)],
)
def test_odd_lengths_reach_the_kernel_as_even_ones(monkeypatch, length, key_length, causal, masked):
    lengths, kernel = set(), ops.dot_product_attention

    def watched(queries, keys, values, **options):
        lengths.update(x.shape[1] for x in (queries, keys, values))
        return kernel(queries, keys, values, **options)

    monkeypatch.setattr(ops, "dot_product_attention", watched)
    monkeypatch.setattr(kernels, "NEEDS_EVEN_LENGTHS", True)
    keys, values = normal(2, 4, 2, key_length, 8)
    inputs = [ops.convert_to_tensor(x) for x in (normal(4, 2, length, 8), keys, values)]
    padding = merge_masks(MASK[:, :key_length] if masked else None)
    mask = merge_masks(padding, causal_mask(length, key_length, 0) if causal else None)

    def fused(*inputs):
        return flash_attend(*inputs, padding, causal)

    def explicit(*inputs):
        return attend(*inputs, mask, lambda x: x)[0]

    results = ([run(*inputs), *gradients(run, *map(array, inputs))] for run in (fused, explicit))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2e-5)
    assert lengths and lengths <= {4, 6}


@pytest.mark.skipif(NAME != "jax", reason="Only JAX chooses by length.")
def test_only_long_queries_or_keys_take_the_kernel(flash, monkeypatch):
    calls, block = flash(True), kx.DecoderBlock(2, 4)
    monkeypatch.setattr(kernels, "_SHORTEST_FOR_CUDNN", 6)
    block(normal(1, 5, 8), normal(1, 5, 8))
    assert not calls
    block(normal(1, 5, 8), normal(1, 6, 8))
    assert [given["is_causal"] for _, given in calls] == [False]

    class Wrapper(keras.Layer):  # Keras finds its shape by calling it with symbols as lengths.
        def call(self, x):
            return block(x, x)

    unknown = keras.Input((None, 8))
    assert Wrapper()(unknown).shape == unknown.shape


def test_flash_attention_hides_padding_in_half_precision(flash):
    layer = kx.MultiHeadSelfAttention(2, dtype="mixed_bfloat16")
    x = normal(4, 5, 16)
    flash(True)
    loud = np.where(MASK[..., None], x, 100 * x)
    assert_close(*(array(layer(v, mask=MASK)).astype(float)[MASK] for v in (x, loud)), 0)


def test_what_the_kernel_cannot_do_takes_the_explicit_path(flash):
    calls, x = flash(True), normal(4, 5, 8)
    kx.MultiHeadSelfAttention(2, dropout=0.5)(x, training=True)
    kx.MultiHeadSelfAttention(2, positions=kx.RelativePositionBias())(x)
    kx.MultiHeadSelfAttention(2)(x, attention_mask=np.eye(5, dtype=bool))
    assert kx.EncoderBlock(2, 4).attention_weights(x).shape == (4, 2, 5, 5)
    assert not calls


@pytest.mark.parametrize("center", [True, False])
def test_the_norm_in_training_is_that_of_keras(center):
    x, layers = (
        normal(3, 5, 7),
        [LayerNorm(center=center), keras.layers.LayerNormalization(center=center)],
    )
    results = []
    for layer in layers:
        layer.build(x.shape)
        randomize(layer)

        def run(x, *weights, layer=layer):
            return layer.stateless_call(list(weights), [], x, training=True)[0]

        results.append([run(x, *layer.get_weights()), *gradients(run, x, *layer.get_weights())])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_dropout_drops_its_share_and_keeps_the_mean():
    layer, x = Dropout(0.3), np.ones((3, 333, 101), "float32")
    first, second = (array(layer(x, training=True)) for _ in range(2))
    assert np.unique(first) == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.006)
    of_another_layer = array(Dropout(0.3)(x, training=True))
    for other in (second, of_another_layer, np.roll(first, 1), np.roll(first, 1, axis=0)):
        assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.09, abs=0.004)
    assert_close(layer(x), x, 0)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_written_out_gradient_of_the_loss(smoothing):
    logits, labels = 3 * normal(2, 3, 7), np.array([[1, 6, 0], [2, 2, 3]])
    real = np.float32(labels > 0)

    def theirs(x):
        each = keras.losses.categorical_crossentropy(np.eye(7)[labels], x, True, smoothing)
        return ops.sum(ops.multiply(each, real)) / 5

    def ours(x):
        return kx.TokenCrossentropy(smoothing)(labels, x)

    assert_close(ours(logits), theirs(logits))
    assert_close(*gradients(ours, logits), *gradients(theirs, logits))


@pytest.fixture
def jax_on_a_gpu(monkeypatch):
    if NAME != "jax":
        pytest.skip("It is about JAX.")
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("H100", True)])


def test_triton_is_off_unless_the_user_decides_or_xla_lacks_the_option(jax_on_a_gpu, monkeypatch):
    assert jax_gpu.compiler_options() == {"xla_gpu_enable_triton_gemm": False}
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
        assert jax_gpu.compiler_options() == {}
    monkeypatch.setattr(jax_gpu, "_TRITON_MATMULS", "xla_gpu_option_that_is_gone")
    assert jax_gpu.compiler_options() == {}


def test_on_a_gpu_each_shape_is_compiled_once_and_before_the_first_step(jax_on_a_gpu):
    import jax

    events, dtypes = [], set()

    def on_compile(event, seconds, fun_name=None):
        if event.endswith("backend_compile_duration") and fun_name == "jit(step)":
            events.append("compile")

    class Network(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.table = keras.layers.ReversibleEmbedding(
                len(tokenizer()), 4, dtype=self.dtype_policy
            )

        def call(self, ids, training=None):
            logits = self.table(self.table(ids[1]), reverse=True)
            dtypes.add((bool(training), str(logits.dtype)))
            return logits

    model = kx.Translator(tokenizer(), network=Network())
    model.compile(keras.optimizers.SGD(1.0))
    dtypes.clear()
    texts = ["red", "red cat " * 8] * 2
    steps = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: events.append("step")
    )
    dataset, held_out = model.dataset(texts, texts, batch_size=2), (["red"], ["red"])
    jax.monitoring.register_event_duration_secs_listener(on_compile)
    try:
        history = model.fit(dataset, epochs=2, validation_data=held_out, callbacks=[steps])
    finally:
        jax.monitoring.unregister_event_duration_listener(on_compile)
    assert events == ["compile", "compile", "step", "step", "compile", "step", "step"]
    assert history.history["val_loss"][1] < history.history["val_loss"][0]
    assert dtypes == {(True, "bfloat16"), (False, "float32")}
    assert model.network.table.reverse_dtype is None


def test_on_a_gpu_a_weight_that_is_not_finite_is_named(jax_on_a_gpu):
    layer = keras.Layer()
    bias = layer.add_weight((2,), "zeros", name="bias")
    check_weights(layer)
    layer.add_weight((), keras.initializers.Constant(-np.inf), trainable=False)  # As a mask has.
    check_weights(layer)
    bias.assign([0, np.nan])
    with pytest.raises(ValueError, match="bias is not finite"):
        check_weights(layer)


@pytest.mark.parametrize("accumulation", [None, 2])
def test_the_default_optimizer_makes_the_updates_of_keras(accumulation):
    options = {"weight_decay": 0.05, "beta_2": 0.98, "gradient_accumulation_steps": accumulation}
    optimizers = [
        kind(PlannedSchedule(0.1, steps=4), global_clipnorm=1.0, **options)
        for kind in (RecipeAdamW, keras.optimizers.AdamW)
    ]
    optimizers[1]._learning_rate.batches_per_step = accumulation or 1
    weights = [keras.Variable(normal(3, 5), name="kernel") for _ in optimizers]
    for optimizer, weight in zip(optimizers, weights, strict=True):
        for step in range(4):
            optimizer.apply([ops.array(normal(3, 5, seed=step + 1))], [weight])
    assert np.abs(array(weights[0]) - normal(3, 5)).max() > 0.05
    assert_close(*weights, 1e-6)
