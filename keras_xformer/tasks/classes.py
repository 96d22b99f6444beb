"""What the tasks that give labels share, whatever they read: from logits to results."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.lazy_numpy import Array, Floats, np
from keras_xformer.tasks.labels import THRESHOLD, LabelReader
from keras_xformer.tasks.methods import TaskMethods, best_indices, softmax
from keras_xformer.tasks.metrics import class_report, note_unknown_labels


class Prediction(NamedTuple):
    """A label and its probability. A blank text has None and 0."""

    label: str | None
    score: float


class ClassMethods(TaskMethods):
    """The base of their mixins."""

    output_axes: ClassVar = {"logits": ("batch", "labels")}

    labels: Sequence[str]
    multi_label: bool

    def _label_reader(self) -> LabelReader:
        return LabelReader(self.labels, self.multi_label, self.processor.noun)

    def _class_report(self, results: Iterable[tuple[set[str], Any]]) -> dict[str, Any]:
        """From each example's true labels, and what `classify` gives for it."""

        def names(result: Any) -> set[str]:
            found = result if self.multi_label else [result]
            return {x.label for x in found if x.label is not None}

        report = class_report((true, names(result)) for true, result in results)
        note_unknown_labels(report, self.labels)
        return report


def predictions(
    labels: Sequence[str], logits: Floats, scores: Floats, top_k: int | None, gives_several: bool
) -> list[Any]:
    """For each row its best `Prediction`, or a list of the `top_k`, or of all that hold."""
    results: list[Any] = []
    for own_logits, own_scores, is_blank in zip(logits, scores, are_blank(logits), strict=True):
        if is_blank:
            results.append([] if top_k or gives_several else Prediction(None, 0.0))
            continue
        count = np.count_nonzero(own_scores >= THRESHOLD) if gives_several else 1
        chosen = best_indices(own_logits, top_k or count)
        ranked = [Prediction(labels[i], float(own_scores[i])) for i in chosen]
        results.append(ranked if top_k or gives_several else ranked[0])
    return results


def as_written(found: Prediction | list[Prediction]) -> tuple[str, Any]:
    """One of those results as `predict` writes it: as a line, and as a JSON value."""
    ranked = found if isinstance(found, list) else [found]
    values = [prediction._asdict() for prediction in ranked]
    text = "\t".join(" ".join((prediction.label or "").split()) for prediction in ranked)
    return text, {"labels": values} if isinstance(found, list) else values[0]


def are_blank(logits: Floats) -> Array:
    """For each row, whether it is that of a blank text."""
    return np.asarray((logits == IMPOSSIBLE).all(axis=1))


def probabilities_of(logits: Floats, are_independent: bool) -> Floats:
    """Each label's, in each row."""
    if are_independent:
        return sigmoid(logits)
    return np.where(are_blank(logits)[:, None], 0, softmax(logits))


def sigmoid(logits: Floats) -> Floats:
    """In a form that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
