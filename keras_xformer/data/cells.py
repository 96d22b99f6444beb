"""The cells of one column in a block of rows. They become Python's strings as late as they can."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from keras_xformer.lazy_numpy import Array, np

JOINER = "\0"  # No text file holds it.
SKIPPED = 0xFF  # No UTF-8 holds this byte. It overwrites one that is no part of its cell.
MAX_LABEL_BYTES = 128

_SAMPLE = 64  # Cells that show whether a column's values repeat.
_FAR_BYTES = 170  # Cells that begin further apart than this are quicker to decode one by one.
_PHRASE_BYTES = 24
_MAX_DIGITS = 15  # A float holds so many exactly.
_LAST_SPACE = 0x3000  # Unicode's.
_HASH_BITS = 16
_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.


class Spans(NamedTuple):
    """Cells as places in UTF-8. That has no `JOINER` among them, and `MAX_LABEL_BYTES` to spare."""

    data: Array
    starts: Array
    ends: Array

    def take(self, places: Array | slice) -> Spans:
        return Spans(self.data, self.starts[places], self.ends[places])

    def tolist(self) -> list[str]:
        """The cells, which must be in the order of the data."""
        if not len(self.starts):
            return []
        first = self.starts[0]
        data, starts, ends = (
            self.data[first : self.ends[-1]],
            self.starts - first,
            self.ends - first,
        )
        if len(data) > _FAR_BYTES * len(starts) or (starts[1:] - ends[:-1] < 2).any():
            text, spans = data.tobytes(), zip(starts.tolist(), ends.tolist(), strict=True)
            return [text[start:end].decode("utf-8", "ignore") for start, end in spans]
        data = data.copy()
        data[starts[1:] - 1] = data[ends[:-1]] = ord(JOINER)
        return str(data.data, "utf-8", "ignore").split(JOINER)[::2]  # Not what lies between.

    def heads(self, size: int) -> Array:
        """`(cells, size)`: the first bytes of each, and zeros past its end."""
        windows = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=1)
        heads: Array = windows[self.starts].view(np.uint8).reshape(-1, size)
        heads *= _first_ones(size).take(self.ends - self.starts, 0, mode="clip")
        return heads

    def beginning(self, test: Callable[[str], bool]) -> Array:
        """Whether each cell passes a test of the characters that lie in its first four bytes."""
        heads = self.heads(4).view(np.uint32).ravel()
        ordered = np.sort(heads)
        distinct = np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])
        passed = [test(x.decode("utf-8", "ignore")) for x in distinct.view("S4").tolist()]
        return np.isin(heads, distinct[passed])

    def begin_solidly(self, barred: tuple[str, ...] = ()) -> Array:
        """Whether its first two bytes show a cell to begin with no white space, nor as `barred`."""
        pairs = np.ndarray(len(self.data) - 1, "<u2", self.data, strides=1)
        flags: Array = _solid_pairs(barred).take(pairs[self.starts]) & (self.ends > self.starts)
        return flags

    def as_integers(self) -> Array | None:
        """Their numbers, if each cell is a few ASCII digits and nothing else."""
        sizes = self.ends - self.starts
        if not sizes.min() or (size := int(sizes.max())) > _MAX_DIGITS:
            return None
        digits = self.heads(size) - _first_ones(size).take(sizes, 0) * np.uint8(ord("0"))
        if digits.max() > 9:
            return None
        powers = 10 ** np.arange(size + 1)
        numbers: Array = digits @ powers[-2::-1] // powers.take(size - sizes)
        return numbers

    def are_phrases(self) -> Array:
        """Whether its first bytes show a cell to hold several words. Others may as well."""
        heads = self.heads(_PHRASE_BYTES)
        # White space beyond ASCII begins with one of these four bytes.
        is_solid = (heads > ord(" ")) & (heads != 0xC2) & ((heads < 0xE1) | (heads > 0xE3))
        begins_word = np.zeros_like(is_solid)
        begins_word.ravel()[1:] = (heads.ravel()[:-1] == ord(" ")) & is_solid.ravel()[1:]
        begins_word[:, 0] = False
        flags: Array = is_solid[:, 0] & (
            functools.reduce(np.add, begins_word.view(np.uint64).T) > 0
        )
        return flags


class Coded(NamedTuple):
    """Cells that repeat, such as labels: their values, and for each row the index of one.

    Each value is in some row. It may be listed twice.
    """

    values: list[str]
    codes: Array

    def take(self, places: Array) -> Coded:
        used, codes = np.unique(self.codes[places], return_inverse=True)
        return Coded([self.values[code] for code in used.tolist()], codes)

    def tolist(self) -> list[str]:
        return self.spread(self.values)

    def spread(self, items: Iterable[Any]) -> list[Any]:
        """An item for each row, from one for each value."""
        rows: list[Any] = np.fromiter(items, object).take(self.codes).tolist()
        return rows

    def counts(self) -> list[int]:
        """How many rows have each value."""
        counts: list[int] = np.bincount(self.codes).tolist()
        return counts


Cells = Spans | Coded | list[Any]  # Only a list may hold other things than plain strings.


def coded_if_repeated(spans: Spans) -> Spans | Coded:
    """Equal cells are found by a hash of their bytes, and then compared."""
    longest = int((spans.ends - spans.starts).max())
    size = 8 * (longest // 8 + 1)
    if size > MAX_LABEL_BYTES:
        return spans
    if not _repeats(spans.take(slice(_SAMPLE)).heads(size).view(f"S{size}").ravel().tolist()):
        return spans
    words = spans.heads(size).view(np.uint64)  # (cells, words)
    hashes = words @ np.full(words.shape[1], _MULTIPLIER, np.uint64).cumprod()
    slots = (hashes >> np.uint64(64 - _HASH_BITS)).view(np.int64)
    rows, owners = np.arange(len(slots)), np.empty(2**_HASH_BITS, np.int32)
    owners[slots] = rows
    twins = owners.take(slots).astype(np.intp)
    others = np.flatnonzero(words != words.take(twins, 0)) // words.shape[1]
    twins[others] = others  # They lost their slot to another value.
    kept = np.flatnonzero(twins == rows)
    codes = np.empty(len(rows), np.min_scalar_type(len(kept)))
    codes[kept] = np.arange(len(kept))
    return Coded(spans.take(kept).tolist(), codes.take(twins))


def as_cells(column: Sequence[Any]) -> Cells:
    """Cells that are in memory, in the form that is quickest to store and to check."""
    if {*map(type, column)} != {str}:
        return list(column)
    if _repeats(column[:_SAMPLE]):
        codes = defaultdict[str, int](itertools.count().__next__)
        places = np.fromiter(map(codes.__getitem__, column), np.int32, len(column))
        return Coded(list(codes), places)
    try:
        joined = f"{JOINER} ".join([*column, ""]).encode()
    except UnicodeEncodeError:  # JSON may hold half of a surrogate pair.
        return list(column)
    data = np.frombuffer(bytearray(joined.ljust(len(joined) + MAX_LABEL_BYTES)), np.uint8)
    ends = np.flatnonzero(data == ord(JOINER))
    if len(ends) > len(column):  # It may also hold a `JOINER`.
        return list(column)
    data[ends] = ord(" ")
    return Spans(data, np.append(0, ends[:-1] + 2), ends)


@functools.cache
def _first_ones(size: int) -> Array:
    """Row n begins with n ones."""
    return np.tri(size + 1, size, -1, np.uint8)


@functools.cache
def _solid_pairs(barred: tuple[str, ...]) -> Array:
    table = np.ones((256, 256), bool)  # (second byte, first byte)
    for start in [*filter(str.isspace, map(chr, range(_LAST_SPACE + 1))), *barred]:
        first, *others = start.encode()
        table[others[:1] or slice(None), first] = False
    return table.ravel()


def _repeats(sample: Sequence[str | bytes]) -> bool:
    return len(set(sample)) < 0.9 * len(sample)
