"""A tokenizer that came with a checkpoint, whose ids and roles are not ours to choose."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from keras_xformer.text import subwords
from keras_xformer.text.tokenizer import Frame, Tokenizer, Words, as_texts, parse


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
    ) -> None:
        self._engine = parse(definition)
        self._size = size
        self.pad_id = pad_id
        self.start_id = start_id
        self.end_ids = tuple(end_ids)
        self.chat_template = chat_template
        self.named_tokens = dict(named_tokens or {})
        self._target_definition = target_definition

    def settings(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "pad_id": self.pad_id,
            "start_id": self.start_id,
            "end_ids": list(self.end_ids),
            "chat_template": self.chat_template,
            "named_tokens": self.named_tokens,
            "target_definition": self._target_definition,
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

    def in_every_case(self) -> Self:
        raise ValueError("A checkpoint's vocabulary cannot be changed.")

    def for_targets(self) -> Tokenizer:
        if self._target_definition is None:
            return self
        return CheckpointTokenizer(self._target_definition, size=len(self), pad_id=self.pad_id)

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of `text` without the frame, and the index in it at which each token ends."""
        encoding = self._engine.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def split_words(self, texts: Iterable[str]) -> list[Words]:
        """Words are the tokenizer's own. All but WordPiece leave punctuation and scripts without
        spaces inside theirs, so there a token that begins one of our words begins a word too.
        """
        texts, split = as_texts(texts), []
        refine = type(self._engine.model).__name__ != "WordPiece"
        for text, encoding in zip(texts, self._engine.encode_batch(texts), strict=True):
            starts = {start for start, _ in subwords.word_spans(text)} if refine else ()
            words, previous = Words(encoding.ids, [], []), None
            tokens = zip(encoding.word_ids, encoding.offsets, strict=True)
            for index, (word, (start, end)) in enumerate(tokens):
                start = end - len(text[start:end].lstrip())
                if word is None or start == end:
                    continue
                # Several tokens may share a character, such as its bytes.
                if (word != previous or start in starts) and (
                    not words.spans or start >= words.spans[-1][1]
                ):
                    words.firsts.append(index)
                    words.spans.append((start, end))
                words.spans[-1], previous = (words.spans[-1][0], end), word
            split.append(words)
        return split

    def continuation(self, ids: list[int]) -> str:
        # Behind another token, a leading space is not stripped.
        return self.decode([self._plain_id, *ids])[len(self.decode([self._plain_id])) :]
