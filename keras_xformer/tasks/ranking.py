"""Ranking documents for a query, by whatever a task has for their relevance."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer._progress import counted, shows_progress
from keras_xformer.data.in_memory import as_rows, check_column
from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import best_indices, check_top_k
from keras_xformer.tasks.metrics import ranking_report
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_methods import TextMethods


class Ranked(NamedTuple):
    """A document, its place among those given, and how relevant it is."""

    index: int  # type: ignore[assignment]
    score: float
    text: str


class RankingMethods(TextMethods):
    """For a model that gives a query and a document one number."""

    @shows_progress("Ranking")
    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        *,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> list[Ranked]:
        """The documents, best first. Those with equal scores keep their order.

        A blank document scores minus infinity, and so does every document for a blank query.

        Args:
            query: One text.
            documents: For a reranker, each must fit its `max_length` together with the query.
            top_k: Give only so many.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of documents in each finished batch.
        """
        check_top_k(top_k)
        if not isinstance(query, str):
            raise TypeError(f"`query` must be one string, but is {query!r:.60}.")
        documents = as_texts(documents)
        pairs = [(query, x) for x in documents]
        scores = self.relevance(pairs, batch_size=batch_size, progress=progress)
        order = best_indices(scores, min(top_k or len(scores), len(scores)))
        return [Ranked(index, float(scores[index]), documents[index]) for index in order]

    @shows_progress("Scoring")
    def score_ranking(
        self,
        queries: Iterable[str],
        documents: Iterable[Any],
        relevant: Iterable[Any],
        k: int = 10,
        *,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> dict[str, float]:
        """How well `rank` finds the right documents, as means over the queries.

        Args:
            queries: The texts to search with.
            documents: One list of texts for all queries, or a list of them for each.
            relevant: For each query, the index of its right document, a list of such indices, or
                a dictionary from each to its gain. A query that has none is left out.
            k: How many of the best documents count.
            batch_size: As for `rank`, like the next.
            progress: See there.

        Returns:
            `recall_at_1` and, if `k` is 10, `recall_at_10`, `mrr_at_10` and `ndcg_at_10`.
        """
        check_top_k(k, "k")
        check_column(documents, "`documents`")
        check_column(relevant, "`relevant` documents")
        queries = as_texts(queries)
        documents, relevant = list(as_rows(documents)), list(as_rows(relevant))
        is_shared = all(isinstance(x, str) for x in documents)
        if len(relevant) != len(queries) or not (is_shared or len(documents) == len(queries)):
            raise ValueError(f"`relevant`, and lists of `documents`, need {len(queries):,} rows.")
        lists = [documents] * len(queries) if is_shared else [*map(as_texts, documents)]
        gains = [_gains(i, x, len(lists[i])) for i, x in enumerate(relevant)]
        if is_shared:
            scores = self._relevance_to_all(queries, documents, batch_size, progress)
        else:
            pairs = [(query, x) for query, own in zip(queries, lists, strict=True) for x in own]
            ends = np.cumsum([*map(len, lists)])[:-1]
            found = self.relevance(pairs, batch_size=batch_size, progress=progress)
            scores = iter(np.split(found, ends))
        return ranking_report(zip(scores, gains, strict=True), k)

    @property
    def can_rank(self) -> bool:
        """Whether `rank` works. A classifier needs to have one output for that."""
        return True

    def relevance(
        self, pairs: Sequence[tuple[str, str]], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        """The score that `rank` goes by, for each `(query, document)`, as `(pairs,)`.

        The pairs may have different queries. One that is blank on a side scores minus infinity.
        """
        raise NotImplementedError

    def _relevance_to_all(
        self, queries: list[str], documents: list[str], batch_size: int, progress: Progress
    ) -> Iterator[Floats]:
        """For each query, the score of each document."""
        for query in counted(queries, len(queries), "queries"):
            pairs = [(query, x) for x in documents]
            yield self.relevance(pairs, batch_size=batch_size, progress=progress)


def _gains(place: int, relevant: Any, count: int) -> dict[int, float]:
    """One query's right documents, out of so many."""
    if not isinstance(relevant, Mapping):
        indices = list(relevant) if isinstance(relevant, Iterable) else [relevant]
        relevant = dict.fromkeys(indices, 1.0)
    for index in relevant:
        if isinstance(index, bool | str) or index not in range(count):
            problem = (
                f"has {index!r:.60} in `relevant`, which is no index of its {count:,} documents."
            )
            raise InputError("Query", place, problem)
    return {int(index): float(gain) for index, gain in relevant.items() if gain > 0}
