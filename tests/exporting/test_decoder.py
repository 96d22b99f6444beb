"""A built-in decoder's ONNX operators, its shortlist and a host's cache, against Keras."""

from types import SimpleNamespace

import keras
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from marks import slow
from support import SMALL, TESTS, assert_close, normal, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.exporting.direct import head, step_head
from keras_xformer.exporting.direct.builder import FLOAT, Builder
from keras_xformer.exporting.direct.built_in import has_built_in_decoder
from keras_xformer.generation import decoder
from keras_xformer.networks.shapes import AssembledDecoder, StackInput

CONTEXT = 32


def network(**options):
    parts = {"norm": kx.RMSNorm(), "positions": kx.RotaryPositions(50), "normalize_first": True}
    blocks = [
        kx.DecoderBlock(
            4,
            cross_attention=False,
            num_key_value_heads=2,
            feed_forward=kx.GatedFeedForward(24),
            **parts | options,
        )
        for _ in range(2)
    ]
    embedding = keras.layers.ReversibleEmbedding(len(tokenizer()), 32, tie_weights=False)
    return AssembledDecoder(embedding, StackInput(), kx.Decoder(blocks))


@pytest.fixture(scope="module")
def model():
    return randomize(kx.LanguageModel(tokenizer(), network=network(), max_length=CONTEXT))


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    """A step file with a shortlist."""
    path = tmp_path_factory.mktemp("decoder") / "m.onnx"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MIN_TOKENS": 0, "MIN_NUMBERS": 0, "_SHORTLIST": 8}.items():
            patch.setattr(step_head, name, value)
        model.export(path)
    return kx.load(path)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """Its file has the search and a shortlist inside."""
    path = tmp_path_factory.mktemp("translator") / "m.onnx"
    sizes = {"MIN_TOKENS": 0, "MIN_NUMBERS": 0, "_BLOCK": 2, "_SPARE": 0, "_LIKELY": 0.02}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in sizes.items():
            patch.setattr(head, name, value)
        randomize(kx.Translator(tokenizer(), **SMALL)).export(path, opset=18)
    assert [x.version for x in onnx.load(path).opset_import] == [18]
    return kx.load(path)


def prompts(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, len(tokenizer()), length).tolist() for length in lengths]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"temperature": 2.0, "seed": 4, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "num_beams": 2},
    ],
)
@pytest.mark.parametrize(("lengths", "new"), [((19, 1, 7, 18), 9), ((30, 2), 30), ((50, 45), 9)])
@pytest.mark.usefixtures("long_prompts")
def test_prompts_of_any_lengths_and_windows_that_move(model, exported, lengths, new, options):
    rows = [*prompts(*lengths), [2]]
    options = options | {"max_new_tokens": new, "min_new_tokens": 3}
    expected, found = (x.generate_ids(rows, shortlist=False, **options) for x in (model, exported))
    assert found[0].tolist() == expected[0].tolist()
    assert_close(found[1], expected[1], 1e-4)


@pytest.mark.parametrize(("lengths", "beams"), [(range(1, 21), 1), ((5,), 1), ((5, 9), 2)])
@pytest.mark.parametrize("name", ["exported", slow("translator")])
def test_the_shortlist_finds_the_same_tokens_with_nearly_the_same_scores(
    request, name, lengths, beams
):
    exported, options = request.getfixturevalue(name), {"max_new_tokens": 9, "num_beams": beams}
    search = exported.translate_ids if name == "translator" else exported.generate_ids
    short, whole = (search(prompts(*lengths), shortlist=x, **options) for x in (1, 0))
    assert short[0].tolist() == whole[0].tolist()
    assert 0 < np.abs(short[1] - whole[1]).max() < 5e-3


def run_shortlist(table, bias, x, count):
    """The head alone, as a file."""
    network = SimpleNamespace(
        embedding=keras.layers.ReversibleEmbedding(*table.shape), output_bias=keras.Variable(bias)
    )
    network.embedding.build()
    network.embedding.embeddings.assign(table)
    g = Builder.for_new_model("head")
    weights = {id(network.embedding.embeddings): table, id(network.output_bias): bias}
    layers = SimpleNamespace(
        g=g, network=network, variable=lambda x: g.weight(x.path, x.shape, weights[id(x)].view)
    )
    given = g.input("x", FLOAT, ("rows", "width"))
    found = head.Head(layers).shortlist(given, g.symbol([count]), x)
    g.model.graph.outputs.extend(symbol.value for symbol in found)
    session = onnxruntime.InferenceSession(ir.to_proto(g.model).SerializeToString())
    return session.run(None, {"x": x})


# From rows in which no token is likely, to rows in which the second's probability underflows.
@pytest.mark.parametrize(("sharpness", "tolerance"), [(0.01, 1e-4), (3, 1e-3), (300, 1e-2)])
def test_a_full_sized_shortlist_gives_the_best_log_probabilities(sharpness, tolerance):
    table, x = normal(8200, 64) / 8, normal(6, 64) * sharpness
    bias = normal(8200) * sharpness / 10
    scores, ids = run_shortlist(table, bias, x, 9)
    logits = x.astype(float) @ table.T + bias
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert ids.tolist() == np.argsort(-expected)[:, :9].tolist()
    assert np.abs(scores - np.take_along_axis(expected, ids, 1)).max() < tolerance


def test_the_rough_table_survives_channels_and_directions_that_dwarf_the_rest():
    random, sizes = np.random.default_rng(0), np.where(np.arange(64) < 2, 300, 1)
    table = random.normal(size=(999, 64)) + random.normal(size=(999, 1)) * 10 + 50
    x = (random.normal(size=(96, 64)) * sizes).astype("float32")
    table = (table / sizes).astype("float32")
    rough = head.rough_table(table, x)
    columns = (rough.levels * rough.scales)[:, :999]
    mixed = x @ rough.mixing
    step = np.abs(mixed).max(axis=1, keepdims=True) / 127
    found = np.round(mixed / step) * step @ columns + (x @ rough.common)[:, None]
    assert (found - x @ table.T).std() < 0.02 * (x @ table.T).std(axis=1).mean()
    expected = np.cov(columns)
    assert_close(rough.covariance / rough.covariance.trace(), expected / expected.trace(), 1e-4)


@pytest.mark.slow
def test_a_file_for_an_opset_keeps_to_it_and_serves_alone(model, tmp_path):
    model.export(path := tmp_path / "m.onnx", opset=18)
    onnx.checker.check_model(path, full_check=True)
    assert [x.version for x in onnx.load(path).opset_import] == [18]
    feeds = {"input_ids": np.array([[5, 6]]), "attention_mask": np.ones((1, 2), "int64")}
    sequences, scores = onnxruntime.InferenceSession(path).run(None, feeds)
    assert (len(sequences), scores.shape) == (1, (1,))


def test_a_host_drives_rows_that_join_leave_and_change(exported, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 5)
    texts, cache, random = prompts(14, 1, 6), exported.new_cache(3), np.random.default_rng(0)
    for step in range(12):
        if step == 4:
            texts = [texts[2], *prompts(9, seed=1), texts[0]]
            cache.select([2, None, 0])
        if step == 7:
            texts[2] = [*texts[2][:5], 7, 8, 9]
        allowed = random.random((3, len(tokenizer()))) < 0.1
        allowed[:, :3] = False
        found = exported.step(texts, cache, allowed=allowed, max_new_tokens=1 + step % 2)
        alone = exported.step(
            texts, exported.new_cache(3), allowed=allowed, max_new_tokens=1 + step % 2
        )
        assert found == alone
        assert all(row[new].all() for row, new in zip(allowed, found, strict=True))
        texts = [text + new for text, new in zip(texts, found, strict=True)]
        assert cache.lengths == [len(text) - 1 for text in texts]
    assert_close(*(exported.next_logits(texts, x) for x in (cache, exported.new_cache(3))), 1e-4)


def test_the_mask_leaves_the_likeliest_allowed_token(model, exported):
    (text,), allowed = prompts(5), np.arange(len(tokenizer())) % 7 == 3
    logits = keras.ops.convert_to_numpy(model(np.array([text])))[0, -1]
    best = int(np.where(allowed, logits, -np.inf).argmax())
    assert exported.step([text], exported.new_cache(), allowed=[allowed]) == [[best]]
    with pytest.raises(ValueError, match="with a true one in each row"):
        exported.step([text], exported.new_cache(), allowed=[allowed & False])
    only_end = np.isin(np.arange(len(tokenizer())), tokenizer().end_ids)
    with pytest.raises(ValueError, match="ruled out every token that is allowed"):
        exported.step([text], exported.new_cache(), allowed=[only_end], min_new_tokens=1)


def test_an_older_file_says_that_it_keeps_no_cache():
    with pytest.raises(ValueError, match="keeps no cache"):
        kx.load(TESTS / "golden/2/gpt2.onnx").new_cache()


def test_a_callers_own_layers_are_traced():
    class Windowed(kx.MultiHeadSelfAttention): ...

    class Own(kx.DecoderOnly):
        def decode_step(self, *arguments):
            return super().decode_step(*arguments)

    assert has_built_in_decoder(network())
    assert has_built_in_decoder(kx.DecoderOnly(9, **SMALL))
    attention = Windowed(4, num_key_value_heads=2, use_causal_mask=True)
    assert not has_built_in_decoder(network(attention=attention, positions=None))
    assert not has_built_in_decoder(network(norm=keras.layers.RMSNormalization()))
    assert not has_built_in_decoder(Own(9, **SMALL))
