"""A file's rows with the columns that a task needs, and an account of that choice."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from keras_xformer.data.blocks import Block, Row
from keras_xformer.data.columns import Choice, Column
from keras_xformer.data.explaining import explain
from keras_xformer.data.extra_rows import example_rows
from keras_xformer.data.formats import Source
from keras_xformer.data.lines import Stream
from keras_xformer.data.parts import SPLIT_TITLE, Part, count_splits, kept_splits, split_of, use_of
from keras_xformer.data.rows import Rows

# For each column, the names that a header may give it, separated by spaces. The first is the usual.
Header = Sequence[str]


class Wanted(NamedTuple):
    """What a reader asks of a table.

    Attributes:
        kind: The kind of example, for the known layouts.
        roles: What the columns are, for each number of them that will do.
        headers: The headers that name them, the preferred one first.
        choose: Chooses them by their content, where no header names them.
        other_header: The columns of a further header, given in lower case, or none.
        is_title: Whether a name suggests a header by itself, whatever stands beside it.
    """

    kind: str
    roles: Sequence[Sequence[str]]
    headers: Sequence[Header]
    choose: Callable[[list[Column]], Choice] | None = None
    other_header: Callable[[list[str]], list[int]] = lambda cells: []
    is_title: Callable[[str], bool] = lambda title: False


@dataclasses.dataclass
class Table:
    """The rows below any header. They are not held in memory.

    Attributes:
        titles: The header, if one was found.
        chosen: The indices of the wanted columns.
        width: The number of all columns.
        is_named: Whether the caller or the header named them.
        has_layout: Whether a known layout did.
        guessed_header: The number of the row that was taken for a header of unknown names.
        split_column: The index of the column by which rows were left out.
    """

    path: Part
    source: Source
    all_rows: Rows
    titles: list[str]
    chosen: list[int]
    width: int
    is_named: bool = True
    has_layout: bool = False
    guessed_header: int | None = None
    split_column: int | None = None

    @property
    def rows(self) -> Stream[Row]:
        """The wanted cells of each row."""
        return self.all_rows.by_block(lambda block: block.rows(self.chosen))

    @property
    def class_names(self) -> list[str] | None:
        """Those that the file stores for the last of the wanted columns."""
        return self.source.class_names.get(self.title(self.chosen[-1]))

    def title(self, index: int) -> str:
        """A column's title in lower case, which is empty if it has none."""
        return "".join(self.titles[index : index + 1]).strip().lower()

    def chosen_titles(self) -> list[str]:
        """Those of the columns that are read, if there is a header."""
        if self.titles and max(self.chosen, default=0) >= len(self.titles):
            raise ValueError(
                f"{self.path} has a header that does not reach column {max(self.chosen) + 1}: "
                f"{self.titles!r:.60}. If that is a title above the table, delete it."
            )
        return [self.titles[index] for index in self.chosen if self.titles]

    def at(self, number: int) -> str:
        """How a message about a row begins."""
        return f"{self.path}, {self.source.unit} {number},"

    def fault(self, number: int, problem: str) -> ValueError:
        """The error about a row."""
        return ValueError(f"{self.at(number)} {problem}")

    def name(self, index: int) -> str:
        """That of a column of the file."""
        title = "".join(self.titles[index : index + 1]).strip()
        return repr(title) if title else f"column {index + 1}"

    def texts(self, place: int) -> Stream[str]:
        """One of the wanted columns, which must hold text."""
        self.check_shown(place)
        return self.all_rows.by_block(lambda block: self.texts_in(block, place))

    def texts_in(self, block: Block, place: int) -> Iterable[str]:
        """Those of one block, once `check_shown` has passed."""

        def checked(number: int, cell: Any) -> str:
            if not isinstance(cell, str):
                raise self.fault(number, "has a list or an object where text must be.")
            return cell

        cells = block.column(index := self.chosen[place])
        return cells if block.is_plain(index) else map(checked, block.numbers, cells)

    def check_shown(self, place: int) -> None:
        """Refuse a sheet's cell in one of the wanted columns whose text is not known."""
        if self.source.is_sheet:
            for number, cells in self.rows:
                if fault := getattr(cells[place], "fault", ""):
                    raise self.fault(number, f"has in {self.name(self.chosen[place])} {fault}.")

    def texts_or_pairs(self) -> Stream[Any]:
        """The wanted columns before the last."""
        if len(self.chosen) == 2:
            return self.texts(0)
        return Stream(lambda: zip(self.texts(0), self.texts(1), strict=True))

    def unused(self) -> list[int]:
        """The other columns of a table with a header."""
        return [index for index in range(len(self.titles)) if index not in self.chosen]

    def take_header(self) -> None:
        """Take the first row for a header of unknown names."""
        self.guessed_header, self.titles = next(iter(self.all_rows))
        self.all_rows = example_rows(self.all_rows.after(1), [self.titles], self.path)

    def settle(self) -> None:
        """Once the columns are chosen: keep the right split's rows, and check their widths."""
        self._keep_split()
        for block in self.all_rows.blocks:
            if all(max(self.chosen) < width <= self.width for width in block.widths()):
                continue
            for number, cells in block.rows():
                if len(cells) <= max(self.chosen) or "".join(cells[self.width :]).strip():
                    found = f"has {len(cells)} columns, not {self.width}: {cells!r:.100}."
                    raise self.fault(number, found + self._width_advice(number, len(cells)))

    def _width_advice(self, number: int, width: int) -> str:
        if number == 1:
            return " A title needs a header below it."
        if self.source.is_sheet:
            return ""
        cause = "the separator" if width > self.width else "a line break"
        return f" A cell that holds {cause} needs quotation marks around it."

    def _keep_split(self) -> None:
        rows, first = self.all_rows, next(iter(self.all_rows))[1]
        others = [i for i in range(min(self.width, len(first))) if i not in self.chosen]
        titled = [i for i in others if SPLIT_TITLE.fullmatch(self.title(i))]
        counts = None
        for index in [*titled, *(i for i in others if use_of(str(first[i])))]:
            title = self.title(index)
            splits = ((split_of(cell, title), count) for _, cell, count in rows.tally(index))
            if counts := count_splits(title, splits):
                break
        if kept := kept_splits(self.path, counts):
            self.all_rows = rows.where(index, lambda cell: split_of(cell, title) in kept)
            self.split_column = index

    def is_part(self, index: int) -> bool:
        """Whether a column is read after all: for its splits, a key in it, or a known layout."""
        title = "".join(self.titles[index : index + 1])
        inside = any(own.startswith(f"{title}.") for own in self.chosen_titles())
        return (
            inside or index == self.split_column or bool(re.fullmatch(self.source.absorbed, title))
        )

    def explain(self, wanted: Wanted) -> None:
        """Say which column is what."""
        (roles,) = (roles for roles in wanted.roles if len(roles) == len(self.chosen))
        parts = [
            f"the {role} from {self.name(i)}" for role, i in zip(roles, self.chosen, strict=True)
        ]
        width = max(len(self.titles), len(next(iter(self.all_rows))[1]))
        names = [self.name(i) for i in range(width) if i not in self.chosen and not self.is_part(i)]
        unused = (
            f" Not used: {', '.join(names[:8])}{', ...' if names[8:] else ''}." if names else ""
        )
        is_guess = not self.is_named and (width > 2 or self.chosen != list(range(width)))
        if self.guessed_header:
            unit = self.source.unit.capitalize()
            is_guess, unused = True, f"{unused} {unit} {self.guessed_header} is taken for a header."
        explain(f"Read {self.path} as {self.source.format}: {', '.join(parts)}.{unused}", is_guess)
