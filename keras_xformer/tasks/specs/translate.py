"""What the rest of the package asks about translation."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from keras_xformer.data.pairs import stream_pairs, stream_parallel
from keras_xformer.documents import FORMATS
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.tasks.pair_facts import references_of, suited_measure
from keras_xformer.tasks.searching import with_escapes
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.searching import (
    SEVERAL_RESULTS,
    SearchSpec,
    SearchTraining,
    SearchTrial,
)
from keras_xformer.tasks.translate import TranslationMethods
from keras_xformer.tasks.translating import AS_THEY_ARE


class TranslationExamples(Examples):
    reader = stream_pairs

    def read_files(self, encoding: str | None, **files: Path) -> Data:
        return stream_parallel(files["source"], files["target"], encoding)

    def count_blank(self, data: Data) -> int:
        pairs = zip(*data, strict=True)
        return sum(is_blank(x) or all(map(is_blank, references_of(own))) for x, own in pairs)

    def describe(self, data: Data) -> str:
        return describe_examples("pairs", zip(*data, strict=True))


class TranslationTraining(SearchTraining):
    epochs = 10
    vocabulary_size = 5000
    model_defaults: ClassVar = {"search_options": {"num_beams": 4}}

    def validation_options(self, data: Data) -> dict[str, Any]:
        return {"num_beams": 1, "do_sample": False, "batch_size": 128}

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        return itertools.chain(data[0], itertools.chain.from_iterable(map(references_of, data[1])))

    def deciding_measure(self, data: Data) -> str:
        return suited_measure(*data[:2])


class TranslationTrial(SearchTrial):
    repeatable_options: ClassVar = SearchTrial.repeatable_options | AS_THEY_ARE


class Spec(SearchSpec):
    """Learn to translate, from sentence pairs: two files, or one such as TSV, JSON or TMX."""

    methods = TranslationMethods
    model_class = "translator.Translator"
    shape = "encoder-decoder"
    examples = TranslationExamples()
    training = TranslationTraining()
    trial = TranslationTrial()
    flags: ClassVar[Sequence[Flag]] = (
        Flag("source", Path, "files", "In place of --data: a sentence on each line."),
        Flag("target", Path, "files", "Their translations, line by line."),
        Flag(
            "prefix",
            str,
            "model",
            "Goes before each source, like T5's 'translate English to German: '.",
        ),
        Flag("source_language", str, "model", "For NLLB or M2M-100: a code, like eng_Latn or en."),
        Flag("target_language", str, "model", "That of the translations."),
        Flag(
            "by_sentence",
            bool,
            "model",
            "Split each text into sentences.  [default: as the model was made]",
            has_opposite=True,
        ),
        SEVERAL_RESULTS,
    )
    score_options = SearchSpec.predict_options
    predict_options = score_options | {"by_sentence", "source_language", "target_language"}
    is_text_to_text = True
    document_formats = tuple(FORMATS)

    def for_training(self) -> list[TaskSpec]:
        return [self, SummarySpec()]

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        results = model.translate(lines, return_scores=True, **options)
        return self.as_lines(results, with_escapes if model.learned.get("writes_lines") else str)

    def is_unfinished(self, value: Any) -> bool:
        return any(x.get("finish_reason") == "length" for x in value.get("sequences", [value]))


class SummaryTraining(TranslationTraining):
    trained_settings: ClassVar = {"by_sentence": False}


class SummarySpec(Spec):
    """Learn to summarise, or any other job from a whole text to another, from pairs of texts."""

    command = "summarize"
    flags = tuple(x for x in Spec.flags if not x.name.endswith(("sentence", "language")))
    training = SummaryTraining()
