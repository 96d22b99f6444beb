"""The networks behind the presets: an encoder-decoder, an encoder, and a decoder."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.layers import DecoderBlock, EncoderBlock, PositionalEncoding
from keras_xformer.layers.arguments import check_rates, check_sizes
from keras_xformer.layers.tokens import flatten_tokens, unflatten_tokens
from keras_xformer.models.stacks import Decoder, Encoder
from keras_xformer.text.subwords import END_ID


class Network(keras.Model):
    """An embedding with sinusoidal positions, and stacks of blocks. It is built when created.

    Args:
        vocabulary_size: The number of token ids. 0 pads.
        num_layers: The number of blocks in a stack.
        width: The size of each token's vector.
        num_heads: As for `EncoderBlock`, like the next three.
        intermediate_dim: The inner width of the feed-forward networks.
        dropout: Also applied to the sums of embeddings and positions.
        normalize_first: Pre-norm, not the paper's post-norm.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(vocabulary_size=vocabulary_size, num_layers=num_layers, width=width)
        self.vocabulary_size = vocabulary_size
        self.num_layers = num_layers
        self.width = width
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.normalize_first = normalize_first

        policy = self.dtype_policy
        self.embedding = keras.layers.ReversibleEmbedding(
            vocabulary_size,
            width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            dtype=policy,
            name="embedding",
        )
        self.embedding_positions = PositionalEncoding(input_scale=width**0.5, dtype=policy)
        self.embedding_dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.embedding.build()
        self.embedding_positions.build((None, None, width))

    def build(self, input_shape: Any = None) -> None:
        """Each part is built as it is created."""

    def _encoder(self) -> Encoder:
        blocks = self._blocks(EncoderBlock, self.num_layers)
        encoder = Encoder(blocks, dtype=self.dtype_policy, name="encoder")
        encoder.build((None, None, self.width))
        return encoder

    def _decoder(self, num_layers: int, cross_attention: bool) -> Decoder:
        blocks = self._blocks(DecoderBlock, num_layers, cross_attention=cross_attention)
        decoder = Decoder(blocks, dtype=self.dtype_policy, name="decoder")
        shape = (None, None, self.width)
        decoder.build(shape, shape if cross_attention else None)
        return decoder

    def _blocks(self, kind: type, count: int, **options: Any) -> list[Any]:
        options |= {"dropout": self.dropout, "normalize_first": self.normalize_first}
        return [
            kind(self.num_heads, self.intermediate_dim, dtype=self.dtype_policy, **options)
            for _ in range(count)
        ]

    def _place(self, x: Tensor, training: bool | None, position: int | Tensor = 0) -> Tensor:
        x = self.embedding_positions(x, position=position)
        return self.embedding_dropout(x, training=training)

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
        }


@register
class EncoderDecoder(Network):
    """Maps `[source_ids, target_ids]` to the logits of each next target token, as in the paper.

    One embedding serves the source, the target and the output. It takes the arguments of `Network`,
    and `num_decoder_layers` if the decoder's depth differs from the encoder's.
    """

    def __init__(self, *args: Any, num_decoder_layers: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(num_decoder_layers=num_decoder_layers)
        self.num_decoder_layers = num_decoder_layers
        self.encoder = self._encoder()
        self.decoder = self._decoder(num_decoder_layers or self.num_layers, cross_attention=True)
        self.build()

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source_ids, target_ids = inputs
        context, source_mask = self._encode(source_ids, training)
        x = self.decoder(
            self._place(self.embedding(target_ids), training),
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
        x = self._place(self.embedding(target_ids), False, position)
        x, cache = self.decoder.step(x, cache, position, context, context_mask=source_mask)
        return self._logits(x), cache

    def _encode(self, ids: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        x, mask = self._place(self.embedding(ids), training), ops.not_equal(ids, 0)
        return self.encoder(x, inputs_mask=mask, training=training), mask

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_decoder_layers": self.num_decoder_layers}


@register
class EncoderOnly(Network):
    """Maps ids to a vector for each token. Tokens after an end token are marked as a second text.

    It takes the arguments of `Network`, and `token_dropout`, the share of tokens whose embedding is
    dropped whole in training.
    """

    def __init__(self, *args: Any, token_dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_rates(token_dropout=token_dropout)
        self.token_dropout = token_dropout
        self.dropped_tokens = keras.layers.Dropout(
            token_dropout, noise_shape=(None, None, 1), dtype=self.dtype_policy
        )
        self.second_text = self.add_weight((self.width,), "zeros", name="second_text")
        self.encoder = self._encoder()
        self.build()

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        ends = ops.cast(ops.equal(ids, END_ID), "int32")
        second = ops.cast(ops.cumsum(ends, axis=1) > ends, self.compute_dtype)
        x = self.dropped_tokens(self.embedding(ids), training=training)
        x = self._place(x + ops.expand_dims(second, 2) * self.second_text, training)
        return self.encoder(x, inputs_mask=ops.not_equal(ids, 0), training=training)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "token_dropout": self.token_dropout}


@register
class DecoderOnly(Network):
    """Maps ids to the logits of each next token. It takes the arguments of `Network`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.decoder = self._decoder(self.num_layers, cross_attention=False)
        self.build()

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        x = self._place(self.embedding(ids), training)
        return self._logits(self.decoder(x, inputs_mask=ops.not_equal(ids, 0), training=training))

    def start_decoding(self, rows: int | Tensor) -> Any:
        """The empty cache for `decode_step`."""
        return self.decoder.empty_cache(rows)

    def decode_step(self, ids: Tensor, position: int | Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Read tokens after `position` cached ones. Returns the last one's logits and the cache."""
        x = self._place(self.embedding(ids), False, position)
        x, cache = self.decoder.step(x, cache, position)
        return self.embedding(x[:, -1], reverse=True), cache
