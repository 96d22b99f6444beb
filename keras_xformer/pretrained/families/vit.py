"""ViT, and DINOv2, which adds a scale to each sublayer and resizes its positions."""

import dataclasses
import functools
from typing import Any

from keras_xformer.layers.blocks import EncoderBlock
from keras_xformer.layers.layer_scale import LayerScaleBlock
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.networks.image_encoder import ImageEncoder, PatchEmbedding
from keras_xformer.networks.shapes import StackInput
from keras_xformer.networks.stacks import Encoder
from keras_xformer.pretrained.families.family import (
    Config,
    Family,
    FrontEnd,
    Head,
    Plan,
    attention,
    feed_forward,
)
from keras_xformer.pretrained.image_processors import read_image_processor, with_image_size
from keras_xformer.pretrained.weight_tables import Table, within

_BLOCK = "encoder.layer.{i}"
_PROJECTIONS = "attention.query attention.key attention.value output.dense"
_PATCHES = "embeddings.patch_embeddings.projection"
_OUTSIDE_BLOCKS = {
    "embedding.kernel": f"{_PATCHES}.weight",
    "embedding.bias": f"{_PATCHES}.bias",
    "embedding.class_token": "embeddings.cls_token",
    "embedding.positions": "embeddings.position_embeddings",
    "encoder.output_norm": "layernorm",
}
_VIT_BLOCKS = within(
    "encoder.blocks.{i}",
    _BLOCK,
    attention("self_attention", "attention", _PROJECTIONS, "layernorm_before")
    | feed_forward("intermediate.dense", "output.dense", "layernorm_after"),
)
_DINOV2_BLOCKS = within(
    "encoder.blocks.{i}",
    _BLOCK,
    attention("self_attention", "attention", _PROJECTIONS, "norm1")
    | feed_forward("mlp.fc1", "mlp.fc2", "norm2")
    | {"attention_scale": "layer_scale1.lambda1", "feed_forward_scale": "layer_scale2.lambda1"},
)
_SIZES = {
    f"{_PATCHES}.weight": ("hidden_size", "num_channels", "patch_size", "patch_size"),
    "embeddings.position_embeddings": ("1", "num_positions", "hidden_size"),
}
_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "image_size": 224,
    "num_channels": 3,
    "qkv_bias": True,
}


def _plan(config: Config, kind: type[EncoderBlock], inner: int, table: Table) -> Plan:
    heads, dropout = config["num_attention_heads"], config["hidden_dropout_prob"]
    blocks = [
        kind(
            heads,
            inner,
            dropout=dropout,
            activation=config.activation("hidden_act"),
            normalize_first=True,
            drop_path=config.get("drop_path_rate") or 0.0,
            layer_norm_epsilon=config["layer_norm_eps"],
            attention=MultiHeadSelfAttention(
                heads,
                head_dim=config.get("head_dim"),
                dropout=config["attention_probs_dropout_prob"],
                use_bias=bool(config["qkv_bias"]),
                use_output_bias=True,
            ),
        )
        for _ in range(config["num_hidden_layers"])
    ]
    entry = StackInput(dropout=dropout)
    network = functools.partial(ImageEncoder, entry=entry, encoder=Encoder(blocks))
    return Plan(config["hidden_size"], network, {**_OUTSIDE_BLOCKS, **table})


def _vit_plan(config: Config, tokenizer: None) -> Plan:
    return _plan(config, EncoderBlock, config["intermediate_size"], _VIT_BLOCKS)


def _dinov2_plan(config: Config, tokenizer: None) -> Plan:
    mask = {"embedding.mask_token": "embeddings.mask_token"} if config["use_mask_token"] else {}
    inner = int(config["hidden_size"] * config["mlp_ratio"])
    return _plan(config, LayerScaleBlock, inner, _DINOV2_BLOCKS | mask)


def _front_end(
    config: Config, given: dict[str, Any], arguments: dict[str, Any], usual: str, resizes: bool
) -> FrontEnd:
    """`usual` names the family's processor. If it `resizes` its positions, any size will do."""
    channels, patch_size = config["num_channels"], config["patch_size"]
    if channels not in (1, 3):
        config.refuse("num_channels")
    processing, scales, offsets = read_image_processor(given, usual, channels)
    if (size := arguments.pop("image_size", None)) is not None:
        given = with_image_size(given, processing, size)
        processing, scales, offsets = read_image_processor(given, usual, channels)
    height, width, _ = processing.shape
    if not resizes and (height, width) != (config["image_size"],) * 2:
        raise ValueError(
            f"Its network takes only images of {config['image_size']} pixels a side, and not of "
            f"{width} by {height}."
        )
    if min(height, width) < patch_size:
        raise ValueError(f"Its patches of {patch_size} pixels do not fit {width} by {height}.")
    embedding = functools.partial(
        PatchEmbedding,
        processing.shape,
        config["hidden_size"],
        patch_size,
        scales=scales,
        offsets=offsets,
        trained_grid=config["image_size"] // patch_size,
        has_mask_token=bool(config.get("use_mask_token")),
        name="embedding",
    )
    return FrontEnd(embedding, {"image_processing": processing.settings()}, given)


def _heads(config: Config, pooling: str) -> dict[str, Head]:
    return {"ForImageClassification": Head({"pooling": pooling}, {"head": "classifier"})}


def _attention_modules(block: str) -> dict[str, str]:
    names = zip(_PROJECTIONS.split(), "qkvo", strict=True)
    return {f"{_BLOCK}.attention.{x}": f"{block}.attention.{y}_proj" for x, y in names}


VIT = Family(
    shape="encoder",
    reads="image",
    plan=_vit_plan,
    front_end=functools.partial(_front_end, usual="ViT", resizes=False),
    name="ViT",
    architecture="Model",
    prefix="vit",
    embeddings=(),
    tokenizer_class="",
    defaults=_DEFAULTS | {"intermediate_size": 3072, "layer_norm_eps": 1e-12, "patch_size": 16},
    fixed={},
    depths={"num_hidden_layers": "encoder.layer"},
    sizes=_SIZES | {f"{_BLOCK}.intermediate.dense.weight": ("intermediate_size", "hidden_size")},
    divisors={"num_attention_heads": "hidden_size"},
    implied={"num_positions": lambda x: 1 + (x["image_size"] // x["patch_size"]) ** 2},
    head_tensors=r"(classifier|decoder)\..*|embeddings\.mask_token",
    heads=functools.partial(_heads, pooling="first"),
    modules={
        **_attention_modules("layers.{i}"),
        f"{_BLOCK}.intermediate.dense": "layers.{i}.mlp.fc1",
        f"{_BLOCK}.output.dense": "layers.{i}.mlp.fc2",
        _BLOCK: "layers.{i}",
    },
)
DINOV2 = dataclasses.replace(
    VIT,
    plan=_dinov2_plan,
    front_end=functools.partial(_front_end, usual="Bit", resizes=True),
    name="Dinov2",
    prefix="dinov2",
    defaults=_DEFAULTS
    | {"mlp_ratio": 4.0, "layer_norm_eps": 1e-6, "patch_size": 14}
    | {"drop_path_rate": 0.0, "use_mask_token": True},
    fixed={"use_swiglu_ffn": False},
    sizes=_SIZES | {f"{_BLOCK}.mlp.fc1.weight": ("hidden_size * mlp_ratio", "hidden_size")},
    head_tensors=r"classifier\..*",
    heads=functools.partial(_heads, pooling="first_and_mean"),
    modules=_attention_modules(_BLOCK),
    rate=0.0096,  # A quarter of the usual, since its vectors serve well as they are.
)
