"""Text to token ids and back, with our own vocabulary or with a checkpoint's."""

import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import tokenizers
from tokenizers import processors

from keras_xformer._progress import counted, known_length, shows_progress
from keras_xformer.data.lines import TextFile
from keras_xformer.data.output import staged
from keras_xformer.inputs import subwords
from keras_xformer.inputs.frame import Frame
from keras_xformer.inputs.texts import as_texts, checked_texts
from keras_xformer.inputs.words import Spanned, Words, encoded_word_by_word, words_of_encoding

DEFAULT_VOCABULARY_SIZE = 8000
MAX_VOCABULARY_SIZE = 1_000_000

MASK = "[MASK]"  # How callers write a mask, whatever the vocabulary calls it.

# No vocabulary has this character. Text that is put straight behind it does not begin a word.
GLUE = "\U0010ffff"


class Tokenizer:
    """Byte-pair subwords. A model that is given a tokenizer saves and exports it with itself.

    Text is put in Unicode form NFC. From 512 entries up, a character that is not in the vocabulary
    is spelled in bytes. Below that it becomes the unknown token.

    Args:
        definition: The text of a `tokenizer.json`, as `to_json` returns it.
    """

    pad_id: int | None = subwords.PAD_ID
    start_id: int | None = subwords.START_ID
    end_id = subwords.END_ID
    end_ids: tuple[int, ...] = (end_id,)
    unknown_id = subwords.UNKNOWN_ID
    mask_id: int | None = subwords.START_ID  # An encoder has no other use for it.
    frame = Frame((), end_ids, end_ids)
    languages: Mapping[str, int] = MappingProxyType({})  # The ids of a translator's language codes.
    chat_template: str | None = None
    is_pretrained = False  # Whether it came with a checkpoint.

    def __init__(self, definition: str) -> None:
        self._engine = parse(definition)
        if tuple(map(self._engine.id_to_token, range(4))) != subwords.SPECIAL_PIECES:
            raise ValueError(
                f"A tokenizer's first entries must be {subwords.SPECIAL_PIECES}. A checkpoint's "
                "tokenizer comes with `from_pretrained`."
            )
        self.style = subwords.Style.of(definition)

    @classmethod
    @shows_progress("Learning a vocabulary")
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
            texts: Sentences or documents, which are read once and not kept.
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
        given = counted(checked_texts(texts), known_length(texts), "texts")
        lines = itertools.chain(given, *map(TextFile, paths))
        style = subwords.Style(lowercase, keep_spaces or characters)
        pieces = subwords.train_pieces(lines, vocabulary_size, style, characters)
        return cls(subwords.assemble(pieces, style).to_str())

    def splitting_words(self) -> Self:
        """This vocabulary, with punctuation set apart from words first, as a tagger needs."""
        style = self.style._replace(keep_spaces=False, split_words=True)
        return type(self)(subwords.assemble(self.pieces, style).to_str())

    def keeping_lines(self) -> Self:
        """This vocabulary with its spaces kept, if the texts that it is from had several lines."""
        if self.style.keep_spaces or self._engine.token_to_id("\n") is None:
            return self
        style = self.style._replace(keep_spaces=True, split_words=False)
        return type(self)(subwords.assemble(self.pieces, style).to_str())

    def in_every_case(self) -> Self:
        """A cased vocabulary that splits "great", "Great" and "GREAT" at the same places."""
        style = self.style._replace(lowercase=False)
        return type(self)(subwords.assemble(subwords.case_variants(self.pieces), style).to_str())

    def for_targets(self) -> "Tokenizer":
        """The tokenizer of what a translator learns to write."""
        return self

    @property
    def filler_id(self) -> int:
        """What pads a batch: `pad_id` or, where there is none, an end token."""
        return self.end_ids[0] if self.pad_id is None else self.pad_id

    def encode(self, text: str) -> list[int]:
        """The ids of one text, inside the `frame`."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, not padded."""
        return [encoding.ids for encoding in self._engine.encode_batch_fast(as_texts(texts))]

    def encode_masked(self, texts: Iterable[str]) -> list[list[int]]:
        """`encode_batch`, with `mask_id` for each `[MASK]` and for any space before it."""
        split = [text.replace(f" {MASK}", MASK).split(MASK) for text in as_texts(texts)]
        later = iter(self.encode_batch(GLUE + part for parts in split for part in parts[1:]))
        skipped, rows = len(self.encode(GLUE)) - 1, self.encode_batch(x[0] for x in split)
        for ids, parts in zip(rows, split, strict=True):
            for _ in parts[1:]:
                ids[-1:] = [subwords.START_ID, *next(later)[skipped:]]
        return rows

    def encode_with_spans(self, texts: Iterable[str]) -> list[Spanned]:
        """Here a token has the span of its whole word."""
        results = []
        for ids, spans, firsts in self.split_words(texts):
            counts = (b - a for a, b in itertools.pairwise([*firsts, len(ids) - 1]))
            each = [span for span, count in zip(spans, counts, strict=True) for _ in range(count)]
            results.append(Spanned(ids[:-1], each))
        return results

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without padding, start and end tokens."""
        ids = [int(i) for i in ids]
        if ids and not 0 <= min(ids) <= max(ids) < len(self):
            raise ValueError(f"Ids must be from 0 to {len(self) - 1}, but are {ids}.")
        return str(self._engine.decode(ids))

    def spell(self, ids: Iterable[int]) -> str:
        """`decode`, with U+FFFD for each unknown token."""
        return self.decode(ids)

    def split_words(self, texts: Iterable[str]) -> list[Words]:
        """Words are found in the caller's own string, so no normalisation can move an offset."""
        return encoded_word_by_word(as_texts(texts), self.encode_batch, self.end_id)

    def continuation(self, ids: list[int]) -> str:
        """The text of tokens that follow others, without a last character that is cut short."""
        for count, token in enumerate(reversed(ids[-3:]), 1):
            size = subwords.character_size(self.piece(token))
            if size != 0:
                ids = ids[:-count] if size > count else ids
                break
        # Behind a token of one character, a leading space is not stripped.
        return self.decode([self.unknown_id, *ids])[1:]

    def piece(self, token_id: int) -> str:
        """One entry of the vocabulary."""
        return str(self._engine.id_to_token(token_id) or "")

    @property
    def pieces(self) -> list[str]:
        """The vocabulary, in the order of its ids."""
        return [self.piece(i) for i in range(len(self))]

    def __len__(self) -> int:
        return int(self._engine.get_vocab_size())

    def to_json(self) -> str:
        """The text of a `tokenizer.json`, which Hugging Face's tokenizer libraries read."""
        return str(self._engine.to_str())

    def settings(self) -> dict[str, Any] | None:
        """What must be stored beside `to_json`, if anything."""
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `tokenizer.json` and, for a checkpoint's, a `.settings` file beside it."""
        place = Path(path).resolve()
        with staged(
            path, earlier=[Path(f"{place}.settings")] if place.exists() else []
        ) as temporary:
            temporary.write_text(self.to_json(), encoding="utf-8")
            if settings := self.settings():
                Path(f"{temporary}.settings").write_text(json.dumps(settings))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """Read what `save` wrote."""
        definition, beside = Path(path).read_text(encoding="utf-8"), Path(f"{path}.settings")
        try:
            return cls(definition)
        except ValueError:
            if not beside.is_file():
                raise
        return restore(definition, json.loads(beside.read_text()))


class CheckpointTokenizer(Tokenizer):
    """Any `tokenizer.json`, with what that file does not say. It gives transformers' ids.

    So a special token that is typed in a text, such as `<extra_id_0>`, is that token.

    Args:
        definition: The text of the file.
        size: The number of ids that the network has. The last few may have no piece.
        pad_id: The id that pads and is never read, or None if there is none to spare.
        start_id: What a translator's decoder reads first.
        end_ids: The ids that end an output.
        chat_template: Jinja source that turns messages into a prompt.
        named_tokens: The template's variables, such as `bos_token`.
        target_definition: For a translator whose targets are split otherwise, into the same ids.
        languages: The id of each language's code, if every text opens with one.
    """

    is_pretrained = True

    def __init__(
        self,
        definition: str,
        *,
        size: int,
        pad_id: int | None,
        start_id: int | None = None,
        end_ids: Sequence[int] = (),
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
        target_definition: str | None = None,
        languages: Mapping[str, int] | None = None,
    ) -> None:
        self._engine = parse(definition)
        self._size = size
        self.pad_id = pad_id
        self.start_id = start_id
        self.end_ids = tuple(end_ids)
        self.chat_template = chat_template
        self.named_tokens = dict(named_tokens or {})
        self._target_definition = target_definition
        self.languages = dict(languages or {})

    def settings(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "pad_id": self.pad_id,
            "start_id": self.start_id,
            "end_ids": list(self.end_ids),
            "chat_template": self.chat_template,
            "named_tokens": self.named_tokens,
            "target_definition": self._target_definition,
            **({"languages": self.languages} if self.languages else {}),
        }

    def __len__(self) -> int:
        return self._size

    @property
    def end_id(self) -> int | None:  # type: ignore[override]
        return self.end_ids[0] if self.end_ids else None

    @property
    def unknown_id(self) -> int | None:  # type: ignore[override]
        found: int | None = self._engine.token_to_id(self.named_tokens.get("unk_token", ""))
        return found

    @property
    def mask_id(self) -> int | None:  # type: ignore[override]
        found: int | None = self._engine.token_to_id(self.named_tokens.get("mask_token", ""))
        return found

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The pieces that stand for no text, and their ids."""
        added = self._engine.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @functools.cached_property
    def _plain_id(self) -> int:
        """Some token that is whole text."""
        return next(i for i in range(len(self)) if self.decode([i]).strip().isalnum())

    @functools.cached_property
    def frame(self) -> Frame:  # type: ignore[override]
        text = self.decode([self._plain_id])
        one, two = self._engine.encode(text), self._engine.encode(text, text)
        start, stop = one.sequence_ids.index(0), len(one) - one.sequence_ids[::-1].index(0)
        middle = two.ids[stop : two.sequence_ids.index(1)]
        return Frame(one.ids[:start], middle, one.ids[stop:], 1 in two.type_ids)

    def splitting_words(self) -> Self:
        return self  # `split_words` finds them, and the network needs its usual ids.

    def keeping_lines(self) -> Self:
        return self

    def in_every_case(self) -> Self:
        raise ValueError("A checkpoint's vocabulary cannot be changed.")

    @property
    def splits_targets_apart(self) -> bool:
        """Whether targets have a tokenizer of their own, as Marian's do."""
        return self._target_definition is not None

    def for_targets(self) -> Tokenizer:
        if self._target_definition is None:
            return self
        return CheckpointTokenizer(self._target_definition, size=len(self), pad_id=self.pad_id)

    def spell(self, ids: Iterable[int]) -> str:
        ids = list(ids)
        if self.unknown_id not in ids or self.unknown_id in self.end_ids:
            return self.decode(ids)
        silent = {*self.special_tokens.values()} - {self.unknown_id}
        text: str = self._engine.decode([i for i in ids if i not in silent], False)
        return text.replace(self.named_tokens["unk_token"], subwords.UNKNOWN_TEXT)

    def open_with(self, token_id: int) -> None:
        """Put this token before each text from now on, and the end token after it."""
        first, last = ((self.piece(i), i) for i in (token_id, self.end_ids[0]))
        self._engine.post_processor = processors.TemplateProcessing(
            [first[0], "$A", last[0]], [first[0], "$A", "$B", last[0]], [first, last]
        )
        vars(self).pop("frame", None)

    def encode_masked(self, texts: Iterable[str]) -> list[list[int]]:
        own = self.named_tokens["mask_token"]
        return self.encode_batch(text.replace(MASK, own) for text in as_texts(texts))

    def encode_with_spans(self, texts: Iterable[str]) -> list[Spanned]:
        texts, results = as_texts(texts), []
        encodings = self._engine.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            spans = [(b - len(text[a:b].lstrip()), b) for a, b in encoding.offsets]
            results.append(Spanned(encoding.ids, spans))
        return results

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of `text` without the frame, and the index in it at which each token ends."""
        encoding = self._engine.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def split_words(self, texts: Iterable[str]) -> list[Words]:
        """Words are the tokenizer's own. All but WordPiece leave punctuation and scripts without
        spaces inside theirs, so there a token that begins one of our words begins a word too.
        """
        texts, refine = as_texts(texts), type(self._engine.model).__name__ != "WordPiece"
        encodings = zip(texts, self._engine.encode_batch(texts), strict=True)
        return [words_of_encoding(text, encoding, refine) for text, encoding in encodings]

    def continuation(self, ids: list[int]) -> str:
        # Behind another token, a leading space is not stripped.
        return self.decode([self._plain_id, *ids])[len(self.decode([self._plain_id])) :]


def restore(definition: str, settings: Mapping[str, Any] | None) -> Tokenizer:
    """A tokenizer from its `to_json` and its `settings`."""
    return CheckpointTokenizer(definition, **settings) if settings else Tokenizer(definition)


def parse(definition: str) -> Any:
    """The engine for the text of a `tokenizer.json`."""
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(f"The tokenizer is damaged: {error}") from error
