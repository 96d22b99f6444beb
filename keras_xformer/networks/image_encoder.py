"""An encoder of images, and its two front ends: a checkpoint's patches, and a preset's stem."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Tensor, kernels, register
from keras_xformer.layers.base import Configured, check_sizes
from keras_xformer.layers.blocks import EncoderBlock
from keras_xformer.layers.norm_and_dropout import Dropout
from keras_xformer.networks.shapes import AssembledEncoder, StackInput
from keras_xformer.networks.stacks import Encoder

_LEAST_FILTERS = 32
_CUBIC = -0.75  # The shape of PyTorch's bicubic kernel.


class ImageEmbedding(Configured, keras.layers.Layer):
    """Maps pixels of 0 to 255 to a vector for each patch, row by row, with its position added.

    Attributes:
        image_shape: The height, width and channels that it takes.
        output_dim: The size of each vector.
        patch_size: The side of a patch, in pixels.
        grid: The rows and the columns of patches.
        leading_tokens: How many vectors come before those of the patches.
    """

    grid: tuple[int, int]
    leading_tokens = 0

    def __init__(
        self, image_shape: Sequence[int], output_dim: int, patch_size: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(width=output_dim, patch_size=patch_size)
        self.image_shape = tuple(image_shape)
        self.output_dim = output_dim
        self.patch_size = patch_size

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], self.leading_tokens + math.prod(self.grid), self.output_dim


@register
class PatchEmbedding(ImageEmbedding):
    """ViT's: a class token, and then one projection of each patch.

    It takes the arguments of `ImageEmbedding`, and these:

    Args:
        scales: With `offsets`, each channel becomes `pixel * scale + offset`.
        offsets: One for each channel.
        trained_grid: The side of the square of positions, which is resized to `grid`.
        has_mask_token: Whether it keeps the vector that stood for hidden patches in pretraining.
    """

    leading_tokens = 1
    _config_values = """
        image_shape output_dim patch_size scales offsets trained_grid has_mask_token
    """.split()

    def __init__(
        self,
        *args: Any,
        scales: Sequence[float],
        offsets: Sequence[float],
        trained_grid: int,
        has_mask_token: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.scales, self.offsets = tuple(scales), tuple(offsets)
        self.trained_grid = trained_grid
        self.has_mask_token = has_mask_token
        self.grid = self.image_shape[0] // self.patch_size, self.image_shape[1] // self.patch_size

    def build(self, input_shape: Any = None) -> None:
        """The weights have a checkpoint's shapes. As with any kernel, its axes are reversed."""
        size, width, count = self.patch_size, self.output_dim, 1 + self.trained_grid**2
        shape = (size, size, self.image_shape[2], width)  # Columns come before rows.
        self.kernel = self.add_weight(shape, "zeros", name="kernel")
        self.bias = self.add_weight((width,), "zeros", name="bias")
        self.class_token = self.add_weight((1, 1, width), "zeros", name="class_token")
        self.positions = self.add_weight((1, count, width), "zeros", name="positions")
        if self.has_mask_token:
            self.mask_token = self.add_weight((1, width), "zeros", trainable=False, name="mask")

    def call(self, pixels: Tensor, training: bool | None = None) -> Tensor:
        (rows, columns), size, channels = self.grid, self.patch_size, self.image_shape[2]
        x = ops.cast(pixels[:, : rows * size, : columns * size], "float32")
        x = ops.cast(x * _constant(self.scales) + _constant(self.offsets), self.compute_dtype)
        x = ops.reshape(x, (-1, size, columns, size, channels))  # A row of patches in each.
        patches = ops.reshape(ops.transpose(x, (0, 2, 3, 1, 4)), (-1, size * size * channels))
        x = kernels.matmul(patches, ops.reshape(self.kernel, (-1, self.output_dim)), training)
        x = ops.reshape(x + self.bias, (-1, rows * columns, self.output_dim))
        first = ops.zeros_like(x[:, :1]) + self.class_token + self.positions[:, :1]
        return ops.concatenate([first, x + self._patch_positions()], axis=1)

    def _patch_positions(self) -> Tensor:
        table, side, width = self.positions[:, 1:], self.trained_grid, self.output_dim
        if self.grid == (side, side):
            return table
        down, across = (_constant(bicubic_weights(side, size)) for size in self.grid)
        table = ops.matmul(down, ops.reshape(ops.cast(table, "float32"), (side, side * width)))
        by_column = ops.transpose(ops.reshape(table, (-1, side, width)), (1, 0, 2))
        table = ops.matmul(across, ops.reshape(by_column, (side, -1)))
        table = ops.transpose(ops.reshape(table, (self.grid[1], -1, width)), (1, 0, 2))
        return ops.cast(ops.reshape(table, (1, -1, width)), self.compute_dtype)


def bicubic_weights(size: int, new_size: int) -> NDArray[np.float64]:
    """`(new_size, size)`: resizes an axis as PyTorch's `interpolate` does, without antialiasing."""
    places = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    neighbours = np.floor(places).astype(int) + np.arange(-1, 3)
    gap = np.abs(places - neighbours)
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1
    far = _CUBIC * (gap - 1) * (gap - 2) ** 2
    is_at = neighbours.clip(0, size - 1)[..., None] == np.arange(size)
    return np.asarray((np.where(gap <= 1, near, far)[..., None] * is_at).sum(axis=1))


def _constant(values: Any) -> Tensor:
    return ops.convert_to_tensor(np.asarray(values, "float32"))


@register
class ConvolutionalStem(ImageEmbedding):
    """Convolutions that each halve the image, so `patch_size` is a power of 2.

    From scratch, a transformer learns far sooner after these than after one projection of each
    patch (Xiao et al., 2021, "Early Convolutions Help Transformers See Better").
    """

    _config_values = ("image_shape", "output_dim", "patch_size")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (height, width, _), size = self.image_shape, self.patch_size
        self.grid = math.ceil(height / size), math.ceil(width / size)
        least = min(_LEAST_FILTERS, self.output_dim)
        self.convolutions = [
            keras.layers.Conv2D(
                max(self.output_dim >> later, least),
                3,
                strides=2,
                padding="same",
                data_format="channels_last",
                activation="relu",
                kernel_initializer="he_uniform",
                dtype=self.dtype_policy,
            )
            for later in reversed(range(size.bit_length() - 1))
        ]

    def build(self, input_shape: Any = None) -> None:
        shape = (None, *self.image_shape)
        for convolution in self.convolutions:
            convolution.build(shape)
            shape = convolution.compute_output_shape(shape)
        size, spread = (
            (math.prod(self.grid), self.output_dim),
            keras.initializers.RandomNormal(0, 0.2),
        )
        self.positions = self.add_weight(size, spread, name="embeddings")

    def call(self, pixels: Tensor) -> Tensor:
        x = ops.cast(pixels, self.compute_dtype) / 127.5 - 1
        for convolution in self.convolutions:
            x = convolution(x)
        return ops.reshape(x, (-1, *self.positions.shape)) + self.positions


@register
class ImageEncoder(AssembledEncoder):
    """Maps pixels of 0 to 255, `(batch, height, width, channels)`, to a vector for each token.

    Args:
        embedding: An `ImageEmbedding`, which says what the tokens are.
        entry: What follows it.
        encoder: The stack.
    """

    _config_values, _config_layers = [], ["embedding", "entry", "encoder"]

    def __init__(
        self, embedding: ImageEmbedding, entry: StackInput, encoder: Encoder, **kwargs: Any
    ) -> None:
        super().__init__(embedding, entry, encoder, pad_id=None, **kwargs)

    @classmethod
    def of_sizes(
        cls,
        image_shape: Sequence[int],
        num_layers: int,
        width: int,
        num_heads: int,
        intermediate_dim: int,
        dropout: float,
        dtype: Any = None,
    ) -> "ImageEncoder":
        """A preset's: a stem, and pre-norm blocks on about 64 patches at most, or 256 if wide."""
        side = math.sqrt(image_shape[0] * image_shape[1]) / (8 if width < 256 else 16)
        patch_size = 2 ** max(math.ceil(math.log2(side)), 1)
        options: dict[str, Any] = {"dropout": dropout, "dtype": dtype}
        blocks = [
            EncoderBlock(num_heads, intermediate_dim, normalize_first=True, **options)
            for _ in range(num_layers)
        ]
        return cls(
            ConvolutionalStem(image_shape, width, patch_size, dtype=dtype, name="embedding"),
            StackInput(dropout_class=Dropout, **options),
            Encoder(blocks, dtype=dtype, name="encoder"),
            dtype=dtype,
        )

    def _front_end(self, pixels: Tensor, training: bool | None) -> tuple[Tensor, None]:
        return self.entry.run(self.embedding(pixels, training=training), training), None
