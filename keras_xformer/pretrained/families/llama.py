"""Llama, the models that share its architecture, such as SmolLM2, and Qwen2 and Qwen3.

Qwen2 adds biases to the queries, keys and values. Qwen3 normalises its queries and keys instead.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import DecoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.norm_and_dropout import RMSNorm
from keras_xformer.networks.shapes import AssembledDecoder, StackInput
from keras_xformer.networks.stacks import Decoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    Plan,
    attention,
    feed_forward,
    rotary,
    sliding_layers,
)
from keras_xformer.pretrained.weight_tables import Changed, Table, within

BLOCK = {
    **attention("self_attention", "self_attn", "q_proj k_proj v_proj o_proj", "input_layernorm"),
    **feed_forward("mlp.up_proj", "mlp.down_proj", "post_attention_layernorm"),
    "feed_forward.gate_dense": "mlp.gate_proj",
}
_HEAD_NORMS = {
    "self_attention.query_norm": "self_attn.q_norm",
    "self_attention.key_norm": "self_attn.k_norm",
}


def decoder_block(
    config: Config, norm: RMSNorm, feed_forward: GatedFeedForward, **attention_options: Any
) -> DecoderBlock:
    """Llama's block with these parts. The options are those of its self-attention."""
    heads = config["num_attention_heads"]
    return DecoderBlock(
        heads,
        cross_attention=False,
        dropout=0.0,
        normalize_first=True,
        attention=MultiHeadSelfAttention(
            heads,
            config["head_dim"],
            num_key_value_heads=config["num_key_value_heads"],
            use_causal_mask=True,
            dropout=config["attention_dropout"] or 0.0,
            name="self_attention",
            **{"use_bias": config["attention_bias"]} | attention_options,
        ),
        norm=norm,
        feed_forward=feed_forward,
    )


def decoder_plan(
    config: Config,
    entry: StackInput,
    blocks: list[DecoderBlock],
    rows: Mapping[str, str | Changed],
    last_norm: Table,
) -> Plan:
    """A stack of such blocks. `rows` are the table of one, and `last_norm` of the final norm."""
    network = functools.partial(AssembledDecoder, entry=entry, decoder=Decoder(blocks))
    table = {**last_norm, **within("decoder.blocks.{i}", "layers.{i}", rows)}
    return Plan(config["hidden_size"], network, table)


def _plan(
    config: Config, tokenizer: CheckpointTokenizer, may_slide: bool = True, **attention_options: Any
) -> Plan:
    positions = rotary(config, config["head_dim"], config["rope_theta"])

    def block(window: int | None) -> DecoderBlock:
        return decoder_block(
            config,
            RMSNorm(config["rms_norm_eps"]),
            GatedFeedForward(
                config["intermediate_size"],
                config.activation("hidden_act"),
                use_bias=config["mlp_bias"],
            ),
            positions=positions,
            sliding_window=window,
            **attention_options,
        )

    blocks = [*map(block, _windows(config, may_slide))]
    rows = BLOCK | (_HEAD_NORMS if "query_key_norm" in attention_options else {})
    return decoder_plan(config, StackInput(), blocks, rows, {"decoder.output_norm": "norm"})


def _windows(config: Config, may_slide: bool) -> list[int | None]:
    """Each layer's. Qwen's may slide from some layer on."""
    count = config["num_hidden_layers"]
    if not (may_slide and config.get("use_sliding_window")):
        return [None] * count
    sliding = sliding_layers(config, count, lambda index: index >= config["max_window_layers"])
    return [config["sliding_window"] if slides else None for slides in sliding]


def _qwen3_plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    return _plan(config, tokenizer, query_key_norm=RMSNorm(config["rms_norm_eps"]))


LLAMA = Family(
    shape="decoder",
    plan=functools.partial(_plan, may_slide=False),
    name="Llama",
    architecture="ForCausalLM",
    prefix="model",
    embeddings=["embed_tokens"],
    tokenizer_class="Llama",
    defaults={
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    },
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1},
    depths={"num_hidden_layers": "layers"},
    sizes={
        "embed_tokens.weight": ("vocab_size", "hidden_size"),
        "layers.{i}.self_attn.q_proj.weight": ("num_attention_heads * head_dim", "hidden_size"),
        "layers.{i}.self_attn.k_proj.weight": ("num_key_value_heads * head_dim", "hidden_size"),
        "layers.{i}.mlp.up_proj.weight": ("intermediate_size", "hidden_size"),
    },
    divisors={"num_key_value_heads": "num_attention_heads"},
    implied={
        "head_dim": lambda config: config["hidden_size"] // config["num_attention_heads"],
        "num_key_value_heads": lambda config: config["num_attention_heads"],
    },
    derived=r".*rotary_emb\.inv_freq",
)
QWEN2 = dataclasses.replace(
    LLAMA,
    plan=functools.partial(_plan, use_bias=True, use_output_bias=False),
    name="Qwen2",
    tokenizer_class="Qwen2",
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    fixed={"partial_rotary_factor": 1, "use_mrope": False, "dual_chunk_attention_config": None},
)
QWEN3 = dataclasses.replace(
    QWEN2, plan=_qwen3_plan, name="Qwen3", defaults={**QWEN2.defaults, "head_dim": 128}
)
