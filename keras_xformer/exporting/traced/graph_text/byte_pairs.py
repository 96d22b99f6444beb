"""Our own tokenizer, in a graph."""

import re

import tensorflow as tf
import tensorflow_text
from sentencepiece import sentencepiece_model_pb2

from keras_xformer.backend import Tensor
from keras_xformer.exporting.traced.graph_text.base import GraphTokenizer, idle_rules
from keras_xformer.inputs import subwords
from keras_xformer.inputs.tokenizer import GLUE, MASK, Tokenizer

_BYTES = {piece: bytes([value]) for value, piece in enumerate(subwords.BYTE_PIECES)}


class GraphBytePairs(GraphTokenizer):
    """A sentencepiece model with the same pieces, between the same normalisation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        pieces = tokenizer.pieces
        self._lowercase, self._keep_spaces, self._splits_words = tokenizer.style
        self._glue_tokens = len(tokenizer.encode(GLUE)) - 1
        self._splitter = tensorflow_text.SentencepieceTokenizer(
            _sentencepiece_model(pieces, self._keep_spaces), out_type=tf.int32
        )
        self._spellings = tf.constant([_spelling(i, piece) for i, piece in enumerate(pieces)])
        self._sizes = tf.constant([subwords.character_size(piece) for piece in pieces])
        self._is_byte = tf.constant([piece in _BYTES for piece in pieces])

    def pieces(self, text: Tensor) -> Tensor:
        return self._by_word(text)[0].merge_dims(1, 2) if self._splits_words else self._split(text)

    def encode_masked(self, text: Tensor) -> Tensor:
        parts = tf.strings.split(tf.strings.regex_replace(text, re.escape(f" {MASK}"), MASK), MASK)
        is_later = tf.ragged.range(parts.row_lengths()).values > 0
        pieces = self.pieces(tf.where(is_later, GLUE + parts.values, parts.values))
        # Of the glue's tokens, the last becomes the mask and the others go.
        last = tf.where(is_later, tf.constant(self._glue_tokens - 1, "int64"), -1)
        beyond = tf.ragged.range(-last, pieces.row_lengths() - last)
        mask_id = tf.constant(subwords.START_ID, pieces.dtype)
        pieces = pieces.with_values(tf.where(beyond.values == 0, mask_id, pieces.values))
        kept = tf.ragged.boolean_mask(pieces, beyond >= 0)
        return self.framed(parts.with_values(kept).merge_dims(1, 2))

    def encode_with_spans(self, text: Tensor) -> tuple[Tensor, Tensor]:
        pieces, spans = self._by_word(text)
        return pieces.merge_dims(1, 2), tf.gather(spans, pieces.values.value_rowids())

    def encode_words(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pieces, spans = self._by_word(text)
        ids = pieces.merge_dims(1, 2)
        firsts = pieces.values.row_starts() - tf.gather(ids.row_starts(), pieces.value_rowids())
        return self.framed(ids), pieces.with_values(firsts), spans

    def _by_word(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """Ragged ids by text and word, and each word's span."""
        text = tf.strings.regex_replace(text, r"\x00", " ")  # The splitter stops at one.
        words, *byte_spans = tensorflow_text.regex_split_with_offsets(
            text, f"{subwords.SPACES}|{subwords.WORD}", subwords.WORD
        )
        # The characters before a byte are the bytes before it that do not continue a character.
        data = tf.io.decode_raw(tf.strings.reduce_join(text), "uint8")
        leading = tf.cast((data < 0x80) | (data >= 0xC0), "int64")
        characters = tf.concat([[0], tf.cumsum(leading)], 0)
        bases = tf.cumsum(tf.cast(tf.strings.length(text), "int64"), exclusive=True)
        bases = tf.gather(bases, words.value_rowids())
        spans = [
            tf.gather(characters, bases + x.values) - tf.gather(characters, bases)
            for x in byte_spans
        ]
        return words.with_values(self._split(words.values)), tf.stack(spans, axis=1)

    def _split(self, text: Tensor) -> Tensor:
        text = tensorflow_text.normalize_utf8(self._tidy(text), "NFC")
        if self._lowercase:
            text = tf.strings.regex_replace(tf.strings.lower(text, "utf-8"), *subwords.SIGMAS)
        return tf.cast(self._splitter.tokenize(text), "int64")

    def decode(self, ids: Tensor, continuing: bool = False) -> Tensor:
        if continuing:
            sizes = tf.gather(self._sizes, ids)
            real = (ids != subwords.PAD_ID) & (ids != subwords.END_ID)
            left = tf.cumsum(tf.cast(real, "int32"), axis=1, reverse=True)
            begun = tf.cumsum(tf.cast(real & (sizes > 0), "int32"), axis=1, reverse=True)
            cut = tf.cumsum(tf.cast(real & (begun == 1) & (sizes > left), "int64"), axis=1)
            ids = ids * (1 - cut)
        # A token in front also ensures that no run of bytes spans two rows.
        front = subwords.UNKNOWN_ID if continuing else subwords.PAD_ID
        padded = tf.pad(ids, [[0, 0], [1, 0]], constant_values=front)
        flat = tf.reshape(padded, [-1])
        spellings, is_byte = tf.gather(self._spellings, flat), tf.gather(self._is_byte, flat)
        # As in `tokenizers`, a run of bytes that is not UTF-8 gives one U+FFFD for each byte.
        run = tf.cumsum(tf.cast(~is_byte, "int32"))
        runs = tf.strings.unsorted_segment_join(
            tf.where(is_byte, spellings, ""), run, tf.size(flat) + 1
        )
        valid = tf.equal(runs, tf.strings.unicode_transcode(runs, "UTF-8", "UTF-8", "ignore"))
        spellings = tf.where(is_byte & ~tf.gather(valid, run), subwords.UNKNOWN_TEXT, spellings)
        text = self._tidy(tf.strings.reduce_join(tf.reshape(spellings, tf.shape(padded)), 1))
        return tf.strings.regex_replace(text, "^.", "", False) if continuing else text

    def _tidy(self, text: Tensor) -> Tensor:
        if self._keep_spaces:
            return text
        return tf.strings.strip(tf.strings.regex_replace(text, subwords.SPACES, " "))


def _spelling(index: int, piece: str) -> bytes:
    if index < len(subwords.SPECIAL_PIECES):
        return subwords.UNKNOWN_TEXT.encode() if index == subwords.UNKNOWN_ID else b""
    return _BYTES.get(piece) or piece.replace(subwords.WORD_MARK, " ").encode()


def _sentencepiece_model(pieces: list[str], keep_spaces: bool) -> bytes:
    """The inverse of `subwords.assemble`."""
    model = sentencepiece_model_pb2.ModelProto()
    kind = model.SentencePiece
    for index, piece in enumerate(pieces):
        if index < len(subwords.SPECIAL_PIECES):
            piece_type = kind.UNKNOWN if index == subwords.UNKNOWN_ID else kind.CONTROL
        else:
            piece_type = kind.BYTE if piece in _BYTES else kind.NORMAL
        model.pieces.add(piece=piece, score=-index, type=piece_type)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = subwords.BYTE_PIECES[0] in pieces
    model.normalizer_spec.add_dummy_prefix = not keep_spaces
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.precompiled_charsmap = idle_rules()  # The text arrives normalised.
    return bytes(model.SerializeToString())
