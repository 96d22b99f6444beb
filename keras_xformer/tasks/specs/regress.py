"""What the rest of the package asks about regression."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from keras_xformer.data.columns import choose_texts_and_number
from keras_xformer.data.labelled import FIRST, SCORE, SECOND, TEXT
from keras_xformer.data.scored import numbers
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Wanted
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.regress import RegressionMethods
from keras_xformer.tasks.specs.base import Result
from keras_xformer.tasks.specs.examples import Data, describe_examples
from keras_xformer.tasks.specs.text_or_pair import (
    TextOrPairExamples,
    TextOrPairSpec,
    TextOrPairTraining,
    TextOrPairTrial,
)

_VALUE = f"value stars {SCORE} target y"

_VALUES = Wanted(
    "values",
    [("text", "number"), ("first text", "second text", "number")],
    [("text", "text_pair text2 text_b", _VALUE), (FIRST, SECOND, _VALUE), (TEXT, _VALUE)],
    functools.partial(choose_texts_and_number, texts=range(1, 3), is_optional=False),
)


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


class RegressionExamples(TextOrPairExamples):
    reader = read_values

    def describe(self, data: Data) -> str:
        span = f"{min(data[1]):g} to {max(data[1]):g}"
        return describe_examples(f"examples, with values from {span}", zip(*data, strict=True))


class RegressionTraining(TextOrPairTraining):
    epochs = 10
    vocabulary_size = 2000


class RegressionTrial(TextOrPairTrial):
    def describe_agreement(self, exact: Floats, found: Floats) -> str:
        exact, found = exact[~np.isnan(exact)], found[~np.isnan(exact)]
        if not exact.size:
            return "the model can read none"
        errors = np.abs(found - exact)
        return (
            f"values from {exact.min():.4g} to {exact.max():.4g} are off by {errors.mean():.2g} on "
            f"average, and by {errors.max():.2g} at worst"
        )


class Spec(TextOrPairSpec):
    """Learn a number for each text or pair of texts, from a table such as CSV, JSON or Parquet."""

    methods = RegressionMethods
    model_class = "regressor.Regressor"
    examples = RegressionExamples()
    training = RegressionTraining()
    trial = RegressionTrial()

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        values = model.estimate(self.line_texts(model, lines), **options).tolist()
        return [
            ("", {"value": None}) if math.isnan(value) else (f"{value:.7g}", {"value": value})
            for value in values
        ]
