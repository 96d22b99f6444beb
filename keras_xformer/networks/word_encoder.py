"""The tagger's preset network, which sees words and their spelling where others see subwords.

Trained from scratch on a small corpus, an encoder of subwords alone learns little about names that
it has not met. Spelling features are a table indexed by token id, so an export needs only ids.
"""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Tensor, register
from keras_xformer.inputs.subwords import END_ID, PAD_ID, WORD_MARK
from keras_xformer.layers.base import check_rates
from keras_xformer.networks.shapes import Network
from keras_xformer.networks.sized import SIZE_NAMES, PaperParts

NUM_FEATURES = 5


def spelling_table(pieces: Sequence[str]) -> NDArray[np.int32]:
    """For each piece, numbers for its features, and then 1 if it starts a word.

    They are its shape, lower case, prefix and suffix, and its rarity together with how it begins.
    """
    numbers: dict[tuple[int, str], int] = {}
    rows = []
    for index, piece in enumerate(pieces):
        lower = piece.lower()
        shape = _shape(piece)
        rarity = f"{shape[:3]}{(index * index).bit_length()}"  # Frequent pieces come first.
        features = enumerate((shape, lower, lower[:4], lower[-3:], rarity))
        row = [numbers.setdefault(feature, len(numbers)) for feature in features]
        rows.append([*row, piece.startswith(WORD_MARK) or index <= END_ID])
    return np.array(rows, np.int32)


def _shape(piece: str) -> str:
    """ "McKay" is "XxXxx": the kinds of its characters, with runs cut to two."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in piece
    )
    return re.sub(r"(.)\1+", r"\1\1", "".join(kinds))


@register
class WordEncoder(Network):
    """Maps ids to a vector for each token, which stands for the token's whole word.

    A word is the sum of its pieces' features. It is mixed with the words on either side, which is
    all that the network knows of order, so it reads a window of a long text as it reads a sentence.

    It takes the sizes of `EncoderDecoder`, with `vocabulary_size` counting features, and these:

    Args:
        num_pieces: The size of the tokenizer's vocabulary, and so of the `spelling` table.
        feature_dropout: The share of features dropped whole in training.
    """

    pad_id = PAD_ID
    _config_values = (*SIZE_NAMES, "num_pieces", "feature_dropout")

    def __init__(
        self, *args: Any, num_pieces: int, feature_dropout: float = 0.35, **kwargs: Any
    ) -> None:
        check_rates(feature_dropout=feature_dropout)
        parts = PaperParts(*args, **kwargs)
        super().__init__(parts.embedding, **parts.keras_arguments)
        parts.copy_sizes_to(self)
        self.embedding_dropout = parts.entry.dropped
        self.num_pieces = num_pieces
        self.feature_dropout = feature_dropout
        policy = self.dtype_policy
        self.spelling = self.add_weight(
            (num_pieces, NUM_FEATURES + 1), "zeros", "int32", trainable=False, name="spelling"
        )
        self.dropped_features = keras.layers.Dropout(
            feature_dropout, noise_shape=(None, None, None, 1), dtype=policy
        )
        self.convolution = keras.layers.Dense(self.width, "relu", dtype=policy, name="convolution")
        self.convolution.build((None, None, 3 * self.width))
        self.encoder = parts.encoder()
        self.build()

    @classmethod
    def for_pieces(cls, pieces: Sequence[str], **settings: Any) -> "WordEncoder":
        """A new network with the spelling table of this vocabulary."""
        table = spelling_table(pieces)
        network = cls(int(table.max()) + 1, num_pieces=len(pieces), **settings)
        network.spelling.assign(table)
        return network

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        spelling = ops.take(self.spelling, ops.cast(ids, "int32"), axis=0)
        features, starts = spelling[:, :, :NUM_FEATURES], spelling[:, :, NUM_FEATURES]
        pieces = ops.sum(self.dropped_features(self.embedding(features), training=training), axis=2)
        real = ops.not_equal(ids, self.pad_id)
        words = ops.cumsum(starts, axis=1)
        distances = ops.expand_dims(words, 1) - ops.expand_dims(words, 2)  # (batch, length, length)

        def word_at(distance: int) -> Tensor:
            members = ops.logical_and(ops.equal(distances, distance), ops.expand_dims(real, 1))
            members = ops.cast(members, self.compute_dtype)
            size = ops.maximum(ops.sum(members, axis=2, keepdims=True), 1.0)
            return ops.matmul(members, pieces) * ops.sqrt(self.width / NUM_FEATURES / size)

        own = word_at(0)
        x = own + self.convolution(ops.concatenate([word_at(-1), own, word_at(1)], axis=2))
        x = self.embedding_dropout(x, training=training)
        return self.encoder(x, inputs_mask=ops.logical_and(real, starts > 0), training=training)
