"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any

import numpy as np

from keras_xformer.layers.blocks import DecoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.norm_and_dropout import RMSNorm
from keras_xformer.layers.relative_positions import RotaryPositions
from keras_xformer.networks.shapes import AssembledDecoder, StackInput
from keras_xformer.networks.stacks import Decoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    Plan,
    attention,
    feed_forward,
    tied_embedding,
)
from keras_xformer.pretrained.weights import Tensors, within
from keras_xformer.text.tokenizer import CheckpointTokenizer

_BLOCK = {
    **attention("self_attention", "self_attn", "q_proj k_proj v_proj o_proj", "input_layernorm"),
    **feed_forward("mlp.up_proj", "mlp.down_proj", "post_attention_layernorm"),
    "feed_forward.gate_dense": "mlp.gate_proj",
}


def _plan(config: Config, tokenizer: CheckpointTokenizer, tensors: Tensors) -> Plan:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or width // heads
    embedding, table = tied_embedding(config, tensors, width, "embed_tokens")
    positions = _rotary(config, head_dim)
    blocks = [
        DecoderBlock(
            heads,
            cross_attention=False,
            dropout=0.0,
            normalize_first=True,
            head_dim=head_dim,
            num_key_value_heads=config.get("num_key_value_heads"),
            attention_dropout=config["attention_dropout"],
            use_bias=config["attention_bias"],
            positions=positions,
            norm=RMSNorm(config["rms_norm_eps"]),
            feed_forward=GatedFeedForward(
                config["intermediate_size"],
                config.activation("hidden_act"),
                use_bias=config["mlp_bias"],
            ),
        )
        for _ in range(config["num_hidden_layers"])
    ]
    network = AssembledDecoder(embedding, StackInput(), Decoder(blocks))
    rest = {"decoder.output_norm": "norm", **within("decoder.blocks.{i}", "layers.{i}", _BLOCK)}
    return network, {**table, **rest}


def _rotary(config: Config, head_dim: int) -> RotaryPositions:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope: dict[str, Any] = config.get(key) or {}
    base = rope.get("rope_theta", config["rope_theta"])
    kind = rope.get("rope_type", rope.get("type")) or "default"
    if rope.get("partial_rotary_factor", 1) != 1 or kind not in ("default", "linear", "llama3"):
        config.refuse(key)
    if kind == "default":
        return RotaryPositions(base)
    kept = np.zeros(head_dim // 2)  # How much of each pair's own rate is kept.
    if kind == "llama3":  # By how many turns the pair made in the original context.
        rates = base ** (-np.arange(0, head_dim, 2) / head_dim)
        turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return RotaryPositions(base, slowdown=(1 / (kept + (1 - kept) / rope["factor"])).tolist())


LLAMA = Family(
    shape="decoder",
    plan=_plan,
    prefix="model",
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
    derived=r".*rotary_emb\.inv_freq",
)
