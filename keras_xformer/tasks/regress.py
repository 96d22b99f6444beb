"""Regression: a number for a text or for a pair of texts."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from keras_xformer.data.labelled import FIRST, SCORE, SECOND, TEXT, as_number, scored_rows
from keras_xformer.data.rows import Row
from keras_xformer.data.tables import read_table, texts_of
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import Progress
from keras_xformer.tasks.spec import ReadJson, Result
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, TextOrPairSpec, not_blank
from keras_xformer.text.inputs import InputError, aligned
from keras_xformer.text.metrics import spearman

_VALUE = f"value rating stars {SCORE} target y"
_LAYOUTS = [("text", "text_pair text2 text_b", _VALUE), (FIRST, SECOND, _VALUE), (TEXT, _VALUE)]

_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_LARGEST = 1e18  # Its square still fits float32.


class RegressionMethods(TextOrPairMethods):
    """For a `Regressor` and its exports."""

    task = "regress"
    output_axes: ClassVar = {"values": ("batch",)}
    settings = ("max_length", "pairs")

    def estimate(
        self, texts: Iterable[Text], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        """The number for each text, or for each pair of texts, as `(texts,)`.

        Args:
            texts: Strings, or pairs of strings.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        return np.array(self._forward(self._encode_texts(texts), batch_size, progress), np.float32)

    def score(
        self, texts: Iterable[Text], values: Iterable[float], **options: Any
    ) -> dict[str, float]:
        """Compare with the true values. Blank texts are left out.

        Returns `spearman`, the rank correlation, and `rmse`, the root of the mean squared error.
        Where all values or all estimates are equal, there is no `spearman`.
        """
        texts, values = aligned(texts=texts, values=values)
        kept = not_blank(texts)
        true, found = checked_values(values)[kept], self.estimate(texts, **options)[kept]
        rmse = math.sqrt(np.mean(np.square(found - true, dtype=float)))
        if np.ptp(true) == 0 or np.ptp(found) == 0:
            return {"rmse": rmse}
        return {"spearman": spearman(found.tolist(), true.tolist()), "rmse": rmse}


def checked_values(values: Sequence[Any]) -> Floats:
    """A caller's values, each of which must be one finite number."""
    for index, value in enumerate(values):
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "biuf" or not abs(float(number)) <= _LARGEST:
            problem = f"must be a number between -{_LARGEST:g} and {_LARGEST:g}, but is"
            raise InputError("Value", index, f"{problem} {value!r:.60}.")
    return np.array(values, np.float32)


def read_values(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[list[Any], list[float]]:
    """The texts, or pairs of texts, and the numbers in CSV, TSV or JSON Lines."""
    table = read_table(path, _LAYOUTS, columns, encoding)
    rows = list(table.rows)
    if not (columns or table.has_header or _has_numbers(rows, -1)):
        if not (len(rows[0][1]) == 2 and _has_numbers(rows, 0)):
            raise ValueError(
                f"{path} does not end in a column of numbers. In `columns`, name the column of "
                "each text and then that of the numbers, as in 2,3,1."
            )
        rows = [(number, cells[::-1]) for number, cells in rows]
    rows, values = scored_rows(rows, table.has_header, path)
    others = [name for name in table.unused if name in _VALUE.split()]
    if not columns and (others or any(_has_numbers(rows, i) for i in range(len(rows[0][1]) - 1))):
        raise ValueError(f"{path} has several columns of numbers. Say which to read in `columns`.")
    commas = [(number, cells[-1]) for number, cells in rows if "," in cells[-1]]
    if commas and all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
        raise ValueError(
            f"{path}, line {commas[0][0]}, has {commas[0][1]!r}, whose comma may mark thousands or "
            "decimals. Write the numbers without commas."
        )
    parts = [list(texts_of(rows, index, path)) for index in range(len(rows[0][1]) - 1)]
    return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True)), values


def _has_numbers(rows: list[Row], column: int) -> bool:
    """Whether most cells do. A header or a faulty row may be among them."""
    return 2 * sum(math.isfinite(as_number(cells[column])) for _, cells in rows) >= len(rows)


class Spec(TextOrPairSpec):
    """Learn a number for each text or pair of texts, from CSV, TSV or JSON Lines."""

    methods = RegressionMethods
    main_method = "estimate"
    model_class = "regressor.Regressor"
    reader = read_values
    epochs = 10
    vocabulary_size = 2000

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        values = model.estimate(self.line_texts(model, lines), **options).tolist()
        return [
            (f"{value:.7g}", {"value": value}) if line.strip() else ("", {"value": None})
            for line, value in zip(lines, values, strict=True)
        ]

    def line_texts(self, model: TextOrPairMethods, lines: list[str]) -> Sequence[Text]:
        if model.pairs is None:  # A checkpoint does not say, so each line does.
            return [line.split("\t") for line in lines]
        return super().line_texts(model, lines)

    def can_use_head(self, config: Mapping[str, Any]) -> bool:
        return len(config.get("id2label") or ()) == 1

    def checkpoint_arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return {"standardize": False}

    def describe_agreement(self, exact: Floats, found: Floats) -> str:
        errors = np.abs(found - exact)
        return (
            f"values from {exact.min():.4g} to {exact.max():.4g} are off by {errors.mean():.2g} on "
            f"average, and by {errors.max():.2g} at worst"
        )
