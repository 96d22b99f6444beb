"""Rows below a table's header that are no examples: units, the header again, and totals."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from keras_xformer.data.cells import JOINER
from keras_xformer.data.columns import as_number
from keras_xformer.data.rows import Rows

_SUMS = (
    "total|totals|grand total|grand totals|subtotal|subtotals|sub-total|sub-totals|sum|count|gesamt"
    "|gesamtsumme|summe|zwischensumme|totale|totaal|somme|suma|итого|合计|合計|总计|합계"
)
_MEANS = "average|avg|mean|overall|mittelwert|durchschnitt|moyenne|promedio"
_TOTAL = re.compile(
    rf"(?i)\s*(?:(?P<sum>{_SUMS})|{_MEANS})\s*:?\s*(?P<more>\b.{{1,30}}|\(.{{1,30}})?"
)
_FENCE = "```"
_MAX_WORD = 50  # Characters that are compared. A title may be far too long for a pattern.
_MAX_HEAD = 6  # The most characters that four bytes fold to.
_MAX_STARTS = 50_000  # To remember.
_LETTER = re.compile(r"[^\W\d_]")
_EDGES = re.compile(r"^[\W\d]+|(?<![\W\d])[\W\d]+$")
_COUNTED = "rows|items|pairs|examples|texts|records|entries"
# Also a blank, or a formula with no result.
_AMOUNT = re.compile(rf"[\W\d]*|\s*\d+ ({_COUNTED})\s*")


def example_rows(rows: Rows, above: Sequence[list[str]], path: object) -> Rows:
    """The rows without those. Joined files repeat what is `above`: any titles, and the header."""
    repeated = {_spelling(cells) for cells in above}
    if any(cells[0].startswith(_FENCE) for cells in above):  # It was copied from Markdown.
        repeated.add((_FENCE,))
    header = _spelling(above[-1]) if above else ()
    names = {name for spelling in repeated for name in spelling}
    skipped, may_have_totals = set(_units(rows) if above else ()), False
    words = [*f"{_SUMS}|{_MEANS}|{_COUNTED}".split("|"), *(_EDGES.sub("", x) for x in names)]
    suspect, may_begin = _suspect_cell(words), _suspect_start(words)
    block = None
    for block in rows.blocks:
        # Each cell of such a row is suspect, so one column can clear a block. Labels often do.
        if not block.may_match(suspect, may_begin):
            continue
        for number, cells in block.rows():
            if not (start := cells[0].strip().lower()) or start in names:
                if (spelling := _spelling(cells)) in repeated:
                    skipped.add(number)
                elif sorted(spelling) == sorted(header):
                    raise ValueError(
                        f"{path} has its header again in row {number}, in another order. Give the "
                        "files that were joined the same order of columns."
                    )
            if (word := _total_word(cells)) and not word["more"]:
                may_have_totals = True
    # A wordier total counts only as the last row.
    last = block and next(block.only(block.numbers == block.numbers[-1]).rows())[1]
    if may_have_totals or (last and _total_word(last)):
        skipped |= set(_totals(rows.without(skipped.copy()), path))
    return rows.without(skipped)


def _suspect_start(words: Iterable[str]) -> Callable[[str], bool]:
    """A test of a cell's first characters, which each that `_suspect_cell` finds passes."""

    def folded(text: str) -> str:  # A pattern that ignores case takes Turkish's four i as one.
        return text.casefold().replace("\u0307", "").replace("\u0131", "i")

    starts = {word[:size] for word in map(folded, words) for size in range(_MAX_HEAD + 1)}

    @functools.lru_cache(_MAX_STARTS)
    def may_begin(head: str) -> bool:
        return folded(_EDGES.sub("", head)) in starts

    return may_begin


def _suspect_cell(words: Sequence[str]) -> re.Pattern[str]:
    """Between two `JOINER`s, finds a cell with no letters but those of one of the words."""
    starts = (re.escape(x[:_MAX_WORD]) + (f"[^{JOINER}]*" if x[_MAX_WORD:] else "") for x in words)
    either = "|".join(starts).replace("\u0307", "\u0307?")  # In lower case, İ is an i and a dot.
    letter, others = r"[^\W\d]", rf"(?>(?:[^\w{JOINER}]|\d)*)"
    too_long = f"{letter}[^{JOINER}]{{{max(map(len, words)) - 1},}}?{letter}"  # A quick way out.
    return re.compile(f"{JOINER}(?!{too_long}){others}(?i:{either}|){others}{JOINER}")


def _spelling(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip().lower() for cell in cells if cell.strip())


def _units(rows: Rows) -> Iterator[int]:
    """The first row's number, if it only has words above numbers, and nothing above texts."""
    match [*itertools.islice(rows, 2)]:
        case [(number, first), (_, second)] if not all(map(str.strip, first)):
            pairs = [(a.strip(), b.strip()) for a, b in zip(first, second, strict=False)]
            are_units = (
                math.isnan(as_number(a)) and math.isfinite(as_number(b)) for a, b in pairs if a
            )
            if all(are_units) and any(_LETTER.search(b) for a, b in pairs if not a):
                yield number


def _total_word(cells: list[str]) -> re.Match[str] | None:
    """Its word, if the row has one such as "Total", a number, and nothing else."""
    for index, cell in enumerate(cells):
        if not _AMOUNT.fullmatch(cell):
            if not (word := _TOTAL.fullmatch(cell)):
                return None
            others = cells[:index] + cells[index + 1 :]
            is_total = all(map(_AMOUNT.fullmatch, others))
            return word if is_total and re.search(r"[\d=]", "".join(others)) else None
    return None


def _totals(rows: Rows, path: object) -> Iterator[int]:
    """The numbers of the rows that sum up others. "Total" could also be an example's text."""
    last, filled = 0, None  # The last sure example, and the columns that all of those fill.
    seen: dict[int, set[str]] = {}  # The amounts of each column that an example has too.
    doubtful = {cell for _, cells in rows if _total_word(cells) for cell in cells}
    for number, cells in rows:
        if not _total_word(cells):
            own = {index for index, cell in enumerate(cells) if cell.strip()}
            last, filled = number, own if filled is None else filled & own
            for index in own:
                seen.setdefault(index, set()).update(doubtful & {cells[index]})
    if not filled:
        return
    whole, part = _Sums(), _Sums()  # Of all rows so far, and of those since a subtotal.
    for number, cells in rows:
        if word := _total_word(cells):
            amounts = {i: x for i, x in enumerate(cells) if x.strip() and _AMOUNT.fullmatch(x)}
            has_gap = any(not "".join(cells[index : index + 1]).strip() for index in filled)
            is_sum = any(x.explains(i, cell) for x in (whole, part) for i, cell in amounts.items())
            is_usual = all(cell in seen.get(index, ()) for index, cell in amounts.items())
            is_last = number > last
            # "Average" beside 3 stars is a review, even if the reviews above it have that mean.
            is_whole = all(as_number(cell).is_integer() for cell in amounts.values())
            may_be_review = is_whole and not (word["sum"] or has_gap)
            if word["more"]:  # As in "Total score", but also in "Total disaster".
                is_total = is_last and is_sum and (has_gap or not is_usual)
            else:
                is_total = has_gap or (is_sum and (not is_usual or (is_last and bool(word["sum"]))))
            if is_total and not (may_be_review and (word["more"] or not is_last)):
                part = _Sums()
                yield number
                continue
            if is_last and (is_total or (word["sum"] and not (word["more"] or is_usual))):
                raise ValueError(
                    f"{path} ends with {cells!r:.80} in row {number}, which may be a total. Delete "
                    "that row, or move it up if it is an example."
                )
        whole.add(cells)
        part.add(cells)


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
