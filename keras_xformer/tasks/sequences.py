"""A search with no tokenizer: `generate` of a `SequenceGenerator` and of its exports."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Unpack

from keras_xformer._progress import counted, shows_progress
from keras_xformer.data.batching import longest_first, pad
from keras_xformer.generation.options import SearchArguments, SearchOptions
from keras_xformer.inputs.texts import InputError
from keras_xformer.lazy_numpy import Array, np
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.search_settings import SearchSettings, search_batches

SOURCES = "sources"  # The name of an export's input.


class ScoredSequence(NamedTuple):
    """Ids, and their log-probability divided by the length penalty."""

    ids: list[int]
    score: float


class SequenceMethods(SearchSettings):
    """For a `SequenceGenerator` and its exports."""

    settings = ("start_id", "end_id", "pad_id", "max_length", "search_options")

    start_id: int
    end_id: int
    pad_id: int | None
    max_length: int

    @shows_progress("Generating")
    def generate(
        self,
        sources: Iterable[Any],
        *,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        **options: Unpack[SearchArguments],
    ) -> list[Any]:
        """For each source, a list of ids without the start and the end.

        Args:
            sources: An array with a batch axis, or a list. Rows of ids may be padded, or have
                different lengths. Other arrays run together only if they have one shape.
            batch_size: The most sources searched at once. It does not change the result.
            return_scores: Whether to return a `ScoredSequence` in place of each list.
            progress: Called with the number of sources in each finished batch.
            **options: Such as `num_beams`. `max_new_tokens` is at most `max_length`.
        """

        def result(ids: list[int], score: float) -> Any:
            ids = self._content(ids)
            return ScoredSequence(ids, score) if return_scores else ids

        def search(batch: Array, options: SearchOptions) -> Arrays:
            outputs = self._run(batch, options)
            self._check_found(outputs, options)
            if progress:
                progress(len(batch))
            return outputs

        chosen, rows = self._options(options), _as_rows(sources)
        if not rows:
            return []
        rows, may_pad = self._prepared(rows)
        longest = max(map(len, rows)) if may_pad else 1
        batch_size = self._search_batch_size(batch_size, longest, chosen)
        batches = self._padded(rows, batch_size) if may_pad else _by_shape(rows, batch_size)
        each = counted(batches, len(rows), size=lambda batch: len(batch[0]))
        return search_batches(each, search, chosen, result)

    def _run(self, sources: Array, options: SearchOptions) -> Arrays:
        """`sequences` and `scores`, for one batch."""
        raise NotImplementedError

    def _prepared(self, rows: list[Array]) -> tuple[list[Array], bool]:
        """The sources as the network takes them, and whether they are ids that may be padded."""
        raise NotImplementedError

    @property
    def _most_new_tokens(self) -> int:
        return self.max_length

    def _content(self, ids: list[int]) -> list[int]:
        """A row of `sequences` up to its end token, and without padding."""
        tokens = itertools.takewhile(lambda token: token != self.end_id, ids)
        return [token for token in tokens if token != self.pad_id]

    def _fitted_ids(self, rows: list[Array], length: int | None) -> list[Array]:
        """Rows of ids without their padding, or with as much as makes them `length` long."""
        for index, row in enumerate(rows):
            if row.ndim != 1 or not np.array_equal(row, row.astype(np.int32)) or (row < 0).any():
                raise InputError("Source", index, "must be a list of ids, which are 0 or more.")
        if self.pad_id is None:
            return [row.astype(np.int32) for row in rows]
        rows = [row[: np.flatnonzero(row != self.pad_id).max(initial=-1) + 1] for row in rows]
        for index, row in enumerate(rows):
            if length and len(row) > length:
                problem = f"has {len(row):,} ids, but the network takes {length:,}."
                raise InputError("Source", index, problem)
        return [pad([row.tolist()], length, self.pad_id)[0] for row in rows]

    def _padded(self, rows: list[Array], batch_size: int) -> Iterator[tuple[list[int], Array]]:
        for indices in longest_first([*map(len, rows)], batch_size, None):
            yield indices, pad([rows[i].tolist() for i in indices], value=self.pad_id or 0)


def _as_rows(sources: Any) -> list[Array]:
    """Each source as int32 or float32, unless it holds bytes or booleans."""
    if hasattr(sources, "detach"):  # A PyTorch tensor, which may be on a GPU.
        sources = sources.detach().cpu()
    if hasattr(sources, "__array__"):
        sources = np.asarray(sources)
    if isinstance(sources, str | bytes | dict) or not np.iterable(sources):
        raise TypeError(f"`sources` must be a list or an array, but is {sources!r:.60}.")
    rows = []
    for index, source in enumerate(sources):
        row = np.asarray(source) if np.size(source) else np.zeros(np.shape(source), np.int32)
        if row.dtype.kind not in "biuf" or not np.isfinite(row).all():
            problem = "must hold finite numbers. Turn a text into ids first."
            raise InputError("Source", index, problem)
        narrow = row.astype(np.float32 if row.dtype.kind == "f" else np.int32)
        if row.dtype.kind in "iu" and not np.array_equal(row, narrow):
            raise InputError("Source", index, "holds integers that do not fit 32 bits.")
        rows.append(row if row.itemsize == 1 and row.ndim > 1 else narrow)
    return rows


def _by_shape(rows: list[Array], batch_size: int) -> Iterator[tuple[list[int], Array]]:
    order = sorted(range(len(rows)), key=lambda i: rows[i].shape)
    for _, group in itertools.groupby(order, lambda i: rows[i].shape):
        while indices := list(itertools.islice(group, batch_size)):
            yield indices, np.stack([rows[i] for i in indices])
