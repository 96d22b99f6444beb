"""Transformers for Keras: from a text file to one verified ONNX file or SavedModel.

Names load on first use, so importing the package imports neither Keras nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_xformer._registration import register_with_keras

if TYPE_CHECKING:
    from keras_xformer.attention import attention_maps
    from keras_xformer.backend.devices import distributed
    from keras_xformer.data.conversations import read_conversations
    from keras_xformer.data.entities import read_entities
    from keras_xformer.data.labelled import read_classes, read_scored_pairs
    from keras_xformer.data.lines import TextFile, read_lines, read_text
    from keras_xformer.data.pairs import read_pairs, read_parallel, stream_pairs, stream_parallel
    from keras_xformer.exporting import export
    from keras_xformer.layers import (
        DecoderBlock,
        EncoderBlock,
        GatedFeedForward,
        MultiHeadSelfAttention,
        PositionalEncoding,
        RelativePositionBias,
        RMSNorm,
        RotaryPositions,
    )
    from keras_xformer.loading import load
    from keras_xformer.models import (
        Classifier,
        Decoder,
        DecoderOnly,
        Encoder,
        EncoderDecoder,
        EncoderOnly,
        LanguageModel,
        SentenceEncoder,
        Tagger,
        Translator,
    )
    from keras_xformer.pretrained import from_pretrained
    from keras_xformer.runtime.classification import Prediction
    from keras_xformer.runtime.generation import Continuation
    from keras_xformer.runtime.tagging import Entity
    from keras_xformer.runtime.translation import Translation
    from keras_xformer.runtime.truncation import truncating
    from keras_xformer.text.tokenizer import Tokenizer
    from keras_xformer.training import (
        Perplexity,
        TaskScores,
        TokenAccuracy,
        TokenCrossentropy,
        TrainingRun,
        TransformerSchedule,
    )

__version__ = "0.1.0"

__all__ = [
    "Classifier",
    "Continuation",
    "Decoder",
    "DecoderBlock",
    "DecoderOnly",
    "Encoder",
    "EncoderBlock",
    "EncoderDecoder",
    "EncoderOnly",
    "Entity",
    "GatedFeedForward",
    "LanguageModel",
    "MultiHeadSelfAttention",
    "Perplexity",
    "PositionalEncoding",
    "Prediction",
    "RMSNorm",
    "RelativePositionBias",
    "RotaryPositions",
    "SentenceEncoder",
    "Tagger",
    "TaskScores",
    "TextFile",
    "TokenAccuracy",
    "TokenCrossentropy",
    "Tokenizer",
    "TrainingRun",
    "TransformerSchedule",
    "Translation",
    "Translator",
    "attention_maps",
    "distributed",
    "export",
    "from_pretrained",
    "load",
    "read_classes",
    "read_conversations",
    "read_entities",
    "read_lines",
    "read_pairs",
    "read_parallel",
    "read_scored_pairs",
    "read_text",
    "stream_pairs",
    "stream_parallel",
    "truncating",
]

_HOMES = {
    "attention": ("attention_maps",),
    "backend.devices": ("distributed",),
    "data.conversations": ("read_conversations",),
    "data.entities": ("read_entities",),
    "data.labelled": ("read_classes", "read_scored_pairs"),
    "data.lines": ("TextFile", "read_lines", "read_text"),
    "data.pairs": ("read_pairs", "read_parallel", "stream_pairs", "stream_parallel"),
    "exporting": ("export",),
    "layers": (
        "DecoderBlock",
        "EncoderBlock",
        "GatedFeedForward",
        "MultiHeadSelfAttention",
        "PositionalEncoding",
        "RMSNorm",
        "RelativePositionBias",
        "RotaryPositions",
    ),
    "loading": ("load",),
    "models": (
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
    ),
    "pretrained": ("from_pretrained",),
    "runtime.classification": ("Prediction",),
    "runtime.generation": ("Continuation",),
    "runtime.tagging": ("Entity",),
    "runtime.translation": ("Translation",),
    "runtime.truncation": ("truncating",),
    "text.tokenizer": ("Tokenizer",),
    "training": (
        "Perplexity",
        "TaskScores",
        "TokenAccuracy",
        "TokenCrossentropy",
        "TrainingRun",
        "TransformerSchedule",
    ),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


register_with_keras()
