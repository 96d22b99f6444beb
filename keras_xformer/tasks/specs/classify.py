"""What the rest of the package asks about classification."""

import os
from typing import Any

from keras_xformer.data.labelled import stream_classes
from keras_xformer.data.triplets import stream_relevance
from keras_xformer.tasks.classes import are_blank, as_written, sigmoid
from keras_xformer.tasks.classify import ClassificationMethods
from keras_xformer.tasks.specs.base import Flag, Result
from keras_xformer.tasks.specs.examples import Data, describe_classes
from keras_xformer.tasks.specs.text_or_pair import (
    TextOrPairExamples,
    TextOrPairSpec,
    TextOrPairTraining,
    TextOrPairTrial,
)
from keras_xformer.tasks.specs.training import class_arguments
from keras_xformer.tasks.zero_shot import TEMPLATE


class ClassificationExamples(TextOrPairExamples):
    reader = stream_classes

    def read(
        self, path: os.PathLike[str], columns: list[str] | None, encoding: str | None, **form: Any
    ) -> Data:
        """A reranker's labels are floats."""
        if form.pop("rerank", False):
            return stream_relevance(path, columns, encoding)
        return super().read(path, columns, encoding, **form)

    def data_form(self, model: ClassificationMethods | None) -> dict[str, Any]:
        if model is not None and model.activation:
            return {"rerank": True}
        return {"multi_label": True} if model is not None and model.multi_label else {}

    def describe(self, data: Data) -> str:
        return describe_classes("examples", data)


class ClassificationTraining(TextOrPairTraining):
    epochs = 20
    vocabulary_size = 2000

    def head_arguments(self, data: Data) -> dict[str, Any]:
        if isinstance(next(iter(data[1])), float):
            return {"labels": 1}
        return class_arguments(data[1])


class Spec(TextOrPairSpec):
    """Learn to label texts or pairs of texts, from a table such as CSV, JSON or Parquet."""

    methods = ClassificationMethods
    model_class = "classifier.Classifier"
    examples = ClassificationExamples()
    training = ClassificationTraining()
    trial = TextOrPairTrial()
    flags = (
        Flag("multi_label", bool, "read", "A cell lists labels, as in a,b or a|b."),
        Flag("rerank", bool, "read", "One output, from pairs with 0 or 1, or from triplets."),
        Flag("candidates", list, "predict", "For an entailment model: labels, as in a,b,c."),
        Flag("template", str, "predict", f"What a candidate is put in.  [default: {TEMPLATE}]"),
        Flag("independent", bool, "predict", "Judge each candidate alone."),
    )
    predict_options = frozenset({"top_k", "candidates", "template", "independent"})
    new_head_argument = "labels"

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        if model.activation and not options.keys() & self.predict_options - {"top_k"}:
            return self._reranker_results(model, lines, options["batch_size"])
        if given := options.get("candidates"):  # One string may list them.
            given = [given] if isinstance(given, str) else given
            options["candidates"] = given if given[1:] else [*map(str.strip, given[0].split(","))]
        texts = lines if given else self.line_texts(model, lines)
        return [*map(as_written, model.classify(texts, **options))]

    def _reranker_results(self, model: Any, lines: list[str], batch_size: int) -> list[Result]:
        """Each line's score, however low. Its label still comes with its probability."""
        logits = model._logits(self.line_texts(model, lines), batch_size, None)
        scores, chances = model._activated(logits[:, 0]).tolist(), sigmoid(logits[:, 0]).tolist()
        results: list[Result] = []
        for score, chance, is_blank in zip(scores, chances, are_blank(logits), strict=True):
            if is_blank:
                results.append(("", {"score": None, "labels": []}))
            else:
                labels = [{"label": model.labels[0], "score": chance}]
                results.append((f"{score:.7g}", {"score": score, "labels": labels}))
        return results
