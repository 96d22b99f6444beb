"""GPT-2."""

import numpy as np

from keras_xformer.layers.blocks import DecoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledDecoder, StackInput
from keras_xformer.networks.stacks import Decoder
from keras_xformer.pretrained.families.family import Config, Family, Plan, tied_embedding
from keras_xformer.pretrained.weights import Changed, Tensors, within
from keras_xformer.text.tokenizer import CheckpointTokenizer


def _third(index: int) -> Changed:
    return Changed("attn.c_attn", lambda x: np.split(x.T, 3, axis=-1)[index])


# Its dense layers are stored as Keras stores them, so the usual transposition is undone.
_BLOCK: dict[str, str | Changed] = {
    "self_attention_norm": "ln_1",
    "self_attention.query_dense": _third(0),
    "self_attention.key_dense": _third(1),
    "self_attention.value_dense": _third(2),
    "self_attention.output_dense": Changed("attn.c_proj", np.transpose),
    "feed_forward_norm": "ln_2",
    "feed_forward.intermediate_dense": Changed("mlp.c_fc", np.transpose),
    "feed_forward.output_dense": Changed("mlp.c_proj", np.transpose),
}


def _plan(config: Config, tokenizer: CheckpointTokenizer, tensors: Tensors) -> Plan:
    embedding, table = tied_embedding(config, tensors, config["n_embd"], "wte")
    blocks = [
        DecoderBlock(
            config["n_head"],
            config["n_inner"] or 4 * config["n_embd"],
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
    network = AssembledDecoder(embedding, entry, Decoder(blocks))
    return network, {**table, **rest, **within("decoder.blocks.{i}", "h.{i}", _BLOCK)}


GPT2 = Family(
    shape="decoder",
    plan=_plan,
    prefix="transformer",
    tokenizer_class="GPT2",
    defaults={
        "n_inner": None,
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
    derived=r"h\.\d+\.attn\.(masked_)?bias",
)
