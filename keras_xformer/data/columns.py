"""Which column is what, in a table whose header does not say: from what the cells hold."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.cells import Cells, Coded, Spans
from keras_xformer.data.parts import use_of
from keras_xformer.data.rows import Rows
from keras_xformer.lazy_numpy import Array, np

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


@dataclasses.dataclass
class _Contents:
    """What only the decoded cells of a column tell."""

    filled: int = 0
    characters: int = 0
    values: set[str] = dataclasses.field(default_factory=set)

    def add(self, texts: list[str], codes: Array) -> Array:
        """Takes the index of each row's text, and returns those of the rows that are not blank."""
        sizes = np.fromiter(map(len, texts), int, len(texts)).take(codes)
        codes = codes[sizes > 0]
        is_kept = np.bincount(codes[: max(_MAX_DISTINCT - self.filled, 0)]).tolist()
        self.values.update([text[:200] for text in itertools.compress(texts, is_kept)])
        self.filled += len(codes)
        self.characters += int(sizes.sum())
        return codes


@dataclasses.dataclass(eq=False)
class Column:
    """Counts over the cells of a column that are not blank.

    Most sentences and ids are counted without being decoded. If `values` or `characters` are
    then asked for, they come from `read_again`.
    """

    index: int
    rows: Rows
    read_again: Callable[[], dict[int, _Contents]]
    filled: int = 0
    numbers: int = 0
    integers: int = 0
    codes: int = 0  # One word with a digit in it.
    phrases: int = 0  # Several words.
    lettered: bool = False
    steps: int = 0  # Integers that are one more than the one before.
    rises: int = 0
    highest: float = -math.inf
    _decoded: _Contents = dataclasses.field(default_factory=_Contents)
    _last: float = math.nan

    def add(self, cells: Cells) -> None:
        """Count its next cells."""
        # `varies` and `names_split` look only at decoded cells, so those must have settled them.
        if isinstance(cells, Spans) and self.varies and self.filled > 1 and not self.names_split:
            if (integers := cells.as_integers()) is not None:
                self.filled, self.codes = self.filled + len(integers), self.codes + len(integers)
                self.integers += len(integers)
                self._add_numbers(integers)
                return
            if self.lettered:
                are_phrases = cells.are_phrases()
                cells, count = cells.take(~are_phrases), int(are_phrases.sum())
                self.filled, self.phrases = self.filled + count, self.phrases + count
        values, texts, codes = _distinct(cells)
        codes = self._decoded.add(texts, codes)
        self.filled += len(codes)
        counts = np.bincount(codes, minlength=len(texts))
        words = [place for place, text in enumerate(texts) if " " not in text]
        self.lettered = self.lettered or any(map(_LETTER.search, texts))
        self.phrases += len(codes) - int(counts[words].sum())
        # What begins with a letter beyond ASCII is no number and no code.
        words = [x for x in words if texts[x].isascii() or not texts[x][0].isalpha()]
        self.integers += int(counts[[x for x in words if texts[x].isdecimal()]].sum())
        self.codes += int(counts[[x for x in words if CODE.fullmatch(texts[x])]].sum())
        # Several words are no number, unless they are how a sheet shows one.
        places = [*range(len(texts))] if isinstance(cells, list) else words
        numbers = np.full(len(texts), math.nan)
        numbers[places] = [as_number(values[place]) for place in places]
        self._add_numbers(numbers.take(codes))

    def _add_numbers(self, numbers: Array) -> None:
        before = np.append(self._last, numbers)
        self._last, before = before[-1], before[:-1]
        self.numbers += int(np.count_nonzero(np.isfinite(numbers)))
        self.steps += int(np.count_nonzero(numbers == before + 1))
        self.rises += int(np.count_nonzero(numbers > before))
        self.highest = float(np.fmax.reduce(numbers, initial=self.highest))

    @property
    def is_skimmed(self) -> bool:
        """Whether some of its cells were not decoded."""
        return self._decoded.filled < self.filled

    @property
    def _contents(self) -> _Contents:
        return self.read_again()[self.index] if self.is_skimmed else self._decoded

    @property
    def values(self) -> set[str]:
        """The different ones among its first cells."""
        return self._contents.values

    @property
    def characters(self) -> int:
        return self._contents.characters

    def outgrows(self, other: "Column") -> bool:
        """Whether it has more values and no fewer characters, which its first rows may show."""
        found = _Contents()
        for block in self.rows.blocks:
            found.add(*_distinct(block.cells(self.index))[1:])
            if len(found.values) > len(other.values) and found.characters >= other.characters:
                return True
        return False

    @property
    def all_differ(self) -> bool:
        if self.integers == self.filled == self.rises + 1 > 1:
            return True
        return 1 < len(self.values) == min(self.filled, _MAX_DISTINCT)

    @property
    def varies(self) -> bool:
        return len(self._decoded.values) > 1 or self.filled == 1

    @property
    def is_numeric(self) -> bool:
        """A faulty cell or two must not make it text, but an error later."""
        return 2 * self.numbers >= self.filled > 0

    @property
    def may_be_id(self) -> bool:
        is_code = self.codes == self.filled and not self.numbers
        return (is_code or self.integers == self.filled) and self.all_differ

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
        return (
            self.varies and 2 * self.phrases <= self.filled and 2 * len(self.values) <= self.filled
        )

    @property
    def names_split(self) -> bool:
        return all(map(use_of, self._decoded.values))

    @property
    def is_text(self) -> bool:
        is_split = self.filled > 1 and self.names_split
        return self.lettered and not (self.is_numeric or self.is_id or is_split)


def profile(rows: Rows, indices: Sequence[int]) -> list[Column]:
    """These columns of the rows."""

    def read_again() -> dict[int, _Contents]:
        found = {column.index: _Contents() for column in columns if column.is_skimmed}
        for block in rows.blocks:
            for index, contents in found.items():
                contents.add(*_distinct(block.cells(index))[1:])
        return found

    read_once = functools.cache(read_again)
    columns = [Column(index, rows, read_once) for index in indices]
    for block in rows.blocks if columns else ():
        for column in columns:
            column.add(block.cells(column.index))
    return columns


def _distinct(cells: Cells) -> tuple[list[Any], list[str], Array]:
    """The values, the same as stripped texts, and for each row the index of its value."""
    if isinstance(cells, Coded):
        return cells.values, [*map(str.strip, cells.values)], cells.codes
    values = cells if isinstance(cells, list) else cells.tolist()
    texts = map(str, values) if isinstance(cells, list) else values
    return values, [*map(str.strip, texts)], np.arange(len(values))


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
    quickest_first = sorted(kept, key=lambda column: column.is_skimmed)
    if len(kept) > 1 and not all(column.all_differ for column in quickest_first):
        columns = kept  # Otherwise the rows are so few that those numbers may be the classes.
    last, label = columns[-1], _likeliest_label(columns)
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
    if column.is_id or column.names_split:
        return False
    return column.lettered or (column.varies and (column.is_numeric or not column.all_differ))


def _likeliest_label(columns: list[Column]) -> Column:
    if (last := columns[-1]).may_be_class:
        return last
    plainest = min((x for x in columns if not x.is_skimmed), key=_variety, default=None)
    skimmed = [column for column in columns if column.is_skimmed]
    if last in skimmed and plainest and plainest.values:  # This spares decoding them all.
        return plainest if all(x.outgrows(plainest) for x in skimmed) else _best_rival(columns)
    return _best_rival(columns)


def _best_rival(columns: list[Column]) -> Column:
    last = columns[-1]
    return min((x for x in columns if _outranks(x, last)), key=_variety, default=last)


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
