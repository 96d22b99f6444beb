"""The four layers, and the sublayers that a block can be given."""

from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.feed_forward import GatedFeedForward
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.layers.relative_positions import RelativePositionBias, RotaryPositions
from keras_xformer.layers.rms_norm import RMSNorm

__all__ = [
    "DecoderBlock",
    "EncoderBlock",
    "GatedFeedForward",
    "MultiHeadSelfAttention",
    "PositionalEncoding",
    "RMSNorm",
    "RelativePositionBias",
    "RotaryPositions",
]
