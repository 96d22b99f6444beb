"""A built-in encoder's ONNX operators, with and without padding, against the Keras model."""

import weakref

import keras
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from marks import slow
from support import SMALL, assert_close, command, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.cli import writing
from keras_xformer.exporting import ExportError, pipeline
from keras_xformer.exporting.direct.built_in import has_built_in_encoder
from keras_xformer.exporting.traced import task_program
from keras_xformer.networks.shapes import AssembledEncoder, StackInput

IDS = np.array([[0, 0, 0, 0, 0, 0], [5, 9, 7, 8, 6, 2], [4, 2, 0, 0, 0, 0], [0, 7, 0, 9, 2, 0]])


def network(*blocks):
    embedding = keras.layers.Embedding(len(tokenizer()), 32)
    return AssembledEncoder(embedding, StackInput(), kx.Encoder(blocks), pad_id=0)


def varied_network():
    turning = kx.MultiHeadSelfAttention(
        4,
        num_key_value_heads=2,
        positions=kx.RotaryPositions(50),
        sliding_window=3,
        query_key_norm=kx.RMSNorm(),
    )
    gated = kx.GatedFeedForward(24, "gelu")
    return network(
        kx.EncoderBlock(2, feed_forward=gated, attention_norm=keras.layers.Identity()),
        kx.EncoderBlock(4, 24, attention=turning, activation="gelu"),
        kx.EncoderBlock(4, 24, positions=kx.RelativePositionBias(4), normalize_first=True),
    )


@pytest.mark.parametrize("pooling", ["first", slow("last")])
def test_blank_short_and_gapped_texts_keep_their_vectors(pooling, tmp_path):
    model = randomize(kx.SentenceEncoder(tokenizer(), network=varied_network(), pooling=pooling))
    model.export(tmp_path / "m.onnx")
    assert "NonZero" in {x.op_type for x in ir.load(tmp_path / "m.onnx").graph.all_nodes()}
    assert kx.load(tmp_path / "m.onnx").manifest["skips_padding"]
    exported = kx.load(tmp_path / "m.onnx")
    for ids in (IDS, IDS[:1], IDS[::-1]):
        assert_close(exported.predict(ids), model(ids), 1e-5)
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "m.onnx", settings)
    assert "BiasGelu" in {x.op_type for x in ir.load(tmp_path / "fused.onnx").graph.all_nodes()}


@pytest.mark.slow
def test_a_tagger_gets_the_models_vectors_at_padding_too(tmp_path):
    model = randomize(kx.Tagger(tokenizer(), ["A", "B", "C"], network=varied_network()))
    model.export(tmp_path / "m.onnx", opset=18)
    operators = {x.op_type for x in ir.load(tmp_path / "m.onnx").graph.all_nodes()}
    assert not operators & {"NonZero", "Gelu"}
    exported = kx.load(tmp_path / "m.onnx")
    for ids in (IDS, IDS[:1], IDS[:, :1]):
        assert_close(exported.predict(ids), model(ids), 1e-5)


def test_what_might_read_the_padding_keeps_it():
    class Smoothing(kx.GatedFeedForward): ...

    class Own(kx.Classifier): ...

    assert has_built_in_encoder(varied_network())
    assert not has_built_in_encoder(network(kx.EncoderBlock(4, feed_forward=Smoothing(24))))
    assert not has_built_in_encoder(network(kx.EncoderBlock(4, 24, activation="softmax")))
    replaced = network(kx.EncoderBlock(4, 24))
    vars(replaced.encoder.blocks[0].feed_forward)["output_dense"] = keras.layers.Dense(32)
    assert not has_built_in_encoder(replaced)
    assert task_program._ignores_padding(kx.Classifier(tokenizer(), 2, **SMALL), None)
    assert not task_program._splices_encoder(Own(tokenizer(), 2, **SMALL))
    assert not task_program._ignores_padding(kx.Tagger(tokenizer(), ["A"], **SMALL), None)


@pytest.mark.slow
def test_the_command_frees_the_model_before_it_opens_the_file(tmp_path, monkeypatch):
    weights, is_freed, open_export = [], [], pipeline.open_export

    def load_model(*_, **__):
        model = kx.Classifier(tokenizer(), 2, **SMALL)
        weights.extend(weakref.ref(weight.value) for weight in model.weights)
        return model

    def opening(*arguments, **options):
        is_freed.extend(weight() is None for weight in weights)
        return open_export(*arguments, **options)

    monkeypatch.setattr(writing, "load_model", load_model)
    monkeypatch.setattr(pipeline, "open_export", opening)
    assert command("export", "m.keras", tmp_path / "m.onnx").returncode == 0
    assert set(is_freed) == {True}


def test_a_network_that_fails_on_a_long_text_is_refused_in_words(tmp_path):
    class Short(keras.Model):
        def call(self, ids):
            return keras.ops.reshape(keras.ops.cast(ids[:, :9], "float32"), (*ids.shape, 1))

    with pytest.raises(ExportError, match="does not run on the export's trial inputs"):
        kx.Classifier(tokenizer(), 2, network=Short()).export(tmp_path / "m.onnx")
    assert not any(tmp_path.iterdir())
