"""Our tokenizer as TensorFlow operators, giving exactly the ids and the text that it gives."""

import sentencepiece
import tensorflow as tf
import tensorflow_text
from sentencepiece import sentencepiece_model_pb2

from keras_xformer.backend import Tensor
from keras_xformer.text import subwords
from keras_xformer.text.tokenizer import Tokenizer

_BYTES = {piece: bytes([value]) for value, piece in enumerate(subwords.BYTE_PIECES)}


class GraphTokenizer(tf.Module):
    """Encodes and decodes batches inside a SavedModel."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        super().__init__()
        pieces = tokenizer.pieces
        self._max_length = max_length
        self._splitter = tensorflow_text.SentencepieceTokenizer(
            _sentencepiece_model(pieces), add_eos=True
        )
        self._spellings = tf.constant([_spelling(i, piece) for i, piece in enumerate(pieces)])
        self._is_byte = tf.constant([piece in _BYTES for piece in pieces])

    def encode(self, text: Tensor) -> Tensor:
        """Strings, `(batch,)`, to padded int64 ids."""
        text = _squeeze_spaces(tensorflow_text.normalize_utf8(text, "NFC"))
        ids = self._splitter.tokenize(text).to_tensor(subwords.PAD_ID)
        message = f"A text is longer than the model's max_length of {self._max_length} tokens."
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.shape(ids)[1] <= self._max_length, [message])]
        ):
            return tf.cast(ids, "int64")

    def decode(self, ids: Tensor) -> Tensor:
        """Ids, `(batch, length)`, to strings."""
        padded = tf.pad(ids, [[0, 0], [1, 0]])  # So that no run of bytes spans two rows.
        flat = tf.reshape(padded, [-1])
        spellings, is_byte = tf.gather(self._spellings, flat), tf.gather(self._is_byte, flat)
        # As in `tokenizers`, a run of bytes that is not UTF-8 gives one U+FFFD for each byte.
        run = tf.cumsum(tf.cast(~is_byte, "int32"))
        runs = tf.strings.unsorted_segment_join(
            tf.where(is_byte, spellings, ""), run, tf.size(flat) + 1
        )
        valid = tf.equal(runs, tf.strings.unicode_transcode(runs, "UTF-8", "UTF-8", "ignore"))
        spellings = tf.where(is_byte & ~tf.gather(valid, run), subwords.UNKNOWN_TEXT, spellings)
        return _squeeze_spaces(tf.strings.reduce_join(tf.reshape(spellings, tf.shape(padded)), 1))


def _squeeze_spaces(text: Tensor) -> Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, subwords.SPACES, " "))


def _spelling(index: int, piece: str) -> bytes:
    if index < len(subwords.SPECIAL_PIECES):
        return subwords.UNKNOWN_TEXT.encode() if index == subwords.UNKNOWN_ID else b""
    return _BYTES.get(piece) or piece.encode()


def _sentencepiece_model(pieces: list[str]) -> bytes:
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
    # The text arrives normalised, but with no rule at all sentencepiece logs a note on each load.
    sentencepiece.set_min_log_level(1)
    idle = sentencepiece.SentencePieceNormalizer(
        norm_map=[("\t", " ")]
    ).serialized_normalizer_spec()
    model.normalizer_spec.precompiled_charsmap = model.normalizer_spec.FromString(
        idle
    ).precompiled_charsmap
    return bytes(model.SerializeToString())
