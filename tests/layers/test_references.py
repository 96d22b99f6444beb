"""Each layer against NumPy and against PyTorch's layer, given the same weights."""

import numpy as np
import pytest
import reference
import torch
from support import array, assert_close, normal, randomize

import keras_xformer as kx

X, CONTEXT = normal(2, 5, 12), normal(2, 7, 12)
KEEP, CONTEXT_KEEP = np.arange(5) < [[5], [3]], np.arange(7) < [[4], [7]]
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)

BLOCK_OPTIONS = [
    {},
    {"normalize_first": True, "activation": "gelu"},
    {"num_key_value_heads": 1, "head_dim": 11, "use_bias": False, "layer_norm_epsilon": 0.1},
]


def ready(layer, *inputs):
    layer(*inputs)
    return randomize(layer)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options", [{"num_heads": 3}, {"num_heads": 6, "num_key_value_heads": 2, "head_dim": 7}]
)
def test_attention_equals_numpy(options, causal):
    layer = ready(kx.MultiHeadSelfAttention(**options, use_causal_mask=causal), X)
    outputs, weights = reference.attention(layer, X, X, KEEP, causal)
    assert_close(layer(X, mask=KEEP), outputs)
    assert_close(layer.attention_weights(X, mask=KEEP), weights)


@pytest.mark.parametrize("options", BLOCK_OPTIONS)
def test_blocks_equal_numpy(options):
    activation = options.get("activation", "relu")
    encoder = ready(kx.EncoderBlock(3, 13, **options), X)
    assert_close(encoder(X, mask=KEEP), reference.block(encoder, X, KEEP, activation=activation))

    context = normal(2, 7, 17)
    decoder = ready(kx.DecoderBlock(3, 13, **options), X, context)
    expected = reference.block(decoder, X, KEEP, context, CONTEXT_KEEP, True, activation)
    assert_close(decoder(X, context, mask=KEEP, context_mask=CONTEXT_KEEP), expected)

    alone = ready(kx.DecoderBlock(3, 13, cross_attention=False, **options), X)
    expected = reference.block(alone, X, KEEP, causal=True, activation=activation)
    assert_close(alone(X, mask=KEEP), expected)


@pytest.mark.parametrize(("length", "width"), [(5, 12), (3000, 7)])
def test_sinusoids_equal_numpy(length, width):
    x = normal(1, length, width)
    outputs = kx.PositionalEncoding(input_scale=3)(x)
    assert_close(outputs, 3 * x + reference.sinusoids(length, width))


def test_learned_positions_equal_torch():
    layer = ready(kx.PositionalEncoding("learned", max_length=9), X)
    table = torch.nn.Embedding.from_pretrained(torch.tensor(layer.table.numpy()))
    assert_close(layer(X, position=2), X + table(torch.arange(2, 7)).numpy())


def dense_state(name, layer):
    return {f"{name}weight": layer.kernel.numpy().T, f"{name}bias": layer.bias.numpy()}


def attention_state(name, layer):
    projections = [layer.query_dense, layer.key_dense, layer.value_dense]
    return {
        f"{name}in_proj_weight": np.concatenate([p.kernel.numpy().T for p in projections]),
        f"{name}in_proj_bias": np.concatenate([p.bias.numpy() for p in projections]),
        **dense_state(f"{name}out_proj.", layer.output_dense),
    }


def block_state(block):
    state = attention_state("self_attn.", block.self_attention)
    state |= dense_state("linear1.", block.feed_forward.intermediate_dense)
    state |= dense_state("linear2.", block.feed_forward.output_dense)
    norms = [block.self_attention_norm, block.feed_forward_norm]
    if isinstance(block, kx.DecoderBlock):
        state |= attention_state("multihead_attn.", block.context_attention)
        norms.insert(1, block.context_attention_norm)
    for i, norm in enumerate(norms, 1):
        state |= {f"norm{i}.weight": norm.gamma.numpy(), f"norm{i}.bias": norm.beta.numpy()}
    return state


def loaded(module, state):
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return module


def test_attention_equals_torch():
    layer = ready(kx.MultiHeadSelfAttention(3), X)
    peer = loaded(torch.nn.MultiheadAttention(12, 3, batch_first=True), attention_state("", layer))
    x = torch.tensor(X)
    outputs, weights = peer(
        x, x, x, torch.tensor(~KEEP), attn_mask=FUTURE, average_attn_weights=False
    )
    masks = {"mask": KEEP, "attention_mask": ~FUTURE.numpy()}
    assert_close(layer(X, **masks), outputs.detach().numpy())
    assert_close(layer.attention_weights(X, **masks), weights.detach().numpy())


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_stacks_of_blocks_equal_torch(first):
    encoder = kx.Encoder([kx.EncoderBlock(3, 13, normalize_first=first) for _ in range(2)])
    decoder = kx.Decoder([kx.DecoderBlock(3, 13, normalize_first=first) for _ in range(3)])
    ready(encoder, CONTEXT)
    ready(decoder, X, CONTEXT)
    peer = torch.nn.Transformer(12, 3, 2, 3, 13, 0.0, batch_first=True, norm_first=first)
    for ours, theirs in ((encoder, peer.encoder), (decoder, peer.decoder)):
        for block, layer in zip(ours.blocks, theirs.layers, strict=True):
            loaded(layer, block_state(block))
        if first:
            norm = ours.output_norm
            loaded(theirs.norm, {"weight": norm.gamma.numpy(), "bias": norm.beta.numpy()})
        else:
            theirs.norm = None  # The paper has no norm after the last block.
    expected = peer(
        torch.tensor(CONTEXT),
        torch.tensor(X),
        tgt_mask=FUTURE,
        src_key_padding_mask=torch.tensor(~CONTEXT_KEEP),
        tgt_key_padding_mask=torch.tensor(~KEEP),
        memory_key_padding_mask=torch.tensor(~CONTEXT_KEEP),
    )
    memory = array(encoder(CONTEXT, mask=CONTEXT_KEEP))
    assert_close(
        decoder(X, memory, mask=KEEP, context_mask=CONTEXT_KEEP), expected.detach().numpy()
    )
