"""What the rest of the package asks about sentence embedding."""

from collections.abc import Iterable
from typing import Any

from keras_xformer.data.triplets import stream_pairs_or_triplets
from keras_xformer.lazy_numpy import Floats
from keras_xformer.tasks.embed import EmbeddingMethods, unit_length
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial


class EmbeddingExamples(Examples):
    reader = stream_pairs_or_triplets

    def describe(self, data: Data) -> str:
        if data[3:]:
            rows = zip(data[0], data[1], data[3], strict=True)
            return describe_examples("matching pairs, with negatives", rows)
        if data[2] is None:
            return describe_examples("matching pairs, with no scores", zip(*data[:2], strict=True))
        span = f"{min(data[2]):g} to {max(data[2]):g}"
        return describe_examples(f"pairs, with scores from {span}", zip(*data, strict=True))


class EmbeddingTraining(Training):
    epochs = 10
    vocabulary_size = 4000

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        yield from super().vocabulary_texts(data)
        yield from (text for column in data[3:] for row in column for text in row)

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data[:3], negatives=data[3] if data[3:] else None, **options)

    def validation_options(self, data: Data) -> dict[str, Any] | None:
        return None if data[2] is None and not data[3:] else {}


class EmbeddingTrial(Trial):
    def describe_agreement(self, exact: Floats, found: Floats) -> str:
        cosines = (unit_length(exact) * unit_length(found)).sum(axis=1)[exact.any(axis=1)]
        if not cosines.size:
            return "the model can read none"
        return f"the cosine with float32 is {cosines.mean():.4f}, and {cosines.min():.4f} at worst"


class Spec(TaskSpec):
    """Learn sentence vectors, from scored pairs, from matches, or from matches with negatives."""

    methods = EmbeddingMethods
    model_class = "sentence_encoder.SentenceEncoder"
    examples = EmbeddingExamples()
    training = EmbeddingTraining()
    trial = EmbeddingTrial()
    flags = (
        Flag("query_prompt", str, "model", "Goes before each query, like E5's 'query: '."),
        Flag("document_prompt", str, "model", "Goes before each document."),
        Flag("prompt", str, "predict", "A prompt's name, such as query, or a text to put first."),
        Flag("dimensions", int, "predict", "Keep so many of each vector's first numbers."),
    )
    predict_options = frozenset({"prompt", "dimensions"})
    gives_vectors = True

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        rows = model.embed(lines, **options).tolist()
        return [(" ".join(f"{x:.7g}" for x in row), {"embedding": row}) for row in rows]
