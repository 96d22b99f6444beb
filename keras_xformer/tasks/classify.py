"""Classification: labels for a text or for a pair of texts."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from keras_xformer.data.labelled import is_vectors, stream_classes
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import Arrays, Progress, padded_field, softmax
from keras_xformer.tasks.spec import (
    Data,
    Flag,
    ReadJson,
    Result,
    Tensors,
    checkpoint_labels,
    describe_examples,
)
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, TextOrPairSpec, has_blank_side
from keras_xformer.text.inputs import InputError, as_rows, in_aligned_runs
from keras_xformer.text.keras_forms import text_data
from keras_xformer.text.metrics import class_report, note_unknown_labels

_log = logging.getLogger(__name__)

# With several labels for a text, those of at least this probability are given.
THRESHOLD = 0.5

_ROWS_LOOKED_AT = 1000
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")


class Prediction(NamedTuple):
    """A label and its probability."""

    label: str
    score: float


class ClassificationMethods(TextOrPairMethods):
    """For a `Classifier` and its exports."""

    task = main_method = "classify"
    output_axes: ClassVar = {"logits": ("batch", "labels")}
    settings = ("max_length", "labels", "multi_label", "pairs")

    labels: Sequence[str]
    multi_label: bool

    def classify(
        self,
        texts: Iterable[Text],
        *,
        top_k: int | None = None,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> list[Any]:
        """The likeliest `Prediction` for each text, or for each pair of texts.

        A multi-label model gives a list for each, of the labels with probability 0.5 or more.

        Args:
            texts: Strings, or pairs of strings.
            top_k: Give a list of so many predictions for each text, best first.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k > 0):
            raise ValueError(f"`top_k` must be a positive integer, but is {top_k!r}.")
        results: list[Any] = []
        for logits in self._forward(self._encode_texts(texts), batch_size, progress):
            scores = self._as_probabilities(logits)
            if top_k:
                chosen = _best(logits, top_k)
            elif self.multi_label:
                chosen = _best(logits, np.count_nonzero(scores >= THRESHOLD))
            else:
                chosen = [int(logits.argmax())]
            ranked = [Prediction(self.labels[i], float(scores[i])) for i in chosen]
            results.append(ranked if top_k or self.multi_label else ranked[0])
        return results

    def probabilities(
        self, texts: Iterable[Text], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        """`(texts, labels)`, in the order of `labels`. A row adds up to 1, unless multi-label.

        It takes texts in every form that `predict` does, and the other arguments of `classify`.
        """
        rows = self._forward(self._encode_texts(text_data(texts).texts), batch_size, progress)
        return self._as_probabilities(np.array(rows, np.float32).reshape(-1, len(self.labels)))

    def _as_probabilities(self, logits: Floats) -> Floats:
        return (1 + np.tanh(logits / 2)) / 2 if self.multi_label else softmax(logits)

    def score(self, texts: Iterable[Text], labels: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Compare with the true labels.

        Returns `accuracy` (the share of texts with exactly the right labels), `f1` (the mean over
        the classes), and `classes`, which holds each one's precision, recall, F1 and support.
        Blank texts are left out.
        """
        label_sets, labels = self._label_reader(), self._in_own_order(labels)

        def compared(texts: list[Text], labels: list[Any]) -> Iterator[tuple[set[str], set[str]]]:
            results = self.classify(texts, **options)
            for text, true, result in zip(texts, label_sets(labels), results, strict=True):
                if not has_blank_side(text):
                    yield true, {x.label for x in result} if self.multi_label else {result.label}

        report = class_report(in_aligned_runs(compared, texts=texts, labels=labels))
        note_unknown_labels(report, self.labels)
        return report

    def _in_own_order(self, labels: Any) -> Any:
        """A data frame with a column of zeros and ones for each class, in the order of `labels`.

        Its names may share a prefix, as `pandas.get_dummies` writes them.
        """
        if not (hasattr(labels, "itertuples") and is_vectors(as_rows(labels[:_ROWS_LOOKED_AT]))):
            return labels
        names, own = [*map(str, labels.columns)], list(self.labels)
        prefixes = {names[0].removesuffix(label) for label in own if names[0].endswith(label)}
        for prefix in sorted(prefixes):
            if sorted(names) == sorted(prefix + label for label in own):
                return labels.iloc[:, [names.index(prefix + label) for label in own]]
        is_numbered = list(labels.columns) == list(range(len(names)))
        if not is_numbered and set(names) & set(own):
            raise ValueError(
                f"The columns of the labels are {names!r:.200}, but the model's labels are "
                f"{own!r:.200}. Give one column for each."
            )
        if not is_numbered:
            _log.warning(f"The columns {names!r:.100} stand for the labels {own!r:.100}, in order.")
        return labels

    def _label_reader(self) -> Callable[[list[Any]], list[set[str]]]:
        """Reads runs of labels. The first run says whether they are vectors of zeros and ones."""
        are_vectors: bool | None = None
        name_of = self._label_namer()

        def read(labels: list[Any]) -> list[set[str]]:
            nonlocal are_vectors
            if are_vectors is None:
                are_vectors = is_vectors(labels)
            return self._label_sets(self._from_vectors(labels) if are_vectors else labels, name_of)

        return read

    def _label_namer(self) -> Callable[[Any], str]:
        """A whole number is an index of `labels`, unless some of those are whole numbers too.

        Then it is a name, so that the labels 1, 2 and 3 are never taken to begin at 0.
        """
        names = list(self.labels)
        known, has_numbers = set(names), any(map(_WHOLE_NUMBER.fullmatch, names))

        def name_of(label: Any) -> str:
            is_whole = isinstance(label, Real | np.bool_) and float(label).is_integer()
            if str(label) in known or not is_whole:
                return str(label)
            number = int(label)
            if has_numbers:
                return f"{number}.0" if f"{number}.0" in known else str(number)
            # Beside only one label, 0 would more likely mean "not that one".
            return names[number] if 0 <= number < len(names) and names[1:] else str(label)

        return name_of

    def _from_vectors(self, vectors: list[Any]) -> list[list[str]]:
        if not is_vectors(vectors):
            raise ValueError("The first labels are vectors of zeros and ones, but not all are.")
        if len(vectors[0]) != len(self.labels):
            raise ValueError(
                f"The labels are vectors of {len(vectors[0])} zeros and ones, but the model has "
                f"{len(self.labels)} labels. Give it one for each place."
            )
        return [list(itertools.compress(self.labels, vector)) for vector in vectors]

    def _label_sets(self, labels: list[Any], name_of: Callable[[Any], str]) -> list[set[str]]:
        sets = [
            {*map(name_of, label)}
            if isinstance(label, list | tuple | set) or np.ndim(label)
            else {name_of(label)}
            for label in labels
        ]
        for index, names in enumerate(sets):
            if len(names) != 1 and not self.multi_label:
                problem = f"has {len(names)} labels, but the model is not `multi_label`."
                raise InputError("Text", index, problem)
        return sets


def _best(logits: Floats, count: Any) -> list[int]:
    """The indices of the highest, best first. Only those are sorted."""
    if not count:
        return []
    place = max(len(logits) - count, 0)
    leaders = np.flatnonzero(logits >= np.partition(logits, place)[place])
    best: list[int] = leaders[np.argsort(-logits[leaders], kind="stable")][:count].tolist()
    return best


class Spec(TextOrPairSpec):
    """Learn to label texts or pairs of texts, from a table such as CSV, JSON or Parquet."""

    methods = ClassificationMethods
    model_class = "classifier.Classifier"
    flags = (Flag("multi_label", bool, "read", "A cell lists labels, as in a,b or a|b."),)
    reader = stream_classes
    epochs = 20
    vocabulary_size = 2000
    predict_options = frozenset({"top_k"})
    page_options: ClassVar = {"top_k": 10}
    new_head_argument = "labels"

    def data_form(self, model: ClassificationMethods | None) -> dict[str, Any]:
        return {"multi_label": True} if model is not None and model.multi_label else {}

    def head_arguments(self, data: Data) -> dict[str, Any]:
        multi_label = isinstance(next(iter(data[1])), list)
        labels = set(itertools.chain.from_iterable(data[1]) if multi_label else data[1])
        return {"labels": labels, "multi_label": multi_label}

    def describe(self, data: Data) -> str:
        labels = (x for label in data[1] for x in (label if isinstance(label, list) else [label]))
        return describe_examples("examples", zip(*data, strict=True), labels)

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        answers, results = model.classify(self.line_texts(model, lines), **options), []
        for line, found in zip(lines, answers, strict=True):
            several = isinstance(found, list)
            ranked = (found if several else [found]) if "".join(line).strip() else []
            values = [prediction._asdict() for prediction in ranked]
            best = values[0] if values else {"label": None, "score": None}
            text = "\t".join(" ".join(prediction.label.split()) for prediction in ranked)
            results.append((text, {"labels": values} if several else best))
        return results

    def can_use_head(self, config: Mapping[str, Any]) -> bool:
        return config.get("problem_type") != "regression"

    def checkpoint_arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        labels = checkpoint_labels(config)
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        return {"labels": labels, "multi_label": is_multi_label or len(labels) == 1}

    def served_outputs(self, model: ClassificationMethods, outputs: Tensors) -> Tensors:
        import tensorflow as tf

        logits, names = outputs["logits"], list(model.labels)
        if not model.multi_label:
            labels = tf.gather(names, tf.argmax(logits, axis=1))
            return {"labels": labels, "scores": tf.reduce_max(tf.nn.softmax(logits), axis=1)}
        ranked, order = tf.math.top_k(logits, len(names))
        scores = tf.sigmoid(ranked)
        kept = scores >= THRESHOLD
        return {
            "labels": tf.ragged.boolean_mask(tf.gather(names, order), kept).to_tensor(),
            "scores": tf.ragged.boolean_mask(scores, kept).to_tensor(),
        }

    def as_served(self, results: list[Any]) -> Arrays:
        rows = [result if isinstance(result, list) else [result] for result in results]
        return {"labels": padded_field(rows, "label", ""), "scores": padded_field(rows, "score", 0)}
