"""What the text methods of all tasks share.

Each task's methods are one mixin, used by its Keras model and by both of its exports. They differ
only in `_run`.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import PADDING, longest_first, pad
from keras_xformer.data.lines import in_runs
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.runtime.truncation import current_truncation
from keras_xformer.text.tokenizer import Tokenizer, as_texts

Arrays = dict[str, NDArray[Any]]
Progress = Callable[[int], None] | None

# No token spells more characters than this, so a longer text need not be tokenized to be refused.
_MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS = 64, 4_000_000

# An error about one of several texts: its noun, its number, and what is wrong with it.
ABOUT_A_TEXT = re.compile(r"(Text|Prompt|Pair|Line|Source|Target) (\d+)( .*)", re.DOTALL)


class TextMethods:
    """The base of each task's mixin."""

    task: ClassVar[str]  # Its name on the command line and in an export's manifest.
    output_axes: ClassVar[dict[str, tuple[str, ...]]]  # The names and axes of what `_run` returns.
    settings: ClassVar[tuple[str, ...]] = ("max_length",)  # The attributes that are stored.

    tokenizer: Tokenizer
    max_length: int

    def _run(
        self, ids: NDArray[np.int32], options: SearchOptions | None = None, cache: Any = None
    ) -> Arrays:
        """The outputs for one batch, filled up with `PADDING`.

        A model whose outputs include a `next_cache` takes it as the `cache` of a longer prompt.
        """
        raise NotImplementedError

    @property
    def max_input_length(self) -> int:
        """The most tokens in a text."""
        return self.max_length

    @property
    def _max_characters(self) -> int:
        return min(self.max_input_length * _MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)

    def _encode(
        self, texts: Iterable[str], noun: str = "Text", tokenizer: Tokenizer | None = None
    ) -> list[list[int]]:
        texts, tokenizer = as_texts(texts), tokenizer or self.tokenizer
        if not (truncation := current_truncation()):
            self._check_characters(texts, noun)
            return self._check_lengths(tokenizer.encode_batch(texts), noun, texts)
        most, keeps_end = self._max_characters, noun == "Prompt"
        rows = tokenizer.encode_batch(x[-most:] if keeps_end else x[:most] for x in texts)
        pairs = zip(texts, rows, strict=True)
        truncation.count += sum(len(x) > most or len(y) > self.max_input_length for x, y in pairs)
        return [tokenizer.frame.cut(row, self.max_input_length, keeps_end) for row in rows]

    def _check_characters(self, texts: list[str], noun: str) -> None:
        for number, text in enumerate(texts, 1):
            if len(text) > self._max_characters:
                # A far longer line reaches `predict` without its end.
                size = f"{len(text):,}" if len(text) <= 10**7 else f"over {10**7:,}"
                raise ValueError(self._too_long(f"{noun} {number}", f"{size} characters"))

    def _check_lengths(
        self, rows: list[list[int]], noun: str, texts: Sequence[str] = ()
    ) -> list[list[int]]:
        for number, row in enumerate(rows, 1):
            if len(row) > self.max_input_length:
                message = self._too_long(f"{noun} {number}", f"{len(row):,} tokens")
                start = f" It begins {texts[number - 1][:40]!r}." if texts else ""
                raise ValueError(message + start)
        return rows

    def _too_long(self, name: str, size: str) -> str:
        fixable = self.max_input_length == self.max_length
        return (
            f"{name} has {size}, but the model takes at most {self.max_input_length:,} tokens. "
            f"Split it, {'make the model with a larger `max_length`, ' * fixable}"
            "or cut it with `kx.truncating`."
        )

    def _checked_ids(self, input_ids: Any) -> NDArray[np.int32]:
        """A caller's own batch of ids, padded."""
        rows = [np.asarray(row) for row in input_ids]
        if not rows:
            raise ValueError("`input_ids` has no rows.")
        for number, row in enumerate(rows, 1):
            if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
                raise ValueError(f"Row {number} of `input_ids` must be a list of integers.")
            self._check_vocabulary(row)
        lists = self._check_lengths([row.tolist() for row in rows], "Row")
        return pad(lists, value=PADDING)

    def _check_vocabulary(self, ids: NDArray[Any]) -> None:
        if ((ids < 0) | (ids >= len(self.tokenizer))).any():
            raise ValueError(self._outside_vocabulary())

    def _outside_vocabulary(self) -> str:
        return f"An id is outside the vocabulary, which runs from 0 to {len(self.tokenizer) - 1}."

    def _forward(
        self, rows: Sequence[list[int]], batch_size: int, progress: Progress
    ) -> list[NDArray[Any]]:
        """The task's one output, for each row of ids."""
        results: list[Any] = [None] * len(rows)
        for indices, ids in batches(rows, batch_size, progress, tight=True):
            (outputs,) = self._run(ids).values()
            for index, output in zip(indices, outputs, strict=True):
                results[index] = output
        return results


def batches(
    rows: Sequence[list[int]], batch_size: int, progress: Progress, tight: bool = False
) -> Iterator[tuple[list[int], NDArray[np.int32]]]:
    """Padded batches of like length, each with the indices of its rows."""
    for indices in longest_first([len(row) for row in rows], batch_size, tight):
        yield indices, pad([rows[i] for i in indices], value=PADDING)
        if progress:
            progress(len(indices))


def aligned(**columns: Iterable[Any]) -> list[list[Any]]:
    """The named columns as lists, checked to be equally long and not empty."""
    runs = zip(*aligned_runs(**columns), strict=True)
    return [list(itertools.chain.from_iterable(column)) for column in runs]


def aligned_runs(**columns: Iterable[Any]) -> Iterator[tuple[list[Any], ...]]:
    """The same, a few thousand rows at a time."""
    for name, column in columns.items():
        if isinstance(column, str | bytes):
            raise TypeError(f"`{name}` must be a list, but is one string.")
    counts = [0] * len(columns)
    for runs in itertools.zip_longest(*map(in_runs, columns.values()), fillvalue=[]):
        counts = [count + len(run) for count, run in zip(counts, runs, strict=True)]
        if len(set(counts)) == 1:
            yield runs
    if len(set(counts)) > 1 or not counts[0]:
        told = " and ".join(f"{n} {name}" for name, n in zip(columns, counts, strict=True))
        raise ValueError(f"There are {told}, but there must be equally many, and at least one.")


@contextlib.contextmanager
def counting_from(earlier: int) -> Iterator[None]:
    """Make an error about one of the texts at hand count so many earlier ones too."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if found := ABOUT_A_TEXT.match(str(error)):
            raise type(error)(f"{found[1]} {earlier + int(found[2])}{found[3]}") from None
        raise


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: NDArray[Any] = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities
