"""From sound to the vectors that an encoder reads: a spectrogram, its masking, and convolutions."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.base import SequenceLayer, check_rates, check_sizes, width_of

FRAMES_PER_SECOND = 100
_FRAME_SECONDS = 0.025
_LEAST_RATE, _MOST_RATE = 1000, 192_000
_LEAST_POWER = 1e-10
_DECIBELS = 10 / math.log(10)  # For each unit of a power's natural logarithm.


@register
class LogMelSpectrogram(SequenceLayer):
    """Maps mono samples, `(batch, length)`, to `(batch, frames, num_bins)`, 100 frames a second.

    Zeros at the end of a row are padding. They change no frame, and the outputs carry a Keras mask
    that hides the frames which they add. The values lie around -1 to 1.

    It uses convolutions and no Fourier operator, so it is quick in every ONNX runtime.

    Args:
        num_bins: The number of mel filters, which cover all frequencies that the rate can hold.
        sample_rate: Samples in a second. It must be a multiple of 100.
        dynamic_range: What is more than so many decibels under a row's peak is raised to that.
        normalize: Whether a row's loudness is taken out, so that its peak is 1.
        num_samples: If given, each row is filled up to this length with silence, which is read like
            any sound and gets no mask. Whisper works this way, with `dynamic_range=80` and
            `normalize=False`.
    """

    _config_values = "num_bins sample_rate dynamic_range normalize num_samples".split()

    def __init__(
        self,
        num_bins: int = 80,
        sample_rate: int = 16000,
        *,
        dynamic_range: float = 60.0,
        normalize: bool = True,
        num_samples: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})  # Half precision would add noise.
        check_sizes(num_bins=num_bins, sample_rate=sample_rate, num_samples=num_samples)
        if sample_rate % FRAMES_PER_SECOND or not _LEAST_RATE <= sample_rate <= _MOST_RATE:
            raise ValueError(
                f"`sample_rate` must be a multiple of {FRAMES_PER_SECOND} from {_LEAST_RATE:,} to "
                f"{_MOST_RATE:,}, but is {sample_rate}."
            )
        if not dynamic_range > 0:
            raise ValueError(f"`dynamic_range` must be positive, but is {dynamic_range!r}.")
        self.num_bins = num_bins
        self.sample_rate = sample_rate
        self.dynamic_range = dynamic_range
        self.normalize = normalize
        self.num_samples = num_samples
        self._hop = sample_rate // FRAMES_PER_SECOND
        self._frame_length = 2 * round(sample_rate * _FRAME_SECONDS / 2)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 2:
            raise ValueError(
                f"Samples must have shape (batch, length), but have shape {tuple(input_shape)}. "
                "Take the mean of any channels."
            )

    def compute_output_shape(self, input_shape: Any = None, *_: Shape, **shapes: Shape) -> Shape:
        batch, length = super().compute_output_shape(input_shape, **shapes)
        length = self.num_samples or length
        return batch, length and -(-length // self._hop), self.num_bins

    def compute_mask(self, inputs: Tensor, previous_mask: Any = None) -> Tensor | None:
        """True up to the frame of the last sample that is not 0, and always for the first."""
        if self.num_samples:
            return None
        sizes = ops.pad(ops.abs(ops.cast(inputs, "float32")), ((0, 0), (0, self._hop - 1)))
        peaks = ops.squeeze(ops.max_pool(ops.expand_dims(sizes, 2), self._hop, self._hop), 2)
        sounds = ops.cast(peaks > 0, "int32")
        before = ops.cumsum(sounds, axis=1) - sounds
        is_first = ops.cumsum(ops.ones_like(sounds), axis=1) < 2
        return ops.logical_or(before < ops.sum(sounds, axis=1, keepdims=True), is_first)

    def call(self, inputs: Tensor) -> Tensor:
        power = self._power(ops.cast(inputs, "float32"))  # (batch, frames, frequencies)
        mel = ops.conv(power, mel_filters(self.num_bins, self.sample_rate, power.shape[-1])[None])
        is_real = self.compute_mask(inputs)
        if is_real is not None:
            is_real = ops.expand_dims(ops.cast(is_real, "float32"), 2)
            mel = mel * is_real
        peak = ops.max(mel, axis=(1, 2), keepdims=True)
        floor = ops.maximum(peak * 10 ** (-self.dynamic_range / 10), _LEAST_POWER)
        mel = ops.maximum(mel, floor)
        if self.normalize:
            loudest = ops.maximum(peak, floor)
            scaled = ops.log(mel / loudest) * (2 * _DECIBELS / self.dynamic_range) + 1
        else:
            scaled = ops.log(mel) * (_DECIBELS / 40) + 1
        return ops.cast(scaled if is_real is None else scaled * is_real, self.compute_dtype)

    def _power(self, samples: Tensor) -> Tensor:
        """Frame `t` is centred on sample `t * hop`. Past its ends, the sound is mirrored."""
        hop, half = self._hop, self._frame_length // 2
        basis = _fourier_basis(self._frame_length, hop)  # (hops in a frame, hop, 2 * frequencies)
        batch, length = ops.shape(samples)
        if self.num_samples:
            silence = ops.zeros((batch, self.num_samples - length), "float32")
            samples, length = ops.concatenate([samples, silence], axis=1), self.num_samples
        else:  # So that the end is the same with padding and without.
            samples = ops.pad(samples, ((0, 0), (0, 2 * half)))
        mirrored = ops.pad(samples, ((0, 0), (half, half)), mode="reflect")
        hops = (length + hop - 1) // hop + len(basis) - 1
        filled = ops.pad(mirrored, ((0, 0), (0, 2 * hop)))[:, : hops * hop]
        parts = ops.conv(ops.reshape(filled, (batch, hops, hop)), basis)
        squares = parts * parts
        return squares[:, :, : half + 1] + squares[:, :, half + 1 :]


def _fourier_basis(frame_length: int, hop: int) -> NDArray[np.float32]:
    """Cosines and then sines under a Hann window, as a convolution's kernel over rows of `hop`."""
    turns = np.arange(frame_length) / frame_length
    angles = 2 * np.pi * np.outer(turns, np.arange(frame_length // 2 + 1))
    basis = np.hstack([np.cos(angles), np.sin(angles)]) * np.sin(np.pi * turns)[:, None] ** 2
    basis = np.pad(basis, ((0, -frame_length % hop), (0, 0)))
    return basis.reshape(-1, hop, basis.shape[1]).astype(np.float32)


def mel_filters(num_bins: int, sample_rate: int, frequencies: int) -> NDArray[np.float32]:
    """`(frequencies, num_bins)`: triangles of equal area, evenly spaced on Slaney's mel scale.

    That scale is linear up to 1,000 Hz, which is 15 mels. Above, 27 mels are a factor of 6.4.
    """
    top = sample_rate / 2
    top_mel = top * 15 / 1000 if top < 1000 else 15 + 27 * math.log(top / 1000, 6.4)
    mels = np.linspace(0, top_mel, num_bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.linspace(0, top, frequencies)
    triangles = [
        np.interp(hertz, edges[i : i + 3], (0, 2 / (edges[i + 2] - edges[i]), 0))
        for i in range(num_bins)
    ]
    return np.stack(triangles, axis=1).astype(np.float32)


@register
class SpecAugment(SequenceLayer):
    """In training, sets random bands and stretches of a spectrogram to 0 (Park et al., 2019).

    Args:
        frequency_share: The most that one band covers of the bins.
        time_share: The most that one stretch covers of a row's frames, apart from its padding.
        count: How many bands each row gets, and how many stretches.
    """

    _config_values = "frequency_share time_share count".split()

    def __init__(
        self, frequency_share: float = 0.15, time_share: float = 0.1, count: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_rates(frequency_share=frequency_share, time_share=time_share)
        check_sizes(count=count)
        self.frequency_share = frequency_share
        self.time_share = time_share
        self.count = count
        self.seed_generator = keras.random.SeedGenerator()

    def build(self, input_shape: Shape) -> None:
        width_of(input_shape)

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        if not training:
            return inputs
        _, frames, bins = ops.shape(inputs)
        real = ops.cast(ops.ones_like(inputs[:, :, 0]) if mask is None else mask, "float32")
        lengths = ops.sum(real, axis=1)
        in_time = self._kept(frames, lengths, self.time_share)
        in_frequency = self._kept(bins, lengths * 0 + bins, self.frequency_share)
        return inputs * ops.expand_dims(in_time, 2) * ops.expand_dims(in_frequency, 1)

    def _kept(self, size: int | Tensor, lengths: Tensor, share: float) -> Tensor:
        """`(batch, size)`: 0 in some runs that lie within each row's length, and elsewhere 1."""
        shape, lengths = (2, ops.shape(lengths)[0], self.count, 1), ops.reshape(lengths, (-1, 1, 1))
        draws = keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)
        widths = draws[0] * share * lengths
        places = ops.cast(ops.arange(size, dtype="int32"), "float32") - draws[1] * (
            lengths - widths
        )
        is_kept = ops.all(ops.logical_or(places < 0, places >= widths), axis=1)
        return ops.cast(is_kept, self.compute_dtype)


@register
class FrameConvolution(SequenceLayer):
    """A convolution over three frames, and a GELU. It passes a padding mask on, as Keras's do not.

    Inputs have shape `(batch, frames, channels)`. Masked frames are read as zeros.

    Args:
        width: The channels of its outputs.
        stride: It gives one frame for so many, rounded up.
    """

    _config_values = ("width", "stride")

    def __init__(self, width: int, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_sizes(width=width, stride=stride)
        self.width = width
        self.stride = stride

    def build(self, input_shape: Shape) -> None:
        shape = (3, width_of(input_shape), self.width)
        self.kernel = self.add_weight(shape, "glorot_uniform", name="kernel")
        self.bias = self.add_weight((self.width,), "zeros", name="bias")

    def compute_output_shape(self, input_shape: Any = None, *_: Shape, **shapes: Shape) -> Shape:
        batch, frames, _channels = super().compute_output_shape(input_shape, **shapes)
        return batch, frames and -(-frames // self.stride), self.width

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return None if previous_mask is None else previous_mask[:, :: self.stride]

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            inputs = inputs * ops.expand_dims(ops.cast(mask, inputs.dtype), 2)
        # Keras's "same" would pad by whether the padded length is even.
        padded = ops.pad(inputs, ((0, 0), (1, 1), (0, 0)))
        return ops.gelu(ops.conv(padded, self.kernel, self.stride) + self.bias, approximate=False)
