"""The regression task."""

from collections.abc import Iterable
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.encoder_task import text_or_pair_batches
from keras_xformer.models.head_task import HeadArguments, TextHeadTask
from keras_xformer.tasks.regress import RegressionMethods, checked_values
from keras_xformer.tasks.text_or_pair import Text
from keras_xformer.training.datasets import Batches
from keras_xformer.training.keras_losses_and_metrics import OutputKind


@register
class StandardizedError(keras.losses.MeanSquaredError):
    """A `Regressor` gives this loss its values in standard deviations, so any unit trains alike."""


@register
class Regressor(TextHeadTask, RegressionMethods):
    """Learns a number for a text or a pair of texts. Called on ids, it gives `(batch, 1)` values.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        standardize: Whether the head's output is scaled by the standard deviation of the values
            of the first `fit`, and shifted by their mean. A checkpoint's own head is not.
        pairs: Whether the command line reads two texts from each line. `fit` sets it from its
            dataset. While it is None, a line with a tab is a pair.
        pooling: `"mean"`, `"max"`, `"first"` or `"last"`, of the vectors of the real tokens.
        hidden_activation: That of a square layer, `hidden`, before the head. By default none.
        **arguments: See `HeadArguments`. A `network` maps ids to a vector for each token.
            `max_length` is 1,024 by default.
    """

    _model_settings = (*TextHeadTask._model_settings, "standardize")

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        standardize: bool = True,
        pairs: bool | None = None,
        pooling: str = "mean",
        hidden_activation: str | None = None,
        **arguments: Unpack[HeadArguments],
    ) -> None:
        super().__init__(tokenizer, preset, hidden_activation=hidden_activation, **arguments)
        self.standardize = standardize
        self.pairs: Any = pairs
        self._add_head(1, pooling)
        if standardize:  # The mean and the standard deviation, which is 0 until they are set.
            self.moments = self.add_weight(
                (2,), "zeros", "float32", trainable=False, autocast=False, name="moments"
            )
        self.build()

    def _mean_and_deviation(self) -> tuple[Tensor, Tensor]:
        if not self.standardize:
            return 0.0, 1.0
        mean, deviation = ops.unstack(ops.convert_to_tensor(self.moments))
        return mean, ops.where(deviation > 0, deviation, 1.0)

    def _compute(self, ids: Tensor, training: bool | None) -> Tensor:
        mean, deviation = self._mean_and_deviation()
        return mean + deviation * ops.cast(super()._compute(ids, training), "float32")

    def _fold_into(self, values: dict[int, Any]) -> dict[str, Any]:
        if self.standardize:
            mean, deviation = values.pop(id(self.moments))
            kernel, bias = map(id, self.head.weights)
            values[kernel] = values[kernel] * (deviation or 1)
            values[bias] = values[bias] * (deviation or 1) + mean
        return {"standardize": False}

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        return {"values": ops.squeeze(super().infer(ids)["values"], 1)}

    def _default_loss(self) -> keras.Loss:
        return StandardizedError("mean_with_sample_weight", dtype="float32")

    def _default_metrics(self) -> list[Any]:
        return [keras.metrics.RootMeanSquaredError("rmse", dtype="float32")]

    def _output_kind(self) -> OutputKind:
        return "values"

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        if isinstance(self.loss, StandardizedError):
            _, deviation = self._mean_and_deviation()
            y, y_pred = ops.cast(y, "float32") / deviation, y_pred / deviation
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def _learn_from(self, x: Any, y: Any) -> None:
        """The first `fit` takes the mean and the standard deviation of its values.

        It cannot see those of a `tf.data` pipeline or a generator of ids, and then takes 0 and 1.
        """
        if isinstance(x, Batches):
            self.pairs = x.facts["has_pairs"]
        if self.standardize and ops.convert_to_numpy(self.moments)[1] == 0:
            values = x.labels() if isinstance(x, Batches) else y
            if values is None:
                self.moments.assign([0.0, 1.0])
            else:
                values = checked_values(np.ravel(values).tolist()).astype(float)
                self.moments.assign([values.mean(), values.std() or 1.0])

    @counting_unspelled()
    def dataset(
        self,
        texts: Iterable[Text],
        values: Iterable[float],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(ids, values)`.

        Args:
            texts: Strings, or pairs of strings. Those with a blank side are left out, and counted.
            values: Each one's number, in any unit.
            batch_size: Texts in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                texts come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        size = self._batch_size(batch_size, batch_tokens)
        return text_or_pair_batches(self, checked_values, size, seed, texts=texts, values=values)
