"""The networks behind the presets: each shape, with the paper's parts made from a few sizes."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.inputs.subwords import END_ID, PAD_ID
from keras_xformer.layers.base import check_rates, check_sizes
from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.norm_and_dropout import Dropout
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import (
    AssembledDecoder,
    AssembledEncoder,
    AssembledEncoderDecoder,
    Network,
    StackInput,
)
from keras_xformer.networks.stacks import Decoder, Encoder

SIZE_NAMES = (
    "vocabulary_size num_layers width num_heads intermediate_dim dropout normalize_first".split()
)


class PaperParts:
    """Makes an embedding, its sinusoidal positions and stacks. See `EncoderDecoder`."""

    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        width: int,
        num_heads: int,
        intermediate_dim: int,
        *,
        dropout: float = 0.1,
        normalize_first: bool = False,
        **keras_arguments: Any,
    ) -> None:
        check_sizes(vocabulary_size=vocabulary_size, num_layers=num_layers, width=width)
        self.vocabulary_size = vocabulary_size
        self.num_layers = num_layers
        self.width = width
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.normalize_first = normalize_first
        self.keras_arguments = keras_arguments
        self.dtype = dtype = keras_arguments.get("dtype")

        self.embedding = keras.layers.ReversibleEmbedding(
            vocabulary_size,
            width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            dtype=dtype,
            name="embedding",
        )
        positions = PositionalEncoding(input_scale=width**0.5, dtype=dtype)
        self.entry = StackInput(positions, dropout=dropout, dropout_class=Dropout, dtype=dtype)

    def encoder(self) -> Encoder:
        blocks = self._blocks(EncoderBlock, self.num_layers)
        encoder = Encoder(blocks, dtype=self.dtype, name="encoder")
        encoder.build((None, None, self.width))
        return encoder

    def decoder(self, num_layers: int, cross_attention: bool) -> Decoder:
        blocks = self._blocks(DecoderBlock, num_layers, cross_attention=cross_attention)
        return Decoder(blocks, dtype=self.dtype, name="decoder")

    def _blocks(self, kind: type, count: int, **options: Any) -> list[Any]:
        options |= {"dropout": self.dropout, "normalize_first": self.normalize_first}
        return [
            kind(self.num_heads, self.intermediate_dim, dtype=self.dtype, **options)
            for _ in range(count)
        ]

    def copy_sizes_to(self, network: Network) -> None:
        """They become its attributes, and so its config."""
        for name in SIZE_NAMES:
            setattr(network, name, getattr(self, name))


@register
class EncoderDecoder(AssembledEncoderDecoder):
    """Maps `[source_ids, target_ids]` to the logits of each next target token, as in the paper.

    One embedding serves the source, the target and the output.

    Args:
        vocabulary_size: The number of token ids. 0 pads.
        num_layers: The number of blocks in a stack.
        width: The size of each token's vector.
        num_heads: As for `EncoderBlock`, like the next three.
        intermediate_dim: The inner width of the feed-forward networks.
        dropout: Also applied to the sums of embeddings and positions.
        normalize_first: Pre-norm, not the paper's post-norm.
        num_decoder_layers: The decoder's depth, if it differs from the encoder's.
    """

    target_pad_id = PAD_ID
    _config_values, _config_layers = [*SIZE_NAMES, "num_decoder_layers"], []

    def __init__(self, *args: Any, num_decoder_layers: int | None = None, **kwargs: Any) -> None:
        check_sizes(num_decoder_layers=num_decoder_layers)
        parts = PaperParts(*args, **kwargs)
        super().__init__(
            parts.embedding,
            parts.entry,
            parts.encoder(),
            parts.entry,
            parts.decoder(num_decoder_layers or parts.num_layers, cross_attention=True),
            pad_id=PAD_ID,
            **parts.keras_arguments,
        )
        parts.copy_sizes_to(self)
        self.num_decoder_layers = num_decoder_layers
        self.build()


@register
class EncoderOnly(AssembledEncoder):
    """Maps ids to a vector for each token. Tokens after an end token are marked as a second text.

    It takes the sizes of `EncoderDecoder`, and `token_dropout`, the share of tokens whose embedding
    is dropped whole in training.
    """

    _config_values, _config_layers = [*SIZE_NAMES, "token_dropout"], []

    def __init__(self, *args: Any, token_dropout: float = 0.0, **kwargs: Any) -> None:
        check_rates(token_dropout=token_dropout)
        parts = PaperParts(*args, **kwargs)
        dropped = keras.layers.Dropout(token_dropout, (None, None, 1), dtype=parts.dtype)
        super().__init__(
            parts.embedding,
            parts.entry,
            parts.encoder(),
            pad_id=PAD_ID,
            dropped_tokens=dropped,
            **parts.keras_arguments,
        )
        parts.copy_sizes_to(self)
        self.token_dropout = token_dropout
        self.second_text = self.add_weight((parts.width,), "zeros", name="second_text")
        self.build()

    def _add_segments(self, x: Tensor, ids: Tensor) -> Tensor:
        ends = ops.cast(ops.equal(ids, END_ID), "int32")
        second = ops.cast(ops.cumsum(ends, axis=1) > ends, self.compute_dtype)
        return x + ops.expand_dims(second, 2) * self.second_text


@register
class DecoderOnly(AssembledDecoder):
    """Maps ids to the logits of each next token. It takes the sizes of `EncoderDecoder`."""

    pad_id = target_pad_id = PAD_ID
    _config_values, _config_layers = SIZE_NAMES, []

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        parts = PaperParts(*args, **kwargs)
        decoder = parts.decoder(parts.num_layers, cross_attention=False)
        super().__init__(parts.embedding, parts.entry, decoder, **parts.keras_arguments)
        parts.copy_sizes_to(self)
        self.build()
