"""Text to token ids, and back."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import tokenizers

from keras_xformer.data.lines import read_lines
from keras_xformer.data.output import staged
from keras_xformer.text import subwords

DEFAULT_VOCABULARY_SIZE = 8000
MAX_VOCABULARY_SIZE = 1_000_000


class Tokenizer:
    """Byte-pair subwords. A model that is given a tokenizer saves and exports it with itself.

    Text is put in Unicode form NFC. From 512 entries up, a character that is not in the vocabulary
    is spelled in bytes. Below that it becomes the unknown token.

    Args:
        definition: The text of a `tokenizer.json`, as `to_json` returns it.
    """

    pad_id = subwords.PAD_ID
    start_id = subwords.START_ID
    end_id = subwords.END_ID
    unknown_id = subwords.UNKNOWN_ID

    def __init__(self, definition: str) -> None:
        try:
            self._engine = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ValueError(f"The tokenizer is damaged: {error}") from error
        if tuple(map(self._engine.id_to_token, range(4))) != subwords.SPECIAL_PIECES:
            raise ValueError(f"A tokenizer's first entries must be {subwords.SPECIAL_PIECES}.")
        self.style = subwords.Style.of(definition)

    @classmethod
    def train(
        cls,
        texts: Iterable[str] = (),
        vocabulary_size: int = DEFAULT_VOCABULARY_SIZE,
        *,
        files: Iterable[str | os.PathLike[str]] = (),
        lowercase: bool = False,
        keep_spaces: bool = False,
        characters: bool = False,
    ) -> Self:
        """Learn a vocabulary from `texts` and the lines of `files`.

        Args:
            texts: Sentences or documents.
            vocabulary_size: The number of entries, unless the text has fewer to offer.
            files: Text files.
            lowercase: Whether letter case is ignored.
            keep_spaces: Whether line ends and spaces are kept as they are, as a language model
                needs. Otherwise each run of white space becomes one space.
            characters: Whether each token is one character. It implies `keep_spaces`.
        """
        if not (isinstance(vocabulary_size, int) and 0 < vocabulary_size <= MAX_VOCABULARY_SIZE):
            raise ValueError(
                f"`vocabulary_size` must be an integer from 1 to {MAX_VOCABULARY_SIZE:,}, but is "
                f"{vocabulary_size!r}."
            )
        paths = [files] if isinstance(files, str | os.PathLike) else files
        lines = itertools.chain(as_texts(texts), *map(read_lines, paths))
        style = subwords.Style(lowercase, keep_spaces or characters)
        pieces = subwords.train_pieces(lines, vocabulary_size, style, characters)
        return cls(subwords.assemble(pieces, style).to_str())

    def splitting_words(self) -> Self:
        """This vocabulary, with punctuation set apart from words first, as a tagger needs."""
        style = self.style._replace(keep_spaces=False, split_words=True)
        return type(self)(subwords.assemble(self.pieces, style).to_str())

    def in_every_case(self) -> Self:
        """A cased vocabulary that splits "great", "Great" and "GREAT" at the same places."""
        style = self.style._replace(lowercase=False)
        return type(self)(subwords.assemble(subwords.case_variants(self.pieces), style).to_str())

    def encode(self, text: str) -> list[int]:
        """The ids of one text, ending in `end_id`."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, not padded."""
        return [encoding.ids for encoding in self._engine.encode_batch_fast(as_texts(texts))]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without padding, start and end tokens."""
        ids = [int(i) for i in ids]
        if ids and not 0 <= min(ids) <= max(ids) < len(self):
            raise ValueError(f"Ids must be from 0 to {len(self) - 1}, but are {ids}.")
        return str(self._engine.decode(ids))

    def piece(self, token_id: int) -> str:
        """One entry of the vocabulary."""
        return str(self._engine.id_to_token(token_id))

    @property
    def pieces(self) -> list[str]:
        """The vocabulary, in the order of its ids."""
        return [self.piece(i) for i in range(len(self))]

    def __len__(self) -> int:
        return int(self._engine.get_vocab_size())

    def to_json(self) -> str:
        """The text of a `tokenizer.json`, which Hugging Face's tokenizer libraries read."""
        return str(self._engine.to_str())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `tokenizer.json`."""
        with staged(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        return cls(Path(path).read_text(encoding="utf-8"))


def as_texts(texts: Iterable[str]) -> list[str]:
    """`texts` as a list, checked to hold nothing but valid text."""
    if isinstance(texts, str | bytes):
        raise TypeError("Expected a list of strings, but got one string. Write `[text]`.")
    texts = list(texts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise TypeError(f"Text {number} must be a string, but is {text!r:.60}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"Text {number} is not valid Unicode: {error.reason}.") from None
    return texts
