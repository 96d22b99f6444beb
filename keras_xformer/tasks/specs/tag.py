"""What the rest of the package asks about tagging."""

from collections.abc import Iterable
from typing import Any

from keras_xformer.data.entities import stream_entities
from keras_xformer.tasks.specs.base import Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.tag import TaggingMethods


class TaggingExamples(Examples):
    reader = stream_entities

    def describe(self, data: Data) -> str:
        labels = (span.label for row in data[1] for span in row)
        rows = (
            (text, [(text[a:b], x) for a, b, x in row]) for text, row in zip(*data[:2], strict=True)
        )
        return describe_examples("texts", rows, labels)

    def count_blank(self, data: Data) -> int:
        return 0


class TaggingTraining(Training):
    epochs = 12
    vocabulary_size = 8000

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        yield from data[0]

    def head_arguments(self, data: Data) -> dict[str, Any]:
        return {"labels": {span.label for row in data[1] for span in row}}

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data[:2], **options)


class Spec(TaskSpec):
    """Learn to find named entities, from a CoNLL file or from JSON Lines with spans."""

    methods = TaggingMethods
    model_class = "tagger.Tagger"
    examples = TaggingExamples()
    training = TaggingTraining()
    architecture = "ForTokenClassification"
    new_head_argument = "labels"

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        return [
            (
                "\t".join(f"{entity.label}:{' '.join(entity.text.split())}" for entity in entities),
                {"text": line, "entities": [entity._asdict() for entity in entities]},
            )
            for line, entities in zip(lines, model.tag(lines, **options), strict=True)
        ]
