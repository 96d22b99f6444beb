"""Classification: labels for a text or for a pair of texts."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_xformer._progress import shows_progress
from keras_xformer.data.keras_forms import text_data
from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.classes import (
    ClassMethods,
    are_blank,
    predictions,
    probabilities_of,
    sigmoid,
)
from keras_xformer.tasks.labels import THRESHOLD
from keras_xformer.tasks.methods import check_top_k
from keras_xformer.tasks.metrics import class_report, ranking_report
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, has_blank_side
from keras_xformer.tasks.zero_shot import TEMPLATE, checked_candidates, entailment_logits


class ClassificationMethods(TextOrPairMethods, ClassMethods):
    """For a `Classifier` and its exports."""

    task = main_method = "classify"
    settings = ("max_length", "labels", "multi_label", "pairs", "activation")
    blank_output = IMPOSSIBLE

    activation: str | None = None  # A reranker's, from its one logit to its score.

    @shows_progress("Classifying")
    def classify(
        self,
        texts: Iterable[Text],
        *,
        top_k: int | None = None,
        candidates: Iterable[str] | None = None,
        template: str = TEMPLATE,
        independent: bool = False,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> list[Any]:
        """The likeliest `Prediction` for each text, or for each pair of texts.

        A multi-label model gives a list for each, of the labels with probability 0.5 or more.
        A blank text gets the label None, or an empty list.

        Args:
            texts: Strings, or pairs of strings.
            top_k: Give a list of so many predictions for each text, best first.
            candidates: For a model of entailment: labels to choose among, in place of its own.
            template: Makes a candidate, in the place of `{}`, into what the text should entail.
            independent: Judge each candidate alone, as a multi-label model judges its labels.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        check_top_k(top_k)
        labels, logits, scores = self._judge(
            texts, candidates, template, independent, batch_size, progress
        )
        gives_several = self.multi_label if candidates is None else independent
        return predictions(labels, logits, scores, top_k, gives_several)

    @shows_progress("Classifying")
    def probabilities(
        self,
        texts: Iterable[Text],
        *,
        candidates: Iterable[str] | None = None,
        template: str = TEMPLATE,
        independent: bool = False,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> Floats:
        """`(texts, labels)`, in the order of `labels`. A row adds up to 1, unless multi-label.

        A blank text's row is 0. It takes texts in every form that `predict` does, and the other
        arguments of `classify`.
        """
        self._check_columns(texts)
        texts = text_data(texts).texts
        return self._judge(texts, candidates, template, independent, batch_size, progress)[2]

    def _judge(
        self,
        texts: Iterable[Any],
        candidates: Iterable[str] | None,
        template: str,
        independent: bool,
        batch_size: int,
        progress: Progress,
    ) -> tuple[Sequence[str], Floats, Floats]:
        """The labels, and their logits and probabilities for each text."""
        logits_of = functools.partial(self._logits, batch_size=batch_size, progress=progress)
        if candidates is None:
            if independent or template != TEMPLATE:
                raise ValueError("`template` and `independent` go with `candidates`.")
            logits = logits_of(texts)
            return self.labels, logits, probabilities_of(logits, self.multi_label)
        labels = checked_candidates(candidates, template)
        independent = independent or len(labels) == 1  # Among itself, one would always win.
        hypotheses = [template.replace("{}", label) for label in labels]
        logits = entailment_logits(logits_of, self.labels, texts, hypotheses, independent)
        return labels, logits, probabilities_of(logits, independent)

    def _logits(self, texts: Iterable[Text], batch_size: int, progress: Progress) -> Floats:
        rows = self._forward(self._encode_texts(texts), batch_size, progress)
        return np.array(rows, np.float32).reshape(-1, len(self.labels))

    @property
    def can_rank(self) -> bool:
        return len(self.labels) == 1

    @shows_progress("Ranking")
    def relevance(
        self, pairs: Sequence[tuple[str, str]], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        if not self.can_rank:
            raise ValueError(
                f"Ranking needs one output, but the model has {len(self.labels)} labels. Make a "
                "reranker with `labels=1`."
            )
        logits = self._logits(pairs, batch_size, progress)
        return np.where(are_blank(logits), -np.inf, self._activated(logits[:, 0]))

    def _activated(self, logits: Floats) -> Floats:
        if self.activation == "linear":
            return logits
        return np.tanh(logits) if self.activation == "tanh" else sigmoid(logits)

    @shows_progress("Scoring")
    def score(self, texts: Iterable[Text], labels: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Compare with the true labels.

        Returns `accuracy` (the share of texts with exactly the right labels), `f1` (the mean over
        the classes), and `classes`, which holds each one's precision, recall, F1 and support.
        Blank texts are left out. A soft label counts as its likeliest label or, if multi-label, as
        those of probability 0.5 or more. A reranker adds the figures of `score_ranking`, for which
        the pairs that share a first text are one query's documents.
        """
        self._check_columns(texts)
        reader = self._label_reader()
        labels = reader.rows_of(labels)
        if self.can_rank:
            return self._score_reranker(texts, labels, **options)

        def compared(texts: list[Text], labels: list[Any]) -> Iterator[tuple[set[str], Any]]:
            results = self.classify(texts, **options)
            for text, true, result in zip(texts, reader.names(labels), results, strict=True):
                if not has_blank_side(text):
                    yield true, result

        return self._class_report(in_aligned_runs(compared, texts=texts, labels=labels))

    def _score_reranker(
        self, texts: Any, labels: Any, batch_size: int = 64, progress: Progress = None
    ) -> dict[str, Any]:
        by_query: dict[str, list[tuple[float, float]]] = defaultdict(list)
        read_gains, own = self._label_reader().gains, set(self.labels)

        def compared(texts: list[Text], labels: list[Any]) -> Iterator[tuple[set[str], set[str]]]:
            logits = self._logits(texts, batch_size, progress)[:, 0]
            for text, gain, logit in zip(texts, read_gains(labels), logits, strict=True):
                if not has_blank_side(text):
                    if not isinstance(text, str):
                        by_query[text[0]].append((logit, gain))
                    yield own if gain >= THRESHOLD else set(), own if logit >= 0 else set()

        report = class_report(in_aligned_runs(compared, texts=texts, labels=labels))
        queries = [
            (np.array(rows)[:, 0], {i: gain for i, (_, gain) in enumerate(rows) if gain})
            for rows in by_query.values()
            if len(rows) > 1
        ]
        return report | (ranking_report(queries, 10) if any(x for _, x in queries) else {})
