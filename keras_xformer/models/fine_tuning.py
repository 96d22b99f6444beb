"""Which of a task's weights train, and in what form: freezing, LoRA and Keras's quantisation."""

from typing import Any

import keras

from keras_xformer.layers.base import check_sizes
from keras_xformer.layers.projection import Projection, projections


class FineTuningMethods(keras.Model):
    """The part of `Task` that changes a trained model for further training."""

    fine_tuning_rate: float | None = None  # A checkpoint's default peak rate.
    has_new_head = False
    lora_rank: int | None = None
    lora_alpha: float | None = None

    def _encoder_parts(self) -> list[keras.Layer]:
        """What `freeze_encoder` freezes."""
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
        self.__dict__.pop("_compiled_methods", None)  # They were traced without the adapters.

    def _check_not_compiled(self, method: str) -> None:
        if self.compiled:
            raise ValueError(f"Call `{method}` before `compile`, or load with `compile=False`.")

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `quantize`, in place, as in `quantize("int8")`. The optimizer starts afresh.

        For a file to serve, leave the model as it is and use `export(quantize="int8")`.
        """
        report = super().quantize(*args, **kwargs)
        self.__dict__.pop("_compiled_methods", None)
        if self.compiled:  # Its state is that of weights which are gone.
            self.compile_from_config(self.get_compile_config())
        return report
