"""A language model's step file, in onnxruntime alone and with its cache in place."""

import collections
import functools
import pickle

import checkpoints
import keras
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from by_columns import WIDTH, at_any_size, columns_file, columns_model
from support import SMALL, array, assert_close, normal, randomize, run_code, shared, tokenizer

import keras_xformer as kx
from keras_xformer.exporting import ExportError, onnx_saving, step_checks
from keras_xformer.exporting.direct import step_head, step_layers
from keras_xformer.exporting.direct.step_file import write_step_file
from keras_xformer.exporting.quantize.matmuls import matmuls_of
from keras_xformer.exporting.quantize.step_columns import quantize_columns
from keras_xformer.layers.projection import projections
from keras_xformer.networks.shapes import AssembledDecoder, StackInput
from keras_xformer.networks.sized import DecoderOnly

FAMILIES = ["gpt2", "llama", "qwen2", "qwen3", "gemma3_text"]
RULES = {"banned_ids": [0, 1, 7], "forced_last_id": 2, "renormalize": True}


def assembled(blocks, positions=None, norm=None, width=24, size=None):
    embedding = keras.layers.ReversibleEmbedding(size or len(tokenizer()), width)
    return AssembledDecoder(embedding, StackInput(positions, norm), kx.Decoder(blocks))


def block(inner=40, sliding_window=None, positions=None, **options):
    attention = kx.MultiHeadSelfAttention(
        2, use_causal_mask=True, sliding_window=sliding_window, positions=positions
    )
    return kx.DecoderBlock(2, inner, cross_attention=False, attention=attention, **options)


NETWORKS = {
    "post_norm": lambda: DecoderOnly(len(tokenizer()), 2, 30, 6, 40),  # Its heads are of 5.
    "pre_norm": lambda: DecoderOnly(len(tokenizer()), 1, 32, 2, 40, normalize_first=True),
    "learned": lambda: assembled(
        [block(activation="gelu", sliding_window=3), block(activation="silu", norm=kx.RMSNorm())],
        kx.PositionalEncoding("learned", max_length=64),
        keras.layers.LayerNormalization(center=False),
    ),
    "partly_rotary": lambda: assembled(
        [block(positions=kx.RotaryPositions(100)), block(normalize_first=True)]
    ),
}


@functools.cache
def model_of(kind):
    if kind in FAMILIES:
        return kx.from_pretrained(checkpoints.checkpoint(kind)[0])
    return randomize(kx.LanguageModel(tokenizer(), network=NETWORKS[kind](), search_rules=RULES))


@functools.cache
def wide_model():
    """Its matrices are large enough to be quantised, and their sizes fill no whole block."""
    options = {"normalize_first": True, "norm": kx.RMSNorm(), "sliding_window": 5}
    blocks = [block(104, positions=kx.RotaryPositions(), **options), block(104)]
    network = assembled(blocks, kx.PositionalEncoding("learned", max_length=64), width=104)
    return randomize(kx.LanguageModel(tokenizer(), network=network), 0.1)


@pytest.fixture(autouse=True)
def no_search_trials(monkeypatch):
    """They take most of the time of these exports. The rest of the suite has them."""
    monkeypatch.setattr(step_checks, "_MAX_BLOCKS_TO_SEARCH", 0)


def file_of(kind):
    return shared(f"step_{kind}.onnx", model_of(kind).export)


def quantized_file(kind):
    return shared(f"step_{kind}.onnx", functools.partial(wide_model().export, quantize=kind))


class Host:
    """It drives a file as the manual describes. The unused part of its cache holds noise."""

    def __init__(self, path, rows):
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(path, settings)
        self.cache = {
            x.name: 9 * normal(rows, x.shape[1], 40, x.shape[3])
            for x in self.session.get_inputs()
            if x.name.startswith("past_key_values")
        }

    def __call__(self, ids, lengths, **options):
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        feeds = {"input_ids": ids, "attention_mask": mask, **options}
        arrays = {name: np.array(x, np.int64) for name, x in feeds.items()} | self.cache
        values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(x) for k, x in arrays.items()}
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
            if name in self.cache:
                binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()


def some_ids(model, rows=3, length=20):
    return np.random.default_rng(1).integers(4, min(len(model.tokenizer), 40), size=(rows, length))


def pairs_of_logits(model, path):
    """The file's and Keras's, for each kind of call."""
    ids, lengths = some_ids(model), np.array([11, 1, 6])
    logits, host = array(model.network(ids)), Host(path, 3)
    is_real = np.arange(11) < lengths[:, None]
    yield host(ids[:, :11] * is_real, lengths)[is_real], logits[:, :11][is_real]
    for _ in range(6):
        places, lengths = (np.arange(3), lengths), lengths + 1
        yield host(ids[places][:, None], lengths)[:, 0], logits[places]
    host = Host(path, 1)
    yield host(ids[:1, :7], [7], num_logits_to_keep=2), logits[:1, 5:7]
    host(ids[1:2, 7:16], [16])  # A shorter mask takes these back.
    yield host(ids[:1, 7:], [20]), logits[:1, 7:]


@pytest.mark.parametrize("kind", [*FAMILIES, *NETWORKS])
def test_it_gives_the_logits_of_keras(kind):
    for found, expected in pairs_of_logits(model_of(kind), file_of(kind)):
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.03), ("int4", 0.3)])
@pytest.mark.slow
def test_a_quantised_file_agrees_roughly_and_has_its_table_once(kind, tolerance):
    model, path = wide_model(), quantized_file(kind)
    for found, expected in pairs_of_logits(model, path):
        assert 0 < np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
    graph = onnx.load(path).graph
    assert collections.Counter(node.op_type for node in graph.node)["MatMulNBits"] == 9
    tables = [x for x in graph.initializer if len(x.dims) == 3 and x.dims[0] == len(tokenizer())]
    assert len(tables) == 1
    for ids, length, cause in (([[-1]], 1, "vocabulary"), ([[5]], 65, "longer than 64")):
        with pytest.raises(Exception, match=cause):
            Host(path, 1)(ids, [length])


@pytest.mark.slow
def test_large_int8_matrices_go_by_columns_and_no_row_depends_on_another():
    model, path = columns_model(), columns_file()
    for found, expected in pairs_of_logits(model, path):
        assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    graph = onnx.load(path).graph
    counts = collections.Counter(node.op_type for node in graph.node)
    assert (counts["MatMulIntegerToFloat"], counts["MatMulNBits"]) == (4, 1)
    assert sum(np.prod(x.dims) == len(tokenizer()) * WIDTH for x in graph.initializer) == 1
    first, second = (Host(path, 2)([[5, 6, 7], x], [3, 3])[0] for x in ([8, 9, 10], [20, 4, 31]))
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_an_int8_matrix_keeps_its_blocks_if_smoothing_cannot_tame_its_inputs(tmp_path):
    """Here each row's huge number is in another channel, which the weights hardly read."""
    write_step_file(columns_model(), path := tmp_path / "m.onnx", None, is_final=False)
    graph = ir.load(path)
    wild, *others = matmuls = matmuls_of(graph)
    samples = {x.weight.name: normal(64, x.num_inputs) for x in matmuls}
    wild.weight.const_value = ir.tensor(wild.matrix * (np.arange(WIDTH) >= 64)[:, None])
    samples[wild.weight.name] += 3000 * np.eye(64, WIDTH, dtype="float32")
    with at_any_size():
        assert quantize_columns(graph, matmuls, samples) == [wild, others[2]]


def test_a_block_takes_ten_operators():
    graph = onnx.load(file_of("llama")).graph
    types = [node.op_type for node in graph.node if node.op_type != "Constant"]
    first, second = (i for i, x in enumerate(types) if x == "GroupQueryAttention")
    assert second - first == 10


@pytest.mark.parametrize(
    ("kind", "ids", "cause"),
    [
        ("llama", [[5, -1]], "outside the vocabulary"),
        ("llama", [[5, 10_000]], "outside the vocabulary"),
        ("gpt2", [[5] * 65], "longer than 64 tokens"),
        ("llama", [[5] * 129], "cos_cache"),
    ],
)
def test_it_refuses_what_its_tables_lack(kind, ids, cause):
    engine = kx.load(file_of(kind)).engine
    empty = {name: x[:, :, :0] for name, x in Host(file_of(kind), 1).cache.items()}
    with pytest.raises(Exception, match=cause):
        engine.run({"input_ids": np.array(ids), "attention_mask": np.ones_like(ids), **empty})


def test_its_manifest_has_the_cache_and_the_rules():
    manifest = kx.load(file_of("post_norm")).manifest
    assert manifest["step_file"] == {"blocks": 2, "key_heads": 6, "head_dim": 8}
    assert manifest["search_rules"] == RULES | {"forced_first_id": None, "early_stopping": False}


@pytest.mark.every_backend
def test_adapters_are_merged_and_half_precision_is_widened(tmp_path):
    networks = [DecoderOnly(len(tokenizer()), 1, 16, 2, 24, dtype=x) for x in ("bfloat16", None)]
    half, full = (kx.LanguageModel(tokenizer(), network=x) for x in networks)
    for model in (half, full):
        for layer in projections(model):
            layer.enable_lora(2)
    full.set_weights([x.astype("float32") for x in randomize(half).get_weights()])
    half.export(tmp_path / "m.onnx")
    ids = some_ids(full, 1)
    assert_close(Host(tmp_path / "m.onnx", 1)(ids, [20]), full.network(ids), 1e-4)


def test_the_shortlist_is_exact_for_the_best_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(step_head.StepHead, "is_large", True)
    model = model_of("llama")
    model.export(tmp_path / "m.onnx")
    ids, host = some_ids(model), Host(tmp_path / "m.onnx", 3)
    logits, short = array(model.network(ids)), host(ids, [20] * 3, shortlist=1)
    assert_close(host(ids, [20] * 3), logits, 1e-4)
    errors = np.take_along_axis(np.abs(short - logits), np.argsort(-logits), axis=2)
    assert errors[..., :30].max() < 1e-4 < errors.max() < 0.1
    monkeypatch.setattr(model, "search_options", {"shortlist": 0})
    model.export(tmp_path / "m.onnx")
    assert "shortlist" not in kx.load(tmp_path / "m.onnx").engine.dtypes


@pytest.mark.parametrize("fault", ["window", "scale"])
def test_a_wrong_file_is_refused(fault, tmp_path, monkeypatch):
    write = step_layers.StepLayers.cached_attention

    def faulty(self, *arguments):
        heads, present = write(self, *arguments)
        attributes = heads.value.producer().attributes
        del attributes["local_window_size" if fault == "window" else "scale"]
        return heads, present

    monkeypatch.setattr(step_layers.StepLayers, "cached_attention", faulty)
    network = assembled([block(sliding_window=20)])  # Only a long text shows that window.
    with pytest.raises(ExportError, match="`logits` is off"):
        randomize(kx.LanguageModel(tokenizer(), network=network)).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_large_model_has_its_weights_in_a_second_file(tmp_path, monkeypatch):
    model, path = model_of("pre_norm"), tmp_path / "m.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(onnx_saving, "SMALL_MODEL_BYTES", 1000)
        model.export(path)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    table = array(model.network.embedding.embeddings).tobytes()
    assert (tmp_path / "m.onnx.data").read_bytes().count(table) == 1
    ids = some_ids(model, 1)
    assert_close(Host(path, 1)(ids, [20]), model.network(ids), 1e-4)
    assert pickle.loads(pickle.dumps(kx.load(path))).score(["red cat"]) == kx.load(path).score(
        ["red cat"]
    )
    model.export(path)
    assert [*tmp_path.iterdir()] == [path]


class Doubled(DecoderOnly):
    def call(self, ids, training=None):
        return 2 * super().call(ids, training)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [(DecoderOnly, {"opset": 21, "quantize": "int8"}), (Doubled, {})],
)
def test_other_files_have_standard_operators_and_the_search(kind, options, tmp_path):
    model = kx.LanguageModel(tokenizer(), network=kind(len(tokenizer()), 1, 64, 2, 64))
    model.export(tmp_path / "m.onnx", **options)
    file = onnx.load(tmp_path / "m.onnx")
    assert {node.domain for node in file.graph.node} == {""}
    assert "sequences" in [output.name for output in file.graph.output]


@pytest.mark.slow
def test_the_command_needs_no_tensorflow(tmp_path):
    model = randomize(kx.LanguageModel(tokenizer(), **SMALL | {"width": 64}))
    model.save(tmp_path / "m.keras")
    code = """
        import sys
        sys.modules["tensorflow"] = None
        from keras_xformer.cli import main
        main(["export", "m.keras", "m.onnx", "--quantize", "int8"])
    """
    run_code(code, cwd=tmp_path, KERAS_BACKEND="jax")
    ids = some_ids(model, 1)
    found, expected = Host(tmp_path / "m.onnx", 1)(ids, [20]), array(model.network(ids))
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
