"""The networks behind the presets: an encoder-decoder, an encoder, and a decoder."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.layers import DecoderBlock, EncoderBlock, PositionalEncoding
from keras_xformer.layers.arguments import check_rates, check_sizes
from keras_xformer.layers.quick import Dropout
from keras_xformer.models.passes import DecoderPasses, EncoderDecoderPasses
from keras_xformer.models.stacks import Decoder, Encoder
from keras_xformer.text.subwords import END_ID, PAD_ID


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

    pad_id = PAD_ID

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
        self.embedding_dropout = Dropout(dropout, dtype=policy)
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

    def _embed_target(self, ids: Tensor, training: bool | None, position: Any = 0) -> Tensor:
        return self._place(self.embedding(ids), training, position)

    _embed_source = _embed_target

    def _target_mask(self, ids: Tensor) -> Tensor:
        return ops.not_equal(ids, PAD_ID)

    def _project(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens, reverse=True)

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
class EncoderDecoder(EncoderDecoderPasses, Network):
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
        return self.encoder(x, inputs_mask=ops.not_equal(ids, PAD_ID), training=training)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "token_dropout": self.token_dropout}


@register
class DecoderOnly(DecoderPasses, Network):
    """Maps ids to the logits of each next token. It takes the arguments of `Network`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.decoder = self._decoder(self.num_layers, cross_attention=False)
        self.build()
