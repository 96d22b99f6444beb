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
from keras_xformer.text.tokenizer import Tokenizer, as_texts

Arrays = dict[str, NDArray[Any]]
Progress = Callable[[int], None] | None

# No token spells more characters than this, so a longer text need not be tokenized to be refused.
_MAX_CHARACTERS_PER_TOKEN = 64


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

    def _encode(self, texts: Iterable[str], noun: str = "Text") -> list[list[int]]:
        texts = as_texts(texts)
        self._check_characters(texts, noun)
        return self._check_lengths(self.tokenizer.encode_batch(texts), noun)

    def _check_characters(self, texts: list[str], noun: str) -> None:
        for number, text in enumerate(texts, 1):
            if len(text) > self.max_input_length * _MAX_CHARACTERS_PER_TOKEN:
                raise ValueError(self._too_long(f"{noun} {number}", f"{len(text):,} characters"))

    def _check_lengths(self, rows: list[list[int]], noun: str) -> list[list[int]]:
        for number, row in enumerate(rows, 1):
            if len(row) > self.max_input_length:
                raise ValueError(self._too_long(f"{noun} {number}", f"{len(row):,} tokens"))
        return rows

    def _too_long(self, name: str, size: str) -> str:
        fixable = self.max_input_length == self.max_length
        return (
            f"{name} has {size}, but the model takes at most {self.max_input_length:,} tokens. "
            "Split it" + (", or make the model with a larger `max_length`." if fixable else ".")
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
def counting_from(earlier: int, noun: str | None = None) -> Iterator[None]:
    """Make an error about one of the texts at hand count so many earlier ones too."""
    try:
        yield
    except (TypeError, ValueError) as error:
        pattern = r"(Text|Prompt|Pair|Line|Source|Target) (\d+)( .*)"
        if found := re.match(pattern, str(error), re.DOTALL):
            raise type(error)(f"{noun or found[1]} {earlier + int(found[2])}{found[3]}") from None
        raise


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: NDArray[Any] = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities
