"""What the graph forms of all tokenizers share."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import sentencepiece
import tensorflow as tf
import tensorflow_text

from keras_xformer.backend import Tensor
from keras_xformer.exporting.traced.graph_text.affixes import trimmed_spans
from keras_xformer.inputs.coverage import is_word_token
from keras_xformer.inputs.subwords import SPACES, WORD_MARK
from keras_xformer.inputs.tokenizer import MASK, Tokenizer


class NotReproducibleError(Exception):
    """tensorflow-text cannot do what the tokenizer does. The message names the part."""


class GraphTokenizer(tf.Module):
    """Encodes and decodes batches inside a SavedModel."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._frame = tokenizer.frame
        self._mask = tokenizer.piece(tokenizer.mask_id or 0)
        self._unknown_id = -1 if tokenizer.unknown_id is None else tokenizer.unknown_id
        self._is_word = np.array([is_word_token(tokenizer, i) for i in range(len(tokenizer))])

    def pieces(self, text: Tensor) -> Tensor:
        """Strings, `(batch,)`, to ragged int64 ids without the frame."""
        raise NotImplementedError

    def encode(self, text: Tensor, text_pair: Tensor | None = None) -> Tensor:
        """Strings, or pairs of them, to ragged int64 ids."""
        return self.framed(*(self.pieces(x) for x in (text, text_pair) if x is not None))

    def reads_as_blank(self, text: Tensor, pieces: Tensor) -> Tensor:
        """As `coverage.reads_as_blank`, for strings and their `pieces`."""
        has_unknown = tf.reduce_any(pieces == self._unknown_id, axis=1)
        has_word = tf.reduce_any(tf.gather(self._is_word, pieces), axis=1)
        is_blank = tf.strings.regex_full_match(text, f"({SPACES})?")
        return is_blank | (pieces.row_lengths() == 0) | (has_unknown & ~has_word)

    def encode_masked(self, text: Tensor) -> Tensor:
        """As `Tokenizer.encode_masked`."""
        return self.encode(tf.strings.regex_replace(text, re.escape(MASK), self._mask))

    def encode_with_spans(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """Ragged ids without the frame, and `(tokens, 2)` spans for those of all texts together."""
        raise NotImplementedError

    def encode_words(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Encode word by word.

        Returns the ragged ids, the ragged index of each word's first id, and `(words, 2)` spans in
        characters for the words of all texts together.
        """
        raise NotImplementedError

    trimmed_spans = staticmethod(trimmed_spans)

    def decode(self, ids: Tensor, continuing: bool = False) -> Tensor:
        """Ids, `(batch, length)`, to strings.

        `continuing` keeps a leading space, and drops a last character that is cut short.
        """
        raise NotImplementedError

    def framed(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        """The `pieces` of texts, or of pairs, inside the tokenizer's frame."""
        frame = self._frame

        def each_row(ids: Any) -> list[Tensor]:
            return [tf.fill([first.nrows(), 1], tf.constant(i, "int64")) for i in ids]

        rest = [] if second is None else [*each_row(frame.middle), second]
        return tf.concat([*each_row(frame.opening), first, *rest, *each_row(frame.closing)], 1)


class AddedTokens(tf.Module):
    """The tokens, such as `[SEP]`, that are cut out of a text before anything else is done."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__()
        tokens = sorted(fields["added_tokens"], key=lambda token: -len(token["content"]))
        for token in tokens:
            if token["single_word"] or (token["normalized"] and not token["special"]):
                raise NotReproducibleError(f"added token {token['content']}")
        texts = [token["content"] for token in tokens]
        self._pattern = "|".join(map(re.escape, texts)) or r"[^\s\S]"
        self._texts = tf.constant(texts, "string")
        self._ids = tf.constant([token["id"] for token in tokens], "int64")

    def split(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The ragged parts of each text, and the flat id of each part, or -1 if it is plain."""
        # The splitter stops at NUL. Like it, a private character is dropped or else unknown.
        text = tf.strings.regex_replace(text, r"\x00", "\ue000")
        parts = tensorflow_text.regex_split(text, self._pattern, self._pattern)
        matches = tf.cast(tf.equal(parts.values[:, None], self._texts), "int64")
        return parts, tf.reduce_sum(matches * (self._ids + 1), axis=1) - 1


def steps_of(component: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normalizer, pre-tokenizer or decoder of a `tokenizer.json`, as a flat list."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    (inner,) = (value for value in component.values() if isinstance(value, list))
    return [step for part in inner for step in steps_of(part)]


def idle_rules() -> bytes:
    """Rules that change nothing. With no rules, sentencepiece logs a note on each load."""
    from sentencepiece import sentencepiece_model_pb2

    sentencepiece.set_min_log_level(1)
    normalizer = sentencepiece.SentencePieceNormalizer(norm_map=[(WORD_MARK, " ")])
    spec = sentencepiece_model_pb2.NormalizerSpec.FromString(
        normalizer.serialized_normalizer_spec()
    )
    return bytes(spec.precompiled_charsmap)
