"""Regression: a number for a text or for a pair of texts."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from keras_xformer.data.columns import choose_texts_and_number
from keras_xformer.data.labelled import FIRST, SCORE, SECOND, TEXT
from keras_xformer.data.scored import numbers
from keras_xformer.data.tables import Wanted, read_table
from keras_xformer.inputs.texts import InputError, in_aligned_runs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import Progress
from keras_xformer.tasks.metrics import spearman
from keras_xformer.tasks.sentence_modules import cross_encoder_config
from keras_xformer.tasks.spec import Data, ReadJson, Result, describe_examples, labels_config
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods, TextOrPairSpec

_VALUE = f"value stars {SCORE} target y"
_VALUES = Wanted(
    "values",
    [("text", "number"), ("first text", "second text", "number")],
    [("text", "text_pair text2 text_b", _VALUE), (FIRST, SECOND, _VALUE), (TEXT, _VALUE)],
    functools.partial(choose_texts_and_number, texts=range(1, 3), is_optional=False),
)

_LARGEST = 1e18  # Its square still fits float32.


class RegressionMethods(TextOrPairMethods):
    """For a `Regressor` and its exports."""

    task, main_method = "regress", "estimate"
    output_axes: ClassVar = {"values": ("batch",)}
    settings = ("max_length", "pairs")
    blank_output = math.nan

    def estimate(
        self, texts: Iterable[Text], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        """The number for each text, or for each pair of texts, as `(texts,)`. A blank one's is NaN.

        Args:
            texts: Strings, or pairs of strings.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        return np.array(self._forward(self._encode_texts(texts), batch_size, progress), np.float32)

    def _relevance(
        self, pairs: Sequence[tuple[str, str]], batch_size: int, progress: Progress
    ) -> Floats:
        values = self.estimate(pairs, batch_size=batch_size, progress=progress)
        return np.where(np.isnan(values), -np.inf, values)

    def score(
        self, texts: Iterable[Text], values: Iterable[float], **options: Any
    ) -> dict[str, float]:
        """Compare with the true values. Blank texts are left out.

        Returns `spearman`, the rank correlation, and `rmse`, the root of the mean squared error.
        Where all values or all estimates are equal, there is no `spearman`.
        """
        self._check_columns(texts)

        def compared(texts: list[Text], values: list[Any]) -> Iterator[Any]:
            rows = zip(checked_values(values), self.estimate(texts, **options), strict=True)
            return ((true, found) for true, found in rows if not math.isnan(found))

        pairs = in_aligned_runs(compared, texts=texts, values=values)
        true, found = np.fromiter(pairs, np.dtype((float, 2))).T
        if not true.size:
            raise ValueError("Every example is blank, or has a blank side.")
        rmse = math.sqrt(np.mean(np.square(found - true)))
        if np.ptp(true) == 0 or np.ptp(found) == 0:
            return {"rmse": rmse}
        return {"spearman": spearman(found, true), "rmse": rmse}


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
) -> tuple[Iterable[Any], Iterable[float]]:
    """The texts, or pairs of texts, and the numbers in CSV, TSV or JSON Lines."""
    table = read_table(path, _VALUES, columns, encoding)
    others = {table.titles[index].strip().lower() for index in table.unused()}
    if table.is_named and not columns and others & {*_VALUE.split()}:
        raise ValueError(f"{path} has several columns of numbers. Say which to read in `columns`.")
    values = numbers(table)
    table.explain(_VALUES)
    return table.texts_or_pairs(), values


class Spec(TextOrPairSpec):
    """Learn a number for each text or pair of texts, from a table such as CSV, JSON or Parquet."""

    methods = RegressionMethods
    model_class = "regressor.Regressor"
    reader = read_values
    epochs = 10
    vocabulary_size = 2000

    def describe(self, data: Data) -> str:
        span = f"{min(data[1]):g} to {max(data[1]):g}"
        return describe_examples(f"examples, with values from {span}", zip(*data, strict=True))

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        values = model.estimate(self.line_texts(model, lines), **options).tolist()
        return [
            ("", {"value": None}) if math.isnan(value) else (f"{value:.7g}", {"value": value})
            for value in values
        ]

    def can_use_head(self, config: Mapping[str, Any]) -> bool:
        return len(config.get("id2label") or ()) == 1

    def checkpoint_arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return {"standardize": False}

    def head_config(self, model: Any) -> dict[str, Any]:
        return (
            labels_config(["value"])
            | cross_encoder_config("linear")
            | {"problem_type": "regression"}
        )

    def describe_agreement(self, exact: Floats, found: Floats) -> str:
        exact, found = exact[~np.isnan(exact)], found[~np.isnan(exact)]
        if not exact.size:
            return "the model can read none"
        errors = np.abs(found - exact)
        return (
            f"values from {exact.min():.4g} to {exact.max():.4g} are off by {errors.mean():.2g} on "
            f"average, and by {errors.max():.2g} at worst"
        )
