"""Rows below a table's header that are no examples: the header again, and totals."""

import math
import re
from collections.abc import Iterator, Sequence

from keras_xformer.data.columns import as_number
from keras_xformer.data.delimited import Row
from keras_xformer.data.lines import Stream

_SUM = (
    "(grand |sub-?)?totals?|sum|count|gesamt(summe)?|(zwischen)?summe|totale|totaal|somme|suma"
    "|итого|合计|合計|总计|합계"
)
_MEAN = "average|avg|mean|overall|mittelwert|durchschnitt|moyenne|promedio"
_TOTAL = re.compile(rf"(?i)\s*(?:(?P<sum>{_SUM})|{_MEAN})\s*:?\s*")
_AMOUNT = re.compile(r"[\W\d]*")  # Also a blank, or a formula with no result.


def example_rows(rows: Stream[Row], above: Sequence[list[str]], path: object) -> Stream[Row]:
    """The rows without those. Joined files repeat what is `above`: any titles, and the header."""
    repeated = {_spelling(cells) for cells in above}
    header = _spelling(above[-1]) if above else ()
    names = {name for spelling in repeated for name in spelling}
    skipped, totals = set(), []
    for number, cells in rows:
        if cells[0].strip().lower() in names or not cells[0].strip():
            if (spelling := _spelling(cells)) in repeated:
                skipped.add(number)
            elif sorted(spelling) == sorted(header):
                raise ValueError(
                    f"{path} has its header again in row {number}, in another order. Give the "
                    "files that were joined the same order of columns."
                )
        if _total_word(cells):
            totals.append(number)
    if totals:
        skipped |= set(_totals(_without(rows, skipped.copy()), path))
    return _without(rows, skipped)


def _without(rows: Stream[Row], numbers: set[int]) -> Stream[Row]:
    return Stream(lambda: (row for row in rows if row[0] not in numbers)) if numbers else rows


def _spelling(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip().lower() for cell in cells if cell.strip())


def _total_word(cells: list[str]) -> re.Match[str] | None:
    """Its word, if the row has one such as "Total", a number, and nothing else."""
    for index, cell in enumerate(cells):
        if not _AMOUNT.fullmatch(cell):
            word, others = _TOTAL.fullmatch(cell), cells[:index] + cells[index + 1 :]
            is_total = word and all(map(_AMOUNT.fullmatch, others))
            return word if is_total and re.search(r"[\d=]", "".join(others)) else None
    return None


def _totals(rows: Stream[Row], path: object) -> Iterator[int]:
    """The numbers of the rows that sum up others. "Total" could also be an example's text."""
    examples = Stream(lambda: (row for row in rows if not _total_word(row[1])))
    first = next(iter(examples), (0, []))[1]
    if not first:
        return
    last = max(number for number, _ in examples)
    whole, part = _Sums(), _Sums()  # Of all rows so far, and of those since a subtotal.
    for number, cells in rows:
        if not (word := _total_word(cells)):
            whole.add(cells)
            part.add(cells)
            continue
        amounts = {i: cell for i, cell in enumerate(cells) if re.search(r"[\d=]", cell)}
        has_gap = any(a.strip() and not b.strip() for a, b in zip(first, cells, strict=False))
        is_sum = any(x.explains(i, cell) for x in (whole, part) for i, cell in amounts.items())
        is_usual = (is_sum or number > last) and any(
            all(row[i : i + 1] == [cell] for i, cell in amounts.items()) for _, row in examples
        )
        if has_gap or (is_sum and (not is_usual or (word["sum"] and number > last))):
            part = _Sums()
            yield number
        elif word["sum"] and number > last and not is_usual:
            raise ValueError(
                f"{path} ends with {cells!r:.80} in row {number}, which may be a total. Delete "
                "that row, or move it up if it is an example."
            )


class _Sums:
    def __init__(self) -> None:
        self._count, self._sums = 0, dict[int, float]()

    def add(self, cells: list[str]) -> None:
        self._count += 1
        for index, cell in enumerate(cells):
            self._sums[index] = self._sums.get(index, 0) + as_number(cell)

    def explains(self, index: int, cell: str) -> bool:
        """Whether the cell holds its column's sum, mean or count, perhaps rounded."""
        total, number = self._sums.get(index, math.nan), as_number(cell)
        results = (total, total / self._count, self._count) if self._count else ()
        return cell == "=" or any(abs(number - result) < 0.051 for result in results)
