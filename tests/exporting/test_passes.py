"""Each pass over an ONNX graph changes it, and leaves its outputs alone."""

from collections import Counter

import keras
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_ir.passes import common
from support import assert_close, normal, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.exporting.traced import passes, task_program
from keras_xformer.exporting.traced.passes import SPEEDUPS, shapes
from keras_xformer.generation.options import SearchOptions
from keras_xformer.layers.feed_forward import approximate_gelu
from keras_xformer.networks.shapes import AssembledEncoderDecoder, StackInput


def opened(proto):
    """With onnxruntime's own passes off, so that the graph runs as it is written."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), settings)


def run(proto, **feeds):
    return opened(proto).run(None, feeds)


def body_of(proto):
    (loop,) = [node for node in proto.graph.node if node.op_type == "Loop"]
    return loop.attribute[0].g


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """A translator's graph before the passes, and after each."""
    gated = kx.GatedFeedForward(20, approximate_gelu)
    parts = {"norm": kx.RMSNorm(), "feed_forward": gated, "positions": kx.RotaryPositions()}
    network = AssembledEncoderDecoder(
        keras.layers.ReversibleEmbedding(len(tokenizer()), 16),
        StackInput(kx.PositionalEncoding(), keras.layers.LayerNormalization(center=False)),
        kx.Encoder([kx.EncoderBlock(2, 20, activation="gelu")]),
        StackInput(),
        kx.Decoder([kx.DecoderBlock(4, num_key_value_heads=2, **parts)]),
        pad_id=0,
    )
    found = []

    def keep(model):
        copy = ir.from_proto(ir.to_proto(model))
        passes.repairs.forget_inner_shapes(copy)
        common.OutputFixPass()(copy)
        found.append(ir.to_proto(copy))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "SPEEDUPS", [keep, *(x for one in SPEEDUPS for x in (one, keep))])
        for check in ("has_built_in_encoder", "has_built_in_decoder"):  # All is traced.
            patch.setattr(task_program, check, lambda _: False)
        model = randomize(kx.Translator(tokenizer(), network=network))
        model.export(tmp_path_factory.mktemp("passes") / "m.onnx")
    return found


@pytest.fixture(scope="module")
def outputs(stages):
    """Those of each stage, for each of three searches."""
    ids = np.array([[5, 6, 7, 8, 9, 2], [2, 0, 0, 0, 0, 0], [11, 4, 2, 0, 0, 0]])
    searches = []
    for changes in ({}, {"num_beams": 3}, {"do_sample": 1, "no_repeat_ngram_size": 2}):
        options = SearchOptions(max_new_tokens=7, seed=1, **changes)._asdict()
        for name in ("shortlist", "target_language_id", "speculate", "timestamps"):
            del options[name]
        feeds = {
            k: np.array(v, "int64" if type(v) is int else "float32") for k, v in options.items()
        }
        searches.append(feeds | {"input_ids": ids, "attention_mask": np.sign(ids)})
    return [[session.run(None, feeds) for feeds in searches] for session in map(opened, stages)]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(SPEEDUPS)), ids=[one.__name__ for one in SPEEDUPS])
def test_a_pass_keeps_the_outputs(stages, outputs, index):
    before, after = stages[index : index + 2]
    assert before != after
    for expected, (sequences, scores) in zip(*outputs[index : index + 2], strict=True):
        assert sequences.tolist() == expected[0].tolist()
        assert_close(scores, expected[1])


@pytest.mark.slow
def test_what_is_left(stages):
    first, last = body_of(stages[0]), body_of(stages[-1])
    outer = Counter(node.op_type for node in stages[-1].graph.node)
    assert (outer["LayerNormalization"], outer["Gelu"], outer["Erf"]) == (3, 1, 0)
    inner = Counter(node.op_type for node in last.node)
    assert (inner["Gelu"], inner["Tanh"], inner["Gemm"]) == (1, 0, 7)
    assert len(last.input) == 2 + 12  # The search's ten tensors, and one block's keys and values.
    assert len(last.node) < len(first.node) / 2


@pytest.mark.parametrize(
    "body",
    [
        # The sizes are those of the input, but in another order.
        """s = Shape(x) a = Slice(s, zero, one) b = Slice(s, one, two) t = Concat<axis=0>(b, a)
           y = Reshape<allowzero=1>(x, t)""",
        # One side of the sum may have a single row, which says nothing of the other.
        "z = Add(row, x) s = Shape(row) t = Shape(z) u = Sub(t, s) y = Cast<to=1>(u)",
        # Negative indices are moved by another number than the size.
        """c = Cast<to=1>(i) l = Less(c, nought) j = Add(i, five) k = Where(l, j, i)
           y = Gather<axis=1>(x, k)""",
    ],
)
def test_shapes_that_only_look_alike_are_kept_apart(body):
    constants = """
        zero = Constant<value=int64[1]{0}>() one = Constant<value=int64[1]{1}>()
        two = Constant<value=int64[1]{2}>() five = Constant<value=int64{5}>()
        nought = Constant<value=float{0}>() i = Constant<value=int64[2]{-2, 1}>()
    """
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        f"g (float[a, b] x, float[c, d] row) => (float[] y) {{ {constants} {body} }}"
    )
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    shapes.simplify_shapes(model)
    feeds = {"x": normal(3, 7), "row": normal(1, 7)}
    assert_close(run(ir.to_proto(model), **feeds)[0], run(proto, **feeds)[0], 0)


class Lookalikes(keras.Model):
    """A sum that is no bias, and a loop in which one state is set to another that never changes."""

    def build(self, shape):
        self.kernel, self.steps = self.add_weight((6, 1)), self.add_weight((4,))

    def call(self, x):
        x = keras.ops.matmul(x, self.kernel) + self.steps
        state = (keras.ops.zeros((), "int32"), x, x * 2, x * 3)
        return keras.ops.while_loop(
            lambda i, *_: i < 3, lambda i, a, b, c: (i + 1, a + c, b, b), state
        )[1]


def test_passes_leave_what_only_resembles_their_patterns(tmp_path):
    model, x = Lookalikes(), normal(3, 6)
    expected = model(x)
    kx.export(model, tmp_path / "m.onnx")
    proto = onnx.load(tmp_path / "m.onnx")
    assert_close(run(proto, **{proto.graph.input[0].name: x})[0], expected)


def test_a_model_that_unstacks_a_weight(tmp_path):
    class Line(keras.Layer):
        def build(self, shape):
            self.terms = self.add_weight((2,), keras.initializers.Constant([2.0, 3.0]))

        def call(self, x):
            slope, offset = keras.ops.unstack(self.terms.value)
            return slope * x + offset

    kx.export(keras.Sequential([keras.Input((3,)), Line()]), tmp_path / "m.onnx")
    assert_close(kx.load(tmp_path / "m.onnx").predict(normal(4, 3)), 2 * normal(4, 3) + 3)
