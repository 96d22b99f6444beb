"""Exports of a search over a network that has only `call`: with a KV cache, or refused."""

import numpy as np
import onnx
import onnxruntime
import own_networks as own
import pytest
from networks import OwnPositions, PlainNetwork, Speech, functional_network
from support import normal, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.exporting import ExportError

pytestmark = pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")

SIZE = len(tokenizer())
SOURCES = [[4, 5, 3, 5, 8, 7], [3], [5, 4]]
LONG = {"num_beams": 3, "min_new_tokens": 11, "max_new_tokens": 11}


def assert_right(exported, network, sources):
    """Each result must have the score that one plain pass over it gives, with its source alone."""
    found = exported.generate(sources, return_scores=True, **LONG)
    for source, (ids, score) in zip(sources, found, strict=True):
        assert len(ids) == 11
        assert score == pytest.approx(own.score_of(network, source, [1], ids), abs=1e-4)


def operators_in_loop(path):
    (loop,) = (node for node in onnx.load(path).graph.node if node.op_type == "Loop")
    return [node.op_type for node in loop.attribute[0].g.node]


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    network, path = PlainNetwork(9), tmp_path_factory.mktemp("generator") / "g.onnx"
    generator = kx.SequenceGenerator(network, 1, 2, search_options={"num_beams": 2})
    generator.generate([[3]], max_new_tokens=1)
    randomize(network)
    generator.export(path)
    return generator, path


@pytest.mark.slow
def test_the_file_gives_the_plain_networks_scores(generator):
    generator, path = generator
    exported = kx.load(path)
    assert_right(exported, generator.network, SOURCES)
    assert exported.generate([*SOURCES, [0]]) == [*generator.generate(SOURCES), []]
    sampled = {"temperature": 1.5, "seed": 3, "num_return_sequences": 2}
    assert exported.generate(SOURCES, **sampled) == generator.generate(SOURCES, **sampled)


@pytest.mark.slow
def test_the_loop_holds_one_decoder_step_and_no_encoder(generator):
    operators = operators_in_loop(generator[1])
    # Self-attention has 4 projections and 2 products, cross-attention 2 and 2, and the rest 3.
    assert operators.count("MatMul") + operators.count("Gemm") == 13
    assert operators.count("LayerNormalization") == 3


@pytest.mark.slow
def test_onnxruntime_alone_runs_it(generator):
    session = onnxruntime.InferenceSession(generator[1])
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("sources", ["batch", "length"])]
    (found,), _ = session.run(["sequences", "scores"], {"sources": np.array([[5, 4, 0]])})
    assert [x for x in found if x > 2] == generator[0].generate([[5, 4]])[0]
    with pytest.raises(Exception, match="An id is negative"):
        session.run(None, {"sources": np.array([[5, -4]])})


@pytest.mark.slow
def test_int8(generator, tmp_path, capsys):
    generator[0].export(tmp_path / "g.onnx", quantize="int8", sample=SOURCES)
    assert "of 3 results are the same" in capsys.readouterr().err
    found = (
        kx.load(x).generate(SOURCES, return_scores=True)
        for x in (tmp_path / "g.onnx", generator[1])
    )
    for rounded, exact in zip(*found, strict=True):
        assert rounded.score == pytest.approx(exact.score, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["speech.onnx", "speech"])
def test_arrays_of_any_length(name, tmp_path):
    network, sources = Speech(9), [normal(7, 3), normal(12, 3), normal(7, 3, seed=1)]
    network([sources[0][None], np.ones((1, 2), "int32")])
    kx.SequenceGenerator(randomize(network), 1, 2).export(tmp_path / name)
    exported = kx.load(tmp_path / name)
    assert_right(exported, network, sources)
    assert exported.generate(sources, min_p=1.0) == exported.generate(sources)
    with pytest.raises(ValueError, match=r"must have shape \(batch, length, 3\)"):
        exported.generate(normal(1, 7, 4))
    if name.endswith(".onnx"):
        assert "Conv" not in operators_in_loop(tmp_path / name)


@pytest.mark.slow
def test_declared_lengths(tmp_path):
    network = randomize(functional_network(9, 7, 12, "softmax"))
    kx.SequenceGenerator(network, 1, 2).export(tmp_path / "g.onnx")
    assert_right(kx.load(tmp_path / "g.onnx"), randomize(functional_network(9)), SOURCES)


@pytest.mark.slow
def test_a_call_that_needs_its_lengths_as_numbers(tmp_path):
    network = OwnPositions(9, "slice")
    network([np.ones((1, 4), "int32")] * 2)
    kx.SequenceGenerator(randomize(network), 1, 2).export(tmp_path / "g.onnx")
    ((ids, score),) = kx.load(tmp_path / "g.onnx").generate([[5, 4]], return_scores=True, **LONG)
    assert len(ids) == 5
    assert score == pytest.approx(own.score_of(network, [5, 4], [1], ids), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [["llama", "subclass"], ["band"]])
def test_a_language_model(parts, tmp_path):
    network, name = own.drawn(SIZE, parts), "m.onnx"
    kx.LanguageModel(tokenizer(), network=network, max_length=24).export(tmp_path / name)
    found = kx.load(tmp_path / name).generate_ids(SOURCES, **LONG)
    for prompt, ids, score in zip(SOURCES, *found, strict=True):
        assert score == pytest.approx(own.score_of(network, None, prompt, ids), abs=1e-4)


@pytest.mark.parametrize(
    ("target", "source", "cause"),
    [("block", "product", "Padding changes"), ("encoder block", "dense", "later target tokens")],
)
@pytest.mark.slow
def test_a_faulty_network_is_not_exported(target, source, cause, tmp_path):
    network = own.drawn(SIZE, [target], [source])
    for model in (kx.Translator(tokenizer(), network=network), kx.SequenceGenerator(network, 1, 2)):
        with pytest.raises(ExportError, match=cause):
            model.export(tmp_path / "m.onnx")
    assert not [*tmp_path.iterdir()]
