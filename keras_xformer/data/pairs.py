"""Sentence pairs, from two aligned files or from one table."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.blocks import Block
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import open_source
from keras_xformer.data.lines import InputFile, Stream, TextFile
from keras_xformer.data.literals import as_value
from keras_xformer.data.pair_columns import ANSWERS, PAIRS, PLURALS, pair_table
from keras_xformer.data.parts import as_part
from keras_xformer.data.questions import as_answers
from keras_xformer.data.tables import Table


class Pairs(NamedTuple):
    """Sources and their targets. Pairs that are blank on a side are still among them.

    A target is a string, or a list of strings where the file holds several references.
    """

    sources: list[str]
    targets: list[Any]


@shows_progress("Reading")
def read_parallel(
    source: str | os.PathLike[str], target: str | os.PathLike[str], encoding: str | None = None
) -> Pairs:
    """Read two files in which line n of one translates line n of the other."""
    return Pairs(*map(list, stream_parallel(source, target, encoding)))


def stream_parallel(
    source: str | os.PathLike[str], target: str | os.PathLike[str], encoding: str | None = None
) -> tuple[Iterable[str], Iterable[str]]:
    """`read_parallel` for files larger than memory. Each side is read again on every pass."""
    files = TextFile(source, encoding), TextFile(target, encoding)
    counts = [sum(1 for _ in file) for file in files]
    shared, longer = min(counts), files[counts[0] < counts[1]]
    if counts[0] != counts[1] and any(x.strip() for x in itertools.islice(longer, shared, None)):
        raise ValueError(
            f"{source} has {counts[0]} lines, but {target} has {counts[1]}. "
            "Each line needs its translation on the same line of the other file."
        )
    explain(f"Read the sources from the lines of {source}, and the targets from {target}.")
    return (
        Stream(lambda: itertools.islice(files[0], shared)),
        Stream(lambda: itertools.islice(files[1], shared)),
    )


@shows_progress("Reading")
def read_pairs(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> Pairs:
    """Read a table, in any of our formats, with a source and a target.

    A question and its context become one source, with a blank line between them.

    Args:
        path: The file.
        columns: The source's and the target's column, as header names or as numbers from 1. Not
            needed for two columns with no header, or for usual names such as `source` and `target`
            or `document` and `summary`. Several sources are joined by blank lines, and targets
            such as `reference1` and `reference2` become a list.
        encoding: As for `read_lines`.
        sheet: As for `read_classes`.
        split: As for `read_classes`.
    """
    return Pairs(*map(list, stream_pairs(path, columns, encoding, sheet=sheet, split=split)))


def stream_pairs(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> tuple[Iterable[str], Iterable[Any]]:
    """`read_pairs` for a file larger than memory. Each side is read again on every pass."""
    part = as_part(path, sheet, split)
    table, count = pair_table(part, columns, open_source(InputFile(part, encoding)))
    places = range(len(table.chosen))
    table.explain(PAIRS._replace(roles=[["source" if x < count else "target" for x in places]]))
    parts = [table.texts(place) for place in places[:count]]
    for place in places[count:]:
        table.check_shown(place)
    joined = Stream(lambda: ("\n\n".join(filter(str.strip, x)) for x in zip(*parts, strict=True)))
    return joined if parts[1:] else parts[0], _targets(table, count)


def _targets(table: Table, start: int) -> Stream[str | list[str]]:
    """From the wanted columns from `start` on. With no reference at all, a target is blank."""
    first, *others = table.chosen[start:]
    title = table.title(first)

    def target(number: int, given: Any) -> str | list[str]:
        if title in PLURALS:
            given = as_value(given)
        if title in ANSWERS and not isinstance(given, str):
            try:
                given = [answer.text for answer in as_answers(given, "")]
            except ValueError as error:
                raise table.fault(number, str(error)) from None
        if isinstance(given, str):
            return given
        if isinstance(given, list) and all(isinstance(x, str | None) for x in given):
            return [text for text in given if text and text.strip()] or ""
        raise table.fault(number, "has a list or an object where text, or texts, must be.")

    def read(block: Block) -> Iterable[str | list[str]]:
        if others:
            return itertools.starmap(target, block.rows([first, *others]))
        cells = block.column(first)
        is_text = block.is_plain(first) and title not in PLURALS
        return cells if is_text else map(target, block.numbers, cells)

    return table.all_rows.by_block(read)
