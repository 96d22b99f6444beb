"""BERT's tokenizer, in a graph.

It treats each character on its own. So what it does to each is looked up in tables that are read
off the tokenizer itself, and no difference between versions of Unicode can come in.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tensorflow_text

from keras_xformer.backend import Tensor
from keras_xformer.exporting.traced.graph_text.base import (
    AddedTokens,
    GraphTokenizer,
    NotReproducibleError,
    steps_of,
)
from keras_xformer.inputs.tokenizer import Tokenizer, parse

# What a character is, after the number of words that it makes between two letters.
_DROPPED, _LETTER, _SPACE, _ALONE = range(4)

# Past these, whole planes are unassigned or private, and are alike from each listed start.
_CODES = (
    *range(0xD800),
    *range(0xE000, 0x34001),
    *range(0xE0000, 0xE0201),
    *(0xF0000, 0xFFFFE, 0x100000, 0x10FFFE),
)


class GraphWordPieces(GraphTokenizer):
    """From the `fields` of a `tokenizer.json`."""

    def __init__(self, tokenizer: Tokenizer, fields: Mapping[str, Any]) -> None:
        super().__init__(tokenizer)
        kinds = {step["type"] for step in steps_of(fields["normalizer"])}
        by_character = kinds and kinds <= {"BertNormalizer", "Lowercase"}
        if not by_character or fields["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
            raise NotReproducibleError("way of preparing text")
        self._added = AddedTokens(fields)
        model = fields["model"]
        self._longest = model["max_input_chars_per_word"]
        self._unknown = model["vocab"][model["unk_token"]]
        self._splitter = tensorflow_text.FastWordpieceTokenizer(
            [piece or f" {i}" for i, piece in enumerate(tokenizer.pieces)],
            model["continuing_subword_prefix"],
            max_bytes_per_word=4 * self._longest,
            unknown_token=model["unk_token"],
            no_pretokenization=True,
        )
        self._read_characters(parse(tokenizer.to_json()))

    def _read_characters(self, engine: Any) -> None:
        normalize, split = engine.normalizer.normalize_str, engine.pre_tokenizer.pre_tokenize_str
        results = {code: normalize(chr(code)) for code in _CODES}
        kinds = [len(split(f"a{x}a")) if x else _DROPPED for x in results.values()]
        runs = [
            next(run)
            for _, run in itertools.groupby(zip(kinds, _CODES, strict=True), lambda x: x[0])
        ]
        self._kinds, self._starts = (tf.constant(column) for column in zip(*runs, strict=True))
        changed = {c: x.strip() for c, x in results.items() if x.strip() not in ("", chr(c))}
        self._changed = tf.constant([-1, *changed])
        self._changes = tf.constant(["", *changed.values()])

    def pieces(self, text: Tensor) -> Tensor:
        return self._split(text)[0].merge_dims(1, 2)

    def encode_words(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pieces, spans, _ = self._split(text)
        ids = pieces.merge_dims(1, 2)
        firsts = pieces.values.row_starts() - tf.gather(ids.row_starts(), pieces.value_rowids())
        return self.framed(ids), pieces.with_values(firsts + len(self._frame.opening)), spans

    def encode_with_spans(self, text: Tensor) -> tuple[Tensor, Tensor]:
        pieces, _, spans = self._split(text)
        return pieces.merge_dims(1, 2), spans

    def _split(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Ragged ids by text and word, each word's span, and each token's."""
        parts, added = self._added.split(text)
        codes = tf.strings.unicode_decode(parts.values, "UTF-8")
        by_text = parts.with_values(codes).merge_dims(1, 2)
        # From here on, the characters of all texts are in one row.
        part, owner, codes = codes.value_rowids(), by_text.value_rowids(), codes.values
        place = tf.range(tf.size(codes, tf.int64)) - tf.gather(by_text.row_starts(), owner)
        added = tf.gather(added, part)
        kind = tf.gather(self._kinds, tf.searchsorted(self._starts, codes, "right") - 1)
        kind = tf.where(added < 0, kind, _LETTER)
        columns: tuple[Tensor, ...] = (codes, kind, part, owner, place, added)
        codes, kind, part, owner, place, added = (x[kind != _DROPPED] for x in columns)

        def previous(x: Tensor) -> Tensor:
            return tf.pad(x, [[1, 0]], constant_values=-1)[:-1]

        goes_on = (kind == _LETTER) & (previous(kind) == _LETTER) & (previous(part) == part)
        columns = (codes, goes_on, owner, place, added)
        codes, goes_on, owner, place, added = (x[kind != _SPACE] for x in columns)
        word, opens = tf.cumsum(tf.cast(~goes_on, "int64")) - 1, ~goes_on
        entry = tf.searchsorted(self._changed, codes, "right") - 1
        spelled = tf.where(
            tf.gather(self._changed, entry) == codes,
            tf.gather(self._changes, entry),
            tf.strings.unicode_encode(codes[:, None], "UTF-8"),
        )
        words = tf.strings.unsorted_segment_join(spelled, word, tf.size(added[opens]))
        too_long = tf.strings.length(words, "UTF8_CHAR") > self._longest
        whole = tf.where(too_long, tf.cast(self._unknown, "int64"), added[opens])[:, None]
        split = self._splitter.tokenize_with_offsets(tf.where(whole[:, 0] < 0, words, ""))
        sizes = tf.cast(tf.strings.length(words), "int64")[:, None]
        pieces, starts, ends = (
            tf.concat([own, tf.ragged.boolean_mask(unsplit, whole >= 0)], 1)
            for own, unsplit in zip(split, (whole, 0 * sizes, sizes), strict=True)
        )
        # Those offsets count a word's bytes as it is spelled. Each byte comes from one character.
        place_of_byte = tf.repeat(place, tf.strings.length(spelled))
        bases = tf.gather(tf.cumsum(sizes[:, 0], exclusive=True), pieces.value_rowids())
        first_and_last = tf.stack([bases + starts.values, bases + ends.values - 1], axis=1)
        return (
            tf.RaggedTensor.from_value_rowids(pieces, owner[opens], parts.nrows()),
            tf.stack([place[opens], tf.math.segment_max(place, word) + 1], axis=1),
            tf.gather(place_of_byte, first_and_last) + tf.constant([0, 1], "int64"),
        )
