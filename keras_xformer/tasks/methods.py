"""What the methods of all tasks share, whatever they read.

Each task's methods are one mixin, used by its Keras model and by both of its exports. They differ
only in `_run`.
"""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from keras_xformer.generation.decoder import WHY_NOT_FINITE
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Array, np
from keras_xformer.tasks.processor import Processor, Progress

Arrays = dict[str, Array]

_log = logging.getLogger(__name__)


class TaskMethods:
    """The base of each task's mixin."""

    task: ClassVar[str]  # Its name on the command line and in an export's manifest.
    main_method: ClassVar[str]  # The name of the method that takes a list of inputs.
    has_tokenizer: ClassVar[bool] = True
    has_token_outputs: ClassVar[bool] = False  # Or else `predict` gives one array for each input.
    output_axes: ClassVar[dict[str, tuple[str, ...]]]  # The names and axes of what `_run` returns.
    settings: ClassVar[tuple[str, ...]] = ()  # The attributes that are stored.
    blank_output: ClassVar[float] = 0.0  # What fills the network's output for a blank input.
    traits: ClassVar[tuple[str, ...]] = ()  # Those that a Keras model works out for its exports.

    tokenizer: Tokenizer  # If it `has_tokenizer`.
    max_length: int
    _threads: int | None = None  # The most that one call may use, if `load` was given a number.

    @property
    def processor(self) -> Processor:
        """What turns its inputs into batches. It follows from the `settings`."""
        raise NotImplementedError

    def _run(self, batch: Array, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        """The outputs for one of the processor's batches.

        A model whose outputs include a `next_cache` takes it as the `cache` of a longer prompt.
        """
        raise NotImplementedError

    def _forward(self, rows: Sequence[Any], batch_size: int, progress: Progress) -> list[Array]:
        """The task's one output, for each of the processor's rows."""
        results: list[Any] = [None] * len(rows)
        for indices, batch in self.processor.batches(rows, batch_size, progress):
            (outputs,) = self._run(batch).values()
            for index, output in zip(indices, check_finite(outputs), strict=True):
                results[index] = output
        return results

    def _check_predicts(self, inputs: Any) -> None:
        """Refuse inputs that `predict` can give no array for."""
        if self.has_token_outputs:
            raise ValueError(f"This model's `predict` takes batches. Call `{self.main_method}`.")

    def _predict_inputs(self, inputs: Any, batch_size: int) -> Array:
        processor = self.processor
        rows = processor.encode(processor.columns(inputs).texts)
        return np.stack(self._forward(rows, batch_size, None))

    def _say_once(self, notice: str) -> None:
        if notice not in (said := vars(self).setdefault("_said", set())):
            said.add(notice)
            _log.warning(notice)

    def _check_vocabulary(self, ids: Array) -> None:
        if ((ids < 0) | (ids >= len(self.tokenizer))).any():
            raise ValueError(self._outside_vocabulary())

    def _outside_vocabulary(self) -> str:
        return f"An id is outside the vocabulary, which runs from 0 to {len(self.tokenizer) - 1}."


def check_finite(outputs: Array) -> Array:
    """A model's outputs, unless one is NaN or infinite."""
    if not np.isfinite(outputs).all():
        raise ValueError(f"The model's outputs are not finite. {WHY_NOT_FINITE}")
    return outputs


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
