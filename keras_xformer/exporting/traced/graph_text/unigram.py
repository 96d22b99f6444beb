"""The unigram tokenizers of T5, Marian and XLM-R, in a graph."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tensorflow_text
from sentencepiece import sentencepiece_model_pb2

from keras_xformer.backend import Tensor
from keras_xformer.exporting.traced.graph_text.base import (
    AddedTokens,
    GraphTokenizer,
    NotReproducibleError,
    idle_rules,
    steps_of,
)
from keras_xformer.inputs.subwords import UNKNOWN_TEXT, WORD_MARK
from keras_xformer.inputs.tokenizer import Tokenizer


class GraphUnigram(GraphTokenizer):
    """A sentencepiece model, rebuilt from the `fields` of a `tokenizer.json`."""

    def __init__(self, tokenizer: Tokenizer, fields: Mapping[str, Any]) -> None:
        super().__init__(tokenizer)
        self._added = AddedTokens(fields)
        self._splitter = tensorflow_text.SentencepieceTokenizer(_model(fields), out_type=tf.int32)
        silent = {token["content"] for token in fields["added_tokens"] if token["special"]}
        spellings = ["" if x in silent else x for x in tokenizer.pieces]
        if tokenizer.unknown_id is not None:
            spellings[tokenizer.unknown_id] = UNKNOWN_TEXT
        self._spellings = tf.constant(spellings)
        first, *rest = steps_of(fields["decoder"]) or [{"type": "missing"}]
        patterns = [step.get("pattern", {}).get("String") for step in rest[1:]]
        if (
            first["type"] != "Metaspace"
            or rest[:1] not in ([], [{"type": "Fuse"}])
            or None in patterns
        ):
            raise NotReproducibleError("decoder")
        self._replacements = tuple(zip(patterns, (x["content"] for x in rest[1:]), strict=True))

    def pieces(self, text: Tensor) -> Tensor:
        parts, added = self._added.split(text)
        # The rules leave U+0085 alone, and `WhitespaceSplit` cuts at it.
        plain = tf.strings.regex_replace(tf.where(added < 0, parts.values, ""), r"\x{85}", " ")
        pieces = tf.cast(self._splitter.tokenize(plain), "int64")
        whole = tf.ragged.boolean_mask(added[:, None], added[:, None] >= 0)
        return parts.with_values(tf.concat([pieces, whole], 1)).merge_dims(1, 2)

    def decode(self, ids: Tensor, continuing: bool = False, letters: Tensor = None) -> Tensor:
        """`letters` has a small letter in place of each unknown token that may be its capital."""
        pieces = tf.gather(self._spellings, ids)
        if letters is not None:
            around = tf.pad(pieces, [[0, 0], [1, 1]])
            suits = tf.strings.regex_full_match(around[:, 2:], r"\pL.*")
            suits &= ~tf.strings.regex_full_match(around[:, :-2], r".*\p{Ll}")
            capitals = tf.strings.upper(tf.gather(self._spellings, letters), "utf-8")
            pieces = tf.where(suits & (pieces == UNKNOWN_TEXT), capitals, pieces)
        text = tf.strings.reduce_join(pieces, 1)
        text = tf.strings.regex_replace(text, f"^{WORD_MARK}", "", False)
        for old, new in ((WORD_MARK, " "), *self._replacements):
            text = tf.strings.regex_replace(text, re.escape(old), new)
        return text


def _model(fields: Mapping[str, Any]) -> bytes:
    # Runs of spaces are also joined by the split at white space.
    steps = [x for x in steps_of(fields["normalizer"]) if x.get("pattern") != {"Regex": " {2,}"}]
    splits = steps_of(fields["pre_tokenizer"])
    if (
        [step["type"] for step in steps] not in ([], ["Precompiled"])
        or [step["type"] for step in splits] != ["WhitespaceSplit", "Metaspace"]
        or splits[1]["prepend_scheme"] != "always"
        or fields["model"].get("byte_fallback")
    ):
        raise NotReproducibleError("way of preparing text")
    model = sentencepiece_model_pb2.ModelProto()
    kind = model.SentencePiece
    added = {token["id"] for token in fields["added_tokens"]}
    for index, (piece, score) in enumerate(fields["model"]["vocab"]):
        piece_type = kind.CONTROL if index in added else kind.NORMAL
        unknown = index == fields["model"]["unk_id"]
        model.pieces.add(piece=piece, score=score, type=kind.UNKNOWN if unknown else piece_type)
    rules = base64.b64decode(steps[0]["precompiled_charsmap"]) if steps else idle_rules()
    model.normalizer_spec.precompiled_charsmap = rules
    return bytes(model.SerializeToString())
