"""BART, and Marian, which has sinusoids in place of its learned positions and their norm."""

import dataclasses
import functools
from typing import Any

import numpy as np

from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledEncoderDecoder, StackInput
from keras_xformer.networks.stacks import Decoder, Encoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    Plan,
    attention,
    feed_forward,
    layer_norm,
    tied_embedding,
)
from keras_xformer.pretrained.weights import Array, Changed, Tensors, within
from keras_xformer.text.tokenizer import CheckpointTokenizer

_PROJECTIONS = "q_proj k_proj v_proj out_proj"
_ENCODER_BLOCK = {
    **attention("self_attention", "self_attn", _PROJECTIONS, "self_attn_layer_norm"),
    **feed_forward("fc1", "fc2", "final_layer_norm"),
}
_DECODER_BLOCK = {
    **_ENCODER_BLOCK,
    **attention("context_attention", "encoder_attn", _PROJECTIONS, "encoder_attn_layer_norm"),
}
_UNUSED_POSITIONS = 2


def _plan(
    config: Config, tokenizer: CheckpointTokenizer, tensors: Tensors, learned: bool = True
) -> Plan:
    width, length = config["d_model"], config["max_position_embeddings"]
    copies = ("encoder.embed_tokens", "decoder.embed_tokens")
    embedding, tied = tied_embedding(config, tensors, width, "shared", *copies)
    table: dict[str, Any] = {
        **tied,
        **within("encoder.blocks.{i}", "encoder.layers.{i}", _ENCODER_BLOCK),
        **within("decoder.blocks.{i}", "decoder.layers.{i}", _DECODER_BLOCK),
    }
    if use_output_bias := "final_logits_bias" in tensors:
        table["output_bias"] = Changed("final_logits_bias", np.ravel)
    for ours, theirs in (("source_entry", "encoder"), ("target_entry", "decoder")):
        if learned:
            rows = Changed(f"{theirs}.embed_positions", lambda x: x[_UNUSED_POSITIONS:])
            table |= {f"{ours}.positions": rows, f"{ours}.norm": f"{theirs}.layernorm_embedding"}
        else:
            table[f"{ours}.positions.table"] = _sinusoids(length, width)

    def entry() -> StackInput:
        scale = width**0.5 if config["scale_embedding"] else 1.0
        positions = PositionalEncoding(
            "learned", max_length=length, input_scale=scale, trainable=learned
        )
        return StackInput(positions, layer_norm(1e-5) if learned else None, config["dropout"])

    def blocks(block: type, side: str) -> list[Any]:
        return [
            block(
                config[f"{side}_attention_heads"],
                config[f"{side}_ffn_dim"],
                dropout=config["dropout"],
                activation=config.activation("activation_function"),
                attention_dropout=config["attention_dropout"],
            )
            for _ in range(config[f"{side}_layers"])
        ]

    network = AssembledEncoderDecoder(
        embedding,
        entry(),
        Encoder(blocks(EncoderBlock, "encoder")),
        entry(),
        Decoder(blocks(DecoderBlock, "decoder")),
        pad_id=tokenizer.filler_id,
        use_output_bias=use_output_bias,
    )
    return network, table


def _sinusoids(length: int, width: int) -> Array:
    """All sines come before the cosines."""
    angles = np.outer(np.arange(length), 10000.0 ** (-np.arange(0, width, 2) / width))
    return np.hstack([np.sin(angles), np.cos(angles[:, : width // 2])], dtype=np.float32)


BART = Family(
    shape="encoder-decoder",
    plan=_plan,
    prefix="model",
    tokenizer_class="Roberta",
    defaults={
        "activation_function": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.0,
        "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    fixed={"is_encoder_decoder": True, "normalize_before": False, "add_final_layer_norm": False},
)
MARIAN = dataclasses.replace(
    BART,
    plan=functools.partial(_plan, learned=False),
    tokenizer_class="Marian",
    fixed={**BART.fixed, "share_encoder_decoder_embeddings": True, "normalize_embedding": False},
    derived=r"(en|de)coder\.embed_positions\.weight",
)
