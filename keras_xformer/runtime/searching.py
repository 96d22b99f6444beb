"""What the text methods of the tasks that write text share."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from keras_xformer.runtime.methods import Progress, TextMethods, batches
from keras_xformer.runtime.options import SearchOptions

# Beams and samples multiply memory, so with more than these a batch has fewer rows.
_RESULTS_PER_ROW = 8


class SearchMethods(TextMethods):
    """The base of the mixins whose `_run` is a search."""

    output_axes: ClassVar = {"sequences": ("results", "output_length"), "scores": ("results",)}
    settings: ClassVar[tuple[str, ...]] = ("max_length", "search_options")

    search_options: dict[str, float]  # The model's own defaults.

    def set_search_options(self, **options: float | None) -> None:
        """Change the model's defaults. They are saved and exported with it."""
        self.search_options = self.default_options().updated(**options).as_defaults()

    def default_options(self) -> SearchOptions:
        """All options, as they are unless a call changes them."""
        return SearchOptions().updated(**self.search_options)

    def _options(self, arguments: Mapping[str, Any]) -> SearchOptions:
        options = self.default_options().updated(**arguments)
        if options.do_sample and options.seed < 0:
            return options._replace(seed=random.getrandbits(31))
        return options

    def _search_ids(
        self, input_ids: Any, arguments: Mapping[str, Any]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        outputs = self._run(self._checked_ids(input_ids), self._options(arguments))
        sequences = outputs["sequences"].astype(np.int64)
        # The filler may be an end token, which is kept.
        ends = np.isin(sequences, self.tokenizer.end_ids)
        used = ((sequences != self.tokenizer.filler_id) | ends) & (ends.cumsum(axis=1) <= ends)
        length = np.flatnonzero(used.any(axis=0)).max(initial=0) + 1
        return sequences[:, :length], outputs["scores"].astype(np.float32)

    def _content(self, ids: list[int]) -> list[int]:
        """A row of `sequences` up to its end token, and without padding."""
        tokens = itertools.takewhile(lambda token: token not in self.tokenizer.end_ids, ids)
        return [token for token in tokens if token != self.tokenizer.pad_id]

    def _search_texts(
        self,
        rows: list[list[int]],
        options: SearchOptions,
        result: Callable[[list[int], float], Any],
        batch_size: int = 1,
        progress: Progress = None,
    ) -> list[Any]:
        """For each row, `result(ids, score)`, or a list of them if several are asked for."""
        count = options.num_return_sequences
        if (width := max(options.num_beams, count)) > _RESULTS_PER_ROW and batch_size > 0:
            batch_size = max(1, batch_size * _RESULTS_PER_ROW // width)
        results: list[Any] = [None] * len(rows)
        done = 0
        for indices, ids in batches(rows, batch_size, progress):
            first_row = (options.first_row + done) * options.do_sample
            outputs = self._run(ids, options._replace(first_row=first_row))
            found = list(map(result, outputs["sequences"].tolist(), outputs["scores"].tolist()))
            for row, index in enumerate(indices):
                results[index] = (
                    found[row] if count == 1 else found[row * count : (row + 1) * count]
                )
            done += len(indices)
        return results
