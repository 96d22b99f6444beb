"""Question answering: the span of a context that answers a question."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer._turns import take_turn
from keras_xformer.data.in_memory import as_rows, check_column
from keras_xformer.data.questions import TrueAnswer, as_answers
from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.inputs.coverage import reads_as_blank
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import (
    InputError,
    InputTypeError,
    as_texts,
    current_truncation,
    in_aligned_runs,
)
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import check_top_k, softmax
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_methods import TextMethods

MAX_CONTEXT_CHARACTERS = 1_000_000
ANSWER_TOKENS = 30
OVERLAP = 128  # The tokens that two windows share, unless that is over half of one.
# Thai and Lao, Myanmar, Khmer, kana, and the blocks of Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"
)


class Answer(NamedTuple):
    """`text` is `[start:end]` of the context. It is empty for "no answer".

    `score` is the probability of its start times that of its end.
    """

    text: str
    start: int
    end: int
    score: float


class Window(NamedTuple):
    """A question with a part of its context, whose tokens begin at `offset` and have `spans`."""

    ids: list[int]
    offset: int
    spans: list[tuple[int, int]]


class AnsweringMethods(TextMethods):
    """For a `QuestionAnswerer` and its exports."""

    task = main_method = "answer"
    has_token_outputs = True
    output_axes: ClassVar = {"logits": ("batch", "length", "ends")}
    settings = ("max_length", "no_answer")

    pairs = True
    no_answer: bool | None = False

    @shows_progress("Answering")
    def answer(
        self,
        questions: Iterable[Any],
        contexts: Iterable[str] | str | None = None,
        *,
        no_answer: bool | None = None,
        max_answer_tokens: int = ANSWER_TOKENS,
        batch_size: int = 32,
        progress: Progress = None,
    ) -> list[Answer]:
        """For each question, the span whose start and end have the highest sum of logits.

        Args:
            questions: Texts of at most half of `max_length` tokens. Without `contexts`, pairs of a
                question and its context.
            contexts: One for each question, or one string for all. A long one is read in
                overlapping windows.
            no_answer: Whether the answer is empty if the model finds that likelier than any span.
                By default the model's own `no_answer`.
            max_answer_tokens: The longest answer.
            batch_size: The most windows run at once. It does not change the result.
            progress: Called with the number of windows in each finished batch.
        """
        check_top_k(max_answer_tokens, "max_answer_tokens")
        questions, contexts = _as_columns(questions, contexts)
        by_question = self._windows(questions, contexts)
        rows = [window.ids for windows in by_question for window in windows]
        outputs = iter(self._forward(rows, batch_size, progress))
        may_abstain = self.no_answer if no_answer is None else no_answer
        answers = []
        for context, windows in zip(contexts, by_question, strict=True):
            choices = [_choices(x, next(outputs), max_answer_tokens) for x in windows]
            best = max((span for span, _ in choices), key=_logit_sum, default=_NOTHING)
            # Most windows rightly have no answer, so the one that is least sure of it counts.
            empty = min((empty for _, empty in choices), key=_logit_sum, default=_NOTHING)
            if best.logit_sum < (empty.logit_sum if may_abstain else IMPOSSIBLE / 2):
                best = empty
            answers.append(Answer(context[best.start : best.end], best.start, best.end, best.score))
        return answers

    @shows_progress("Scoring")
    def score(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        answers: Iterable[Any],
        **options: Any,
    ) -> dict[str, float]:
        """SQuAD's `exact_match` and `f1`, from 0 to 1, against the best of each one's true answers.

        Letter case, ASCII punctuation and English articles do not count. `answers` are as for
        `dataset`. Examples whose question or context is blank are left out. It is an error if none
        of a question's answers is in its context.
        """

        def compared(
            questions: list[str], contexts: list[str], answers: list[Any]
        ) -> Iterator[Any]:
            questions, contexts = as_texts(questions), as_texts(contexts)
            expected = true_answers(answers, contexts)
            _check_in_contexts(expected, questions, contexts)
            found = self.answer(questions, contexts, **options)
            rows = zip(questions, contexts, expected, found, strict=True)
            for question, context, true, answer in rows:
                if not (is_blank(question) or is_blank(context)):
                    given = _words(answer.text)
                    right = [words for x in true if (words := _words(x.text))] or [[]]
                    yield given in right, max(_f1(given, words) for words in right)

        rows = in_aligned_runs(compared, questions=questions, contexts=contexts, answers=answers)
        if not (scores := np.fromiter(rows, np.dtype((float, 2)))).size:
            raise ValueError("Every example is blank, or has a blank side.")
        return dict(zip(("exact_match", "f1"), scores.mean(axis=0).tolist(), strict=True))

    def _encode_texts(self, texts: Iterable[Any]) -> list[list[int]]:
        return [x.ids for windows in self._windows(*_as_columns(texts, None)) for x in windows]

    def _windows(self, questions: list[str], contexts: list[str]) -> list[list[Window]]:
        """Those of each question. It has none if it or its context is blank."""
        for index, context in enumerate(contexts):
            if len(context) > MAX_CONTEXT_CHARACTERS:
                problem = f"has over {MAX_CONTEXT_CHARACTERS:,} characters. Split it."
                raise InputError("Context", index, problem)
        distinct, frame = list(dict.fromkeys(contexts)), self.tokenizer.frame
        encoded = dict(zip(distinct, self.tokenizer.encode_with_spans(distinct), strict=True))
        self._note_unspelled(self.tokenizer, distinct, [x.ids for x in encoded.values()])
        results = []
        for question, context in zip(self._encode_questions(questions), contexts, strict=True):
            (ids, spans), opening = encoded[context], [*frame.opening, *question, *frame.middle]
            room = self.max_length - len(opening) - len(frame.closing)
            overlap = min(OVERLAP, room // 2)
            has_both = question and ids and not is_blank(context)
            starts = range(0, max(len(ids) - overlap, 1), room - overlap) if has_both else ()
            parts = (slice(start, start + room) for start in starts)
            results.append(
                [Window([*opening, *ids[x], *frame.closing], len(opening), spans[x]) for x in parts]
            )
        return results

    def _encode_questions(self, questions: list[str]) -> list[list[int]]:
        """Without the frame."""
        frame, most, truncation = self.tokenizer.frame, self.max_length // 2, current_truncation()
        rows = self._encode(["" if is_blank(x) else x for x in questions], "Question")
        rows = [
            []
            if reads_as_blank(self.tokenizer, x, row)
            else frame.unclosed(row)[len(frame.opening) :]
            for x, row in zip(questions, rows, strict=True)
        ]
        for index, row in enumerate(rows):
            if len(row) > most and not truncation:
                size = (
                    f"has {len(row):,} tokens, but the model takes at most {most:,} in a question."
                )
                raise InputError("Question", index, f"{size} Is it the context?", size)
            if len(row) > most and truncation:
                truncation.count += 1
        return [row[:most] for row in rows]


class _Choice(NamedTuple):
    logit_sum: float
    start: int
    end: int
    score: float


_NOTHING = _Choice(IMPOSSIBLE, 0, 0, 0.0)


def _logit_sum(choice: _Choice) -> float:
    return choice.logit_sum


def _choices(window: Window, logits: Floats, longest: int) -> tuple[_Choice, _Choice]:
    """A window's best span, and its "no answer", for which its first token stands."""
    take_turn()
    count, spans = len(window.spans), window.spans
    own = np.concatenate([logits[window.offset : window.offset + count], logits[:1]])
    start_chances, end_chances = softmax(own.T)
    has_text = np.array([[a < b] for a, b in spans])
    starts, ends = np.where(has_text, own[:count], IMPOSSIBLE).T
    longest = min(longest, count)
    ends = np.pad(ends, (0, longest - 1), constant_values=IMPOSSIBLE)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest)
    first, further = divmod(int(sums.argmax()), longest)
    last = min(first + further, count - 1)
    chance = float(start_chances[first] * end_chances[last])
    return (
        _Choice(float(sums.max()), spans[first][0], spans[last][1], chance),
        _Choice(float(logits[0].sum()), 0, 0, float(start_chances[-1] * end_chances[-1])),
    )


def _as_columns(questions: Iterable[Any], contexts: Any) -> tuple[list[str], list[str]]:
    check_column(questions, "questions")
    if contexts is None:
        pairs = list(as_rows(questions))
        for index, pair in enumerate(pairs):
            if not (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2):
                problem = f"comes without its context. It must be a pair, but is {pair!r:.60}."
                raise InputTypeError("Question", index, problem)
        names = [str(name).lower() for name in getattr(questions, "columns", ())]
        if names and (names[0].startswith("context") or names[-1].startswith("question")):
            pairs = [pair[::-1] for pair in pairs]
        questions, contexts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    questions = as_texts(questions)
    if isinstance(contexts, str):
        return questions, as_texts([contexts]) * len(questions)
    if len(contexts := as_texts(contexts)) != len(questions):
        raise ValueError(f"There are {len(questions):,} questions but {len(contexts):,} contexts.")
    return questions, contexts


def true_answers(answers: Sequence[Any], contexts: Sequence[str]) -> list[list[TrueAnswer]]:
    """A caller's, checked."""
    results = []
    for index, (given, context) in enumerate(zip(answers, contexts, strict=True)):
        try:
            results.append(as_answers(given, context))
        except ValueError as error:
            raise InputError("Question", index, str(error)) from None
    return results


def _check_in_contexts(
    answers: list[list[TrueAnswer]], questions: list[str], contexts: list[str]
) -> None:
    """No model could give such an answer, so a score would only hide a fault in the data."""

    def is_inside(text: str, context: str) -> bool:
        return text in context or " ".join(_words(text)) in " ".join(_words(context))

    for index, (true, question, context) in enumerate(
        zip(answers, questions, contexts, strict=True)
    ):
        is_scored = true and question.strip() and context.strip()
        if is_scored and not any(is_inside(answer.text, context) for answer in true):
            problem = f"has the answer {true[0].text!r:.60}, which is not in its context."
            raise InputError("Question", index, problem)


def _words(text: str) -> list[str]:
    """As SQuAD compares answers. In a script that has no spaces, each character is a word."""
    if _UNSPACED.search(text):
        text = "".join(x for x in text if not unicodedata.category(x).startswith("P"))
        text = _UNSPACED.sub(r" \g<0> ", text)
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _f1(given: list[str], true: list[str]) -> float:
    if not (given and true):
        return float(given == true)
    return 2 * (Counter(given) & Counter(true)).total() / (len(given) + len(true))
