"""The four layers."""

from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.positional_encoding import PositionalEncoding

__all__ = ["DecoderBlock", "EncoderBlock", "MultiHeadSelfAttention", "PositionalEncoding"]
