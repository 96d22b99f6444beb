"""Choosing which of a task's weights `fit` changes, and how fast."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_xformer.backend import layers_of
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.layers.projection import Projection

# Adapters start at zero, and need a higher rate than the weights that they stand in for.
_LORA_SPEEDUP = 10

# The default peak rate of a new head on a checkpoint, which has much further to go than the rest.
_HEAD_RATE = 0.003


class FineTuning:
    """Part of every task. What is chosen here is saved with the model."""

    network: keras.Model
    compiled: bool

    fine_tuning_rate: float | None = None  # A checkpoint's default peak rate.
    lora_rank: int | None = None
    lora_alpha: float | None = None
    has_new_head = False

    def _encoder_parts(self) -> list[keras.Layer]:
        return []

    @property
    def encoder_frozen(self) -> bool:
        """Whether it is as `freeze_encoder` leaves it."""
        parts = self._encoder_parts()
        return bool(parts) and not any(weight.trainable for x in parts for weight in x.weights)

    def freeze_encoder(self) -> None:
        """Train only the head or, in a translator, the decoder. Call it before `compile`."""
        self._check_not_compiled("freeze_encoder")
        if not self._encoder_parts():
            raise ValueError("This model has no encoder to freeze. Try LoRA.")
        if self.lora_rank:
            raise ValueError(
                "That would freeze the LoRA adapters too. Call it before `enable_lora`."
            )
        for part in self._encoder_parts():
            # A loaded part may say that it is frozen while its sublayers are not, and TensorFlow
            # skips an assignment that changes nothing.
            part.trainable = True
            part.trainable = False

    def enable_lora(self, rank: int = 8, alpha: float | None = None) -> None:
        """Freeze the network, and train a low-rank update of each projection in its blocks.

        A head is still trained whole. Call it before `compile`. A `.keras` file keeps the updates
        apart, so that training can go on, and an export has them merged.

        Args:
            rank: That of each update.
            alpha: The updates are multiplied by `alpha / rank`. By default twice the rank.
        """
        check_sizes(rank=rank)
        self._check_not_compiled("enable_lora")
        if self.lora_rank:
            raise ValueError(f"The model has LoRA adapters already, of rank {self.lora_rank}.")
        alpha = 2 * rank if alpha is None else alpha
        if not alpha > 0:
            raise ValueError(f"`alpha` must be positive, but is {alpha!r}.")
        adapted = [layer for layer in projections(self.network) if layer.trainable]
        if not adapted:
            raise ValueError("LoRA needs a network with blocks of ours that are not frozen.")
        self._adapt(adapted, rank, alpha)

    def _adapt(self, layers: list[Projection], rank: int, alpha: float) -> None:
        for weight in self.network.weights:
            weight.trainable = False
        for layer in layers:
            layer.enable_lora(rank, alpha)
        self.lora_rank, self.lora_alpha = rank, alpha

    def _check_not_compiled(self, method: str) -> None:
        if self.compiled:
            raise ValueError(f"Call `{method}` before `compile`, or load with `compile=False`.")

    def _tuning_rate(self) -> float | None:
        rate = self.fine_tuning_rate
        return rate and rate * (_LORA_SPEEDUP if self.lora_rank else 1)

    def _head_boost(self) -> float:
        """How many times faster than the rest the head learns."""
        rate = self._tuning_rate()
        return max(_HEAD_RATE / rate, 1.0) if rate and self.has_new_head else 1.0

    def _fine_tuning_config(self) -> dict[str, Any]:
        adapted = [i for i, layer in enumerate(projections(self.network)) if layer.lora_enabled]
        return {
            "rate": self.fine_tuning_rate,
            "new_head": self.has_new_head,
            "frozen": self.encoder_frozen,
            "lora": [adapted, self.lora_rank, self.lora_alpha] if self.lora_rank else None,
        }

    def _restore_fine_tuning(
        self,
        rate: float | None = None,
        new_head: bool = False,
        frozen: bool = False,
        lora: Any = None,
    ) -> None:
        self.fine_tuning_rate, self.has_new_head = rate, new_head
        if frozen:
            self.freeze_encoder()
        if lora:
            layers = list(projections(self.network))
            self._adapt([layers[i] for i in lora[0]], *lora[1:])


def projections(model: keras.Layer) -> Iterator[Projection]:
    """The dense layers inside our layers, in a fixed order."""
    return (layer for layer in layers_of(model) if isinstance(layer, Projection))
