"""The forms in which a classifier is given its labels: names, indices and probabilities."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from keras_xformer.data.columns import as_number
from keras_xformer.data.in_memory import as_rows, peeked
from keras_xformer.data.labelled import is_vectors
from keras_xformer.inputs.texts import InputError, in_aligned_runs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.label_columns import named_columns, named_fields, places_after_prefix

# With several labels for a text, those of at least this probability hold.
THRESHOLD = 0.5

_ROUNDING = 0.02  # How far from 1 a row may add up to, as 0.33, 0.33 and 0.33 do.
_ROWS_LOOKED_AT = 1000
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")


class LabelReader:
    """Reads one column of labels, a run at a time, for a model that has these `labels`.

    Attributes:
        has_vectors: Whether the first run held vectors or dictionaries. None until it is read.
    """

    def __init__(self, labels: Sequence[str], multi_label: bool, noun: str = "text") -> None:
        self._labels, self._multi_label, self._noun = list(labels), multi_label, noun
        self._places = {label: index for index, label in enumerate(labels)}
        counts = Counter(label.casefold() for label in labels)
        self._in_any_case = {x.casefold(): x for x in labels if counts[x.casefold()] == 1}
        self._has_numbers = any(map(_WHOLE_NUMBER.fullmatch, labels))
        self.has_vectors: bool | None = None

    def name_of(self, label: Any) -> str:
        """A whole number is an index of `labels`, unless some of those are whole numbers too.

        Then it is a name, so that the labels 1, 2 and 3 are never taken to begin at 0. Letter
        case counts only where it tells two of `labels` apart.
        """
        if isinstance(label, str) and label not in self._places and f"{label}.0" in self._places:
            return f"{label}.0"  # Readers spell it without the point.
        is_whole = isinstance(label, Real | np.bool_) and float(label).is_integer()
        if str(label) in self._places or not is_whole:
            return self._in_any_case.get(str(label).casefold(), str(label))
        number, names = int(label), self._labels
        if self._has_numbers:
            return f"{number}.0" if f"{number}.0" in self._places else str(number)
        # Beside only one label, 0 would more likely mean "not that one".
        return names[number] if 0 <= number < len(names) and names[1:] else str(label)

    def rows_of(self, labels: Any) -> Any:
        """With an item for each text. Of a column for each label, that is a dictionary."""
        columns = self.by_label(labels)
        if not isinstance(columns, Mapping):
            return columns
        rows = in_aligned_runs(zip, **{f"values of {k!r}": x for k, x in columns.items()})
        return (dict(zip(columns, row, strict=True)) for row in rows)

    def by_label(self, labels: Any) -> Any:
        """A table's columns under the model's labels, if it has one for each. Else its rows."""
        if not (columns := named_columns(labels)):
            return labels
        if not all(isinstance(x, Iterable) and not isinstance(x, str) for _, x in columns):
            raise TypeError("A dictionary of labels must hold a column of numbers for each.")
        if len(columns) == 1:
            return self._lone_column(*columns[0])
        names, own = [name for name, _ in columns], self._labels
        places = places_after_prefix([*map(str, names)], own)
        if None in places:
            places = [self._places.get(self.name_of(name)) for name in names]
        if None in places and names == [*range(len(own))]:
            places = names
        found = {own[i]: x for i, (_, x) in zip(places, columns, strict=True) if i is not None}
        # Without `multi_label`, the rows' sums show whether a missing column mattered.
        if len(found) == len(names) and (len(found) == len(own) or not self._multi_label):
            return found
        if self._multi_label and not found:  # Each column may hold one of a text's labels.
            rows = [*in_aligned_runs(zip, **{repr(name): x for name, x in columns})]
            if not self._are_vectors(rows[:_ROWS_LOOKED_AT]):
                return rows
        raise ValueError(
            f"The columns of the labels are {names!r:.200}, but the model's labels are "
            f"{own!r:.200}. Give one column for each, or an array in the model's order."
        )

    def _lone_column(self, name: Any, column: Any) -> Any:
        """Under a label's name, 1 means that label. As an index, it means the second."""
        label = self.name_of(str(name).removeprefix("is_"))
        others = self._labels[1:]
        is_agreed = not others or (others == [label] and not self._multi_label)
        if label not in self._places or self._has_numbers or is_agreed:
            return column
        first, rows = peeked(as_rows(column))
        if _is_numbers(first):
            raise ValueError(
                f"The numbers in the column {name!r} could say whether a text has that label, or "
                f"be indices of {self._labels!r:.200}. Give names, or a column for each label."
            )
        return rows

    def names(self, run: list[Any]) -> list[set[str]]:
        """Each text's labels. Of soft labels, the likeliest, or if multi-label those that hold."""
        return [
            self._likeliest(self._vector(*pair)) if self._is_vector(pair[1]) else self._names(*pair)
            for pair in self._numbered(run)
        ]

    def targets(self, run: list[Any]) -> list[Any]:
        """Each text's class index, or its vector if multi-label or if the column has vectors."""
        return [
            self._vector(*pair) if self._is_vector(pair[1]) else self._target(*pair)
            for pair in self._numbered(run)
        ]

    def gains(self, run: list[Any]) -> list[float]:
        """For a model with one output: numbers from 0 to 1."""
        (own,) = self._labels

        def gain(index: int, label: Any) -> float:
            if isinstance(label, Mapping):
                return float(self._vector(index, label)[0])
            names = {*map(self.name_of, label if _is_row(label) else [label])}
            if names <= {own}:
                return float(len(names))
            if len(names) > 1 or not 0 <= (number := as_number(next(iter(names)))) <= 1:
                problem = f"is {label!r:.60}. It must be {own!r} or a number from 0 to 1."
                raise InputError("Label", index, problem)
            return number

        return [gain(*pair) for pair in enumerate(run)]

    def _numbered(self, run: list[Any]) -> Iterable[tuple[int, Any]]:
        run = [*map(_by_name, run)]
        if self.has_vectors is None:
            self.has_vectors = self._are_vectors(run)
        elif not self.has_vectors:
            for index, label in enumerate(run):
                if self._is_soft(label):
                    problem = (
                        "is soft, but thousands before it are not. Give those as vectors or "
                        "dictionaries too, or put the soft labels first."
                    )
                    raise InputError("Label", index, problem)
        return enumerate(run)

    def _are_vectors(self, run: list[Any]) -> bool:
        return any(map(self._is_soft, run)) or is_vectors(run)

    def _is_soft(self, label: Any) -> bool:
        """Whether it is a dictionary, or a row of numbers that cannot be labels or indices."""
        if not _is_numbers(label):
            return isinstance(label, Mapping)
        if not self._multi_label:
            return len(label) > 1
        return any(not float(x).is_integer() and str(x) not in self._places for x in label)

    def _is_vector(self, label: Any) -> bool:
        return bool(self.has_vectors) and (isinstance(label, Mapping) or _is_numbers(label))

    def _names(self, index: int, label: Any) -> set[str]:
        given = list(label) if _is_row(label) else [label]
        names = {*map(self.name_of, given)}
        if len(names) != 1 and not self._multi_label:
            problem = f"has {len(names)} labels, but the model is not `multi_label`."
            if any(isinstance(x, Real) for x in given):
                problem = f"has the label {label!r:.60}, in which not every value is a number."
            raise InputError(self._noun.capitalize(), index, problem)
        if isinstance(label, Real) and 0 < float(label) < 1 and not names & self._places.keys():
            problem = f"is {label}. A soft label has a probability for each of the model's labels."
            raise InputError("Label", index, problem)
        return names

    def _target(self, index: int, label: Any) -> Any:
        names = self._names(index, label)
        if unknown := names.difference(self._places):
            raise ValueError(f"The label {min(unknown)!r} is not among the model's labels.")
        if self._multi_label or self.has_vectors:
            return np.array([name in names for name in self._labels], np.float32)
        return np.array(self._places[names.pop()], np.int32)

    def _vector(self, index: int, label: Any) -> Floats:
        values = self._listed(index, label) if isinstance(label, Mapping) else label
        if len(values) != len(self._labels):
            noun = "zeros and ones" if is_vectors([values]) else "numbers"
            raise InputError(
                "Label",
                index,
                f"is among vectors of {len(values)} {noun}, but the model has {len(self._labels)} "
                "labels. Give a vector one place for each.",
            )
        vector = np.array(values, np.float32)
        if problem := why_not_probabilities(vector, self._multi_label):
            raise InputError("Label", index, problem)
        return vector if self._multi_label else vector / vector.sum()

    def _listed(self, index: int, by_name: Mapping[Any, Any]) -> list[Any]:
        """A label that the dictionary leaves out has a probability of 0."""
        values: list[Any] = [0] * len(self._labels)
        for key, value in by_name.items():
            if (name := self.name_of(key)) not in self._places:
                raise InputError("Label", index, f"has {key!r:.60}, which the model's labels lack.")
            if not _is_numbers([value]):
                raise InputError(
                    "Label", index, f"has {value!r:.60} as the probability of {key!r}."
                )
            values[self._places[name]] += value
        return values

    def _likeliest(self, vector: Floats) -> set[str]:
        if self._multi_label:
            return set(itertools.compress(self._labels, vector >= THRESHOLD))
        return {self._labels[vector.argmax()]}


def why_not_probabilities(vector: Floats, multi_label: bool) -> str | None:
    """What keeps one text's vector from being a soft label, as the end of a sentence."""
    if not np.isfinite(vector).all():
        return "has a value that is missing or not finite."
    if outside := vector[(vector < 0) | (vector > 1)].tolist():
        return (
            f"has the value {outside[0]:.4g}, but a probability is from 0 to 1. Turn logits, "
            "counts or percentages into probabilities first."
        )
    if not multi_label and abs((total := float(vector.sum())) - 1) > _ROUNDING:
        return (
            f"has probabilities that add up to {total:.4g}, and not to 1. If a text can have any "
            "number of labels, make the model with `multi_label=True`."
        )
    return None


def _is_row(label: Any) -> bool:
    return isinstance(label, list | tuple | set) or bool(np.ndim(label))


def _is_numbers(label: Any) -> bool:
    if isinstance(label, str | int | set) or not _is_row(label):
        return False
    return len(label) > 0 and all(isinstance(x, float | int | Real | np.bool_) for x in label)


def _by_name(label: Any) -> Any:
    """A row whose numbers have names becomes a dictionary."""
    fields = None if isinstance(label, str | int) else named_fields(label)
    return fields if fields and _is_numbers([*fields.values()]) else label
