"""Tokenizers as TensorFlow operators, giving the ids and the text that they give in Python."""

import json

from keras_xformer.exporting.traced.graph_text.base import GraphTokenizer, NotReproducibleError
from keras_xformer.exporting.traced.graph_text.byte_pairs import GraphBytePairs
from keras_xformer.exporting.traced.graph_text.unigram import GraphUnigram
from keras_xformer.exporting.traced.graph_text.word_pieces import GraphWordPieces
from keras_xformer.exporting.traced.signatures import signatures_of
from keras_xformer.inputs.tokenizer import Tokenizer

__all__ = ["GraphTokenizer", "NotReproducibleError", "graph_tokenizer"]


def graph_tokenizer(tokenizer: Tokenizer, task: str) -> GraphTokenizer:
    """The operators for what this task asks of its tokenizer, or `NotReproducibleError`."""
    if not tokenizer.is_pretrained:
        return GraphBytePairs(tokenizer)
    fields = json.loads(tokenizer.to_json())
    kind, needs = fields["model"]["type"], signatures_of(task).tokenizer_needs
    if kind == "WordPiece" and needs in (None, "words"):
        return GraphWordPieces(tokenizer, fields)
    if kind == "Unigram" and needs in (None, "decoding"):
        return GraphUnigram(tokenizer, fields)
    level = "byte-level " if "ByteLevel" in str(fields["pre_tokenizer"]) else ""
    raise NotReproducibleError(f"{level}{kind} tokenizer for '{task}'")
