"""Scores for labels, entities and similarities."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from keras_xformer.lazy_numpy import np


def class_report(true: Sequence[set[str]], found: Sequence[set[str]]) -> dict[str, Any]:
    """Exact-match accuracy, the mean F1 of the classes that occur, and each class's scores."""
    classes = _by_label(
        *({(i, name) for i, s in enumerate(x) for name in s} for x in (true, found))
    )
    return {
        "accuracy": sum(a == b for a, b in zip(true, found, strict=True)) / len(true),
        "f1": sum(scores["f1"] for scores in classes.values()) / max(len(classes), 1),
        "classes": classes,
    }


def entity_report(
    true: Sequence[Iterable[tuple[int, int, str]]], found: Sequence[Iterable[tuple[int, int, str]]]
) -> dict[str, Any]:
    """Scores over all `(start, end, label)` spans, and by label."""
    a, b = ({(i, *span) for i, row in enumerate(x) for span in row} for x in (true, found))
    return {**_scores(len(a & b), len(a), len(b)), "classes": _by_label(a, b)}


def _by_label(true: set[Any], found: set[Any]) -> dict[str, dict[str, float]]:
    """Items end in their label."""
    right, actual, claimed = (Counter(item[-1] for item in x) for x in (true & found, true, found))
    return {
        label: {**_scores(right[label], actual[label], claimed[label]), "support": actual[label]}
        for label in sorted(actual | claimed)
    }


def _scores(right: int, actual: int, claimed: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(actual + claimed, 1),
        "precision": right / max(claimed, 1),
        "recall": right / max(actual, 1),
    }


def spearman(a: Sequence[float], b: Sequence[float]) -> float:
    """The correlation of the ranks, with ties given their mean rank."""
    ranks = []
    for values in (a, b):
        _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise ValueError("A rank correlation needs at least two different values on each side.")
        ranks.append((np.cumsum(sizes) - sizes / 2)[groups].tolist())
    return statistics.correlation(*ranks)
