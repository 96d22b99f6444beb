"""What the tasks share that put a head on their encoder."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import keras

from keras_xformer.backend import Tensor
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens
from keras_xformer.models.encoder_task import EncoderTask
from keras_xformer.models.presets import TaskArguments


class HeadArguments(TaskArguments, total=False):
    """What the constructor of a task with a head takes, beside `TaskArguments`.

    Attributes:
        hidden_norm_epsilon: Adds a layer norm with this epsilon, `hidden_norm`, after `hidden`.
        hidden_bias: Whether those two have biases.
    """

    hidden_norm_epsilon: float | None
    hidden_bias: bool


class HeadTask(EncoderTask):
    """Its head may begin with a square layer, `hidden`, if that is given an activation."""

    _model_settings: ClassVar[tuple[str, ...]] = (
        "hidden_activation",
        "hidden_norm_epsilon",
        "hidden_bias",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        hidden_activation: str | None = None,
        hidden_norm_epsilon: float | None = None,
        hidden_bias: bool = True,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self.hidden_activation = hidden_activation
        self.hidden_norm_epsilon = hidden_norm_epsilon
        self.hidden_bias = hidden_bias
        width = self._vector_width
        if hidden_activation:
            self.hidden = self._dense("hidden", width, hidden_activation, hidden_bias)
        if hidden_norm_epsilon:
            self.hidden_norm = keras.layers.LayerNormalization(
                epsilon=hidden_norm_epsilon,
                center=hidden_bias,
                dtype=self.dtype_policy,
                name="hidden_norm",
            )
            self.hidden_norm.build((None, width))

    @classmethod
    def _on_known_labels(
        cls, known: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """If the task has `labels`: how it goes on from a head that has the `known` settings.

        Returns the constructor's arguments, or None if `arguments` name none of that head's labels.
        """
        raise NotImplementedError

    @property
    def _given_labels(self) -> list[str]:
        """If the task has `labels`: the names by which its examples give them."""
        raise NotImplementedError

    def _before_head(self, x: Tensor) -> Tensor:
        x = self.hidden(x) if self.hidden_activation else x
        if not self.hidden_norm_epsilon:
            return x
        if len(x.shape) == 2:
            return self.hidden_norm(x)
        return unflatten_tokens(self.hidden_norm(flatten_tokens(x)), x)  # It is built for a matrix.

    def _through_head(self, x: Tensor) -> Tensor:
        return self.head(self._before_head(x))


class TextHeadTask(HeadTask):
    """Its head reads one vector for the whole text."""

    _model_settings = (*HeadTask._model_settings, "pooling")

    def _add_head(self, units: int, pooling: str) -> None:
        self._use_pooling(pooling)
        self.head = self._dense("head", units)

    def _compute(self, ids: Tensor, training: bool | None) -> Tensor:
        return self._through_head(self._pooled(ids, training, self.pooling))

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        if self.pairs is not False and text.count("\t") == 1:
            return [self.tokenizer.frame.join(*self._encode(text.split("\t")))], ""
        return super()._attention_source(text)

    def _after_pooling(self) -> dict[str, str] | None:
        hidden = {"hidden": self.hidden_activation} if self.hidden_activation else {}
        return None if self.hidden_norm_epsilon else hidden | {"head": "linear"}
