"""GPT-2."""

import functools

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.blocks import DecoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledDecoder, StackInput
from keras_xformer.networks.stacks import Decoder
from keras_xformer.pretrained.families.family import Config, Family, Plan
from keras_xformer.pretrained.weight_tables import Changed, within


def _third(index: int) -> Changed:
    return Changed("attn.c_attn", inputs_first=True, part=(index, 3))


_BLOCK: dict[str, str | Changed] = {
    "self_attention_norm": "ln_1",
    "self_attention.query_dense": _third(0),
    "self_attention.key_dense": _third(1),
    "self_attention.value_dense": _third(2),
    "self_attention.output_dense": Changed("attn.c_proj", inputs_first=True),
    "feed_forward_norm": "ln_2",
    "feed_forward.intermediate_dense": Changed("mlp.c_fc", inputs_first=True),
    "feed_forward.output_dense": Changed("mlp.c_proj", inputs_first=True),
}


def _plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    blocks = [
        DecoderBlock(
            config["n_head"],
            config["n_inner"],
            cross_attention=False,
            dropout=config["resid_pdrop"],
            activation=config.activation("activation_function"),
            normalize_first=True,
            attention_dropout=config["attn_pdrop"],
            layer_norm_epsilon=config["layer_norm_epsilon"],
        )
        for _ in range(config["n_layer"])
    ]
    positions = PositionalEncoding("learned", max_length=config["n_positions"])
    entry = StackInput(positions, dropout=config["embd_pdrop"])
    rest = {"entry.positions": "wpe", "decoder.output_norm": "ln_f"}
    network = functools.partial(AssembledDecoder, entry=entry, decoder=Decoder(blocks))
    return Plan(config["n_embd"], network, rest | within("decoder.blocks.{i}", "h.{i}", _BLOCK))


GPT2 = Family(
    shape="decoder",
    plan=_plan,
    name="GPT2",
    architecture="LMHeadModel",
    prefix="transformer",
    embeddings=["wte"],
    tokenizer_class="GPT2",
    defaults={
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    depths={"n_layer": "h"},
    sizes={
        "wte.weight": ("vocab_size", "n_embd"),
        "wpe.weight": ("n_positions", "n_embd"),
        "h.{i}.mlp.c_fc.weight": ("n_embd", "n_inner"),
    },
    divisors={"n_head": "n_embd"},
    implied={"n_inner": lambda config: 4 * config["n_embd"]},
    derived=r"h\.\d+\.attn\.(masked_)?bias",
)
