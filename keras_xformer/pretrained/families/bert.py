"""BERT, and the encoders that differ from it in little but names."""

import dataclasses
import functools

import keras

from keras_xformer.layers.blocks import EncoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledEncoder, StackInput
from keras_xformer.networks.stacks import Encoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    Head,
    Plan,
    attention,
    feed_forward,
    layer_norm,
)
from keras_xformer.pretrained.weights import Changed, Table, Tensors, within
from keras_xformer.text.tokenizer import CheckpointTokenizer

_BERT_BLOCKS = within(
    "encoder.blocks.{i}",
    "encoder.layer.{i}",
    attention(
        "self_attention",
        "attention",
        "self.query self.key self.value output.dense",
        "attention.output.LayerNorm",
    )
    | feed_forward("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_BLOCKS = within(
    "encoder.blocks.{i}",
    "transformer.layer.{i}",
    attention("self_attention", "attention", "q_lin k_lin v_lin out_lin", "sa_layer_norm")
    | feed_forward("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_DISTILBERT_NAMES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}


def _plan(
    config: Config,
    tokenizer: CheckpointTokenizer,
    tensors: Tensors,
    blocks: Table = _BERT_BLOCKS,
    after_padding: bool = False,
) -> Plan:
    """With `after_padding`, positions count from the padding id plus one."""
    width, epsilon = config["hidden_size"], config["layer_norm_eps"]
    skipped = config["pad_token_id"] + 1 if after_padding else 0
    table = {
        "embedding": "embeddings.word_embeddings",
        "entry.positions": Changed("embeddings.position_embeddings", lambda x: x[skipped:]),
        "entry.norm": "embeddings.LayerNorm",
        **blocks,
    }
    segments = None
    if types := config["type_vocab_size"]:
        segments = keras.layers.Embedding(types, width, "zeros", name="segments")
        table["segments"] = "embeddings.token_type_embeddings"
    stack = [
        EncoderBlock(
            config["num_attention_heads"],
            config["intermediate_size"],
            dropout=config["hidden_dropout_prob"],
            activation=config.activation("hidden_act"),
            attention_dropout=config["attention_probs_dropout_prob"],
            layer_norm_epsilon=epsilon,
        )
        for _ in range(config["num_hidden_layers"])
    ]
    length, frame = config["max_position_embeddings"] - skipped, tokenizer.frame
    network = AssembledEncoder(
        keras.layers.Embedding(config["vocab_size"], width, "zeros", name="embedding"),
        StackInput(
            PositionalEncoding("learned", max_length=length),
            layer_norm(epsilon),
            config["hidden_dropout_prob"],
        ),
        Encoder(stack),
        pad_id=tokenizer.filler_id,
        segments=segments,
        separator_id=frame.middle[0] if types > 1 and frame.marks_second and frame.middle else None,
    )
    return network, table


def _distilbert_plan(config: Config, tokenizer: CheckpointTokenizer, tensors: Tensors) -> Plan:
    renamed = {ours: config[theirs] for ours, theirs in _DISTILBERT_NAMES.items()}
    config = Config(config | renamed | {"layer_norm_eps": 1e-12, "type_vocab_size": 0})
    return _plan(config, tokenizer, tensors, _DISTILBERT_BLOCKS)


def _heads(hidden: str, activation: str, output: str) -> dict[str, Head]:
    """The arguments name the modules that a head for whole texts puts on the first token."""
    arguments = {"pooling": "first", "hidden_activation": activation}
    return {
        "ForSequenceClassification": Head(arguments, {"hidden": hidden, "head": output}),
        "ForTokenClassification": Head({}, {"head": "classifier"}),
    }


BERT = Family(
    shape="encoder",
    plan=_plan,
    prefix="bert",
    tokenizer_class="Bert",
    defaults={
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "pad_token_id": 0,
    },
    fixed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    },
    derived=r"embeddings\.(position|token_type)_ids",
    head_tensors=r"(cls|lm_head|classifier|qa_outputs)\..*",
    heads=_heads("pooler.dense", "tanh", "classifier"),
)
ROBERTA = dataclasses.replace(
    BERT,
    plan=functools.partial(_plan, after_padding=True),
    prefix="roberta",
    tokenizer_class="Roberta",
    defaults={**BERT.defaults, "pad_token_id": 1},
    heads=_heads("classifier.dense", "tanh", "classifier.out_proj"),
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, tokenizer_class="XLMRoberta")
DISTILBERT = dataclasses.replace(
    BERT,
    plan=_distilbert_plan,
    prefix="distilbert",
    defaults={"activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1, "pad_token_id": 0},
    head_tensors=r"(vocab_(transform|layer_norm|projector)|(pre_)?classifier|qa_outputs)\..*",
    heads=_heads("pre_classifier", "relu", "classifier"),
)
