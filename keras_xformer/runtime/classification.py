"""The text methods of a classifier."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from keras_xformer.runtime.methods import Progress, TextMethods, aligned, softmax
from keras_xformer.runtime.truncation import Truncation, current_truncation, truncating
from keras_xformer.text.metrics import class_report
from keras_xformer.text.subwords import is_blank

Text: TypeAlias = str | Sequence[str]  # A text, or a pair of them.

# With several labels for a text, those of at least this probability are given.
THRESHOLD = 0.5


class Prediction(NamedTuple):
    """A label and its probability."""

    label: str
    score: float


def has_blank_side(text: Text) -> bool:
    """Whether the text, or one of the pair, is blank."""
    return any(map(is_blank, [text] if isinstance(text, str) else text))


class ClassificationMethods(TextMethods):
    """For a `Classifier` and its exports."""

    task = "classify"
    output_axes: ClassVar = {"logits": ("batch", "labels")}
    settings = ("max_length", "labels", "multi_label", "pairs")

    labels: Sequence[str]
    multi_label: bool
    pairs: bool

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
            scores = (1 + np.tanh(logits / 2)) / 2 if self.multi_label else softmax(logits)
            order = np.argsort(-logits, kind="stable")
            ranked = [Prediction(self.labels[i], float(scores[i])) for i in order]
            if top_k:
                results.append(ranked[:top_k])
            elif self.multi_label:
                results.append([found for found in ranked if found.score >= THRESHOLD])
            else:
                results.append(ranked[0])
        return results

    def score(self, texts: Iterable[Text], labels: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Compare with the true labels.

        Returns `accuracy` (the share of texts with exactly the right labels), `f1` (the mean over
        the classes), and `classes`, which holds each one's precision, recall, F1 and support.
        Blank texts are left out.
        """
        texts, labels = aligned(texts=texts, labels=labels)
        found = [
            {p.label for p in result} if self.multi_label else {result.label}
            for result in self.classify(texts, **options)
        ]
        kept = [i for i, text in enumerate(texts) if not has_blank_side(text)]
        if not kept:
            raise ValueError("Every example is blank, or has a blank side.")
        true = self._label_sets(labels)
        return class_report([true[i] for i in kept], [found[i] for i in kept])

    def _label_sets(self, labels: Iterable[Any]) -> list[set[str]]:
        sets = [
            {*map(str, label)} if isinstance(label, list | tuple | set) else {str(label)}
            for label in labels
        ]
        for number, names in enumerate(sets, 1):
            if len(names) != 1 and not self.multi_label:
                raise ValueError(
                    f"Text {number} has {len(names)} labels, but the model is not `multi_label`."
                )
        return sets

    def _encode_texts(self, texts: Iterable[Text]) -> list[list[int]]:
        if isinstance(texts, str):
            return self._encode(texts)  # Which explains the mistake.
        parts = [text if isinstance(text, list | tuple | np.ndarray) else (text,) for text in texts]
        for number, part in enumerate(parts, 1):
            if len(part) not in (1, 2):
                raise ValueError(f"Text {number} must be a string or a pair, but has {len(part)}.")
        truncation, frame = current_truncation(), self.tokenizer.frame
        if truncation and any(len(part) == 2 for part in parts):
            return [self._cut_pair(part, truncation) for part in parts]
        firsts = self._encode(part[0] for part in parts)
        seconds = self._encode(part[1] if len(part) == 2 else "" for part in parts)
        rows = [
            frame.join(first, second) if len(part) == 2 else first
            for first, second, part in zip(firsts, seconds, parts, strict=True)
        ]
        return self._check_lengths(rows, "Pair")

    def _cut_pair(self, texts: Iterable[str], truncation: Truncation) -> list[int]:
        """The longer text gives way first. A pair is counted once."""
        frame = self.tokenizer.frame
        with truncating() as own:
            first, *rest = self._encode(texts)
        for second in rest:
            room = len(first) + len(second) + self.max_length - len(frame.join(first, second))
            own.count += room < len(first) + len(second)
            first = frame.cut(first, max(room - len(second), room // 2))
            first = frame.join(first, frame.cut(second, room - len(first)))
        truncation.count += own.count > 0
        return first
