"""Stacks of blocks, the networks made of them, and the five tasks."""

from keras_xformer.models import assembled  # noqa: F401  Its classes register with Keras.
from keras_xformer.models.classifier import Classifier
from keras_xformer.models.language_model import LanguageModel
from keras_xformer.models.networks import DecoderOnly, EncoderDecoder, EncoderOnly
from keras_xformer.models.sentence_encoder import SentenceEncoder
from keras_xformer.models.stacks import Decoder, Encoder
from keras_xformer.models.tagger import Tagger
from keras_xformer.models.translator import Translator

__all__ = [
    "Classifier",
    "Decoder",
    "DecoderOnly",
    "Encoder",
    "EncoderDecoder",
    "EncoderOnly",
    "LanguageModel",
    "SentenceEncoder",
    "Tagger",
    "Translator",
]
