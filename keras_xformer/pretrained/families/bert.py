"""BERT, and the encoders that differ from it in little but names: RoBERTa, DistilBERT, MPNet."""

import dataclasses
import functools

import keras

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import EncoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.layers.relative_positions import RelativePositionBias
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
from keras_xformer.pretrained.weight_tables import Changed, Table, within

_EMBEDDING = "embeddings.word_embeddings"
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
_MPNET_BLOCKS = within(
    "encoder.blocks.{i}",
    "encoder.layer.{i}",
    attention("self_attention", "attention.attn", "q k v o", "attention.LayerNorm")
    | feed_forward("intermediate.dense", "output.dense", "output.LayerNorm"),
) | {"encoder.blocks.0.self_attention.positions": "encoder.relative_attention_bias"}
_POSITIONS = "embeddings.position_embeddings.weight"
_SIZES = {
    f"{_EMBEDDING}.weight": ("vocab_size", "hidden_size"),
    _POSITIONS: ("max_position_embeddings", "hidden_size"),
    "encoder.layer.{i}.intermediate.dense.weight": ("intermediate_size", "hidden_size"),
}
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
    blocks: Table = _BERT_BLOCKS,
    after_padding: bool = False,
    distances: RelativePositionBias | None = None,
) -> Plan:
    """With `after_padding`, positions count from the padding id plus one."""
    width, epsilon = config["hidden_size"], config["layer_norm_eps"]
    if after_padding and config["pad_token_id"] is None:
        config.refuse("pad_token_id")
    skipped = config["pad_token_id"] + 1 if after_padding else 0
    table = {
        "entry.positions": Changed("embeddings.position_embeddings", skipped=skipped),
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
            positions=distances,
        )
        for _ in range(config["num_hidden_layers"])
    ]
    length = config["max_position_embeddings"] - skipped
    network = functools.partial(
        AssembledEncoder,
        entry=StackInput(
            PositionalEncoding("learned", max_length=length),
            layer_norm(epsilon),
            config["hidden_dropout_prob"],
        ),
        encoder=Encoder(stack),
        pad_id=tokenizer.filler_id,
        segments=segments,
    )
    return Plan(width, network, table, length)


def _as_bert(config: Config) -> Config:
    """DistilBERT's config, under BERT's names."""
    renamed = {ours: config[theirs] for ours, theirs in _DISTILBERT_NAMES.items()}
    return Config(config | renamed | {"layer_norm_eps": 1e-12, "type_vocab_size": 0})


def _mpnet_plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    """It adds T5's bias by distance to RoBERTa's learned positions."""
    config = Config(config | {"type_vocab_size": 0})
    return _plan(config, tokenizer, _MPNET_BLOCKS, True, RelativePositionBias(32, 128))


def _heads(
    config: Config, text: tuple[str, str, str], word: tuple[str, str, str, str], is_default: bool
) -> dict[str, Head]:
    """From the names of the modules in two of them.

    Args:
        config: Under BERT's names.
        text: A square layer on the first token, its activation, and the output layer.
        word: For masks, a square layer, its norm, the module with the bias, and the output layer.
        is_default: Whether a new head for whole texts is the first, and not a mean of the tokens.
    """
    (pooler, activation, output), (hidden, norm, biased, decoder) = text, word
    copies = {f"{_EMBEDDING}.weight": [f"{decoder}.weight"]}
    if biased != decoder:
        copies[f"{biased}.bias"] = [f"{decoder}.bias"]
    return {
        "ForSequenceClassification": Head(
            {"pooling": "first", "hidden_activation": activation},
            {"hidden": pooler, "head": output},
            is_default=is_default,
        ),
        "ForTokenClassification": Head({}, {"head": "classifier"}),
        "ForQuestionAnswering": Head({}, {"head": "qa_outputs"}),
        "ForMaskedLM": Head(
            {
                "hidden_activation": config.head_activation("hidden_act"),
                "hidden_norm_epsilon": config["layer_norm_eps"],
            },
            {"hidden": hidden, "hidden_norm": norm, "output_bias": f"{biased}.bias"},
            copies,
        ),
    }


def _bert_heads(config: Config) -> dict[str, Head]:
    parts = (".transform.dense", ".transform.LayerNorm", "", ".decoder")
    hidden, norm, biased, decoder = (f"cls.predictions{part}" for part in parts)
    text = ("pooler.dense", "tanh", "classifier")
    return _heads(config, text, (hidden, norm, biased, decoder), is_default=False)


def _roberta_heads(config: Config, is_default: bool = False) -> dict[str, Head]:
    text = ("classifier.dense", "tanh", "classifier.out_proj")
    word = ("lm_head.dense", "lm_head.layer_norm", "lm_head", "lm_head.decoder")
    return _heads(Config(config | {"hidden_act": "gelu"}), text, word, is_default)


def _distilbert_heads(config: Config) -> dict[str, Head]:
    word = ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector")
    return _heads(_as_bert(config), ("pre_classifier", "relu", "classifier"), word, False)


BERT = Family(
    shape="encoder",
    plan=_plan,
    name="Bert",
    architecture="Model",
    prefix="bert",
    embeddings=[_EMBEDDING],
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
    depths={"num_hidden_layers": "encoder.layer"},
    sizes=_SIZES | {"embeddings.token_type_embeddings.weight": ("type_vocab_size", "hidden_size")},
    divisors={"num_attention_heads": "hidden_size"},
    derived=r"embeddings\.(position|token_type)_ids",
    head_tensors=r"(cls|lm_head|classifier|qa_outputs)\..*",
    heads=_bert_heads,
)
ROBERTA = dataclasses.replace(
    BERT,
    plan=functools.partial(_plan, after_padding=True),
    name="Roberta",
    prefix="roberta",
    tokenizer_class="Roberta",
    defaults={**BERT.defaults, "pad_token_id": 1},
    heads=_roberta_heads,
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, name="XLMRoberta", tokenizer_class="XLMRoberta")
DISTILBERT = dataclasses.replace(
    BERT,
    plan=lambda config, tokenizer: _plan(_as_bert(config), tokenizer, _DISTILBERT_BLOCKS),
    name="DistilBert",
    prefix="distilbert",
    depths={"n_layers": "transformer.layer"},
    sizes={
        f"{_EMBEDDING}.weight": ("vocab_size", "dim"),
        _POSITIONS: ("max_position_embeddings", "dim"),
        "transformer.layer.{i}.ffn.lin1.weight": ("hidden_dim", "dim"),
    },
    divisors={"n_heads": "dim"},
    defaults={"activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1, "pad_token_id": 0},
    head_tensors=r"(vocab_(transform|layer_norm|projector)|(pre_)?classifier|qa_outputs)\..*",
    heads=_distilbert_heads,
)
MPNET = dataclasses.replace(
    ROBERTA,
    plan=_mpnet_plan,
    name="MPNet",
    prefix="mpnet",
    tokenizer_class="MPNet",
    sizes=_SIZES | {"encoder.relative_attention_bias.weight": ("32", "num_attention_heads")},
    fixed={"pad_token_id": 1, "relative_attention_num_buckets": 32},
    heads=functools.partial(_roberta_heads, is_default=True),
)
