"""Records with named, nested fields, as the rows of a table."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_xformer.data.delimited import Row
from keras_xformer.data.extra_rows import example_rows
from keras_xformer.data.formats import Record, Source
from keras_xformer.data.headers import after
from keras_xformer.data.layouts import LAYOUTS, KnownLayout
from keras_xformer.data.lines import Stream

MAX_KEYS = 10_000
_MAX_DEPTH = 8
_SAMPLE_RECORDS = 50
_HEADER_ROWS = 4  # Among so many rows of a table, a known layout's header is looked for.

_log = logging.getLogger(__name__)


def with_layout(
    source: Source, kind: str, path: object, asked: Sequence[str] = ()
) -> tuple[Source, Callable[[list[str]], list[str] | None] | None]:
    """The source as any known layout converts it, and that layout's `columns`."""
    if not (found := _find_layout(source, kind, path, asked)):
        return source, None
    layout, records = found

    def converted() -> Iterator[tuple[int, Record]]:
        for number, record in records:
            if (added := layout.convert(record)) is not None:
                yield number, record | added

    if left_out := sum(layout.convert(record) is None for _, record in records):
        _log.warning(f"Examples of {path} left out as rejected or not annotated: {left_out:,}.")
    name = f"{layout.name}, in {source.format}"
    source = source._replace(format=name, absorbed=layout.absorbed)
    return source._replace(records=Stream(converted), rows=None), layout.columns


def _find_layout(
    source: Source, kind: str, path: object, asked: Sequence[str]
) -> tuple[KnownLayout, Stream[tuple[int, Record]]] | None:
    """The first that all records have. If only most do, the others must not change the reading."""
    layouts = [x for x in LAYOUTS if kind in x.kinds and x.unless_asked not in asked]
    rows = source.rows
    for index in range(_HEADER_ROWS if rows else 1):
        records = _with_keys(rows, index, after(rows, index + 1)) if rows else objects(source, path)
        sample = [record for _, record in itertools.islice(records, _SAMPLE_RECORDS)]
        for layout in layouts:
            if 2 * sum(map(layout.fits, sample)) <= len(sample):
                continue
            if rows:
                records = below_header(rows, index, path)
            misfit = next((number for number, x in records if not layout.fits(x)), None)
            if misfit is None:
                return layout, records
            if not asked:
                raise ValueError(
                    f"{path}, {source.unit} {misfit}, is not laid out like the others, which "
                    f"have {layout.name}."
                )
    return None


def objects(source: Source, path: object) -> Stream[tuple[int, Record]]:
    """Its records, with keys in lower case."""

    def read() -> Iterator[tuple[int, Record]]:
        for number, record in source.records or ():
            if not isinstance(record, dict):
                raise ValueError(f"{path}, {source.unit} {number}, is not a JSON object.")
            yield number, {key.lower(): value for key, value in record.items()}

    return Stream(read)


def below_header(rows: Stream[Row], index: int, path: object) -> Stream[tuple[int, Record]]:
    """A table's examples as records, whose keys are in the row with this index."""
    above = [cells for _, cells in itertools.islice(rows, index + 1)]
    return _with_keys(rows, index, example_rows(after(rows, index + 1), above, path))


def _with_keys(rows: Stream[Row], index: int, below: Stream[Row]) -> Stream[tuple[int, Record]]:
    keys = [cell.strip().lower() for cell in next(iter(after(rows, index)), (0, []))[1]]
    return Stream(lambda: ((n, dict(zip(keys, cells, strict=False))) for n, cells in below))


def as_rows(source: Source, asked: Sequence[str], path: object) -> Stream[Row]:
    """A header of all keys, which has the number 0, and then the records.

    A nested key is named as in `translation.de` or `answers.0.text`. It is there if it is `asked`
    for, if it is a language, or if the first record has it outside a list.
    """

    def is_asked(steps: tuple[str, ...]) -> bool:
        return steps[-1].lower() in asked or ".".join(steps).lower() in asked

    records = objects(source, path)
    paths: dict[tuple[str, ...], None] = {}
    for index, (_, record) in enumerate(records):
        for steps in _paths(record):
            if not index or len(steps) == 1 or steps[0] == "translation" or is_asked(steps):
                paths[steps] = None
        if len(paths) > MAX_KEYS:
            raise ValueError(
                f"{path} has over {MAX_KEYS:,} different keys. Each row needs the same."
            )
    if not paths:
        raise ValueError(f"{path} has no examples.")
    keys = {".".join(x).lower(): x for x in sorted(paths, key=len)}
    for name in asked:
        steps = tuple(name.split("."))
        if name not in keys and steps[1:] and any(_at(x, steps) is not None for _, x in records):
            keys[name] = steps

    def rows() -> Iterator[Row]:
        yield 0, list(keys)
        for number, record in records:
            yield number, [_cell(_at(record, steps)) for steps in keys.values()]

    return Stream(rows)


def _paths(record: Record, depth: int = 1) -> Iterator[tuple[str, ...]]:
    for key, value in record.items():
        yield (key,)
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            yield from ((key, *rest) for rest in _paths(value, depth + 1))


def _at(value: Any, steps: tuple[str, ...]) -> Any:
    for step in steps:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def _cell(value: Any) -> Any:
    """Lists and objects stay, and so are no text. All else is as it would be in a table."""
    if isinstance(value, str | list | dict):
        return value
    if isinstance(value, bytes):
        # As some tools write text into Parquet. Models refuse other bytes.
        return value.decode(errors="surrogateescape")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
