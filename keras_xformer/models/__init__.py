"""Stacks of blocks, the encoder-decoder network, and the tasks."""

from keras_xformer.models.encoder_decoder import EncoderDecoder
from keras_xformer.models.stacks import Decoder, Encoder
from keras_xformer.models.translator import Translator

__all__ = ["Decoder", "Encoder", "EncoderDecoder", "Translator"]
