"""A network that has only `call` gets a KV cache where that is right. A faulty one is refused."""

import keras
import numpy as np
import own_networks as own
import pytest
from keras import ops
from marks import rehearsal, rehearsed_on_jax, slow_except
from networks import PlainDecoder, PlainNetwork
from support import SMALL, array, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.decoding.searches import has_cache
from keras_xformer.generation.options import SearchOptions

pytestmark = pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")

BACKEND, SIZE, START = keras.config.backend(), len(tokenizer()), tokenizer().start_id
SOURCES = [[5, 6, 7, 8, 9, 2], [11, 2], [9, 4, 2]]
LONG = {"num_beams": 2, "min_new_tokens": 12, "max_new_tokens": 12}


def assert_right(model):
    """Each result must have the score that one plain pass over it gives, with its source alone."""
    if isinstance(model, kx.Translator):
        found, cases = model.translate_ids(SOURCES, **LONG), [(x, [START]) for x in SOURCES]
    else:
        prompts = [x[:-1] for x in SOURCES]
        found, cases = model.generate_ids(prompts, **LONG), [(None, x) for x in prompts]
    for (source, given), ids, score in zip(cases, *found, strict=True):
        assert score == pytest.approx(own.score_of(model.network, source, given, ids), abs=1e-4)


def task(target, source=None):
    kind = kx.LanguageModel if source is None else kx.Translator
    return kind(tokenizer(), network=own.drawn(SIZE, target, source), max_length=24)


def draw(seed):
    random = np.random.default_rng(seed)
    table = [own.CACHEABLE, own.CACHEABLE | own.MIXING, own.ON_TARGET][seed % 3]
    target = [*map(str, random.choice(list(table), random.integers(1, 3)))]
    source = [*map(str, random.choice(list(own.ON_SOURCE if seed % 4 == 1 else own.MASKED), 2))]
    return [*target, "block"], None if seed % 4 == 0 else source


USUAL = range({"tensorflow": 9, "torch": 6, "jax": 2}[BACKEND])
FURTHER = [rehearsal(seed) for seed in range(len(USUAL), 3 * len(USUAL))]


@pytest.mark.parametrize("seed", [*slow_except([0, 1], USUAL), *FURTHER])
def test_a_drawn_network_is_cached_and_right_or_uncached_and_right_or_refused(seed):
    target, source = draw(seed)
    model = task(target, source)
    model.compile("sgd")
    data = word_pairs(2)[: 1 if source is None else 2]
    if {*target} & {*own.LEAKING}:
        with pytest.raises(ValueError, match="depend on later target tokens"):
            model.fit(*data)
        return
    if {*(source or ())} & {*own.UNMASKED}:
        with pytest.raises(ValueError, match="Padding changes the network's outputs"):
            model.fit(*data)
    else:
        model._probed().refuse_faults()
    assert has_cache(model._decoder()) == ({*target} <= {*own.CACHEABLE})
    assert_right(model)


@pytest.mark.skipif(
    BACKEND == "jax", reason="The drawn networks stand for it, as it compiles each."
)
@pytest.mark.parametrize("part", slow_except(["llama", "band", "unordered"], own.ON_TARGET))
def test_what_the_probe_finds_of_each_part(part):
    probe = task([part], ["block"])._probed()
    assert probe.sees_later_tokens == (part in own.LEAKING)
    assert has_cache(probe.decoder) == (part in own.CACHEABLE)
    assert not probe.sees_padding


@pytest.mark.skipif(BACKEND == "jax", reason="Its loop is traced, so nothing can be counted.")
def test_each_token_is_read_once(monkeypatch):
    model = kx.Translator(tokenizer(), network=PlainNetwork(SIZE))
    network, tokens = model.network, {}
    model._decoder()

    def count(name, layer):
        def call(x, **_):
            tokens[name] = tokens.get(name, 0) + x.shape[0]
            return type(layer).call(layer, x)

        monkeypatch.setitem(vars(layer), "call", call)

    count("encoder", network.encoder.self_attention.key_dense)
    count("context", network.decoder.context_attention.key_dense)
    count("decoder", network.decoder.self_attention.key_dense)
    model.infer(ops.array(SOURCES[:1]), SearchOptions(3, max_new_tokens=10, min_new_tokens=10))
    # One token for the start, and one for the first step, in which all beams are alike.
    assert tokens == {"encoder": 6, "context": 6, "decoder": 2 + 9 * 3}


@rehearsed_on_jax
@pytest.mark.slow
def test_the_cache_goes_when_new_weights_mix_positions(capsys):
    model = task(["convolution", "block"], ["dense"])
    kernel = model.network.on_target[0].layer.kernel
    values = array(kernel)
    kernel.assign(0 * values)
    assert_right(model)
    assert has_cache(model._decoder()) and not capsys.readouterr().err
    kernel.assign(values)
    assert_right(model)
    assert "reads the whole target again" in capsys.readouterr().err


@rehearsed_on_jax
@pytest.mark.slow
def test_inherited_cache_methods_do_not_skip_a_changed_call():
    class Tempered(kx.EncoderDecoder):
        def call(self, inputs, training=None):
            return super().call(inputs, training) * 3

    network = randomize(Tempered(SIZE, *list(SMALL.values())[:4]))
    model = kx.Translator(tokenizer(), network=network, max_length=24)
    assert_right(model)
    assert has_cache(model._decoder())


@pytest.mark.slow
def test_a_language_model_is_right_when_its_window_moves_and_step_by_step():
    model = kx.LanguageModel(tokenizer(), network=PlainDecoder(SIZE))
    text, cache = [5, 6, 7], model.new_cache()
    randomize(model)
    written = model.generate_ids([text], min_new_tokens=9, max_new_tokens=9)[0][0].tolist()
    for token in written:
        window = text[max(len(text) - 7, 0) // 2 * 2 :]  # Its 8 positions move on by 2.
        expected = own.log_probabilities(model.network, None, window)[-1]
        assert token == expected[3:].argmax() + 3
        logits = model.next_logits([window], cache)[0]
        assert logits - np.logaddexp.reduce(logits) == pytest.approx(expected, abs=1e-4)
        text.append(token)
    assert cache.lengths == [len(window)]


class Unmasked(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(SIZE, 8, mask_zero=True)
        self.block = kx.EncoderBlock(2, 8)

    def call(self, ids):
        return self.block(self.embedding(ids) * 8)


@rehearsed_on_jax
def test_an_encoder_that_padding_disturbs_reads_one_text_at_a_time():
    model, texts = (
        kx.Classifier(tokenizer(), ["a", "b"], network=Unmasked()),
        ["cat", "big red dog"],
    )
    alone = [array(model(np.array([tokenizer().encode(x)], "int32")))[0] for x in texts]
    np.testing.assert_allclose(model.predict(texts), alone, atol=1e-5)
    np.testing.assert_allclose(
        model.probabilities(texts), array(ops.softmax(np.array(alone))), 1e-4
    )
    model.compile()
    with pytest.raises(ValueError, match=r"Id 0 pads.*input_scale"):
        model.train_on_batch(np.ones((1, 2), "int32"), np.zeros(1))


@rehearsed_on_jax
@pytest.mark.slow
def test_dropout_that_stays_on_is_not_taken_for_a_fault():
    network = own.drawn(SIZE, ["block"], ["block"])
    noise = keras.layers.Dropout(0.5)
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    noisy = keras.Model(inputs, noise(network(inputs), training=True))
    probe = kx.Translator(tokenizer(), network=noisy)._probed()
    assert not (probe.sees_padding or probe.sees_later_tokens)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "int8"])
@rehearsed_on_jax
@pytest.mark.slow
def test_rounding_is_not_taken_for_a_fault(precision, policy):
    policy("float32" if precision == "int8" else precision)
    model = kx.Translator(tokenizer(), network=PlainNetwork(SIZE))
    if precision == "int8":
        model.quantize("int8")
    model._probed().refuse_faults()
    assert has_cache(model._decoder())
