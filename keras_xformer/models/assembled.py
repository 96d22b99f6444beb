"""Networks that are put together from given parts, as the checkpoint families do."""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers import PositionalEncoding
from keras_xformer.layers.parts import WithParts, build_once, stored
from keras_xformer.models.passes import DecoderPasses, EncoderDecoderPasses
from keras_xformer.models.stacks import Decoder, Encoder


@register
class Entry(WithParts, keras.layers.Layer):
    """Between an embedding and its stack: positions, a norm and dropout, each if given."""

    parts = ("positions", "norm")

    def __init__(
        self,
        positions: PositionalEncoding | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.positions = positions
        self.norm = norm
        self.dropout = dropout
        self.dropped = keras.layers.Dropout(dropout, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        build_once(self.positions, input_shape)
        build_once(self.norm, input_shape)

    def run(self, x: Tensor, training: bool | None, position: int | Tensor = 0) -> Tensor:
        """`position` is that of the first token."""
        if self.positions is not None:
            x = self.positions(x, position=position)
        return self.dropped(x if self.norm is None else self.norm(x), training=training)

    def get_config(self) -> dict[str, Any]:
        parts = stored(positions=self.positions, norm=self.norm)
        return {**super().get_config(), **parts, "dropout": self.dropout}


class _Assembled(WithParts, keras.Model):
    """It is built when created."""

    options: tuple[str, ...] = ()  # The arguments that are not parts.

    def __init__(self, embedding: keras.layers.Embedding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding
        self._shape = (None, None, embedding.output_dim)
        build_once(embedding, None)

    def build(self, input_shape: Any = None) -> None:
        """Each part is built as it is given."""

    def _built(self, part: Any, with_context: bool = False) -> Any:
        build_once(part, *[tuple(self._shape)] * (1 + with_context))
        return part

    def _target_mask(self, ids: Tensor) -> None:
        """None: padding comes last, where the causal mask hides it. Its id may be a token too."""

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.layers.Layer.get_config(self),
            **stored(**{name: getattr(self, name) for name in self.parts}),
            **{name: getattr(self, name) for name in self.options},
        }


@register
class AssembledEncoder(_Assembled):
    """Maps ids to a vector for each token.

    Args:
        embedding: Of the tokens.
        entry: What follows it.
        encoder: The stack.
        pad_id: The id that is not attended to.
        segments: An embedding that is added to each token: row 0, or row 1 in a pair's second text.
        separator_id: The id that ends each text of a pair, if they are told apart.
    """

    parts = ("embedding", "entry", "encoder", "segments")
    options = ("pad_id", "separator_id")

    def __init__(
        self,
        embedding: keras.layers.Embedding,
        entry: Entry,
        encoder: Encoder,
        *,
        pad_id: int,
        segments: keras.layers.Embedding | None = None,
        separator_id: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.segments = self._built(segments)
        self.entry = self._built(entry)
        self.encoder = self._built(encoder)
        self.pad_id = pad_id
        self.separator_id = separator_id
        self.build()

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        x = self.embedding(ids)
        if self.segments is not None:
            x = x + self.segments(self._in_second_text(ids))
        mask = ops.not_equal(ids, self.pad_id)
        return self.encoder(self.entry.run(x, training), inputs_mask=mask, training=training)

    def _in_second_text(self, ids: Tensor) -> Tensor:
        """1 after the first separator and up to the last."""
        if self.separator_id is None:
            return ops.zeros((1, 1), "int32")
        separators = ops.cast(ops.equal(ids, self.separator_id), "int32")
        before = ops.cumsum(separators, axis=1) - separators
        more = before < ops.sum(separators, axis=1, keepdims=True)
        return ops.cast(ops.logical_and(before > 0, more), "int32")


@register
class AssembledDecoder(DecoderPasses, _Assembled):
    """Maps ids to the logits of each next token, which its `ReversibleEmbedding` gives."""

    parts = ("embedding", "entry", "decoder")

    def __init__(
        self,
        embedding: keras.layers.ReversibleEmbedding,
        entry: Entry,
        decoder: Decoder,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.entry = self._built(entry)
        self.decoder = self._built(decoder)
        self.build()

    def _embed_target(self, ids: Tensor, training: bool | None, position: Any = 0) -> Tensor:
        return self.entry.run(self.embedding(ids), training, position)

    def _project(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens, reverse=True)


@register
class AssembledEncoderDecoder(EncoderDecoderPasses, _Assembled):
    """Maps `[source_ids, target_ids]` to the logits of each next target token.

    Args:
        embedding: For the source, the target and the output.
        source_entry: What leads to `encoder`.
        encoder: The source's stack.
        target_entry: What leads to `decoder`.
        decoder: The target's stack.
        pad_id: The source id that is not attended to.
        output_scale: Multiplies the decoder's outputs.
        use_output_bias: Whether a fixed `output_bias` is added to the logits.
    """

    parts = ("embedding", "source_entry", "encoder", "target_entry", "decoder")
    options = ("pad_id", "output_scale", "use_output_bias")

    def __init__(
        self,
        embedding: keras.layers.ReversibleEmbedding,
        source_entry: Entry,
        encoder: Encoder,
        target_entry: Entry,
        decoder: Decoder,
        *,
        pad_id: int,
        output_scale: float = 1.0,
        use_output_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.source_entry = self._built(source_entry)
        self.encoder = self._built(encoder)
        self.target_entry = self._built(target_entry)
        self.decoder = self._built(decoder, with_context=True)
        self.pad_id = pad_id
        self.output_scale = output_scale
        self.use_output_bias = use_output_bias
        if use_output_bias:
            shape = (embedding.input_dim,)
            self.output_bias = self.add_weight(shape, "zeros", trainable=False, name="output_bias")
        self.build()

    def _embed_source(self, ids: Tensor, training: bool | None) -> Tensor:
        return self.source_entry.run(self.embedding(ids), training)

    def _embed_target(self, ids: Tensor, training: bool | None, position: Any = 0) -> Tensor:
        return self.target_entry.run(self.embedding(ids), training, position)

    def _project(self, tokens: Tensor) -> Tensor:
        logits = self.embedding(tokens * self.output_scale, reverse=True)
        return logits + ops.cast(self.output_bias, logits.dtype) if self.use_output_bias else logits
