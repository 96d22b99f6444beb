"""The encoder-decoders that read sound: Whisper's, from given parts, and that of the presets."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.inputs.subwords import PAD_ID
from keras_xformer.layers.audio import FrameConvolution, LogMelSpectrogram, SpecAugment
from keras_xformer.layers.base import build_once
from keras_xformer.layers.norm_and_dropout import Dropout
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import AssembledEncoderDecoder, StackInput
from keras_xformer.networks.sized import SIZE_NAMES, PaperParts
from keras_xformer.networks.stacks import Decoder, Encoder


@register
class AssembledSpeechEncoderDecoder(AssembledEncoderDecoder):
    """Maps `[samples, target_ids]` to the logits of each next target token.

    Args:
        embedding: For the target and the output. The next four are as in its base class.
        spectrogram: What reads the samples.
        convolutions: They lead from the spectrogram to `source_entry`.
        augmentation: What comes between the two in training.
    """

    id_inputs = ()  # type: ignore[assignment]
    _config_values = ["output_scale", "use_output_bias"]  # noqa: RUF012
    _config_layers = [  # noqa: RUF012
        *AssembledEncoderDecoder._config_layers,
        *("spectrogram", "convolutions", "augmentation"),
    ]

    def __init__(
        self,
        embedding: keras.layers.ReversibleEmbedding,
        source_entry: StackInput,
        encoder: Encoder,
        target_entry: StackInput,
        decoder: Decoder,
        *,
        spectrogram: LogMelSpectrogram,
        convolutions: Sequence[FrameConvolution],
        augmentation: SpecAugment | None = None,
        **kwargs: Any,
    ) -> None:
        parts = embedding, source_entry, encoder, target_entry, decoder
        super().__init__(*parts, pad_id=0, **kwargs)
        self.autocast = False  # The samples stay in float32.
        self.spectrogram = spectrogram
        self.augmentation = augmentation
        self.convolutions = list(convolutions)
        shape: Any = (None, None)
        for layer in self._frame_layers():
            build_once(layer, shape)
            shape = layer.compute_output_shape(shape)
        self.source_length = shape[1]

    def _frame_layers(self) -> list[Any]:
        layers = self.spectrogram, self.augmentation, *self.convolutions
        return [layer for layer in layers if layer is not None]

    def _front_end(self, samples: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        x, mask = self.spectrogram(samples), self.spectrogram.compute_mask(samples)
        if self.augmentation is not None:
            x = self.augmentation(x, mask=mask, training=training)
        for convolution in self.convolutions:
            x, mask = convolution(x, mask=mask), convolution.compute_mask(x, mask)
        if mask is None:
            mask = ops.ones((ops.shape(x)[0], self.source_length), "bool")
        return self.source_entry.run(x, training), mask


@register
class SpeechEncoderDecoder(AssembledSpeechEncoderDecoder):
    """Maps `[samples, target_ids]` to logits. Its encoder reads 25 vectors for each second.

    It takes the sizes of `EncoderDecoder`, and the `sample_rate`. In training it masks its
    spectrogram with `SpecAugment`.
    """

    target_pad_id = PAD_ID
    _config_values, _config_layers = [*SIZE_NAMES, "sample_rate"], []

    def __init__(self, *args: Any, sample_rate: int = 16000, **kwargs: Any) -> None:
        parts = PaperParts(*args, **kwargs)
        # Scaled up as embeddings are, the frames would drown their positions.
        positions = PositionalEncoding(dtype=parts.dtype)
        super().__init__(
            parts.embedding,
            StackInput(positions, None, parts.dropout, Dropout, dtype=parts.dtype),
            parts.encoder(),
            parts.entry,
            parts.decoder(parts.num_layers, cross_attention=True),
            spectrogram=LogMelSpectrogram(sample_rate=sample_rate, dtype=parts.dtype),
            convolutions=[FrameConvolution(parts.width, 2, dtype=parts.dtype) for _ in range(2)],
            augmentation=SpecAugment(dtype=parts.dtype),
            **parts.keras_arguments,
        )
        parts.copy_sizes_to(self)
        self.sample_rate = sample_rate
        self.build()
