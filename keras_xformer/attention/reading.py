"""What a model reads for a text: the ids of each window, and a name for each token."""

from typing import NamedTuple, cast

import keras

from keras_xformer.inputs.subwords import BYTE_PIECES, WORD_MARK, character_size
from keras_xformer.inputs.tokenizer import MASK, Tokenizer
from keras_xformer.models.text_task import TextTask

MAX_TOKENS = 10_000  # In one window. One layer of 12 heads then has 4.8 GB of weights.
MAX_CHARACTERS = 4_000_000  # No task takes more.
_SHORTEST_OUTPUT_LIMIT = 128
_MOST_BYTES = 4  # Of one character in UTF-8.


class Window(NamedTuple):
    """What the network reads in one pass.

    Attributes:
        inputs: The ids of each of its one or two inputs.
        written: The ids that name the last input's queries.
    """

    inputs: list[list[int]]
    written: list[int]


class Reading(NamedTuple):
    """A text as a network reads it. `notes` say what is not shown as it was given."""

    network: keras.Layer
    tokenizer: Tokenizer
    windows: list[Window]
    notes: list[str]
    has_masks: bool = False

    def first(self, count: int) -> "Reading":
        """With at most so many windows, and a note if any is left out."""
        if count >= len(self.windows):
            return self
        note = windows_note(count, len(self.windows))
        return self._replace(windows=self.windows[:count], notes=[*self.notes, note])

    def names(self, ids: list[int]) -> list[str]:
        """One for each token."""
        return token_names(self.tokenizer, ids, self.has_masks)


def windows_note(count: int, total: int) -> str:
    """That only the first so many windows are shown."""
    shown = "the first is" if count == 1 else f"the first {count:,} are"
    return f"Of the {total:,} windows, only {shown} shown."


def token_names(tokenizer: Tokenizer, ids: list[int], has_masks: bool = False) -> list[str]:
    """A token that begins a word begins with a space. Each byte shows its whole character."""
    names: list[str] = []
    while (start := len(names)) < len(ids):
        name, count = _first_name(tokenizer, ids[start : start + _MOST_BYTES])
        if has_masks and ids[start] == tokenizer.mask_id and not tokenizer.is_pretrained:
            name = f" {MASK}"  # Its entry in the vocabulary is that of the start token.
        name = name.replace(WORD_MARK, " ").replace("\n", "\\n").replace("\t", "\\t")
        names += [name] * count
    return names


def read(model: TextTask, text: str) -> Reading:
    """The windows in which a task reads a text."""
    if not isinstance(text, str):
        raise TypeError(f"A task takes one string here, but got {text!r:.60}.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The text has {len(text):,} characters, but attention is shown for at most "
            f"{MAX_CHARACTERS:,}."
        )
    sources, note = model._attention_source(text)
    (blank,), _ = model._attention_source("")
    limit = min(MAX_TOKENS, model.max_length)
    check_count(max(map(len, sources)) - len(blank), limit - len(blank))

    windows, notes = [], [note] if note else []
    if len(sources) > 1:
        notes.append(f"The model reads this text in {len(sources):,} overlapping windows.")
    for source in sources:
        most = min(limit, max(_SHORTEST_OUTPUT_LIMIT, 2 * len(source) + 50))
        if (written := model._attention_target(source, most)) is None:
            windows.append(Window([source], source))
            continue
        shifted = [cast(int, model.tokenizer.start_id), *written[:-1]]
        windows.append(Window([source, shifted], written))
        if written[-1] not in model.tokenizer.end_ids:
            notes.append(f"The model's output was stopped after {len(written):,} tokens.")
    return Reading(model.network, model.tokenizer, windows, notes, MASK in text)


def check_count(tokens: int, most: int) -> None:
    """Refuse an empty text, and one that is too long to show."""
    if not 0 < tokens <= most:
        raise ValueError(
            f"The text has {tokens:,} tokens, but attention is shown for 1 to {most:,}."
        )


def _first_name(tokenizer: Tokenizer, ids: list[int]) -> tuple[str, int]:
    """The name of the first token, and how many tokens share it as bytes of one character."""
    piece = tokenizer.piece(ids[0])
    if piece in BYTE_PIECES:
        group = ids[: max(character_size(piece), 1)]
        return tokenizer.decode(group), len(group)
    if not tokenizer.is_pretrained:
        return piece, 1
    # A checkpoint's pieces may be in a code for bytes, and may end inside a character.
    for count in range(1, len(ids) + 1):
        if not (name := tokenizer.continuation(ids[:count])).endswith("\ufffd"):
            return name or piece, count
    return tokenizer.continuation(ids[:1]), 1
