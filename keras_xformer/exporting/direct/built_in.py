"""Whether a network is made of our own layers alone, which an export may then write in its own way.

Types must match exactly, since a subclass may compute something else.
"""

from typing import Any

import keras
import numpy as np
from keras import activations

from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.feed_forward import FeedForward, GatedFeedForward, approximate_gelu
from keras_xformer.layers.layer_scale import LayerScaleBlock
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.norm_and_dropout import LayerNorm, RMSNorm, SandwichNorm
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.layers.projection import Projection, projections
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.layers.relative_positions import RelativePositionBias, RotaryPositions
from keras_xformer.networks.image_encoder import ImageEncoder
from keras_xformer.networks.shapes import (
    AssembledDecoder,
    AssembledEncoder,
    AssembledEncoderDecoder,
    StackInput,
)
from keras_xformer.networks.stacks import Decoder, Encoder

_ACTIVATIONS = (activations.relu, activations.silu, activations.gelu, approximate_gelu)

# From so many tokens on, the writers attend to one source at a time.
LONG_SOURCE = 500


def has_built_in_encoder(network: Any) -> bool:
    """Whether `encoder.py` can write its encoder."""
    base = AssembledEncoder if isinstance(network, AssembledEncoder) else AssembledEncoderDecoder
    if _overrides(network, base, "call", "_encode"):
        return False
    encoder = network.encoder
    return (
        type(encoder) is Encoder
        and not quantization_of(encoder)
        and _are_built_in_norms(encoder.output_norm)
        and all(_is_built_in_block(block, EncoderBlock) for block in encoder.blocks)
        and not any(block.self_attention.use_causal_mask for block in encoder.blocks)
        and (not isinstance(network, ImageEncoder) or all(map(_attends_plainly, encoder.blocks)))
    )


def has_built_in_decoder(network: Any) -> bool:
    """Whether `layers.py` can write its steps."""
    base = AssembledDecoder if isinstance(network, AssembledDecoder) else AssembledEncoderDecoder
    if _overrides(network, base, "start_decoding", "decode_step", "_logits"):
        return False
    embedding, entry, decoder = network.embedding, entry_of(network), network.decoder
    return (
        type(embedding) is keras.layers.ReversibleEmbedding
        and embedding.logit_soft_cap is None
        and type(entry) is StackInput
        and type(entry.positions) in (type(None), PositionalEncoding)
        and type(decoder) is Decoder
        and not quantization_of(network)
        and _are_built_in_norms(entry.norm, decoder.output_norm)
        and all(type(layer) is Projection for layer in projections(decoder))
        and all(_is_built_in_block(block, DecoderBlock) for block in decoder.blocks)
        and all(block.use_causal_mask for block in decoder.blocks)
        and all(_suits_cache(block.self_attention, base) for block in decoder.blocks)
        and len({heads_of(block.self_attention) for block in decoder.blocks}) == 1
    )


def long_source_length(network: Any) -> int | None:
    """The length that all of its sources have, if they are long and `unpadded.py` suits them."""
    length: int | None = network.source_length
    is_long = length is not None and length >= LONG_SOURCE
    return length if is_long and all(map(_attends_plainly, network.encoder.blocks)) else None


def entry_of(network: Any) -> StackInput:
    """What leads to its decoder."""
    entry: StackInput = (
        network.entry if isinstance(network, AssembledDecoder) else network.target_entry
    )
    return entry


def heads_of(attention: Any) -> tuple[int, int, int]:
    """The key heads, the query heads that share each, and their size."""
    return attention._key_heads, attention.num_heads // attention._key_heads, attention._head_dim


def _overrides(network: Any, base: type, *names: str) -> bool:
    methods = [name for name in names if hasattr(base, name)]
    return any(getattr(type(network), name, None) is not getattr(base, name) for name in methods)


def _is_built_in_block(block: Any, kind: type[EncoderBlock | DecoderBlock]) -> bool:
    if type(block) not in (kind, LayerScaleBlock):
        return False
    attention, feed_forward = block.self_attention, block.feed_forward
    first_norm = block.self_attention_norm
    if kind is EncoderBlock and type(first_norm) is keras.layers.Identity:  # As in ModernBERT.
        first_norm = None
    return (
        type(attention) is MultiHeadSelfAttention
        and type(attention.positions) in (type(None), RotaryPositions, RelativePositionBias)
        and (not attention.has_query_key_norm or type(attention.query_norm) is RMSNorm)
        and type(feed_forward) in (FeedForward, GatedFeedForward)
        and feed_forward.activation in _ACTIVATIONS
        and _has_built_in_projections(attention)
        and _has_built_in_projections(feed_forward)
        and _are_built_in_norms(first_norm, block.feed_forward_norm)
    )


def _attends_plainly(block: Any) -> bool:
    """As `unpadded.py` writes it."""
    attention = block.self_attention
    options = attention.sliding_window, attention.has_query_key_norm, heads_of(attention)[1] > 1
    return attention.positions is None and not any(options)


def _has_built_in_projections(layer: Any) -> bool:
    return all(type(x) is Projection for name, x in vars(layer).items() if name.endswith("_dense"))


def _suits_cache(attention: Any, base: type) -> bool:
    """A distance bias is written for a translator's cache, and a window for a language model's."""
    if base is AssembledEncoderDecoder:
        return not attention.sliding_window
    return type(attention.positions) is not RelativePositionBias


def _are_built_in_norms(*norms: Any) -> bool:
    """Whether each is None, or a known norm over the last axis."""

    def is_layer_norm(norm: Any) -> bool:
        is_ours_or_keras = type(norm) in (LayerNorm, keras.layers.LayerNormalization)
        return (
            is_ours_or_keras
            and np.ravel(norm.axis).tolist() in ([-1], [2])  # Building may turn one into the other.
            and norm.scale
            and not norm.rms_scaling
        )

    return all(type(x) in (type(None), RMSNorm, SandwichNorm) or is_layer_norm(x) for x in norms)
