"""Sentence embedding: a vector for each text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

from keras_xformer._progress import shows_progress
from keras_xformer.data.in_memory import aligned_runs
from keras_xformer.inputs.coverage import reads_as_blank
from keras_xformer.inputs.prompts import prompted
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import (
    InputError,
    as_texts,
    checked_texts,
    current_truncation,
    in_aligned_runs,
)
from keras_xformer.lazy_numpy import Array, Floats, np
from keras_xformer.tasks.methods import check_top_k
from keras_xformer.tasks.metrics import spearman
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.ranking import RankingMethods
from keras_xformer.tasks.text_methods import max_characters

MAX_TEXT_LENGTH = 250_000
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_DOCUMENT_NAMES = ("document", "passage", "corpus")  # Checkpoints use any of them.


class EmbeddingMethods(RankingMethods):
    """For a `SentenceEncoder` and its exports."""

    task = main_method = "embed"
    output_axes: ClassVar = {"embeddings": ("batch", "width")}
    settings = ("max_length", "pooling", "normalize", "prompts", "default_prompt", "similarity")

    normalize = True
    prompts: Mapping[str, str] = MappingProxyType({})
    default_prompt: str | None = None
    similarity = "cosine"

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        dimensions: int | None = None,
        batch_size: int = 128,
        progress: Progress = None,
    ) -> Floats:
        """A vector for each text, as `(texts, width)`, of length 1 unless `normalize` is off.

        A text of over `max_length` tokens is read in windows, each with the prompt, whose vectors
        are averaged by their lengths. A blank text's vector is 0.

        Args:
            texts: Sentences, or documents of up to 250,000 tokens.
            prompt: The name of one of the model's `prompts`, such as `"query"`, or else the text
                to put before each.
            dimensions: Keep so many of each vector's first numbers, and normalise it again.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        vectors, _ = self.embed_and_count(
            texts, prompt=prompt, dimensions=dimensions, batch_size=batch_size, progress=progress
        )
        return vectors

    @shows_progress("Embedding")
    def embed_and_count(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        dimensions: int | None = None,
        batch_size: int = 128,
        progress: Progress = None,
    ) -> tuple[Floats, list[int]]:
        """The vectors of `embed`, and how many tokens each text has with its prompt."""
        check_top_k(dimensions, "dimensions")
        before = self._prompt_text(prompt)
        rows = self._encode_after(before, texts)
        vectors = self._vectors(rows, before, batch_size, progress)
        return self._shortened(vectors, dimensions), [*map(len, rows)]

    def _shortened(self, vectors: Floats, dimensions: int | None) -> Floats:
        if dimensions is None:
            return vectors
        if dimensions > (width := vectors.shape[1]):
            raise ValueError(f"`dimensions` is {dimensions:,}, but the vectors have {width}.")
        return unit_length(vectors[:, :dimensions]) if self.normalize else vectors[:, :dimensions]

    @shows_progress("Scoring")
    def score(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None = None,
        negatives: Iterable[Any] | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """Compare with what `dataset` takes. Pairs that are blank on a side are left out.

        With `scores`, it returns `spearman`, their rank correlation with the pairs' similarities.
        Without, each first text searches all second texts and `negatives` for its partners, and it
        returns the figures of `score_ranking`.
        """
        if scores is None:
            return self._score_search(first, second, negatives, **options)

        def compared(first: list[str], second: list[str], scores: list[float]) -> Iterator[Any]:
            found = self._compare(self.embed(first, **options), self.embed(second, **options))
            rows = zip(first, second, found, scores, strict=True)
            return (
                (value, score) for x, y, value, score in rows if not (is_blank(x) or is_blank(y))
            )

        pairs = in_aligned_runs(compared, first=first, second=second, scores=scores)
        return {"spearman": spearman(*np.fromiter(pairs, np.dtype((float, 2))).T)}

    @property
    def query_prompt(self) -> str:
        """What `rank` puts before its query: the prompt named `"query"`, or else the default."""
        return self.prompts.get("query", self._prompt_text(None))

    @query_prompt.setter
    def query_prompt(self, text: str) -> None:
        self.prompts = {**self.prompts, "query": text}

    @property
    def document_prompt(self) -> str:
        """Likewise for documents, whose prompt may also be named `"passage"` or `"corpus"`."""
        own = (self.prompts[name] for name in _DOCUMENT_NAMES if name in self.prompts)
        return next(own, self._prompt_text(None))

    @document_prompt.setter
    def document_prompt(self, text: str) -> None:
        self.prompts = {**self.prompts, "document": text}

    def _prompt_text(self, prompt: str | None) -> str:
        if prompt is None:
            return self.prompts[self.default_prompt] if self.default_prompt else ""
        (prompt,) = as_texts([prompt])
        if prompt in self.prompts:
            return self.prompts[prompt]
        if prompt == "query" or prompt in _DOCUMENT_NAMES:
            text = self.query_prompt if prompt == "query" else self.document_prompt
            if not self.prompts:
                self._say_once(f"The model has no prompts, so {prompt!r} puts nothing first.")
            return text
        if re.fullmatch(r"\w+", prompt, re.ASCII):
            raise ValueError(
                f"The model has no prompt named {prompt!r:.60}. Its prompts are "
                f"{list(self.prompts)!r:.200}. To put that word first, end it with a space."
            )
        return prompt

    def _encode_after(
        self, prompt: str, texts: Iterable[str], noun: str = "Text"
    ) -> list[list[int]]:
        """The ids of each whole text after the prompt. A blank text has none."""
        texts, tokenizer = as_texts(texts), self.tokenizer
        head, room = self._window_layout(prompt)
        limit = MAX_TEXT_LENGTH if room and not current_truncation() else self.max_length
        joined = ["" if is_blank(text) else prompted(prompt, text) for text in texts]
        try:
            rows = self._encode(joined, noun, limit=limit)
        except InputError as error:
            if room or not error.size:
                raise
            problem = f"{error.size} Its prompt is too long to repeat in several windows."
            raise InputError(noun, error.index, problem) from None
        bare, unknown = head + len(tokenizer.frame.closing), tokenizer.unknown_id
        for index, (text, ids) in enumerate(zip(texts, rows, strict=True)):
            if len(ids) <= bare or unknown in ids:
                alone = tokenizer.encode(text[: max_characters(limit)]) if prompt else ids
                if reads_as_blank(tokenizer, text, alone):
                    rows[index] = []
        return rows

    def _encode_texts(self, texts: Iterable[str]) -> list[list[int]]:
        return self._encode_after(self._prompt_text(None), texts)

    def _window_layout(self, prompt: str) -> tuple[int, int]:
        """How many of a text's first ids open each of its windows, and how many more fit.

        There is no room if the prompt takes over half of a window.
        """
        frame = self.tokenizer.frame
        head = len(frame.opening)
        if prompt:  # A last space belongs to the text's first token.
            head = len(frame.unclosed(self.tokenizer.encode(prompt.rstrip(" "))))
        room = self.max_length - head - len(frame.closing)
        return head, room if room >= head - len(frame.opening) else 0

    def _forward(
        self,
        rows: Sequence[list[int]],
        batch_size: int,
        progress: Progress,
        prompt: str | None = None,
    ) -> list[Array]:
        """The rows begin with this text, or else with the default prompt. They may be long."""
        long = [row for row in rows if len(row) > self.max_length]
        if not long:
            return super()._forward(rows, batch_size, progress)
        short = [row for row in rows if len(row) <= self.max_length]
        of_short = iter(super()._forward(short, batch_size, progress))
        prompt = self._prompt_text(None) if prompt is None else prompt
        of_long = iter(self._in_windows(long, prompt, batch_size))
        if progress:
            progress(len(long))
        return [next(of_long if len(row) > self.max_length else of_short) for row in rows]

    def _in_windows(self, rows: list[list[int]], prompt: str, batch_size: int) -> list[Floats]:
        """For each row, the mean of its windows' vectors, weighted by their tokens of the text."""
        (head, room), frame = self._window_layout(prompt), self.tokenizer.frame
        windows, weights = [], []
        for ids in map(frame.unclosed, rows):
            parts = [ids[start : start + room] for start in range(head, len(ids), room)]
            windows += [[*ids[:head], *part, *frame.closing] for part in parts]
            weights.append(np.array([*map(len, parts)], np.float32) / (len(ids) - head))
        found, means = iter(super()._forward(windows, batch_size, None)), []
        for shares in weights:
            vectors = np.stack([*itertools.islice(found, len(shares))])
            mean = shares @ vectors
            if self.normalize:  # To the windows' own length, which is under 1 with `truncate_dim`.
                mean = unit_length(mean) * (shares @ np.linalg.norm(vectors, axis=1))
            means.append(mean)
        return means

    def _vectors(
        self, rows: list[list[int]], prompt: str, batch_size: int, progress: Progress
    ) -> Floats:
        if not rows:
            return np.stack(self._forward([[]], batch_size, None))[:0]
        return np.stack(self._forward(rows, batch_size, progress, prompt))

    def _compare(self, a: Floats, b: Floats) -> Floats:
        """The similarity of the vectors along the last axis. A distance is negated."""
        if self.similarity == "cosine":
            a, b = unit_length(a), unit_length(b)
        if self.similarity in ("cosine", "dot"):
            return np.asarray((a * b).sum(axis=-1))
        return np.asarray(-np.linalg.norm(a - b, 1 if self.similarity == "manhattan" else 2, -1))

    def _for_search(
        self, queries: Sequence[str], documents: Sequence[str], batch_size: int, progress: Progress
    ) -> tuple[Floats, Floats]:
        query_rows = self._encode_after(self.query_prompt, queries, "Query")
        rows = self._encode_after(self.document_prompt, documents, "Document")
        query_vectors = self._vectors(query_rows, self.query_prompt, batch_size, None)
        return query_vectors, self._vectors(rows, self.document_prompt, batch_size, progress)

    @shows_progress("Ranking")
    def relevance(
        self, pairs: Sequence[tuple[str, str]], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        places = {query: i for i, query in enumerate(dict.fromkeys(x for x, _ in pairs))}
        queries, documents = self._for_search(
            [*places], [x for _, x in pairs], batch_size, progress
        )
        queries = queries[[places[query] for query, _ in pairs]]
        have_text = queries.any(axis=1) & documents.any(axis=1)
        return np.where(have_text, self._compare(queries, documents), -np.inf)

    def _relevance_to_all(
        self, queries: list[str], documents: list[str], batch_size: int, progress: Progress
    ) -> Iterator[Floats]:
        asking, found = self._for_search(queries, documents, batch_size, progress)
        if self.similarity == "cosine":
            asking, found = unit_length(asking), unit_length(found)
        is_matmul = self.similarity in ("cosine", "dot")
        have_text = found.any(axis=1)
        for query in asking:
            scores = found @ query if is_matmul else self._compare(query, found)
            yield np.where(have_text & query.any(), scores, -np.inf)

    def _score_search(
        self, first: Iterable[str], second: Iterable[str], negatives: Any, **options: Any
    ) -> dict[str, float]:
        columns = {"first": first, "second": second}
        if negatives is not None:
            columns["negatives"] = negatives
        places: dict[str, int] = {}
        partners: dict[str, list[int]] = {}
        for queries, documents, *rest in aligned_runs(**columns):
            for query, document in zip(as_texts(queries), as_texts(documents), strict=True):
                if not (is_blank(query) or is_blank(document)):
                    place = places.setdefault(document, len(places))
                    partners.setdefault(query, []).append(place)
            for text in (x for run in rest for row in run for x in as_negatives(row)):
                places.setdefault(text, len(places))
        return self.score_ranking([*partners], [*places], partners.values(), **options)


def as_negatives(row: Any) -> list[str]:
    """One example's: a text, several or none. Blank ones are left out."""
    texts = [row] if isinstance(row, str) else row if isinstance(row, Iterable) else []
    return [text for text in checked_texts(texts) if not is_blank(text)]


def unit_length(vectors: Floats) -> Floats:
    """Each vector scaled to length 1. A vector of zeros stays so."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))
