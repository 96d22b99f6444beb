"""How a task's examples are read from files, for `train` and `evaluate`."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from keras_xformer.inputs.subwords import is_blank

Data = tuple[Any, ...]  # Examples, as the leading arguments of a model's `dataset` and `score`.

_CLASSES_SHOWN, _CHARACTERS_SHOWN = 8, 150


class Examples:
    """Reads a task's files, and says what they hold."""

    reader: ClassVar[Any]  # A function like `kx.read_classes`, for `read`.

    def read(
        self, path: os.PathLike[str], columns: list[str] | None, encoding: str | None, **form: Any
    ) -> Data:
        """The examples in a file. `form` comes from the `"read"` flags and from `data_form`."""
        return tuple(type(self).reader(path, columns, encoding, **form))

    def read_files(self, encoding: str | None, **files: Path) -> Data:
        """The examples in the files that its `"files"` flags name."""
        raise NotImplementedError

    def data_form(self, model: Any | None) -> dict[str, Any]:
        """How the files for a model are read. None is a checkpoint that is yet to be imported."""
        return {}

    def describe(self, data: Data) -> str:
        """What was read, for the user to check. See `describe_examples`."""
        raise NotImplementedError

    def count_blank(self, data: Data) -> int:
        """The examples that `score` leaves out. By default, pairs that are blank on a side."""
        return sum(is_blank(a) or is_blank(b) for a, b in zip(*data[:2], strict=True))

    def count_scored(self, data: Data) -> int | None:
        """What the progress bar of `score` counts up to, if that is known."""
        return sum(1 for _ in data[0])


def describe_examples(
    noun: str, examples: Iterable[tuple[Any, ...]], labels: Iterable[str] = ()
) -> str:
    """Their number, their commonest labels, and the first that has all of its fields."""
    count, shown = 0, None
    for example in examples:
        count += 1
        if shown is None or (not _is_whole(shown) and _is_whole(example)):
            shown = example
    lines = [f"{count:,} {noun}."]
    if counts := Counter(labels):
        common = ", ".join(
            f"{label!r:.40} {n:,}" for label, n in counts.most_common(_CLASSES_SHOWN)
        )
        more = ", ..." if len(counts) > _CLASSES_SHOWN else ""
        lines.append(
            f"{len(counts):,} {'classes' if len(counts) > 1 else 'class'}: {common}{more}."
        )
    lines.append(f"For example: {' -> '.join(_shortened(repr(field)) for field in shown or ())}")
    return "\n".join(f"  {line}" for line in lines)


def describe_classes(noun: str, data: Data) -> str:
    """`describe_examples`, of inputs and their labels or lists of labels."""
    labels = (x for label in data[1] for x in (label if isinstance(label, list) else [label]))
    return describe_examples(noun, zip(*data, strict=True), labels)


def _is_whole(example: tuple[Any, ...]) -> bool:
    return all(field not in ("", []) for field in example)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
