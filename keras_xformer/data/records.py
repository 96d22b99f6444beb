"""Records with named, nested fields, as the rows of a table."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_xformer.data.blocks import Block, as_blocks
from keras_xformer.data.cells import Cells, as_cells
from keras_xformer.data.extra_rows import example_rows
from keras_xformer.data.formats import Record, Source
from keras_xformer.data.layouts import LAYOUTS, KnownLayout
from keras_xformer.data.lines import Stream
from keras_xformer.data.rows import Rows
from keras_xformer.data.spooling import Spooled
from keras_xformer.lazy_numpy import np

Steps = tuple[str, ...]  # The keys that lead to a nested value.

MAX_KEYS = 10_000
_RUN_RECORDS, _RUN_CHARACTERS = 2000, 2**18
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
        records = _with_keys(rows, index, rows.after(index + 1)) if rows else objects(source, path)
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
            if not "".join(record).islower():
                record = {key.lower(): value for key, value in record.items()}
            yield number, record

    return Stream(read)


def below_header(rows: Rows, index: int, path: object) -> Stream[tuple[int, Record]]:
    """A table's examples as records, whose keys are in the row with this index."""
    above = [cells for _, cells in itertools.islice(rows, index + 1)]
    return _with_keys(rows, index, example_rows(rows.after(index + 1), above, path))


def _with_keys(rows: Rows, index: int, below: Rows) -> Stream[tuple[int, Record]]:
    keys = [cell.strip().lower() for cell in next(iter(rows.after(index)), (0, []))[1]]
    return Stream(lambda: ((n, dict(zip(keys, cells, strict=False))) for n, cells in below))


def as_rows(source: Source, asked: Sequence[str], path: object) -> Rows:
    """A header of all keys, which has the number 0, and then the records.

    A nested key is named as in `translation.de` or `answers.0.text`. It is there if it is `asked`
    for, if it is a language, or if the first record has it outside a list.
    """
    records = objects(source, path)
    nested = {name: tuple(name.split(".")) for name in asked if "." in name}
    paths: dict[Steps, None] = {}

    def is_kept(steps: Steps) -> bool:
        is_asked = steps[-1].lower() in asked or ".".join(steps).lower() in asked
        return steps[0] == "translation" or is_asked

    def by_path() -> Iterator[tuple[Sequence[int], dict[Steps, Cells]]]:
        for index, (numbers, run) in enumerate(_runs(records)):
            if not index:
                paths.update(dict.fromkeys(_paths(run[0])))
            fields = {key: [x.get(key) for x in run] for key in _keys(run)}
            paths.update(dict.fromkeys((key,) for key in fields))
            if any(dict in map(type, values) for values in fields.values()):
                found = dict.fromkeys(itertools.chain.from_iterable(map(_paths, run)))
                paths.update(dict.fromkeys(filter(is_kept, found)))
            if len(paths) > MAX_KEYS:
                raise ValueError(
                    f"{path} has over {MAX_KEYS:,} different keys. Each row needs the same."
                )
            present = (steps for steps in (*paths, *nested.values()) if steps[0] in fields)
            yield numbers, {steps: _column(fields[steps[0]], steps[1:]) for steps in present}

    runs = Spooled(by_path).filled()  # That pass finds all paths.
    if not paths:
        raise ValueError(f"{path} has no examples.")
    keys = {".".join(x).lower(): x for x in sorted(paths, key=len)}
    for name, steps in nested.items():
        if name not in keys and any(_at(x, steps) is not None for _, x in records):
            keys[name] = steps

    def blocks() -> Iterator[Block]:
        yield from as_blocks([(0, list(keys))])
        for numbers, columns in runs:
            empty = as_cells([""] * len(numbers))
            yield Block(np.array(numbers), [columns.get(steps, empty) for steps in keys.values()])

    return Rows(blocks)


def _runs(records: Iterable[tuple[int, Record]]) -> Iterator[tuple[Any, ...]]:
    """Some numbers and their records at a time: the fewer, the longer the first is."""
    rest = iter(records)
    for first in rest:
        more = min(_RUN_CHARACTERS // len(repr(first)), _RUN_RECORDS)
        yield tuple(zip(first, *itertools.islice(rest, more), strict=True))


def _keys(records: Iterable[Record]) -> Iterable[str]:
    return dict.fromkeys(itertools.chain.from_iterable(records))


def _column(values: list[Any], steps: Steps) -> Cells:
    """The cells that lie at these steps within the values."""
    values = [_at(value, steps) for value in values] if steps else values
    return as_cells([value if type(value) is str else _cell(value) for value in values])


def _paths(record: Record, depth: int = 1) -> Iterator[Steps]:
    for key, value in record.items():
        yield (key,)
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            yield from ((key, *rest) for rest in _paths(value, depth + 1))


def _at(value: Any, steps: Steps) -> Any:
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
