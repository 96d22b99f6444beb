"""A caller's texts: checking them, naming the one at fault, and cutting long ones."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from keras_xformer._context import set_to
from keras_xformer._progress import counted, known_length
from keras_xformer.data.in_memory import aligned_runs, as_rows, check_column

Item = TypeVar("Item")


class InputError(ValueError):
    """One of several texts cannot be taken.

    Attributes:
        noun: What the text is, such as `"Prompt"`.
        index: Its place among those given, from 0. The message counts from 1.
        problem: The rest of the message.
        size: If the text is too long, the sentence of `problem` that says how long.
    """

    def __init__(self, noun: str, index: int, problem: str, size: str | None = None) -> None:
        super().__init__(f"{noun} {index + 1} {problem}")
        self.noun, self.index, self.problem, self.size = noun, index, problem, size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.noun, self.index, self.problem, self.size)


class InputTypeError(InputError, TypeError):
    """It is not a string."""


@contextlib.contextmanager
def counting_from(earlier: int) -> Iterator[None]:
    """Make an error about one of the texts at hand count so many earlier ones too."""
    try:
        yield
    except InputError as error:
        raise type(error)(error.noun, earlier + error.index, error.problem, error.size) from None


def as_texts(texts: Iterable[str]) -> list[str]:
    """`checked_texts`, as a list, for results that follow their order."""
    check_column(texts)
    return list(checked_texts(texts))


def checked_texts(texts: Iterable[str]) -> Iterator[str]:
    """`texts`, checked to be nothing but valid text."""
    check_column(texts, needs_order=False)
    for index, text in enumerate(as_rows(texts)):
        if not isinstance(text, str):
            raise InputTypeError("Text", index, f"must be a string, but is {text!r:.60}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = (
                f"is not valid Unicode at character {error.start + 1}. It is damaged, or was read "
                "in the wrong `encoding`."
            )
            raise InputError("Text", index, problem) from None
        yield text


def in_aligned_runs(
    work: Callable[..., Iterable[Item]], **columns: Iterable[Any]
) -> Iterator[Item]:
    """What `work` gives for each of `aligned_runs`. Its errors count the texts of earlier runs."""
    done, total = 0, next(filter(None, map(known_length, columns.values())), None)
    for runs in counted(aligned_runs(**columns), total, "examples", lambda runs: len(runs[0])):
        with counting_from(done):
            items = list(work(*runs))
        yield from items
        done += len(runs[0])


def count_characters(text: str | Sequence[str]) -> int:
    """Of a text, or of a pair."""
    return len(text) if isinstance(text, str) else sum(map(len, text))


def in_runs_of_characters(
    texts: Iterable[Any],
    most_characters: int,
    most_texts: int | None = None,
    count: Callable[[Any], int] = count_characters,
) -> Iterator[tuple[list[Any], int]]:
    """Runs of texts or pairs, each with its characters. A text that has too many is alone."""
    run: list[Any] = []
    total = 0
    for text in texts:
        size = count(text)
        if run and (len(run) == most_texts or total + size > most_characters):
            yield run, total
            run, total = [], 0
        run.append(text)
        total += size
    if run:
        yield run, total


@dataclasses.dataclass
class Truncation:
    """`count` is how many texts have been cut so far."""

    count: int = 0


_current: ContextVar[Truncation | None] = ContextVar("truncation", default=None)


@contextlib.contextmanager
def truncating(enabled: bool = True) -> Iterator[Truncation]:
    """Inside, on this thread, text methods and `dataset` cut a text that is too long.

    A text loses its end, and a prompt its beginning. Of a pair, the longer text is cut first.
    A sentence encoder reads only its first window. A conversation is never cut.
    It yields an object whose `count` says how many were cut.
    """
    truncation = Truncation()
    with set_to(_current, truncation if enabled else None):
        yield truncation


def current_truncation() -> Truncation | None:
    """That of the open `truncating`, if there is one."""
    return _current.get()
