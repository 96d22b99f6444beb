"""The network of "Attention Is All You Need", and its presets."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.layers import DecoderBlock, EncoderBlock, PositionalEncoding
from keras_xformer.layers.arguments import check_sizes
from keras_xformer.layers.tokens import flatten_tokens, unflatten_tokens
from keras_xformer.models.stacks import Decoder, Encoder

_BASE = {"num_layers": 6, "width": 512, "num_heads": 8, "intermediate_dim": 2048, "dropout": 0.1}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "num_layers": 4,
        "width": 128,
        "num_heads": 4,
        "intermediate_dim": 256,
        "dropout": 0.1,
        "normalize_first": True,
    },
    "base": _BASE,
    "big": {**_BASE, "width": 1024, "num_heads": 16, "intermediate_dim": 4096, "dropout": 0.3},
}


@register
class EncoderDecoder(keras.Model):
    """Maps `[source_ids, target_ids]`, in which 0 pads, to the logits of each next target token.

    One embedding serves the source, the target and the output. Positions are sinusoidal.

    Args:
        vocabulary_size: The number of token ids.
        num_layers: The number of blocks in the encoder, and in the decoder.
        width: The size of each token's vector.
        num_heads: As for `EncoderBlock`, like the next three.
        intermediate_dim: The inner width of the feed-forward networks.
        dropout: Also applied to the sums of embeddings and positions.
        normalize_first: Pre-norm, not the paper's post-norm.
        num_decoder_layers: The decoder's depth, if it differs from the encoder's.
    """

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
        num_decoder_layers: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(
            vocabulary_size=vocabulary_size,
            num_layers=num_layers,
            width=width,
            num_decoder_layers=num_decoder_layers,
        )
        self.vocabulary_size = vocabulary_size
        self.num_layers = num_layers
        self.width = width
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.normalize_first = normalize_first
        self.num_decoder_layers = num_decoder_layers

        policy = self.dtype_policy

        def blocks(kind: type, count: int) -> list[Any]:
            options = {"dropout": dropout, "normalize_first": normalize_first, "dtype": policy}
            return [kind(num_heads, intermediate_dim, **options) for _ in range(count)]

        self.encoder = Encoder(blocks(EncoderBlock, num_layers), dtype=policy, name="encoder")
        self.decoder = Decoder(
            blocks(DecoderBlock, num_decoder_layers or num_layers), dtype=policy, name="decoder"
        )
        self.embedding = keras.layers.ReversibleEmbedding(
            vocabulary_size,
            width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            dtype=policy,
            name="embedding",
        )
        self.embedding_positions = PositionalEncoding(input_scale=width**0.5, dtype=policy)
        self.embedding_dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (None, None, self.width)
        self.embedding.build()
        self.embedding_positions.build(shape)
        self.encoder.build(shape)
        self.decoder.build(shape, shape)

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source_ids, target_ids = inputs
        context, source_mask = self._encode(source_ids, training)
        x = self.decoder(
            self._embed(target_ids, training),
            context,
            inputs_mask=ops.not_equal(target_ids, 0),
            context_mask=source_mask,
            training=training,
        )
        return self._logits(x)

    def start_decoding(
        self, source_ids: Tensor, rows: int | Tensor, capacity: int | None = None
    ) -> tuple[Any, Any]:
        """Encode the sources. Returns the `memory` and the empty `cache` for `decode_step`.

        Args:
            source_ids: `(batch, length)`.
            rows: How many targets will be decoded: the same number for each source.
            capacity: The number of target tokens to preallocate for, if shapes must not change.
        """
        context, source_mask = self._encode(source_ids, False)
        memory = (self.decoder.project_context(context), source_mask)
        return memory, self.decoder.empty_cache(rows, capacity)

    def decode_step(
        self, target_ids: Tensor, position: int | Tensor, memory: Any, cache: Any
    ) -> tuple[Tensor, Any]:
        """The logits of new tokens that follow `position` cached ones, and the updated cache."""
        context, source_mask = memory
        x = self._embed(target_ids, False, position)
        x, cache = self.decoder.step(x, cache, position, context, context_mask=source_mask)
        return self._logits(x), cache

    def attention_weights(self, inputs: tuple[Tensor, Tensor]) -> dict[str, list[Tensor]]:
        """Each block's weights, under `"encoder"`, `"decoder"` and `"cross"`."""
        source_ids, target_ids = inputs
        context, source_mask = self._encode(source_ids, False)
        decoder = self.decoder.attention_weights(
            self._embed(target_ids, False),
            context,
            mask=ops.not_equal(target_ids, 0),
            context_mask=source_mask,
        )
        source = self._embed(source_ids, False)
        return {
            "encoder": self.encoder.attention_weights(source, mask=source_mask),
            "decoder": [block["self"] for block in decoder],
            "cross": [block["cross"] for block in decoder],
        }

    def _embed(self, ids: Tensor, training: bool | None, position: int | Tensor = 0) -> Tensor:
        x = self.embedding_positions(self.embedding(ids), position=position)
        return self.embedding_dropout(x, training=training)

    def _encode(self, ids: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        mask = ops.not_equal(ids, 0)
        return self.encoder(self._embed(ids, training), inputs_mask=mask, training=training), mask

    def _logits(self, x: Tensor) -> Tensor:
        return unflatten_tokens(self.embedding(flatten_tokens(x), reverse=True), x)

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.layers.Layer.get_config(self),
            "vocabulary_size": self.vocabulary_size,
            "num_layers": self.num_layers,
            "width": self.width,
            "num_heads": self.num_heads,
            "intermediate_dim": self.intermediate_dim,
            "dropout": self.dropout,
            "normalize_first": self.normalize_first,
            "num_decoder_layers": self.num_decoder_layers,
        }
