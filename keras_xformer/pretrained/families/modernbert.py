"""ModernBERT: a pre-norm encoder with rotary positions, most of whose layers attend nearby."""

import functools

import keras

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import EncoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.networks.shapes import AssembledEncoder, StackInput
from keras_xformer.networks.stacks import Encoder
from keras_xformer.pretrained.families.family import (
    FULL,
    SLIDING,
    Config,
    Family,
    Head,
    Plan,
    layer_norm,
    rotary,
    sliding_layers,
)
from keras_xformer.pretrained.weight_tables import Changed, within

_EMBEDDING = "embeddings.tok_embeddings"
_BLOCK: dict[str, str | Changed] = {
    "self_attention_norm": "attn_norm",
    "self_attention.query_dense": Changed("attn.Wqkv", part=(0, 3)),
    "self_attention.key_dense": Changed("attn.Wqkv", part=(1, 3)),
    "self_attention.value_dense": Changed("attn.Wqkv", part=(2, 3)),
    "self_attention.output_dense": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    "feed_forward.gate_dense": Changed("mlp.Wi", part=(0, 2)),
    "feed_forward.intermediate_dense": Changed("mlp.Wi", part=(1, 2)),
    "feed_forward.output_dense": "mlp.Wo",
}
_POOLINGS = {"cls": "first", "mean": "mean"}


def _plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    far = rotary(config, width // heads, config["global_rope_theta"], FULL)
    near = rotary(config, width // heads, config["local_rope_theta"], SLIDING)
    period = config["global_attn_every_n_layers"]
    blocks = [
        EncoderBlock(
            heads,
            dropout=config["mlp_dropout"],
            normalize_first=True,
            use_bias=config["norm_bias"],
            layer_norm_epsilon=config["norm_eps"],
            attention=MultiHeadSelfAttention(
                heads,
                dropout=config["attention_dropout"],
                use_bias=config["attention_bias"],
                positions=near if slides else far,
                sliding_window=config["local_attention"] // 2 + 1 if slides else None,
                name="self_attention",
            ),
            # The embedding's norm comes straight before the first block.
            attention_norm=None if index else keras.layers.Identity(),
            feed_forward=GatedFeedForward(
                config["intermediate_size"],
                config.activation("hidden_activation"),
                use_bias=config["mlp_bias"],
            ),
        )
        for index, slides in enumerate(
            sliding_layers(config, config["num_hidden_layers"], lambda i: i % period)
        )
    ]
    norm = layer_norm(config["norm_eps"], config["norm_bias"])
    entry = StackInput(norm=norm, dropout=config["embedding_dropout"])
    network = functools.partial(
        AssembledEncoder, entry=entry, encoder=Encoder(blocks), pad_id=tokenizer.filler_id
    )
    table = {"entry.norm": "embeddings.norm", "encoder.output_norm": "final_norm"}
    table |= within("encoder.blocks.{i}", "layers.{i}", _BLOCK)
    return Plan(width, network, table, config["max_position_embeddings"])


def _heads(config: Config) -> dict[str, Head]:
    if config["classifier_bias"] != config["norm_bias"]:
        config.refuse("classifier_bias")
    pooling = _POOLINGS.get(config["classifier_pooling"]) or config.refuse("classifier_pooling")
    arguments = {
        "hidden_activation": config.head_activation("classifier_activation"),
        "hidden_norm_epsilon": config["norm_eps"],
        "hidden_bias": config["norm_bias"],
    }
    hidden = {"hidden": "head.dense", "hidden_norm": "head.norm"}
    table = hidden | {"head": "classifier"}
    return {
        "ForSequenceClassification": Head(arguments | {"pooling": pooling}, table),
        "ForTokenClassification": Head(arguments, table),
        "ForQuestionAnswering": Head(arguments, table),
        "ForMaskedLM": Head(
            arguments,
            hidden | {"output_bias": "decoder.bias"},
            {f"{_EMBEDDING}.weight": ["decoder.weight"]},
        ),
    }


MODERNBERT = Family(
    shape="encoder",
    plan=_plan,
    name="ModernBert",
    architecture="Model",
    prefix="model",
    embeddings=[_EMBEDDING],
    tokenizer_class="PreTrained",
    defaults={
        "hidden_activation": "gelu",
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "norm_bias": False,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "embedding_dropout": 0.0,
        "mlp_bias": False,
        "mlp_dropout": 0.0,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "classifier_pooling": "cls",
        "classifier_bias": False,
        "classifier_activation": "gelu",
    },
    fixed={"is_causal": False, "decoder_bias": True},
    depths={"num_hidden_layers": "layers"},
    sizes={
        f"{_EMBEDDING}.weight": ("vocab_size", "hidden_size"),
        "layers.{i}.mlp.Wo.weight": ("hidden_size", "intermediate_size"),
    },
    divisors={"num_attention_heads": "hidden_size"},
    head_tensors=r"(head|decoder|classifier)\..*",
    heads=_heads,
)
