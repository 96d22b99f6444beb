"""Regression: a number for a text or for a pair of texts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from keras_xformer._progress import shows_progress
from keras_xformer.inputs.texts import InputError, in_aligned_runs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.metrics import spearman
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_or_pair import Text, TextOrPairMethods

_LARGEST = 1e18  # Its square still fits float32.


class RegressionMethods(TextOrPairMethods):
    """For a `Regressor` and its exports."""

    task, main_method = "regress", "estimate"
    output_axes: ClassVar = {"values": ("batch",)}
    settings = ("max_length", "pairs")
    blank_output = math.nan

    @shows_progress("Estimating")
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

    @shows_progress("Ranking")
    def relevance(
        self, pairs: Sequence[tuple[str, str]], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        values = self.estimate(pairs, batch_size=batch_size, progress=progress)
        return np.where(np.isnan(values), -np.inf, values)

    @shows_progress("Scoring")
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
