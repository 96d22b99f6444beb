"""Gemma 3's text models: Llama with more norms, in which most layers have a sliding window."""

import dataclasses

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import DecoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.norm_and_dropout import RMSNorm, SandwichNorm
from keras_xformer.networks.shapes import StackInput
from keras_xformer.pretrained.families.family import (
    FULL,
    SLIDING,
    Config,
    Plan,
    rotary,
    sliding_layers,
)
from keras_xformer.pretrained.families.llama import BLOCK, LLAMA, decoder_block, decoder_plan
from keras_xformer.pretrained.weight_tables import Changed


def _gain(module: str, scale: float = 1.0) -> Changed:
    """Its norms store how much their gain is over 1."""
    return Changed(f"{module}.weight", offset=1.0, scale=scale)


_BLOCK = {
    **{path: source for path, source in BLOCK.items() if path.endswith("_dense")},
    "self_attention_norm.gamma": _gain("input_layernorm"),
    "self_attention_norm.after.gamma": _gain("post_attention_layernorm"),
    "self_attention.key_norm.gamma": _gain("self_attn.k_norm"),
    "feed_forward_norm.gamma": _gain("pre_feedforward_layernorm"),
    "feed_forward_norm.after.gamma": _gain("post_feedforward_layernorm"),
}


def _plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    head_dim, epsilon = config["head_dim"], config["rms_norm_eps"]
    far = rotary(config, head_dim, config["rope_theta"], FULL)
    unscaled = Config(config | {"rope_scaling": None})  # That setting is for the full layers.
    near = rotary(unscaled, head_dim, config["rope_local_base_freq"], SLIDING)

    def block(slides: bool) -> DecoderBlock:
        return decoder_block(
            config,
            SandwichNorm(epsilon),
            GatedFeedForward(config["intermediate_size"], config.activation("hidden_activation")),
            positions=near if slides else far,
            sliding_window=config["sliding_window"] if slides else None,
            query_key_norm=RMSNorm(epsilon),
        )

    period = config["sliding_window_pattern"]
    sliding = sliding_layers(config, config["num_hidden_layers"], lambda i: (i + 1) % period)
    entry, blocks = StackInput(scale=config["hidden_size"] ** 0.5), [*map(block, sliding)]
    # It divides its scores by the root of this setting, and our attention by that of `head_dim`.
    query_gain = _gain("self_attn.q_norm", (head_dim / config["query_pre_attn_scalar"]) ** 0.5)
    rows = _BLOCK | {"self_attention.query_norm.gamma": query_gain}
    return decoder_plan(config, entry, blocks, rows, {"decoder.output_norm.gamma": _gain("norm")})


GEMMA3 = dataclasses.replace(
    LLAMA,
    plan=_plan,
    name="Gemma3",
    tokenizer_class="Gemma",
    defaults={
        "hidden_activation": "gelu_pytorch_tanh",
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10000.0,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "query_pre_attn_scalar": 256.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    fixed={
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
)
