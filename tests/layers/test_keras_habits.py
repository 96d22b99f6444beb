"""What Keras users pass to any layer or model, and masks in other libraries' conventions."""

import keras
import numpy as np
import pytest
from keras import ops
from support import SMALL, TESTS, array, assert_close, normal, tokenizer

import keras_xformer as kx
from keras_xformer.layers.projection import projections

LAYERS = {
    "attention": lambda **options: kx.MultiHeadSelfAttention(2, **options),
    "encoder": lambda **options: kx.EncoderBlock(2, 8, **options),
    "decoder": lambda **options: kx.DecoderBlock(2, 8, cross_attention=False, **options),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def padding(*lengths):
    return np.arange(4) < np.array(lengths)[:, None]


@each_layer
def test_an_additive_mask_is_refused(make):
    layer, x, causal = make(), normal(3, 4, 8), np.tril(np.ones((4, 4), "float32"))
    for name, mask in (("attention_mask", causal), ("mask", padding(2, 4, 3).astype("float32"))):
        for call in (layer, layer.attention_weights):
            with pytest.raises(ValueError, match="true or 1 means attend"):
                call(x, **{name: (1 - mask) * -1e9})
        assert_close(layer(x, **{name: mask}), layer(x, **{name: mask > 0}))


def test_an_additive_mask_for_a_context_or_a_step_is_refused():
    block, x, context = kx.DecoderBlock(2, 8), normal(1, 2, 8), normal(1, 3, 8)
    additive = np.array([[0, 0, -np.inf]], "float32")
    with pytest.raises(ValueError, match="additive"):
        block(x, context, context_mask=additive)
    memory = block.project_context(ops.array(context))
    with pytest.raises(ValueError, match="additive"):
        block.step(ops.array(x), block.empty_cache(1), 0, memory, attention_mask=additive[:, 1:])


@each_layer
@pytest.mark.parametrize(
    "mask",
    [padding(2, 4, 3), padding(4, 2, 3, 1), padding(1, 1, 1, 4), padding(2, 4, 1, 3)[:, ::-1]],
)
def test_a_padding_mask_is_no_attention_mask(make, mask):
    with pytest.raises(ValueError, match=r"Give a padding mask, \(batch, length\), as `mask`"):
        make()(normal(len(mask), 4, 8), attention_mask=mask.copy())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_square_mask_for_as_many_texts_as_tokens():
    layer, x, causal = LAYERS["attention"](), normal(4, 4, 8), padding(1, 2, 3, 4)
    window = np.abs(np.arange(4) - np.arange(4)[:, None]) < 2
    others = (padding(0, 1, 2, 3), padding(3, 3, 3, 3), padding(1, 2, 0, 0), padding(2, 2, 0, 0))
    for mask in (causal, causal.T, window, padding(2), *others):
        assert_close(layer(x, attention_mask=mask), layer(x, attention_mask=mask[None]))
    with pytest.warns(UserWarning, match="could be either"):
        layer(x, attention_mask=padding(2, 2, 3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [padding(4, 2, 3, 1), np.triu(np.full((4, 4), -1e9, "f"), 1)])
def test_a_compiled_model_refuses_them_too(mask):
    x, given = keras.Input((4, 8)), keras.Input((4,), dtype=mask.dtype.name)
    model = keras.Model([x, given], LAYERS["attention"]()(x, attention_mask=given))
    with pytest.raises(Exception, match=r"additive mask|padding mask"):
        model.predict([normal(4, 4, 8), mask], verbose=0)


@pytest.mark.parametrize(
    "make", [*LAYERS.values(), lambda **x: kx.GatedFeedForward(8, use_bias=True, **x)]
)
def test_initializers_and_regularizers(make):
    layer = make(
        kernel_initializer=keras.initializers.RandomUniform(2, 3),
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L2(0.5),
        bias_regularizer="l1",
    )
    for built in (layer, type(layer).from_config(layer.get_config())):
        built(normal(1, 3, 8))
        kernels = np.array([array(x.kernel) for x in projections(built)])
        biases = np.array([array(x.bias) for x in projections(built)])
        assert 2 <= kernels.min() < kernels.max() <= 3
        assert len(np.unique(kernels[:, 0, 0])) == len(kernels)
        assert (biases == 1).all()
        penalty = 0.5 * np.square(kernels).sum() + 0.01 * biases.size
        assert float(array(sum(built.losses))) == pytest.approx(penalty, rel=1e-5)


def test_they_reach_cross_attention_and_a_learned_table_and_are_saved(tmp_path):
    x = keras.Input((3, 8))
    table = {"embeddings_initializer": "ones", "embeddings_regularizer": keras.regularizers.L1(2)}
    y = kx.PositionalEncoding("learned", max_length=5, **table)(x)
    weights = {"kernel_initializer": keras.initializers.Constant(2), "kernel_regularizer": "l2"}
    keras.Model(x, kx.DecoderBlock(2, 8, **weights)(y, x)).save(tmp_path / "m.keras")
    penalty = float(array(sum(kx.load(tmp_path / "m.keras").losses)))
    assert penalty == pytest.approx(2 * 5 * 8 + 0.01 * 2**2 * 10 * 8 * 8)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_keras_quantizes_our_projections_and_the_file_loads(tmp_path):
    model, texts = kx.load(TESTS / "golden/1/classifier.keras"), ["red cat", "big dog"]
    exact = model.probabilities(texts)
    model.quantize("int8")
    assert {x.base_kernel.dtype for x in projections(model)} == {"int8"}
    found = model.probabilities(texts)
    assert 0 < np.abs(found - exact).max() < 0.02
    model.save(tmp_path / "m.keras")
    assert_close(kx.load(tmp_path / "m.keras").probabilities(texts), found)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("kind", ["functional", "network"])
def test_any_quantized_model_of_our_layers_loads(kind, tmp_path):
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, kx.EncoderBlock(2, 8)(keras.layers.Embedding(9, 8)(ids)))
    model = kx.DecoderOnly(9, 1, 8, 2, 8) if kind == "network" else model
    x = np.array([[4, 5, 6]])
    exact = model(x)
    model.quantize("int8")
    assert {x.base_kernel.dtype for x in projections(model)} == {"int8"}
    assert_close(model(x), exact, 0.1)
    model.save(tmp_path / "m.keras")
    assert_close(kx.load(tmp_path / "m.keras")(x), model(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("adapters_first", [False, True])
def test_quantizing_beside_lora(adapters_first, tmp_path):
    model, x = kx.Classifier(tokenizer(), 2, **SMALL), np.array([[4, 5, 6]])
    steps = [lambda: model.quantize("int8"), lambda: model.enable_lora(2)]
    for step in reversed(steps) if adapters_first else steps:
        step()
    before = array(model(x))
    for layer in projections(model):
        layer.lora_kernel_b.assign(normal(*layer.lora_kernel_b.shape))
    assert np.abs(array(model(x)) - before).max() > 0.01
    model.save(tmp_path / "m.keras")
    assert_close(kx.load(tmp_path / "m.keras")(x), model(x))


def test_attention_maps_of_your_own_model():
    ids, block = keras.Input((None,), dtype="int32"), kx.EncoderBlock(2, 8)
    embedding = keras.layers.Embedding(len(tokenizer()), 8)
    model, row = keras.Model(ids, block(embedding(ids))), tokenizer().encode("red cat")
    (found,) = kx.attention_maps(model, "red cat", tokenizer=tokenizer()).values()
    assert found.keys == [" red", " cat", "</s>"]
    assert_close(found.layers[0], block.attention_weights(embedding(np.array([row])))[0])
    for given in (row, np.array([row])):
        assert kx.attention_maps(model, given)["encoder"].queries == [*map(str, row)]
    with pytest.raises(ValueError, match="give `tokenizer` too"):
        kx.attention_maps(model, "red cat")
    maps = kx.attention_maps(kx.EncoderDecoder(9, 1, 8, 2, 8), [[4, 5, 6], [1, 7]])
    assert maps["cross"].layers[0].shape == (2, 2, 3)
