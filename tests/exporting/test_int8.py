"""Eight-bit exports."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from support import command, normal, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.exporting.quantize.columnwise import quantize

SOURCES, TARGETS = word_pairs(1000)


def matmuls(weights, samples):
    """A quantised graph that multiplies `x` by each weight, and how many stayed in float32."""
    body = " ".join(f"y{name} = MatMul(x, {name})" for name in weights)
    return quantized(body, [f"y{name}" for name in weights], weights, samples)


def quantized(body, outputs, weights, samples):
    outputs = ", ".join(f"float[?, ?] {name}" for name in outputs)
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[n, 128] x) => ({outputs}) {{ {body} }}'
    )
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    model = ir.from_proto(proto)
    kept = quantize(model, samples)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return (lambda x: session.run(None, {"x": x})), kept, model


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def test_a_row_is_not_affected_by_its_batch():
    weight, x = normal(128, 64), normal(3, 128) * np.float32([[1], [1000], [0]])
    multiply, _, model = matmuls({"w": weight}, {})
    (found,) = multiply(x)
    assert np.array_equal(found[:1], multiply(x[:1])[0])
    assert np.linalg.norm(found[0] - x[0] @ weight) < 0.02 * np.linalg.norm(x[0] @ weight)
    assert not found[2].any()
    (stored,) = (x for name, x in model.graph.initializers.items() if name.startswith("w/int8"))
    levels = stored.const_value.numpy().astype(int)
    assert np.abs(levels[::2] + levels[1::2]).max() * 255 < 2**15  # What AVX2 adds in 16 bits.


def test_a_sample_tames_channels_that_dwarf_the_others():
    weight, x = normal(128, 64), normal(400, 128)
    x[:, 5] += 300
    x[:, 9] *= 40
    weight[9] /= 40
    exact = x[200:] @ weight
    assert error(matmuls({"w": weight}, {})[0](x[200:])[0], exact) > 0.3
    multiply, kept, _ = matmuls({"w": weight}, {"w": x[:200]})
    assert kept == 0
    assert error(multiply(x[200:])[0], exact) < 0.06


def test_a_sensitive_matrix_stays_in_float32():
    x, touchy = normal(200, 128), normal(128, 32)
    x[:, 1], touchy[0], touchy[1] = x[:, 0], 500, -500  # Two large weights that cancel.
    multiply, kept, _ = matmuls({"a": touchy, "b": normal(128, 512)}, {"a": x, "b": x})
    assert kept == 1
    assert error(multiply(x)[0], x @ touchy) < 1e-3


def test_a_table_that_also_gives_the_logits_is_stored_once():
    table, bias, x = normal(96, 128), normal(96), normal(400, 128)
    x[:, 5] += 300
    x[:, 9] *= 40
    table[:, 9] /= 40
    body = """logits = Gemm<transB=1>(x, table, bias)
              ids = Constant<value=int64[3]{95, 0, 7}>() rows = Gather(table, ids)"""
    weights = {"table": table, "bias": bias}
    run, kept, model = quantized(body, ["logits", "rows"], weights, {"table": x[:200]})
    logits, rows = run(x[200:])
    assert kept == 0
    assert error(logits, x[200:] @ table.T + bias) < 0.06
    assert error(rows, table[[95, 0, 7]]) < 0.06
    large = [x.const_value for x in model.graph.initializers.values() if x.const_value.size > 128]
    assert [x.nbytes for x in large] == [table.size]


def test_a_weight_that_is_used_both_ways_round():
    weight, x = normal(128, 128), normal(9, 128)
    run, _, _ = quantized("h = MatMul(x, w) y = Gemm<transB=1>(h, w)", ["y"], {"w": weight}, {})
    assert error(run(x)[0], x @ weight @ weight.T) < 0.06


@pytest.mark.slow
def test_the_command_writes_a_smaller_translator_that_agrees(tmp_path):
    sizes = {"num_layers": 1, "width": 128, "intermediate_dim": 1024, "dropout": 0.0}
    model = kx.Translator(tokenizer(), **sizes)
    model.compile()
    model.fit(model.dataset(SOURCES, TARGETS), epochs=6, verbose=0)
    model.save(tmp_path / "m.keras")
    (tmp_path / "sample.txt").write_text("\n\n".join(SOURCES[:40]))
    options = ["--quantize", "int8", "--sample", "sample.txt"]
    result = command("export", "m.keras", "m.onnx", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.keras", "m.onnx", "sample.txt"]

    exported = kx.load(tmp_path / "m.onnx")
    pairs = zip(exported.translate(SOURCES[:40]), model.translate(SOURCES[:40]), strict=True)
    same = sum(a == b for a, b in pairs)
    assert same >= 38
    assert int(re.search(r"On 40 of your texts, (\d+) answers", result.stderr)[1]) == same
    stored = sum(len(x.raw_data) for x in onnx.load(tmp_path / "m.onnx").graph.initializer)
    assert stored < 4 * model.network.count_params() / 3
    assert {node.domain for node in ir.load(tmp_path / "m.onnx").graph.all_nodes()} == {""}


def test_an_encoder_reports_its_cosine(tmp_path, capsys):
    model = kx.SentenceEncoder(tokenizer(), num_layers=1)
    model.export(tmp_path / "m.onnx", quantize="int8")
    assert "built-in English texts, the cosine" in capsys.readouterr().err
    found = kx.load(tmp_path / "m.onnx").embed(SOURCES[:20])
    assert 0.999 < (found * model.embed(SOURCES[:20])).sum(axis=1).min() < 1 - 1e-7
    for wrong in (
        {"quantize": "int2"},
        {"sample": ["a"]},
        {"quantize": "int8", "format": "tf_saved_model"},
    ):
        with pytest.raises(ValueError, match="`quantize`"):
            model.export(tmp_path / "other.onnx", **wrong)
