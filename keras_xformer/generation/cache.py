"""The KV cache that a host keeps between calls of a model."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_xformer._turns import take_turn
from keras_xformer.data.batching import power_of_two
from keras_xformer.lazy_numpy import Array, np

Row = tuple["KeyValueCache", int]


class KeyValueCache:
    """The keys and values of a batch of texts, as `new_cache` returns it and `step` keeps it.

    It remembers which tokens it holds, so a row's text may be extended, cut or replaced between
    calls, and only what has changed is read. One thread may use it at a time.
    """

    def __init__(self, rows: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self.owner: Callable[[], Any] | None = None  # A weak reference to the model that made it.

    def __getstate__(self) -> dict[str, Any]:
        """A copy may go with a copy of its model, as to another process."""
        return vars(self) | {"owner": None}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row holds."""
        return [*map(len, self.tokens)]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        raise NotImplementedError

    def count_known(self, row: int, text: list[int]) -> int:
        """How many of the text's first tokens a row holds. The last one must always be read."""
        return min(_common_length(self.tokens[row], text), max(len(text) - 1, 0))

    def truncate(self, row: int, length: int) -> None:
        """Forget all but a row's first tokens."""
        del self.tokens[row][length:]

    def reserve(self, length: int) -> None:
        """Make room for so many tokens in each row, if it needs room made."""

    def shrink(self, slack: float) -> None:
        """Give back spare room, if it takes more than `slack` times the memory that it needs."""

    def select(self, rows: Sequence[int | None]) -> None:
        """Keep these rows, in this order. None adds an empty one."""
        self.gather([None if row is None else (self, range(len(self))[row]) for row in rows])

    def gather(self, rows: Sequence[Row | None], length: int | None = None) -> None:
        """Replace its rows by copies of these rows of any caches, up to any `length`."""
        texts = [[] if row is None else row[0].tokens[row[1]][:length] for row in rows]
        self._gather(rows, texts)
        self.tokens = texts

    def _gather(self, rows: Sequence[Any], texts: list[list[int]]) -> None:
        """Move the keys and values, while `tokens` still describes the old rows."""
        raise NotImplementedError


class ArrayCache(KeyValueCache):
    """In NumPy arrays with room to spare, which an ONNX file reads in place.

    Attributes:
        parts: Each block's keys and then its values, as `(rows, key_heads, capacity, head_dim)`.
            They may have more rows than are in use.
        bound: For a runtime's own view of `parts`. It is dropped when they move.
    """

    def __init__(self, rows: int, blocks: int, key_heads: int, head_dim: int) -> None:
        super().__init__(rows)
        self.parts = [
            np.zeros((rows, key_heads, 0, head_dim), np.float32) for _ in range(2 * blocks)
        ]
        self._room = (rows, 0)
        self.bound: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"bound": None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def reserve(self, length: int) -> None:
        if length > self._room[1]:
            self._reallocate(len(self), length)

    def shrink(self, slack: float) -> None:
        needed = len(self) * self._capacity_for(max(self.lengths, default=0))
        if self._room[0] * self._room[1] > slack * needed:
            self._reallocate(len(self), 0)

    def _capacity_for(self, length: int) -> int:
        return length + max(64, length // 4)

    def _reallocate(self, rows: int, length: int) -> None:
        """A part at a time, so that the cache is never in memory twice."""
        held = max(self.lengths, default=0)
        capacity = self._capacity_for(max(length, held))
        self.bound = None
        self._room = (0, 0)  # Should memory run out halfway, the next call begins again.
        for index, old in enumerate(self.parts):
            take_turn()
            new = np.zeros((max(rows, len(self)), old.shape[1], capacity, old.shape[3]), old.dtype)
            new[: len(self), :, :held] = old[: len(self), :, :held]
            self.parts[index] = new
        self._room = (max(rows, len(self)), capacity)

    def _gather(self, rows: Sequence[Any], texts: list[list[int]]) -> None:
        """Only the tokens that differ are copied. Among beams, those are the last few."""
        longest = max(map(len, texts), default=0)
        if len(rows) > self._room[0] or longest > self._room[1]:
            # Rows that join one by one seldom move the others. Unused ones take no real memory.
            is_join = len(rows) == len(self) + 1
            self._reallocate(power_of_two(len(rows)) if is_join else len(rows), longest)
        moves: list[tuple[int, Any, int, slice]] = []
        for place, text in enumerate(texts):
            start = _common_length(self.tokens[place], text) if place < len(self) else 0
            if start < len(text):
                source, row = rows[place]
                moves.append((place, source, row, slice(start, len(text))))
        for index, part in enumerate(self.parts if moves else ()):
            take_turn()  # Many beams of a long prompt are gigabytes.
            copies: list[Array] = [  # A row of its own may be overwritten before it is read.
                np.array(source.parts[index][row, :, span], copy=source is self)
                for _, source, row, span in moves
            ]
            for (place, _, _, span), copy in zip(moves, copies, strict=True):
                part[place, :, span] = copy


class ValueCache(KeyValueCache):
    """With one tensor for each row, which is replaced and never changed, as in a Keras model."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.values: list[Any] = [None] * rows

    @property
    def nbytes(self) -> int:
        return sum(4 * int(np.prod(x.shape)) for x in self.values if x is not None)

    def _gather(self, rows: Sequence[Any], texts: list[list[int]]) -> None:
        self.values = [None if row is None else row[0].values[row[1]] for row in rows]


def _common_length(a: list[int], b: list[int]) -> int:
    """By halving, since whole lists compare far quicker than their items one by one."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle
    return low
