"""The special tokens around a text or a pair, and cutting ids inside them."""

from collections.abc import Sequence
from typing import NamedTuple


class Frame(NamedTuple):
    """The ids that a tokenizer puts before a text, between the two of a pair, and after."""

    opening: Sequence[int]
    middle: Sequence[int]
    closing: Sequence[int]
    marks_second: bool = False  # Whether the second text has a token type of its own.

    def unclosed(self, ids: list[int]) -> list[int]:
        """The ids of a text, as those of one that goes on."""
        return ids[: len(ids) - len(self.closing)]

    def join(self, first: list[int], second: list[int]) -> list[int]:
        """The ids of a pair, from those of its texts."""
        return [*self.unclosed(first), *self.middle, *second[len(self.opening) :]]

    def cut(self, ids: list[int], length: int, keeps_end: bool = False) -> list[int]:
        """At most so many of the ids of a text, still in their frame."""
        if (excess := len(ids) - length) <= 0:
            return ids
        start = len(self.opening) if keeps_end else max(length - len(self.closing), 0)
        return ids[:start] + ids[start + excess :]

    def is_blank(self, ids: list[int]) -> bool:
        """Whether these are the ids of a text without tokens."""
        return len(ids) <= len(self.opening) + len(self.closing)
