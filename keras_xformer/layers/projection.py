"""The dense layer inside the blocks, which can carry a LoRA adapter."""

import functools
from typing import Any

import keras
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Tensor, kernels
from keras_xformer.backend.private import layers_of
from keras_xformer.layers.base import DENSE_ARGUMENTS


class Projection(keras.layers.Dense):
    """A `Dense` with no activation, whose adapter stays apart from its kernel.

    Keras adds the two in every call, so it computes the whole kernel's gradient. It also merges
    them on saving and zeroes both factors on loading, after which the adapter cannot learn.
    """

    @classmethod
    def between(
        cls, width: int, units: int, owner: Any, name: str, use_bias: bool | None = None
    ) -> "Projection":
        """A built one, with its owner's bias, precision, initializers and regularizers."""
        use_bias = owner.use_bias if use_bias is None else use_bias
        options = dense_arguments(owner) | {"use_bias": use_bias, "dtype": owner.dtype_policy}
        for key in ("kernel_initializer", "bias_initializer"):
            # A copy, because one initializer gives the same values each time that it is called.
            if isinstance(shared := options[key], keras.Initializer):
                options[key] = shared.clone()
        projection = cls(units, name=name, **options)
        projection.build((None, None, width))
        return projection

    @property
    def base_kernel(self) -> keras.Variable:
        """The kernel without its adapter."""
        return next(weight for weight in self.weights if weight.name == "kernel")

    def merged_kernel(self) -> Tensor:
        """The kernel with its adapter added, in float32."""
        parts = (self.base_kernel, self.lora_kernel_a, self.lora_kernel_b)
        kernel, down, up = (ops.cast(part.value, "float32") for part in parts)
        return kernel + ops.matmul(down, up) * (self.lora_alpha / self.lora_rank)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (self.lora_enabled or kernels.takes_shortcuts(training)):
            return super().call(inputs)
        matmul = functools.partial(kernels.matmul, training=training)
        outputs = matmul(inputs, self.base_kernel if self.lora_enabled else self.kernel)
        if self.lora_enabled:
            # Keras makes the factors float32 whatever the policy.
            down, up = (ops.cast(x, inputs.dtype) for x in (self.lora_kernel_a, self.lora_kernel_b))
            narrow = matmul(inputs, down) * (self.lora_alpha / self.lora_rank)
            outputs = outputs + matmul(narrow, up)
        return ops.add(outputs, self.bias) if self.use_bias else outputs

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        """Keras skips subclasses of `Dense`. This one differs from it only with an adapter."""
        super().quantize(mode, type_check=self.lora_enabled, config=config)

    def save_own_variables(self, store: Any) -> None:
        (keras.Layer if self.lora_enabled else keras.layers.Dense).save_own_variables(self, store)

    def load_own_variables(self, store: Any) -> None:
        (keras.Layer if self.lora_enabled else keras.layers.Dense).load_own_variables(self, store)


def dense_arguments(owner: Any) -> dict[str, Any]:
    """The layer's initializers and regularizers, to pass on."""
    return {name: getattr(owner, name) for name in DENSE_ARGUMENTS}


def projections(model: keras.Layer) -> list[Projection]:
    """The dense layers inside our layers, in a fixed order."""
    return [layer for layer in layers_of(model) if isinstance(layer, Projection)]


def without_adapters(model: keras.Layer) -> list[keras.Variable]:
    """Its weights, apart from those of LoRA adapters."""
    adapted = [layer for layer in projections(model) if layer.lora_rank]
    factors = {id(x) for layer in adapted for x in (layer.lora_kernel_a, layer.lora_kernel_b)}
    return [weight for weight in model.weights if id(weight) not in factors]


def merged_values(model: keras.Layer) -> dict[int, NDArray[Any]]:
    """By `id`, the values of those weights, with the adapters added and half precision widened."""
    adapted = {id(x.base_kernel): x for x in projections(model) if x.lora_enabled}
    values = {}
    for weight in without_adapters(model):
        value = adapted[id(weight)].merged_kernel() if id(weight) in adapted else weight.value
        is_half = weight.dtype in ("float16", "bfloat16")
        values[id(weight)] = ops.convert_to_numpy(ops.cast(value, "float32") if is_half else value)
    return values


def flatten_tokens(x: Tensor) -> Tensor:
    """`(batch, length, width)` to `(batch * length, width)`, for a projection.

    With three axes of unknown size, TensorFlow wraps each matmul in a dozen shape operations, which
    slow down tracing, training and every export.
    """
    return ops.reshape(x, (-1, x.shape[-1]))


def unflatten_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    """Back to the batch and length of `like`."""
    batch, length, _ = ops.shape(like)
    return ops.reshape(tokens, (batch, length, tokens.shape[-1]))
