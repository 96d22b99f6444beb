"""What the text methods of all tasks share.

Each task's methods are one mixin, used by its Keras model and by both of its exports. They differ
only in `_run`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from keras_xformer._progress import counted
from keras_xformer._turns import is_taking_turns, take_turn
from keras_xformer.data.batching import (
    PADDING,
    TOKENS_PER_INFERENCE_ROW,
    check_batch_size,
    longest_first,
    pad,
)
from keras_xformer.data.in_memory import check_column
from keras_xformer.generation.decoder import WHY_NOT_FINITE
from keras_xformer.generation.options import SearchOptions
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

Arrays = dict[str, Array]
Progress = Callable[[int], None] | None

# No token spells more characters than this, so a longer text need not be tokenized to be refused.
MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS = 64, 4_000_000

_log = logging.getLogger(__name__)


class TextMethods:
    """The base of each task's mixin."""

    task: ClassVar[str]  # Its name on the command line and in an export's manifest.
    main_method: ClassVar[str]  # The name of the method that takes a list of texts.
    has_token_outputs: ClassVar[bool] = False  # Or else `predict` gives one array for each text.
    output_axes: ClassVar[dict[str, tuple[str, ...]]]  # The names and axes of what `_run` returns.
    settings: ClassVar[tuple[str, ...]] = ("max_length",)  # The attributes that are stored.
    blank_output: ClassVar[float] = 0.0  # What fills the network's output for a blank text.
    traits: ClassVar[tuple[str, ...]] = ()  # Those that a Keras model works out for its exports.

    tokenizer: Tokenizer
    max_length: int
    _has_more_positions = False  # Whether the network is known to allow a larger `max_length`.
    _efficient_tokens = 384  # With so many, a call's fixed cost matters less than its padding.
    _tokens_in_turn: int | None = None  # In a server: the most for a call, if small ones are cheap.

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        """The outputs for one batch, filled up with `PADDING`.

        A model whose outputs include a `next_cache` takes it as the `cache` of a longer prompt.
        """
        raise NotImplementedError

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

    def _say_once(self, notice: str) -> None:
        if notice not in (said := vars(self).setdefault("_said", set())):
            said.add(notice)
            _log.warning(notice)

    def _encode_texts(self, texts: Iterable[Any]) -> list[list[int]]:
        """The ids of what `main_method` takes. If `predict` takes texts, a blank one has none."""
        return self._encode(texts)

    def _check_predicts_texts(self, texts: Any) -> None:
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

    def _check_vocabulary(self, ids: Array) -> None:
        if ((ids < 0) | (ids >= len(self.tokenizer))).any():
            raise ValueError(self._outside_vocabulary())

    def _outside_vocabulary(self) -> str:
        return f"An id is outside the vocabulary, which runs from 0 to {len(self.tokenizer) - 1}."

    def _forward(
        self, rows: Sequence[list[int]], batch_size: int, progress: Progress
    ) -> list[Array]:
        """The task's one output, for each row of ids. An empty row stands for a blank text."""
        results: list[Any] = [None] * len(rows)
        frame = self.tokenizer.frame
        filled = [row or [*frame.opening, *frame.closing] for row in rows]  # For the shape.
        for indices, ids in self._batches(filled, batch_size, progress):
            (outputs,) = self._run(ids).values()
            for index, output in zip(indices, check_finite(outputs), strict=True):
                results[index] = output if rows[index] else np.full_like(output, self.blank_output)
        return results

    def _batches(
        self, rows: Sequence[list[int]], batch_size: int, progress: Progress
    ) -> Iterator[tuple[list[int], Ids]]:
        """Those for an encoder."""
        most_tokens = self._tokens_in_turn if is_taking_turns() else None
        return batches(rows, batch_size, progress, self._efficient_tokens, most_tokens=most_tokens)


def max_characters(tokens: int) -> int:
    """In a text of at most so many tokens."""
    return min(tokens * MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)


def check_finite(outputs: Array) -> Array:
    """A model's outputs, unless one is NaN or infinite."""
    if not np.isfinite(outputs).all():
        raise ValueError(f"The model's outputs are not finite. {WHY_NOT_FINITE}")
    return outputs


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
    for indices in counted(groups, len(rows), size=len):
        take_turn()
        yield indices, pad([rows[i] for i in indices], value=PADDING)
        if progress:
            progress(len(indices))


def check_top_k(count: Any, name: str = "top_k") -> None:
    """It must be a positive integer, or None."""
    if count is not None and not (isinstance(count, int | np.integer) and count > 0):
        raise ValueError(f"`{name}` must be a positive integer, but is {count!r}.")


def best_indices(scores: Array, count: Any) -> list[int]:
    """Those of the highest, best first. Only those are sorted."""
    if not count:
        return []
    place = max(len(scores) - count, 0)
    leaders = np.flatnonzero(scores >= np.partition(scores, place)[place])
    best: list[int] = leaders[np.argsort(-scores[leaders], kind="stable")][:count].tolist()
    return best


def softmax(logits: Array) -> Array:
    """Over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


def padded_field(rows: Sequence[Sequence[Any]], field: str, filler: Any) -> Array:
    """A field of each row's results, as a SavedModel returns it: `(rows, most results)`."""
    width = max(map(len, rows))
    values = [[getattr(x, field) for x in row] + [filler] * (width - len(row)) for row in rows]
    return np.array(values, object if isinstance(filler, str) else float)
