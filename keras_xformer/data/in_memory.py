"""A caller's columns, from any library: checking them, and reading them as plain rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from keras_xformer.data.lines import in_runs
from keras_xformer.lazy_numpy import np

Item = TypeVar("Item")


def check_column(column: Any, name: str = "texts", needs_order: bool = True) -> None:
    """Refuse what Python would iterate over, although its items are not the caller's rows."""
    expected = f"Expected a list of {name}, but got"
    if isinstance(column, str | bytes | bytearray):
        raise TypeError(f"{expected} one string. Put it in a list.")
    if isinstance(column, Mapping):
        keys = ", ".join(f"{key!r:.30}" for key in itertools.islice(column, 5))
        raise TypeError(f"{expected} a dictionary with the keys {keys}. Give the list itself.")
    if needs_order and isinstance(column, set | frozenset):
        raise TypeError(f"{expected} a set, which has no order. Make it a list first.")


def as_rows(column: Iterable[Any]) -> Iterable[Any]:
    """The items of any library's column, as Python's or NumPy's values.

    A data frame gives its rows, or its one column. Iterating over it would give the columns' names.
    """
    if hasattr(column, "itertuples"):
        return (row if row[1:] else row[0] for row in column.itertuples(index=False, name=None))
    if is_tf_data(column):
        raise TypeError("A `tf.data.Dataset` goes to `fit`, `evaluate` or `predict`. Give a list.")
    return map(_without_tensors, _without_tensors(column) if _is_tensor(column) else column)


def is_tf_data(x: Any) -> bool:
    """Whether it is a `tf.data.Dataset`, without importing TensorFlow."""
    return hasattr(x, "as_numpy_iterator")


def decoded(value: Any) -> Any:
    """An array as lists of Python's own values. TensorFlow's strings are UTF-8."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [*map(decoded, value)]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _is_tensor(value: Any) -> bool:
    """Whether it is an array whose items are not plain values: not NumPy's, and not pandas'."""
    if not hasattr(value, "__array__") or hasattr(value, "iloc"):
        return False
    return not isinstance(value, np.ndarray | np.generic)


def _without_tensors(value: Any) -> Any:
    if type(value) in (str, int, float):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_without_tensors, value))
    if type(value) is dict:
        return {name: _without_tensors(part) for name, part in value.items()}
    return decoded(np.asarray(value)) if _is_tensor(value) else value


def peeked(items: Iterable[Item]) -> tuple[list[Item], Iterator[Item]]:
    """A list of the first item, if there is one, and all of them."""
    rest = iter(items)
    first = list(itertools.islice(rest, 1))
    return first, itertools.chain(first, rest)


def aligned_runs(**columns: Iterable[Any]) -> Iterator[tuple[list[Any], ...]]:
    """A few thousand rows at a time of the columns, checked to be equally long and not empty."""
    for name, column in columns.items():
        check_column(column, f"`{name}`", needs_order=len(columns) > 1)
    counts = [0] * len(columns)
    for runs in itertools.zip_longest(
        *(in_runs(as_rows(x)) for x in columns.values()), fillvalue=[]
    ):
        counts = [count + len(run) for count, run in zip(counts, runs, strict=True)]
        if len(set(counts)) == 1:
            yield runs
    if len(set(counts)) > 1 or not counts[0]:
        told = " and ".join(f"{n} {name}" for name, n in zip(columns, counts, strict=True))
        raise ValueError(f"There are {told}, but there must be equally many, and at least one.")
