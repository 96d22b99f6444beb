"""Transformers for Keras: from a text file to one verified ONNX file or SavedModel.

Names load on first use, so importing the package imports neither Keras nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_xformer._registration import register_with_keras

if TYPE_CHECKING:
    from keras_xformer.data.lines import read_lines
    from keras_xformer.data.pairs import read_pairs, read_parallel
    from keras_xformer.exporting import export
    from keras_xformer.layers import (
        DecoderBlock,
        EncoderBlock,
        MultiHeadSelfAttention,
        PositionalEncoding,
    )
    from keras_xformer.loading import load
    from keras_xformer.models import Decoder, Encoder, EncoderDecoder, Translator
    from keras_xformer.runtime.translation import Translation
    from keras_xformer.text.tokenizer import Tokenizer
    from keras_xformer.training import (
        Perplexity,
        TokenAccuracy,
        TokenCrossentropy,
        TransformerSchedule,
    )

__version__ = "0.1.0"

__all__ = [
    "Decoder",
    "DecoderBlock",
    "Encoder",
    "EncoderBlock",
    "EncoderDecoder",
    "MultiHeadSelfAttention",
    "Perplexity",
    "PositionalEncoding",
    "TokenAccuracy",
    "TokenCrossentropy",
    "Tokenizer",
    "TransformerSchedule",
    "Translation",
    "Translator",
    "export",
    "load",
    "read_lines",
    "read_pairs",
    "read_parallel",
]

_HOMES = {
    "data.lines": ("read_lines",),
    "data.pairs": ("read_pairs", "read_parallel"),
    "exporting": ("export",),
    "layers": ("DecoderBlock", "EncoderBlock", "MultiHeadSelfAttention", "PositionalEncoding"),
    "loading": ("load",),
    "models": ("Decoder", "Encoder", "EncoderDecoder", "Translator"),
    "runtime.translation": ("Translation",),
    "text.tokenizer": ("Tokenizer",),
    "training": ("Perplexity", "TokenAccuracy", "TokenCrossentropy", "TransformerSchedule"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


register_with_keras()
