"""What every model with a search has, with or without a tokenizer: defaults, limits and batches."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from keras_xformer._turns import is_taking_turns
from keras_xformer.data.batching import check_batch_size
from keras_xformer.generation.decoder import WHY_NOT_FINITE
from keras_xformer.generation.options import IMPOSSIBLE, OPTIONS, SearchOptions
from keras_xformer.lazy_numpy import Array
from keras_xformer.tasks.limits import (
    MAX_REQUEST_TOKENS,
    SEARCH_TOKENS_IN_TURN,
    most_sequences,
    search_size,
)
from keras_xformer.tasks.methods import Arrays

# Beams and samples multiply memory, so with more than these a batch has fewer rows.
_RESULTS_PER_ROW = 8


class SearchSettings:
    """A model's search options, and how much one search may hold."""

    search_options: dict[str, float]  # The model's own defaults.

    def _vocabulary_size(self) -> int:
        raise NotImplementedError

    def set_search_options(self, **options: float | None) -> None:
        """Change the model's defaults. They are saved and exported with it."""
        self.search_options = self.default_options().updated(**options).as_defaults()

    def default_options(self) -> SearchOptions:
        """All options, as they are unless a call changes them."""
        return SearchOptions().updated(**self.search_options)

    def _options(self, arguments: Mapping[str, Any]) -> SearchOptions:
        options = self.default_options().updated(**arguments)
        if options.do_sample and options.seed < 0:
            options = options._replace(seed=random.getrandbits(31))
        return options

    @property
    def _most_new_tokens(self) -> int:
        """Whatever `max_new_tokens` says."""
        return int(OPTIONS["max_new_tokens"].high)

    def _texts_at_once(self, length: int, options: SearchOptions) -> int:
        """How many texts of this length one search can take."""
        sequences, tokens = search_size(options, length, self._most_new_tokens, max, min)
        if sequences * tokens > MAX_REQUEST_TOKENS:
            raise ValueError(
                f"{sequences:,} sequences of up to {tokens:,} tokens are more than the "
                f"{MAX_REQUEST_TOKENS:,} tokens that a search holds. Lower `num_beams`, "
                "`num_return_sequences`, `max_new_tokens` or `no_repeat_ngram_size`."
            )
        most = min(most_sequences(self._vocabulary_size()), MAX_REQUEST_TOKENS // tokens)
        return int(most // sequences)

    def _search_batch_size(self, batch_size: int, longest: int, options: SearchOptions) -> int:
        """The caller's, or less for a wide or a long search."""
        width = max(options.num_beams, options.num_return_sequences)
        if width > _RESULTS_PER_ROW and batch_size > 0:
            batch_size = max(1, batch_size * _RESULTS_PER_ROW // width)
        check_batch_size(batch_size)
        if is_taking_turns():
            sequences, tokens = search_size(options, longest, self._most_new_tokens, max, min)
            fitting = SEARCH_TOKENS_IN_TURN // max(sequences * tokens, 1)
            batch_size = min(batch_size, max(fitting, 1))
        return min(batch_size, self._texts_at_once(longest, options))

    def _check_found(self, outputs: Arrays, options: SearchOptions) -> None:
        if not (outputs["scores"][:: options.num_return_sequences] > IMPOSSIBLE / 2).all():
            can_ban = options.no_repeat_ngram_size and not options.score_input
            other = " Or else `no_repeat_ngram_size` has ruled out every token." if can_ban else ""
            raise ValueError(f"The model's scores are not finite. {WHY_NOT_FINITE}{other}")


def search_batches(
    batches: Iterable[tuple[list[int], Array]],
    search: Callable[[Any, SearchOptions], Arrays],
    options: SearchOptions,
    result: Callable[[list[int], float], Any],
) -> list[Any]:
    """In the order of their indices, each row's `result(ids, score)`, or a list of several."""
    count, results = options.num_return_sequences, dict[int, Any]()
    for indices, batch in batches:
        first_row = (options.first_row + len(results)) * options.do_sample
        outputs = search(batch, options._replace(first_row=first_row))
        found = list(map(result, outputs["sequences"].tolist(), outputs["scores"].tolist()))
        for row, index in enumerate(indices):
            own = found[row * count : (row + 1) * count]
            results[index] = own[0] if count == 1 else own
    return [results[index] for index in range(len(results))]
