"""What the rest of the package asks about question answering."""

from collections.abc import Iterable, Sequence
from typing import Any

from keras_xformer.data.questions import stream_questions
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError
from keras_xformer.tasks.answer import AnsweringMethods
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial
from keras_xformer.tasks.text_or_pair import split_at_tab


class AnsweringExamples(Examples):
    reader = stream_questions

    def describe(self, data: Data) -> str:
        answers = ([answer.text for answer in row] for row in data[2])
        unanswered = sum(not row for row in data[2])
        noun = f"questions, {unanswered:,} of them without an answer" if unanswered else "questions"
        return describe_examples(noun, zip(data[0], data[1], answers, strict=True))


class AnsweringTraining(Training):
    epochs = 10
    vocabulary_size = 8000

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        yield from data[0]
        yield from dict.fromkeys(data[1])


class AnsweringTrial(Trial):
    def sample_texts(self, model: Any, lines: list[str]) -> list[Any]:
        return [_question_and_context(index, line) for index, line in enumerate(lines)]

    def inputs(self, texts: Sequence[Any]) -> list[Any]:
        return [("What?", text) if isinstance(text, str) else text for text in texts]


class Spec(TaskSpec):
    """Learn to find answers in a context, from SQuAD's JSON or from a table."""

    methods = AnsweringMethods
    model_class = "question_answerer.QuestionAnswerer"
    examples = AnsweringExamples()
    training = AnsweringTraining()
    trial = AnsweringTrial()
    flags = (Flag("no_answer", bool, "model", "Let it find that a context has no answer."),)
    architecture = "ForQuestionAnswering"
    reads_pairs = True

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        pairs = [_question_and_context(index, line) for index, line in enumerate(lines)]
        return [(found.text, found._asdict()) for found in model.answer(pairs, **options)]


def _question_and_context(index: int, line: Any) -> tuple[str, str]:
    question, *rest = split_at_tab(line)
    if not rest and not is_blank(question):
        raise InputError("Line", index, "must hold a question, a tab and a context.")
    return question, "\t".join(rest)
