"""BART, and two families that have sinusoids in place of its learned positions and their norm.

They are Marian, and M2M-100 with NLLB, whose blocks are pre-norm.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledEncoderDecoder, EncoderDecoderReader, StackInput
from keras_xformer.networks.stacks import Decoder, Encoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    Head,
    Plan,
    attention,
    feed_forward,
    layer_norm,
)
from keras_xformer.pretrained.weight_tables import Array, Changed, within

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
_MOST_SINUSOIDS = 2**25  # No weight vouches for the size of their table.
_SIZES = {
    "shared.weight": ("vocab_size", "d_model"),
    "encoder.layers.{i}.fc1.weight": ("encoder_ffn_dim", "d_model"),
    "decoder.layers.{i}.fc1.weight": ("decoder_ffn_dim", "d_model"),
}
_POSITIONS = (f"max_position_embeddings + {_UNUSED_POSITIONS}", "d_model")


def _plan(
    config: Config,
    tokenizer: CheckpointTokenizer,
    sinusoids: Callable[[Config], Array] | None = None,
    normalize_first: bool = False,
) -> Plan:
    width, length = config["d_model"], config["max_position_embeddings"]
    if sinusoids and length * width > _MOST_SINUSOIDS:
        config.refuse("max_position_embeddings")
    table: dict[str, Any] = {
        **within("encoder.blocks.{i}", "encoder.layers.{i}", _ENCODER_BLOCK),
        **within("decoder.blocks.{i}", "decoder.layers.{i}", _DECODER_BLOCK),
    }
    for ours, stack in (("source_entry", "encoder"), ("target_entry", "decoder")):
        if sinusoids:
            table[f"{ours}.positions.table"] = sinusoids(config)
        else:
            rows = Changed(f"{stack}.embed_positions", skipped=_UNUSED_POSITIONS)
            table |= {f"{ours}.positions": rows, f"{ours}.norm": f"{stack}.layernorm_embedding"}
        if normalize_first:
            table[f"{stack}.output_norm"] = f"{stack}.layer_norm"

    def entry() -> StackInput:
        scale = width**0.5 if config["scale_embedding"] else 1.0
        positions = PositionalEncoding(
            "learned", max_length=length, input_scale=scale, trainable=not sinusoids
        )
        return StackInput(positions, None if sinusoids else layer_norm(1e-5), config["dropout"])

    def blocks(block: type, side: str) -> list[Any]:
        return [
            block(
                config[f"{side}_attention_heads"],
                config[f"{side}_ffn_dim"],
                dropout=config["dropout"],
                activation=config.activation("activation_function"),
                normalize_first=normalize_first,
                attention_dropout=config["attention_dropout"],
            )
            for _ in range(config[f"{side}_layers"])
        ]

    network = functools.partial(
        AssembledEncoderDecoder,
        source_entry=entry(),
        encoder=Encoder(blocks(EncoderBlock, "encoder")),
        target_entry=entry(),
        decoder=Decoder(blocks(DecoderBlock, "decoder")),
        pad_id=tokenizer.filler_id,
    )
    return Plan(width, network, table)


def _reader_plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    plan = _plan(config, tokenizer)
    parts = plan.network.keywords | {"start_id": config["decoder_start_token_id"]}
    network = functools.partial(EncoderDecoderReader, **parts)
    return Plan(plan.width, network, plan.table, config["max_position_embeddings"])


def _marian_sinusoids(config: Config) -> Array:
    """All sines come before the cosines."""
    width = config["d_model"]
    rates = 10000.0 ** (-np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    return np.hstack([np.sin(angles), np.cos(angles[:, : width // 2])], dtype=np.float32)


def _fairseq_sinusoids(config: Config) -> Array:
    """Their slowest rate is 1 / 10,000, and positions count from the padding id plus one."""
    half, odd = divmod(config["d_model"], 2)
    positions = np.arange(config["max_position_embeddings"]) + config["pad_token_id"] + 1
    angles = np.outer(positions, 10000.0 ** -np.linspace(0, 1, half))
    return np.hstack([np.sin(angles), np.cos(angles), 0 * angles[:, :odd]], dtype=np.float32)


_WRITER = Family(
    shape="encoder-decoder",
    plan=_plan,
    name="Bart",
    architecture="ForConditionalGeneration",
    prefix="model",
    embeddings=["shared", "encoder.embed_tokens", "decoder.embed_tokens"],
    tokenizer_class="Roberta",
    defaults={
        "activation_function": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.0,
        "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    fixed={"is_encoder_decoder": True, "normalize_before": False, "add_final_layer_norm": False},
    depths={"encoder_layers": "encoder.layers", "decoder_layers": "decoder.layers"},
    sizes=_SIZES | {"encoder.embed_positions.weight": _POSITIONS},
    divisors={"encoder_attention_heads": "d_model", "decoder_attention_heads": "d_model"},
    derived=r"(en|de)coder\.version",
    output_bias="final_logits_bias",
    head_tensors=r"classification_head\..*",
)
_TEXT_HEAD = Head(
    {"pooling": "last", "hidden_activation": "tanh"},
    {"hidden": "classification_head.dense", "head": "classification_head.out_proj"},
)
BART = dataclasses.replace(
    _WRITER,
    as_encoder=dataclasses.replace(
        _WRITER,
        shape="encoder",
        plan=_reader_plan,
        architecture="Model",
        defaults={**_WRITER.defaults, "decoder_start_token_id": 2},
        output_bias="",
        head_tensors=r"classification_head\..*|final_logits_bias|lm_head\.weight",
        heads=lambda config: {"ForSequenceClassification": _TEXT_HEAD},
    ),
)
MARIAN = dataclasses.replace(
    _WRITER,
    plan=functools.partial(_plan, sinusoids=_marian_sinusoids),
    name="Marian",
    architecture="MTModel",
    tokenizer_class="Marian",
    sizes=_SIZES,
    fixed={**BART.fixed, "share_encoder_decoder_embeddings": True, "normalize_embedding": False},
    derived=r"(en|de)coder\.embed_positions\.weight",
)
M2M100 = dataclasses.replace(
    _WRITER,
    plan=functools.partial(_plan, sinusoids=_fairseq_sinusoids, normalize_first=True),
    name="M2M100",
    tokenizer_class="M2M100",
    sizes=_SIZES,
    defaults={
        **BART.defaults,
        "activation_function": "relu",
        "attention_dropout": 0.1,
        "scale_embedding": True,
        "pad_token_id": 1,
        "decoder_start_token_id": 2,
    },
    fixed={"is_encoder_decoder": True},
    derived=r"(en|de)coder\.embed_positions\.weights",
)
