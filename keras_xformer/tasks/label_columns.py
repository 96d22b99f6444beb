"""Labels that come with names: a table's columns, or a row's fields."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from keras_xformer.lazy_numpy import np

Columns = list[tuple[Any, Any]]  # Each one's name and its values.


def named_columns(table: Any) -> Columns:
    """Those of a data frame, a series, an Arrow table, a structured array or a dictionary."""
    if isinstance(table, Mapping):
        return [*table.items()]
    if hasattr(table, "iloc"):
        return [*table.items()] if table.ndim == 2 else [(table.name, table)]
    if isinstance(table, np.ndarray):
        names = table.dtype.names
    else:
        names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return [(name, table[name]) for name in names or ()]


def named_fields(row: Any) -> dict[str, Any] | None:
    """Those of a data frame's row, a named tuple or a structured array's record."""
    if hasattr(row, "iloc"):
        names = [*row.index]
    elif isinstance(row, np.void):
        names = list(row.dtype.names or ())
    else:  # pandas names a tuple's fields _0, _1 and so on if its columns are numbered.
        names = [*getattr(row, "_fields", ())]
        names = [] if all(name.startswith("_") for name in names) else names
    if names and all(isinstance(name, str) for name in names):
        return dict(zip(names, row, strict=True))
    return None


def places_by_name(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each name's index in `known`, or None. Letter case counts only where it tells names apart."""
    places = {name: index for index, name in enumerate(known)}
    unknown, spare = {*names} - {*known}, {*known} - {*names}
    counts = Counter(name.casefold() for name in unknown | spare)
    others = {name.casefold(): name for name in spare}
    for name in unknown:
        if counts[folded := name.casefold()] == 2 and folded in others:
            places[name] = places[others[folded]]
    return [places.get(name) for name in names]


def places_after_prefix(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """`places_by_name` for names that may share a prefix, as `pandas.get_dummies` writes them."""
    for size in range(len(names[0])):
        if len({name[:size] for name in names}) > 1:
            break
        if None not in (places := places_by_name([name[size:] for name in names], known)):
            return places
    return places_by_name(names, known)
