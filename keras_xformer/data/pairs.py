"""Sentence pairs, from two aligned files or from one table."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from keras_xformer.data.lines import read_lines
from keras_xformer.data.tables import read_table

_LAYOUT = (
    "source src input text original question",
    "target tgt trg output translation reference answer",
)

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
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    shared = min(len(sources), len(targets))
    if any(line.strip() for line in sources[shared:] + targets[shared:]):
        raise ValueError(
            f"{source} has {len(sources)} lines, but {target} has {len(targets)}. "
            "Each line needs its translation on the same line of the other file."
        )
    return Pairs(sources[:shared], targets[:shared])


def read_pairs(
    path: str | os.PathLike[str], columns: Sequence[str] | None = None, encoding: str | None = None
) -> Pairs:
    """Read JSON Lines, or a table separated by tabs, semicolons or commas.

    Args:
        path: The file.
        columns: The source's and the target's column, as header names or as numbers from 1. Not
            needed for two columns with no header, or for columns named `source` and `target`.
        encoding: As for `read_lines`.
    """
    table = read_table(path, [_LAYOUT], columns, encoding, _is_two_languages)
    return Pairs(table.texts(0, path), table.texts(1, path))


def _is_two_languages(cells: list[str]) -> bool:
    return len(cells) == len(_LANGUAGES.intersection(cells)) == 2
