"""Sentence pairs, from two aligned files or from one table."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_xformer.data.columns import choose_pair
from keras_xformer.data.lines import Stream, TextFile
from keras_xformer.data.tables import Wanted, explain, read_table

# A header of two languages names the source and then the target.
_LANGUAGES = frozenset(
    "ar arabic cs czech da danish de deu deutsch el en eng english es español fi finnish fr fra "
    "français french ger german greek hi hindi hu hungarian it ita italian ja japanese ko korean "
    "nl dutch pl polish pt por portuguese ro romanian ru rus russian spa spanish sv swedish tr "
    "turkish uk ukrainian vi vietnamese zh chinese".split()
)


class Pairs(NamedTuple):
    """Sources and their targets. Pairs that are blank on a side are still among them."""

    sources: list[str]
    targets: list[str]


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


def read_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> Pairs:
    """Read a table, in any of our formats, with a source and a target.

    Args:
        path: The file.
        columns: The source's and the target's column, as header names or as numbers from 1. Not
            needed for two columns with no header, or for columns named `source` and `target`.
        encoding: As for `read_lines`.
    """
    return Pairs(*map(list, stream_pairs(path, columns, encoding)))


def stream_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> tuple[Iterable[str], Iterable[str]]:
    """`read_pairs` for a file larger than memory. Each side is read again on every pass."""
    table = read_table(path, _PAIRS, columns, encoding)
    table.explain(_PAIRS)
    return table.texts(0), table.texts(1)


def _two_languages(cells: list[str]) -> list[int]:
    found = [index for index, cell in enumerate(cells) if cell in _LANGUAGES]
    return found if len(found) == len({cells[i] for i in found}) == 2 else []


_HEADER = (
    "source src input text original question source_text input_text prompt",
    "target tgt trg output translation reference answer target_text output_text completion",
)
_PAIRS = Wanted("pairs", [("source", "target")], [_HEADER], choose_pair, _two_languages)
