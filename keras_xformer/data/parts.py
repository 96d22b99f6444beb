"""Which part of a file is meant: a workbook's sheet, and a data set's split."""

import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

Use = Literal["train", "validation", "test"]

ALL = "all"
SPLIT_TITLE = re.compile(
    r"((data|dataset)[ _-]?)?split|set|subset|partition|is_?(train|test)(ing)?"
)

_NAMES: dict[Use, str] = {
    "train": "train|training",
    "validation": "dev|development|val|valid|validation|eval|evaluation",
    "test": "test|testing|holdout|heldout",
}
# The splits that serve each use, the better first.
_SERVING: dict[Use, tuple[Use, ...]] = {
    "train": ("train",),
    "validation": ("validation", "test"),
    "test": ("test", "validation"),
}
_ANSWERS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MAX_SPLITS = 20

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Part(os.PathLike[str]):
    """A path that also says which of the file's examples to read. Every reader takes it as a path.

    Attributes:
        sheet: The name of a workbook's sheet.
        split: A value in the file's column of splits, or `ALL`.
        use: What the examples are for, which picks the split where none is named.
    """

    path: str | os.PathLike[str]
    sheet: str | None = None
    split: str | None = None
    use: Use = "train"

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return str(self.path)


def as_part(
    path: str | os.PathLike[str], sheet: str | None = None, split: str | None = None
) -> Part:
    """The path with the sheet and the split that it has, unless others are given."""
    part = path if isinstance(path, Part) else Part(path)
    return dataclasses.replace(part, sheet=sheet or part.sheet, split=split or part.split)


def use_of(name: str) -> Use | None:
    """What a split such as `train`, `Dev` or `test_matched` is for, or None for any other name."""
    for use, names in _NAMES.items():
        if re.fullmatch(rf"({names})(\d+|[-_]\w+| set| data)?", name.strip().lower()):
            return use
    return None


def serving(names: Collection[str], use: Use) -> list[str]:
    """Those of the splits that are read for that use."""
    found = ([name for name in names if use_of(name) == other] for other in _SERVING[use])
    return next(filter(None, found), [])


def split_of(cell: object, title: str = "") -> str:
    """The split that a cell names, or under a title such as `is_test` says yes or no to."""
    name = str(cell).strip().lower()
    if title.startswith("is") and SPLIT_TITLE.fullmatch(title) and name in _ANSWERS:
        return "test" if _ANSWERS[name] == ("test" in title) else "train"
    return name


def count_splits(title: str, cells: Iterable[tuple[object, int]]) -> Counter[str] | None:
    """The examples in each split, or None if the column's title and values show something else.

    Each of the `cells` comes with the number of examples that it stands for.
    """
    counts, title = Counter[str](), title.strip().lower()
    for cell, count in cells:
        name = split_of(cell)
        if name and name not in counts and not (SPLIT_TITLE.fullmatch(title) or use_of(name)):
            return None
        counts[name] += count
        if len(counts) > _MAX_SPLITS:
            return None
    if not SPLIT_TITLE.fullmatch(title) and "" in counts and len(counts) < 3:
        return None  # Such as rows that are marked "valid", or not.
    # A "set" or a "subset" may also be such as a topic.
    return counts if any(map(use_of, counts)) or title.endswith("split") else None


def kept_splits(part: Part, counts: Counter[str] | None) -> Collection[str] | None:
    """The splits whose examples are read, or None for all. It tells the user of the others."""
    asked = split_of(part.split or "")
    if asked == ALL or (not asked and len(counts or ()) < 2):
        return None
    if not counts:
        raise ValueError(f"{part} has no column that names splits, so `split` does not apply.")
    kept = [asked] if asked in counts and asked else []
    if not asked and all(map(use_of, counts)):
        kept = serving(counts, part.use)
    if not kept:
        raise ValueError(
            f"{part} has examples in the splits {_listed(counts, counts)}. Name the one to read "
            f"in `split`, or give {ALL!r} there."
        )
    if others := [name for name in counts if name not in kept]:
        _log.info(
            f"Of the splits in {part}, read {_listed(kept, counts)} and left out "
            f"{_listed(others, counts)}."
        )
    return kept


def _listed(names: Iterable[str], counts: Counter[str]) -> str:
    return ", ".join(f"{name!r:.40} ({counts[name]:,})" for name in names)
