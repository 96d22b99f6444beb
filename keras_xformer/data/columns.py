"""Which column is what, in a table whose header does not say: from what the cells hold."""

import dataclasses
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_xformer.data.parts import use_of
from keras_xformer.data.rows import Rows

_MAX_DISTINCT = 100_000  # To count, so that memory stays bounded.
_FEW_ROWS = 10  # So few scores may all differ by chance, as ids always do.
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_HIGHEST_SCORE = 100
CODE = re.compile(r"[!-/:-~]*[0-9][!-~]*")  # A number, a date or an id.
_LETTER = re.compile(r"[^\W\d_]")


def as_number(cell: Any) -> float:
    """A cell's number, which may have a decimal comma, or 1 or 0 for a truth. Otherwise NaN."""
    if (number := getattr(cell, "number", None)) is not None:  # A sheet's, in any format.
        return float(number)
    text = str(cell).strip().lower()
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return _TRUTHS.get(text, math.nan)


@dataclasses.dataclass(eq=False)
class Column:
    """Counts over the cells of a column that are not blank."""

    index: int
    filled: int = 0
    numbers: int = 0
    integers: int = 0
    codes: int = 0  # One word with a digit in it.
    phrases: int = 0  # Several words.
    lettered: bool = False
    characters: int = 0
    steps: int = 0  # Integers that are one more than the one before.
    rises: int = 0
    highest: float = -math.inf
    values: set[str] = dataclasses.field(default_factory=set)
    _last: float = math.nan

    def add(self, cells: list[Any], are_plain: bool) -> None:
        """Count its next cells, which may be known to be plain strings."""
        stripped = [*map(str.strip, cells if are_plain else map(str, cells))]
        texts = [*filter(None, stripped)]
        words = Counter([text for text in texts if " " not in text])
        self.values.update([text[:200] for text in texts[: max(_MAX_DISTINCT - self.filled, 0)]])
        self.filled += len(texts)
        self.characters += sum(map(len, texts))
        self.phrases += len(texts) - words.total()
        self.lettered = self.lettered or any(map(_LETTER.search, texts))
        self.integers += sum(count for word, count in words.items() if word.isdecimal())
        self.codes += sum(count for word, count in words.items() if CODE.fullmatch(word))
        if are_plain:  # Several words are no number.
            known = {word: as_number(word) for word in words}
            self._add_numbers([*map(known.get, texts, itertools.repeat(math.nan))])
        else:
            self._add_numbers([*map(as_number, itertools.compress(cells, stripped))])

    def _add_numbers(self, numbers: list[float]) -> None:
        before = [self._last, *numbers]
        self._last = before[-1]
        if not all(map(math.isnan, numbers)):
            self.numbers += sum(map(math.isfinite, numbers))
            self.steps += sum(map(operator.eq, numbers, [number + 1 for number in before]))
            self.rises += sum(map(operator.gt, numbers, before))
            self.highest = max(self.highest, *numbers)

    @property
    def all_differ(self) -> bool:
        return 1 < len(self.values) == min(self.filled, _MAX_DISTINCT)

    @property
    def varies(self) -> bool:
        return len(self.values) > 1 or self.filled == 1

    @property
    def is_numeric(self) -> bool:
        """A faulty cell or two must not make it text, but an error later."""
        return 2 * self.numbers >= self.filled > 0

    @property
    def may_be_id(self) -> bool:
        is_code = self.codes == self.filled and not self.numbers
        return self.all_differ and (is_code or self.integers == self.filled)

    @property
    def is_id(self) -> bool:
        """Codes such as r17, a counter, or rising numbers in the first column."""
        if not (self.may_be_id and self.numbers):
            return self.may_be_id
        is_counter = self.steps == self.filled - 1 > 4
        return is_counter or (self.index == 0 and self.rises == self.filled - 1)

    @property
    def may_be_class(self) -> bool:
        """Single words or symbols that keep coming again."""
        return self.varies and 2 * max(len(self.values), self.phrases) <= self.filled

    @property
    def names_split(self) -> bool:
        return all(map(use_of, self.values))

    @property
    def is_text(self) -> bool:
        is_split = self.filled > 1 and self.names_split
        return self.lettered and not (self.is_numeric or self.is_id or is_split)


def profile(rows: Rows, indices: Sequence[int]) -> list[Column]:
    """These columns of the rows."""
    columns = [Column(index) for index in indices]
    for block in rows.blocks if columns else ():
        for column in columns:
            column.add(block.column(column.index), block.is_plain(column.index))
    return columns


class Choice(NamedTuple):
    """The columns to read, in the reader's order. Unless it `is_sure`, they are only advice."""

    columns: list[Column]
    is_sure: bool = True


def choose_pair(columns: list[Column]) -> Choice:
    """Two texts."""
    texts = [column for column in columns if column.is_text]
    if len(texts) < 2:  # One side may hold numbers or dates.
        texts = columns[1:] if not columns[0].is_text else columns
    return Choice(texts[:2], len(texts) == 2)


def choose_texts_and_label(columns: list[Column]) -> Choice:
    """One text or two, and then a class."""
    if len(columns) > 2:
        kept = [x for x in columns if _may_be_text_or_class(x)]
        columns = kept if len(kept) > 1 else columns[-2:]
    kept = [column for column in columns if not column.may_be_id]
    if len(kept) > 1 and not all(column.all_differ for column in kept):
        columns = kept  # Otherwise the rows are so few that those numbers may be the classes.
    last = columns[-1]
    rivals = [] if last.may_be_class else [x for x in columns if _outranks(x, last)]
    label = min(rivals, key=_variety, default=last)
    others = [column for column in columns if column is not label]
    texts = [column for column in others if column.is_text] or others[:1]
    # Numbers before the text are such as a user's id. Others could be the class as well.
    is_sure = texts == others or (label is last and texts == others[1:])
    if not label.varies and others[1:]:  # It may only name the split, and another column the class.
        is_sure = is_sure and all(column.all_differ for column in texts)
    prose = [column for column in texts if 2 * column.codes <= column.filled]
    if label is not last and 0 < len(prose) < len(texts):  # Codes could be ids, or a second text.
        return Choice([*prose[:2], label], is_sure=False)
    return Choice([*texts[:2], label], is_sure and len(texts) <= 2)


def _may_be_text_or_class(column: Column) -> bool:
    has_classes = column.varies and (column.is_numeric or not column.all_differ)
    return not (column.is_id or column.names_split) and (column.lettered or has_classes)


def _variety(column: Column) -> tuple[int, int]:
    return len(column.values), column.characters


def _outranks(column: Column, last: Column) -> bool:
    """Whether it is likelier than the last column to hold the classes."""
    if len(column.values) == len(last.values):
        return not column.phrases and 2 * last.phrases > last.filled
    is_brief = column.characters <= last.characters or (last.all_differ and not column.phrases)
    return 0 < len(column.values) < len(last.values) and is_brief


def choose_texts_and_number(columns: list[Column], texts: range, is_optional: bool) -> Choice:
    """So many texts, and then a number."""
    if is_optional and len(columns) == 2:
        return Choice(columns, all(column.lettered for column in columns))
    words, last = [column for column in columns if column.is_text], columns[-1]
    numbers = [column for column in columns if column.is_numeric and not column.is_id]
    if len(numbers) > 1:
        numbers = [x for x in numbers if not x.may_be_id] or [x for x in numbers if x.index]
    is_sure = len(words) in texts and len(numbers) <= 1
    if not numbers:
        # A few scores may only happen to count up.
        may_be_scores = last.is_numeric and last.filled <= _FEW_ROWS
        return Choice(words[:2], is_sure and is_optional and not may_be_scores)
    number = numbers[-1]
    if number.may_be_id and len(words) > 1:  # Ids, or numbers that happen to differ?
        are_small = number.highest <= _HIGHEST_SCORE
        if is_optional and number is not last and (number.filled > _FEW_ROWS or not are_small):
            return Choice(words[:2], is_sure)
        is_sure = is_sure and number is last and (are_small or not is_optional)
    return Choice([*words[:2], number], is_sure)
