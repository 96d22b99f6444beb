"""What the tasks that read text share: from strings to batches of ids, within the limits."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from keras_xformer._turns import is_taking_turns, take_turn
from keras_xformer.data.batching import (
    PADDING,
    TOKENS_PER_INFERENCE_ROW,
    check_batch_size,
    is_token,
    longest_first,
    pad,
)
from keras_xformer.data.in_memory import check_column
from keras_xformer.data.keras_forms import TextData, inspected, text_data
from keras_xformer.inputs.coverage import note_unspelled
from keras_xformer.inputs.texts import (
    InputError,
    as_texts,
    current_truncation,
    in_runs_of_characters,
)
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Array, Ids, np
from keras_xformer.tasks.limits import CHARACTERS_IN_TURN, MAX_REQUEST_TOKENS
from keras_xformer.tasks.methods import TaskMethods
from keras_xformer.tasks.processor import Batches, Processor, Progress, TensorSpec, batches_of

# No token spells more characters than this, so a longer text need not be tokenized to be refused.
MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS = 64, 4_000_000

# Where only attention pays for padding, larger batches gain.
EFFICIENT_PACKED_TOKENS = 1536


class TextMethods(TaskMethods):
    """The base of their mixins."""

    settings: ClassVar[tuple[str, ...]] = ("max_length",)

    _has_more_positions = False  # Whether the network is known to allow a larger `max_length`.
    _efficient_tokens = 384  # With so many, a call's fixed cost matters less than its padding.
    _tokens_in_turn: int | None = None  # In a server: the most for a call, if small ones are cheap.

    @property
    def processor(self) -> "TextProcessor":
        return TextProcessor(self)

    @property
    def max_input_length(self) -> int:
        """The most tokens in a row of ids."""
        return self.max_length

    @property
    def _max_text_length(self) -> int:
        """The most tokens in a caller's text."""
        return self.max_input_length

    def _encode(
        self,
        texts: Iterable[str],
        noun: str = "Text",
        tokenizer: Tokenizer | None = None,
        limit: int | None = None,
    ) -> list[list[int]]:
        """The ids of each text. One that is too long is refused, or cut if that was asked for."""
        texts, tokenizer = as_texts(texts), tokenizer or self.tokenizer
        limit = limit or self._max_text_length
        if not (truncation := current_truncation()):
            self._check_characters(texts, noun, limit)
            rows = self._tokenize_in_turns(tokenizer, texts)
            self._check_lengths(rows, noun, texts, limit)
            self._note_unspelled(tokenizer, texts, rows)
            return rows
        most, keeps_end = max_characters(limit), noun == "Prompt"
        shortened = [x[-most:] if keeps_end else x[:most] for x in texts]
        rows = self._tokenize_in_turns(tokenizer, shortened)
        self._note_unspelled(tokenizer, texts, rows)
        pairs = zip(texts, rows, strict=True)
        truncation.count += sum(len(x) > most or len(y) > limit for x, y in pairs)
        return [tokenizer.frame.cut(row, limit, keeps_end) for row in rows]

    def _tokenize_in_turns(self, tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
        """A tokenizer's call cannot be stopped, and every other thread's call waits for it."""
        if not is_taking_turns():
            return self._tokenize(tokenizer, texts)
        rows: list[list[int]] = []
        for run, _ in in_runs_of_characters(texts, CHARACTERS_IN_TURN):
            take_turn()
            rows += self._tokenize(tokenizer, run)
        return rows

    def _tokenize(self, tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
        return tokenizer.encode_batch(texts)

    def _trial_ids(self, ids: Ids) -> Ids:
        """Random ids, made into an input with which the model's outputs depend on its weights."""
        return ids

    def _encode_texts(self, texts: Iterable[Any]) -> list[list[int]]:
        """The ids of what `main_method` takes. If `predict` takes texts, a blank one has none."""
        return self._encode(texts)

    def _check_predicts(self, texts: Any) -> None:
        if self.has_token_outputs:
            raise ValueError(
                f"This model's `predict` takes token ids. For text, call `{self.main_method}`."
            )
        check_column(texts)

    def _note_unspelled(
        self, tokenizer: Tokenizer, texts: list[str], rows: list[list[int]]
    ) -> None:
        # Out of Keras's sight, which would track and store a set.
        note_unspelled(tokenizer, texts, rows, vars(self).setdefault("_told_unspelled", set()))

    def _check_characters(self, texts: list[str], noun: str, limit: int | None = None) -> None:
        limit = limit or self._max_text_length
        most = max_characters(limit)
        for index, text in enumerate(texts):
            if len(text) > most:
                # A far longer line reaches `predict` without its end.
                size = f"{len(text):,}" if len(text) <= 10**7 else f"over {10**7:,}"
                raise self._too_long(noun, index, f"{size} characters", limit)

    def _check_lengths(
        self, rows: list[list[int]], noun: str, texts: Sequence[str] = (), limit: int | None = None
    ) -> list[list[int]]:
        limit = limit or self.max_input_length
        for index, row in enumerate(rows):
            if len(row) > limit:
                start = f" It begins {texts[index][:40]!r}." if texts else ""
                raise self._too_long(noun, index, f"{len(row):,} tokens", limit, start)
        return rows

    def _too_long(
        self, noun: str, index: int, count: str, limit: int, start: str = ""
    ) -> InputError:
        larger = ""
        if limit == self.max_length and self._has_more_positions:
            larger = "make the model with a larger `max_length`, "
        size = f"has {count}, but the model takes at most {limit:,} tokens."
        advice = f"Split it, {larger}or cut it with `kx.truncating`."
        return InputError(noun, index, f"{size} {advice}{start}", size)

    def _checked_ids(self, input_ids: Any) -> Ids:
        """A caller's own batch of ids, as the input of a whole search or pass."""
        return self._padded_ids(input_ids)

    def _padded_ids(self, input_ids: Any) -> Ids:
        """A caller's own batch of ids, padded."""
        rows = [np.asarray(row) for row in input_ids]
        if not rows:
            raise ValueError("`input_ids` has no rows.")
        for index, row in enumerate(rows):
            if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
                raise InputError("Row", index, "of `input_ids` must be a list of integers.")
            self._check_vocabulary(row)
        lists = self._check_lengths([row.tolist() for row in rows], "Row")
        return pad(lists, value=PADDING)

    def _forward(self, rows: Sequence[Any], batch_size: int, progress: Progress) -> list[Array]:
        """An empty row stands for a blank text."""
        frame = self.tokenizer.frame
        filled = [row or [*frame.opening, *frame.closing] for row in rows]  # For the shape.
        found = zip(rows, super()._forward(filled, batch_size, progress), strict=True)
        return [x if row else np.full_like(x, self.blank_output) for row, x in found]

    def _batches(
        self, rows: Sequence[list[int]], batch_size: int, progress: Progress
    ) -> Iterator[tuple[list[int], Ids]]:
        """Those for an encoder."""
        most_tokens = self._tokens_in_turn if is_taking_turns() else None
        return batches(rows, batch_size, progress, self._efficient_tokens, most_tokens=most_tokens)


class TextProcessor(Processor):
    """A model's tokenizer, as its task applies it."""

    noun, takes_ids = "text", True

    def __init__(self, model: TextMethods) -> None:
        self._model = model

    @property
    def specs(self) -> Sequence[TensorSpec]:
        names = "input_ids", "attention_mask"
        return [TensorSpec(name, "int64", ("batch", "length")) for name in names]

    def encode(self, inputs: Iterable[Any]) -> list[list[int]]:
        return self._model._encode_texts(inputs)

    def checked(self, batch: Any) -> Ids:
        return self._model._checked_ids(batch)

    def samples(self, sizes: tuple[int, ...]) -> Ids:
        """Texts of about these lengths, each inside the tokenizer's frame."""
        model, random = self._model, np.random.default_rng(sizes)
        frame = model.tokenizer.frame
        words = np.setdiff1d(np.arange(3, len(model.tokenizer)), [model.tokenizer.filler_id])
        room = model.max_input_length - len(frame.opening) - len(frame.closing)
        rows = [random.choice(words, min(length - 1, room)) for length in sizes]
        ids = pad([[*frame.opening, *row, *frame.closing] for row in rows], value=PADDING)
        return model._trial_ids(ids)

    def batches(self, rows: Sequence[Any], batch_size: int, progress: Progress) -> Batches:
        return self._model._batches(rows, batch_size, progress)

    def feeds(self, batch: Ids) -> dict[str, Array]:
        return {"input_ids": np.maximum(batch, 0), "attention_mask": is_token(batch)}

    def inspected(self, x: Any) -> tuple[Any, bool]:
        return inspected(x)

    def columns(
        self, x: Any, y: Any = None, weights: Any = None, batches: int | None = None
    ) -> TextData:
        return text_data(x, y, weights, batches)


def max_characters(tokens: int) -> int:
    """In a text of at most so many tokens."""
    return min(tokens * MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)


def batches(
    rows: Sequence[list[int]],
    batch_size: int,
    progress: Progress,
    efficient_tokens: int | None = None,
    spread: Callable[[int], float] | None = None,
    most_tokens: int | None = None,
) -> Iterator[tuple[list[int], Ids]]:
    """Padded batches of like length, each with the indices of its rows."""
    check_batch_size(batch_size)
    batch_size = min(batch_size, MAX_REQUEST_TOKENS // TOKENS_PER_INFERENCE_ROW)
    lengths = [len(row) for row in rows]
    groups = longest_first(lengths, batch_size, efficient_tokens, spread, most_tokens)
    yield from batches_of(rows, groups, functools.partial(pad, value=PADDING), progress)
