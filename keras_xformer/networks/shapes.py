"""The three shapes of network, each put together from given parts.

Checkpoint families give the parts, and so do the networks in `sized.py`. The order in which a
constructor assigns its parts is that of the stored optimizer state.
"""

from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, few_rows, kernels, register, register_as
from keras_xformer.inputs.frame import Frame
from keras_xformer.layers.attention import KeyValues
from keras_xformer.layers.base import Configured, build_once
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens
from keras_xformer.networks.stacks import Decoder, Encoder

Cache = tuple[KeyValues, ...]  # One for each block.
Memory = tuple[Cache, Tensor]  # The keys and values of the sources, and their mask.


@register_as("Entry")
class StackInput(Configured, keras.layers.Layer):
    """Between an embedding and its stack: a scale, positions, a norm and dropout, each if given."""

    _config_values = ("dropout", "scale")
    _config_layers = ("positions", "norm")

    def __init__(
        self,
        positions: PositionalEncoding | None = None,
        norm: keras.Layer | None = None,
        dropout: float = 0.0,
        dropout_class: type[keras.layers.Dropout] = keras.layers.Dropout,
        scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = scale
        self.positions = positions
        self.norm = norm
        self.dropout = dropout
        self.dropped = dropout_class(dropout, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        build_once(self.positions, input_shape)
        build_once(self.norm, input_shape)

    def run(self, x: Tensor, training: bool | None, position: int | Tensor = 0) -> Tensor:
        """`position` is that of the first token."""
        if self.scale != 1:
            x = x * self.scale
        if self.positions is not None:
            x = self.positions(x, position=position)
        if self.norm is not None:
            x = self.norm(x)
        return self.dropped(x, training=training)


class Network(Configured, keras.Model):
    """An embedding and what follows it. Its parts are built when they are given."""

    id_inputs: tuple[str, ...] = ("input_ids",)  # The names of its inputs, in an export.
    pad_id: int | None = None
    # A checkpoint's decoder has none: padding comes last, where the causal mask hides it.
    target_pad_id: int | None = None
    source_length: int | None = None  # If its encoder always reads so many vectors, and no padding.

    def __init__(self, embedding: keras.layers.Embedding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding
        build_once(embedding, None)

    def build(self, input_shape: Any = None) -> None:
        """Nothing is left to build."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        """The outputs carry the padding mask of their ids, for pooling layers and losses."""
        return None if self.pad_id is None else ops.not_equal(inputs, self.pad_id)

    def mark_second_texts(self, frame: Frame | None) -> None:
        """If it has a segment for them, use that in pairs which have this frame, or else never."""

    def _built(self, part: Any, num_inputs: int = 1) -> Any:
        build_once(part, *[(None, None, self.embedding.output_dim)] * num_inputs)
        return part

    def _to_vocabulary(
        self, tokens: Tensor, training: bool | None, is_step: bool = False
    ) -> Tensor:
        """The logits that a `ReversibleEmbedding` gives for these rows, of which a step has few."""
        table = self.embedding
        if is_step and few_rows.is_quicker() and _is_plain_and_tied(table):
            return few_rows.tied_logits(tokens, table.embeddings)
        if not (kernels.takes_shortcuts(training) and _is_plain_and_tied(table)):
            return table(tokens, reverse=True)
        return kernels.matmul(ops.cast(tokens, "float32"), table.embeddings, training, True)

    def _target_mask(self, ids: Tensor) -> Tensor | None:
        return None if self.target_pad_id is None else ops.not_equal(ids, self.target_pad_id)


def _is_plain_and_tied(table: Any) -> bool:
    """Whether the embedding's way back is no more than a float32 matmul with its own table."""
    if type(table) is not keras.layers.ReversibleEmbedding or table.dtype_policy.name != "float32":
        return False
    extras = (table.logit_soft_cap, table.reverse_dtype, table.activity_regularizer)
    return bool(table.tie_weights) and not any(extras)


@register
class AssembledEncoder(Network):
    """Maps ids to a vector for each token.

    Args:
        embedding: Of the tokens.
        entry: What follows it.
        encoder: The stack.
        pad_id: The id that is not attended to, if it reads ids.
        segments: An embedding that is added to each token: row 0, or row 1 in a pair's second text.
        separator_id: The id that ends each text of a pair, if they are told apart.
        dropped_tokens: A dropout layer for the tokens' own embeddings.
    """

    _config_values = "pad_id separator_id".split()
    _config_layers = "embedding entry encoder segments dropped_tokens".split()

    def __init__(
        self,
        embedding: keras.layers.Embedding,
        entry: StackInput,
        encoder: Encoder,
        *,
        pad_id: int | None,
        segments: keras.layers.Embedding | None = None,
        separator_id: int | None = None,
        dropped_tokens: keras.layers.Dropout | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.segments = self._built(segments)
        self.entry = self._built(entry)
        self.dropped_tokens = dropped_tokens
        self.encoder = self._built(encoder)
        self.pad_id = pad_id
        self.separator_id = separator_id

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        return interceptor().encode(self.encoder, *self._front_end(ids, training), training)

    def _front_end(self, ids: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        """The vectors that the encoder reads, and their mask. A subclass may start from no ids."""
        x = self.embedding(ids)
        if self.dropped_tokens is not None:
            x = self.dropped_tokens(x, training=training)
        return self.entry.run(self._add_segments(x, ids), training), ops.not_equal(ids, self.pad_id)

    def mark_second_texts(self, frame: Frame | None) -> None:
        has_two = self.segments is not None and self.segments.input_dim > 1
        is_marked = has_two and frame and frame.marks_second and frame.middle
        self.separator_id = frame.middle[0] if frame and is_marked else None

    def _add_segments(self, x: Tensor, ids: Tensor) -> Tensor:
        """A pair's second text runs from after the first separator up to the last."""
        if self.segments is None:
            return x
        if self.separator_id is None:
            return x + self.segments(ops.zeros((1, 1), "int32"))
        separators = ops.cast(ops.equal(ids, self.separator_id), "int32")
        before = ops.cumsum(separators, axis=1) - separators
        more = before < ops.sum(separators, axis=1, keepdims=True)
        # Not a plain cast of booleans, whose lookup LiteRT cannot convert.
        return x + self.segments(ops.minimum(before, ops.cast(more, "int32")))


@register
class AssembledDecoder(Network):
    """Maps ids to the logits of each next token, which its `ReversibleEmbedding` gives."""

    _config_layers = "embedding entry decoder".split()

    def __init__(
        self,
        embedding: keras.layers.ReversibleEmbedding,
        entry: StackInput,
        decoder: Decoder,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.entry = self._built(entry)
        self.decoder: Decoder = self._built(decoder)

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        x = self.entry.run(self.embedding(ids), training)
        x = self.decoder(x, inputs_mask=self._target_mask(ids), training=training)
        return unflatten_tokens(self._to_vocabulary(flatten_tokens(x), training), x)

    def start_decoding(self, rows: int | Tensor) -> Cache:
        """The empty cache for `decode_step`."""
        return self.decoder.empty_cache(rows)

    def fixed_cache(self, rows: int | Tensor, capacity: int) -> Cache:
        """The same with room for `capacity` tokens, for when shapes must not change."""
        return self.decoder.empty_cache(rows, capacity)

    def decode_step(
        self, ids: Tensor, position: int | Tensor, cache: Cache
    ) -> tuple[Tensor, Cache]:
        """Read tokens after `position` cached ones. Returns the last one's logits and the cache."""
        x = self.entry.run(self.embedding(ids), False, position)
        x, cache = self.decoder.step(x, cache, position)
        return self._to_vocabulary(x[:, -1], False, is_step=True), cache


@register
class AssembledEncoderDecoder(Network):
    """Maps `[source_ids, target_ids]` to the logits of each next target token.

    Args:
        embedding: For the source, the target and the output.
        source_entry: What leads to `encoder`.
        encoder: The source's stack.
        target_entry: What leads to `decoder`. It may be `source_entry` again.
        decoder: The target's stack.
        pad_id: The source id that is not attended to.
        output_scale: Multiplies the decoder's outputs.
        use_output_bias: Whether a fixed `output_bias` is added to the logits.
    """

    id_inputs = ("source_ids", "target_ids")
    _config_values = "pad_id output_scale use_output_bias".split()
    _config_layers = "embedding source_entry encoder target_entry decoder".split()

    def __init__(
        self,
        embedding: keras.layers.ReversibleEmbedding,
        source_entry: StackInput,
        encoder: Encoder,
        target_entry: StackInput,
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
        self.decoder: Decoder = self._built(decoder, num_inputs=2)
        self.pad_id = pad_id
        self.output_scale = output_scale
        self.use_output_bias = use_output_bias
        if use_output_bias:
            shape = (embedding.input_dim,)
            self.output_bias = self.add_weight(shape, "zeros", trainable=False, name="output_bias")

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source_ids, target_ids = inputs
        context, source_mask = self._encode(source_ids, training)
        x = self.target_entry.run(self.embedding(target_ids), training)
        masks = {"inputs_mask": self._target_mask(target_ids), "context_mask": source_mask}
        return self._logits(self.decoder(x, context, **masks, training=training), training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return self._target_mask(inputs[1])

    def start_decoding(
        self, source_ids: Tensor, rows: int | Tensor, capacity: int | None = None
    ) -> tuple[Memory, Cache]:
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
        self, target_ids: Tensor, position: int | Tensor, memory: Memory, cache: Cache
    ) -> tuple[Tensor, Cache]:
        """The logits of new tokens that follow `position` cached ones, and the updated cache."""
        context, source_mask = memory
        x = self.target_entry.run(self.embedding(target_ids), False, position)
        x, cache = self.decoder.step(x, cache, position, context, context_mask=source_mask)
        return self._logits(x, False, is_step=True), cache

    def _front_end(self, ids: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        """The vectors that the encoder reads, and their mask. A subclass may start from no ids."""
        return self.source_entry.run(self.embedding(ids), training), ops.not_equal(ids, self.pad_id)

    def _encode(self, sources: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        x, mask = self._front_end(sources, training)
        return self.encoder(x, inputs_mask=mask, training=training), mask

    def _logits(self, x: Tensor, training: bool | None, is_step: bool = False) -> Tensor:
        tokens = flatten_tokens(x)
        if self.output_scale != 1:
            tokens = tokens * self.output_scale
        logits = self._to_vocabulary(tokens, training, is_step)
        if self.use_output_bias:
            logits = logits + ops.cast(self.output_bias, logits.dtype)
        return unflatten_tokens(logits, x)


@register
class EncoderDecoderReader(AssembledEncoderDecoder):
    """An encoder-decoder as an encoder, as BART classifies: both of its stacks read the text.

    It maps ids to the decoder's vector for each token. The decoder reads `start_id` and then the
    ids, one place behind.
    """

    id_inputs = ("input_ids",)  # type: ignore[assignment]
    _config_values = ["pad_id", "start_id"]  # noqa: RUF012

    def __init__(self, *args: Any, start_id: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.start_id = start_id

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        context, mask = self._encode(ids, training)
        behind = ops.concatenate([ids[:, :1] * 0 + self.start_id, ids[:, :-1]], axis=1)
        x = self.target_entry.run(self.embedding(behind), training)
        return self.decoder(x, context, context_mask=mask, training=training)

    compute_mask = Network.compute_mask
