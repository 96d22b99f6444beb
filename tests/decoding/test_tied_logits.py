"""A step's logits on TensorFlow, where the embedding's table may be the matmul's left factor."""

import contextlib

import keras
import numpy as np
import pytest
from support import tokenizer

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


@pytest.mark.slow
def test_a_saved_model_keeps_that_order(tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    model = kx.LanguageModel(tokenizer(), num_layers=1, width=WIDTH, num_heads=2)
    model.export(tmp_path / "saved", include_tokenizer=False)
    (saved,) = SavedModel.FromString((tmp_path / "saved/saved_model.pb").read_bytes()).meta_graphs
    nodes = [node for x in saved.graph_def.library.function for node in x.node_def]
    shapes = [node.attr["_output_shapes"].list.shape[0] for node in nodes if node.op == "MatMul"]
    assert len(tokenizer()) in [shape.dim[0].size for shape in shapes]
