"""A step's matmuls on TensorFlow, which have forms of their own unless the graph is converted."""

import contextlib

import keras
import numpy as np
import pytest
from support import randomize, tokenizer

import keras_xformer as kx
from keras_xformer.backend.kernels import never_converted

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Its own matmul.")

VOCABULARY, WIDTH = 29, 8


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_table_comes_first_unless_the_graph_is_converted(is_converted):
    import tensorflow as tf

    network = kx.DecoderOnly(VOCABULARY, num_layers=1, width=WIDTH, num_heads=2, intermediate_dim=5)
    ids = np.arange(4, 19, dtype="int32").reshape(3, 5)
    step = tf.function(lambda x: network.decode_step(x, 0, network.start_decoding(3))[0])
    with contextlib.nullcontext() if is_converted else never_converted():
        traced = step.get_concrete_function(tf.constant(ids))
    lefts = [op.inputs[0].shape for op in traced.graph.get_operations() if op.type == "MatMul"]
    assert ((VOCABULARY, WIDTH) in lefts) != is_converted
    np.testing.assert_allclose(traced(tf.constant(ids)), network(ids)[:, -1], atol=1e-5)


@pytest.mark.parametrize("is_converted", [False, True])
def test_beams_attend_row_by_row_unless_the_graph_is_converted(is_converted):
    import tensorflow as tf

    sizes = {"num_layers": 1, "width": WIDTH, "num_heads": 4, "intermediate_dim": 5}
    network = randomize(kx.EncoderDecoder(VOCABULARY, **sizes))
    sources = np.array([[5, 6, 7, 8], [9, 4, 0, 0]], "int32")
    targets = np.arange(4, 16, dtype="int32").reshape(6, 2)  # Three beams for each source.
    memory, cache = network.start_decoding(sources, 6)
    _, cache = network.decode_step(targets[:, :1], 0, memory, cache)
    step = tf.function(lambda x: network.decode_step(x, 1, memory, cache)[0], autograph=False)
    with contextlib.nullcontext() if is_converted else never_converted():
        traced = step.get_concrete_function(last := tf.constant(targets[:, 1:]))
    operations = traced.graph.get_operations()
    rows = {op.inputs[0].shape[-2] for op in operations if op.type == "BatchMatMulV2"}
    assert rows == ({1, 3} if is_converted else {1})
    expected = network([sources.repeat(3, axis=0), targets])[:, 1:]
    np.testing.assert_allclose(traced(last), expected, atol=1e-5)


@pytest.mark.slow
def test_a_saved_model_keeps_that_order(tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    model = kx.LanguageModel(tokenizer(), num_layers=1, width=WIDTH, num_heads=2)
    model.export(tmp_path / "saved", include_tokenizer=False)
    (saved,) = SavedModel.FromString((tmp_path / "saved/saved_model.pb").read_bytes()).meta_graphs
    nodes = [node for x in saved.graph_def.library.function for node in x.node_def]
    shapes = [node.attr["_output_shapes"].list.shape[0] for node in nodes if node.op == "MatMul"]
    assert len(tokenizer()) in [shape.dim[0].size for shape in shapes]
