"""What the tasks that write text by a search share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

from keras_xformer._progress import shows_progress
from keras_xformer.generation.options import SearchArguments, SearchOptions
from keras_xformer.lazy_numpy import Array, Floats, Ids, Sequences, np
from keras_xformer.tasks.methods import Arrays, TaskMethods
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.search_settings import SearchSettings, search_batches
from keras_xformer.tasks.text_methods import TextMethods, batches


class PlainArguments(SearchArguments, total=False):
    """With the other keyword arguments, at the values for which each result is a string."""

    batch_size: int
    progress: Progress
    return_scores: Literal[False]


class _TextAndScore(NamedTuple):
    text: str
    score: float


class Scored(_TextAndScore):
    """A search's result. It unpacks as a pair, and also has a `finish_reason`."""

    finish_reason: Literal["stop", "length"] = "stop"  # Also after `_make`.

    def __new__(
        cls, text: str, score: float, finish_reason: Literal["stop", "length"] = "stop"
    ) -> Self:
        result = super().__new__(cls, text, score)
        result.finish_reason = finish_reason
        return result

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def _asdict(self) -> dict[str, Any]:
        return {"text": self.text, "score": self.score, "finish_reason": self.finish_reason}


class SearchMethods(TaskMethods, SearchSettings):
    """The base of the mixins whose `_run` is a search."""

    has_token_outputs = True
    output_axes: ClassVar = {"sequences": ("results", "output_length"), "scores": ("results",)}
    settings: ClassVar[tuple[str, ...]] = ("max_length", "search_options")

    def _vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def _search(self, batch: Array, options: SearchOptions, cache: Any = None) -> Arrays:
        """`_run`, checked to have found a result for each row."""
        self._texts_at_once(batch.shape[1] if self.processor.takes_ids else 1, options)
        outputs = self._run(batch, options, cache)
        self._check_found(outputs, options)
        return outputs

    def _content(self, ids: list[int]) -> list[int]:
        """A row of `sequences` up to its end token, and without padding."""
        tokens = itertools.takewhile(lambda token: token not in self.tokenizer.end_ids, ids)
        return [token for token in tokens if token != self.tokenizer.pad_id]


class TextSearchMethods(SearchMethods, TextMethods):
    """The same, for those that read text too."""

    prefix = ""  # A translator's goes before each text, like T5's "translate English to German: ".

    def _length_spread(self, longest: int, options: SearchOptions) -> float:
        """By how many tokens a batch's texts may be shorter than its longest, and still gain."""
        return math.inf

    @shows_progress("Searching")
    def _search_ids(self, input_ids: Any, arguments: Mapping[str, Any]) -> tuple[Sequences, Floats]:
        outputs = self._search(self._checked_ids(input_ids), self._options(arguments))
        sequences = outputs["sequences"].astype(np.int64)
        # The filler may be an end token, which is kept.
        ends = np.isin(sequences, self.tokenizer.end_ids)
        used = ((sequences != self.tokenizer.filler_id) | ends) & (ends.cumsum(axis=1) <= ends)
        length = np.flatnonzero(used.any(axis=0)).max(initial=0) + 1
        return sequences[:, :length], outputs["scores"].astype(np.float32)

    def _search_texts(
        self,
        rows: list[list[int]],
        options: SearchOptions,
        result: Callable[[list[int], float], Any],
        batch_size: int = 1,
        progress: Progress = None,
    ) -> list[Any]:
        """For each row, `result(ids, score)`, or a list of them if several are asked for."""
        each = self._search_batches(rows, options, batch_size, progress)
        return search_batches(each, self._search, options, result)

    def _search_batches(
        self, rows: list[list[int]], options: SearchOptions, batch_size: int, progress: Progress
    ) -> Iterator[tuple[list[int], Ids]]:
        batch_size = self._search_batch_size(batch_size, max(map(len, [[0], *rows])), options)
        spread = functools.partial(self._length_spread, options=options)
        return batches(rows, batch_size, progress, spread=spread)


def cut_notice(count: int) -> str:
    """For results that are shown without their `finish_reason`."""
    return f"Results that were cut at the limit that `max_new_tokens` sets: {count:,}."


def with_escapes(text: str) -> str:
    """On one line, and so that its own lines can be told apart."""
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
