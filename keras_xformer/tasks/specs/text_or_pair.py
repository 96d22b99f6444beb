"""What the specs of the tasks that read a text or a pair share."""

from collections.abc import Iterable, Sequence
from typing import Any

from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError
from keras_xformer.tasks.specs.base import TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, has_blank_side, split_at_tab


class TextOrPairExamples(Examples):
    def count_blank(self, data: Data) -> int:
        return sum(map(has_blank_side, data[0]))


class TextOrPairTraining(Training):
    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        return (text if isinstance(text, str) else " ".join(text) for text in data[0])


class TextOrPairTrial(Trial):
    def sample_texts(self, model: TextOrPairMethods, lines: list[str]) -> list[Any]:
        return lines if model.pairs is False else [line.split("\t") for line in lines]


class TextOrPairSpec(TaskSpec):
    """The base of their specs."""

    architecture = "ForSequenceClassification"
    reads_pairs = True

    def line_texts(self, model: TextOrPairMethods, lines: list[str]) -> Sequence[Text]:
        """The text or the pair on each line that `predict` reads."""
        if model.pairs is None:
            return [split_at_tab(line) for line in lines]
        if not model.pairs:
            return lines
        pairs = [["", ""] if is_blank("".join(line)) else split_at_tab(line) for line in lines]
        for index, pair in enumerate(pairs):
            if len(pair) != 2:
                raise InputError("Line", index, "must hold two texts with a tab between them.")
        return pairs
