"""T5, with its later form that Flan-T5 has."""

import functools
from typing import Any

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.norm_and_dropout import RMSNorm
from keras_xformer.layers.relative_positions import RelativePositionBias
from keras_xformer.networks.shapes import AssembledEncoderDecoder, StackInput
from keras_xformer.networks.stacks import Decoder, Encoder
from keras_xformer.pretrained.families.family import Config, Family, Plan, attention, feed_forward
from keras_xformer.pretrained.weight_tables import Changed, within

_ACTIVATIONS = {"gated-gelu": "gelu_new"}  # Otherwise, the setting's last word.


def _plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    width, dropout, kind = config["d_model"], config["dropout_rate"], config["feed_forward_proj"]
    gated = kind.startswith("gated-")
    config.setdefault("dense_act_fn", _ACTIVATIONS.get(kind, kind.removeprefix("gated-")))
    activation = config.activation("dense_act_fn")

    def blocks(block: type, count: int) -> list[Any]:
        bias = RelativePositionBias(
            config["relative_attention_num_buckets"],
            config["relative_attention_max_distance"],
            bidirectional=block is EncoderBlock,
        )
        return [
            block(
                config["num_heads"],
                None if gated else config["d_ff"],
                dropout=dropout,
                activation=activation,
                normalize_first=True,
                head_dim=config["d_kv"],
                attention_dropout=dropout,
                use_bias=False,
                positions=bias,
                norm=RMSNorm(config["layer_norm_epsilon"]),
                feed_forward=GatedFeedForward(config["d_ff"], activation) if gated else None,
            )
            for _ in range(count)
        ]

    scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    network = functools.partial(
        AssembledEncoderDecoder,
        source_entry=StackInput(dropout=dropout),
        encoder=Encoder(blocks(EncoderBlock, config["num_layers"])),
        target_entry=StackInput(dropout=dropout),
        decoder=Decoder(blocks(DecoderBlock, config["num_decoder_layers"])),
        pad_id=tokenizer.filler_id,
        output_scale=width**-0.5 if scaled else 1.0,
    )
    stacks = (_stack(name, gated, config["d_kv"]) for name in ("encoder", "decoder"))
    return Plan(width, network, next(stacks) | next(stacks))


def _stack(name: str, gated: bool, head_dim: int) -> dict[str, Any]:
    sublayers = {"self_attention": "SelfAttention"}
    if name == "decoder":
        sublayers["context_attention"] = "EncDecAttention"
    block: dict[str, str | Changed] = {}
    for index, (ours, theirs) in enumerate(sublayers.items()):
        theirs = f"layer.{index}.{theirs}"
        block |= attention(ours, theirs, "q k v o", f"layer.{index}.layer_norm")
        # T5 does not divide its scores by this root, and our attention does.
        block[f"{ours}.query_dense"] = Changed(f"{theirs}.q", scale=head_dim**0.5)
    last = f"layer.{len(sublayers)}"
    dense = f"{last}.DenseReluDense"
    intermediate = f"{dense}.wi_1" if gated else f"{dense}.wi"
    block |= feed_forward(intermediate, f"{dense}.wo", f"{last}.layer_norm")
    if gated:
        block["feed_forward.gate_dense"] = f"{dense}.wi_0"
    return {
        **within(f"{name}.blocks.{{i}}", f"{name}.block.{{i}}", block),
        f"{name}.blocks.0.self_attention.positions": (
            f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"
        ),
        f"{name}.output_norm": f"{name}.final_layer_norm",
    }


T5 = Family(
    shape="encoder-decoder",
    plan=_plan,
    name="T5",
    architecture="ForConditionalGeneration",
    prefix="",
    embeddings=["shared", "encoder.embed_tokens", "decoder.embed_tokens"],
    tokenizer_class="T5",
    defaults={
        "feed_forward_proj": "relu",
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
    },
    fixed={"is_encoder_decoder": True},
    depths={"num_layers": "encoder.block", "num_decoder_layers": "decoder.block"},
    sizes={
        "shared.weight": ("vocab_size", "d_model"),
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight": (
            "relative_attention_num_buckets",
            "num_heads",
        ),
        "encoder.block.{i}.layer.0.SelfAttention.q.weight": ("num_heads * d_kv", "d_model"),
        "encoder.block.{i}.layer.1.DenseReluDense.wo.weight": ("d_model", "d_ff"),
        "decoder.block.{i}.layer.2.DenseReluDense.wo.weight": ("d_model", "d_ff"),
    },
    divisors={},
    implied={"num_decoder_layers": lambda config: config["num_layers"]},
    # The first release saved this table, and no release reads it.
    derived=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    rate=0.1536,  # Its weights are several times larger than other families'.
)
