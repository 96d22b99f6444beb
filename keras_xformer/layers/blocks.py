"""The encoder and decoder blocks of "Attention Is All You Need"."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.arguments import check_rates, width_of
from keras_xformer.layers.cache import KeyValues
from keras_xformer.layers.feed_forward import Activation, FeedForward
from keras_xformer.layers.masks import keras_mask, merge_masks
from keras_xformer.layers.multi_head import CrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.parts import WithParts, build_once, check_parts, stored
from keras_xformer.layers.quick import Dropout, LayerNorm
from keras_xformer.layers.recording import recording
from keras_xformer.layers.relative_positions import RelativePositions


class _Block(WithParts, keras.layers.Layer):
    """Self-attention and a feed-forward network, each with its residual connection and norm."""

    parts = ("positions", "norm", "feed_forward")

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int | None = None,
        *,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        normalize_first: bool = False,
        head_dim: int | None = None,
        num_key_value_heads: int | None = None,
        attention_dropout: float = 0.0,
        use_bias: bool = True,
        layer_norm_epsilon: float = 1e-5,
        positions: RelativePositions | None = None,
        norm: keras.Layer | None = None,
        feed_forward: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (intermediate_dim is None) == (feed_forward is None):
            raise ValueError("Give a block either `intermediate_dim` or a `feed_forward` layer.")
        check_parts(norm=norm, feed_forward=feed_forward)
        check_rates(dropout=dropout, attention_dropout=attention_dropout)
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.activation = keras.activations.get(activation)
        self.normalize_first = normalize_first
        self.head_dim = head_dim
        self.num_key_value_heads = num_key_value_heads
        self.attention_dropout = attention_dropout
        self.use_bias = use_bias
        self.layer_norm_epsilon = layer_norm_epsilon
        self.supports_masking = True
        # Out of Keras's sight, because only its copies have weights.
        self._norm_pattern: Callable[[], Any] = lambda: norm

        causal = isinstance(self, DecoderBlock)
        self.self_attention = self._attention(
            MultiHeadSelfAttention, "self_attention", use_causal_mask=causal, positions=positions
        )
        self.self_attention_norm = self.new_norm("self_attention_norm")
        if intermediate_dim is not None:
            options = {"dtype": self.dtype_policy, "name": "feed_forward"}
            feed_forward = FeedForward(intermediate_dim, self.activation, use_bias, **options)
        self.feed_forward: Any = feed_forward
        self.feed_forward_norm = self.new_norm("feed_forward_norm")
        self.residual_dropout = Dropout(dropout, dtype=self.dtype_policy)

    def _attention(self, kind: type, name: str, **options: Any) -> Any:
        return kind(
            self.num_heads,
            self.head_dim,
            num_key_value_heads=self.num_key_value_heads,
            dropout=self.attention_dropout,
            use_bias=self.use_bias,
            dtype=self.dtype_policy,
            name=name,
            **options,
        )

    def new_norm(self, name: str) -> keras.layers.Layer:
        """A normalisation layer like this block's own."""
        if (pattern := self._norm_pattern()) is not None:
            own = {"dtype": self.dtype_policy, "name": name}
            return type(pattern).from_config(pattern.get_config() | own)
        return LayerNorm(
            epsilon=self.layer_norm_epsilon,
            center=self.use_bias,
            dtype=self.dtype_policy,
            name=name,
        )

    def _build(self, input_shape: Shape) -> None:
        width_of(input_shape)
        self.self_attention.build(input_shape)
        self.self_attention_norm.build(input_shape)
        build_once(self.feed_forward, input_shape)
        self.feed_forward_norm.build(input_shape)

    def _enter(self, norm: keras.layers.Layer, x: Tensor) -> Tensor:
        """What a sublayer reads."""
        return norm(x) if self.normalize_first else x

    def _leave(
        self, norm: keras.layers.Layer, x: Tensor, update: Tensor, training: bool | None
    ) -> Tensor:
        """`x` with a sublayer's output added."""
        x = ops.cast(x, self.compute_dtype) + self.residual_dropout(update, training=training)
        return x if self.normalize_first else norm(x)

    def _attend_to_self(
        self,
        x: Tensor,
        mask: Tensor | None,
        training: bool | None,
        cache: KeyValues | None = None,
        position: int | Tensor = 0,
    ) -> tuple[Tensor, Tensor, KeyValues]:
        norm = self.self_attention_norm
        update, weights, updated = self.self_attention.run(
            self._enter(norm, x), mask, cache, position, training
        )
        return self._leave(norm, x, update, training), weights, updated

    def _feed_forward(self, x: Tensor, training: bool | None) -> Tensor:
        norm = self.feed_forward_norm
        update = self.feed_forward(self._enter(norm, x), training=training)
        return self._leave(norm, x, update, training)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "intermediate_dim": self.intermediate_dim,
            "dropout": self.dropout,
            "activation": keras.activations.serialize(self.activation),
            "normalize_first": self.normalize_first,
            "head_dim": self.head_dim,
            "num_key_value_heads": self.num_key_value_heads,
            "attention_dropout": self.attention_dropout,
            "use_bias": self.use_bias,
            "layer_norm_epsilon": self.layer_norm_epsilon,
            **stored(
                positions=self.self_attention.positions,
                norm=self._norm_pattern(),
                feed_forward=None if self.intermediate_dim else self.feed_forward,
            ),
        }


@register
class EncoderBlock(_Block):
    """Self-attention, then a feed-forward network. The shape `(batch, length, width)` is kept.

    Args:
        num_heads: The number of attention heads.
        intermediate_dim: The inner width of the feed-forward network.
        dropout: The share of each sublayer's output dropped in training.
        activation: A Keras activation, or its name.
        normalize_first: False gives the paper's `norm(x + sublayer(x))`, and true gives
            `x + sublayer(norm(x))`.
        head_dim: The size of a head. By default `width / num_heads`, which must be whole.
        num_key_value_heads: Fewer key and value heads, each shared by a group of query heads.
        attention_dropout: The share of attention weights dropped in training.
        use_bias: Whether projections and norms have biases.
        layer_norm_epsilon: Added to the variance in each norm.
        positions: A `RotaryPositions` or a `RelativePositionBias`, for the self-attention.
        norm: A layer such as `RMSNorm()`, of which each norm is a copy.
        feed_forward: A layer such as `GatedFeedForward(2048)`, in place of `intermediate_dim`
            and `activation`.
    """

    def build(self, input_shape: Shape) -> None:
        self._build(input_shape)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Run the block. The masks are those of `MultiHeadSelfAttention.call`."""
        mask = merge_masks(mask, inputs_mask, pairs=attention_mask)
        x, _, _ = self._attend_to_self(inputs, mask, training)
        return self._feed_forward(x, training)

    def attention_weights(
        self, inputs: Tensor, *, mask: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Tensor:
        """The self-attention weights, `(batch, heads, length, length)`."""
        if not self.built:
            self.build(inputs.shape)
        mask = merge_masks(keras_mask(inputs), mask, pairs=attention_mask)
        with recording():
            return self._attend_to_self(inputs, mask, False)[1]


@register
class DecoderBlock(_Block):
    """Causal self-attention, attention to a context, then a feed-forward network.

    Call it as `block(x, context)`, or as `block(x)` with `cross_attention=False`. The context may
    have a length and a width of its own. The other arguments are those of `EncoderBlock`.
    """

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int | None = None,
        *,
        cross_attention: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, intermediate_dim, **kwargs)
        self.cross_attention = cross_attention
        if cross_attention:
            self.context_attention = self._attention(CrossAttention, "context_attention")
            self.context_attention_norm = self.new_norm("context_attention_norm")

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        self._check_context(context_shape)
        self._build(inputs_shape)
        if self.cross_attention:
            self.context_attention.build(inputs_shape, context_shape)
            self.context_attention_norm.build(inputs_shape)

    def call(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Run the block.

        `context_mask`, `(batch, context_length)`, is false at the context's padding. The other
        masks are those of `MultiHeadSelfAttention.call`, and narrow the causal one.
        """
        mask = merge_masks(mask, inputs_mask, pairs=attention_mask)
        memory = self._remember(inputs, context)
        return self._run(inputs, mask, memory, merge_masks(context_mask), training)[0]

    def attention_weights(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The weights, `(batch, heads, length, key_length)`, under `"self"` and `"cross"`."""
        if not self.built:
            self.build(inputs.shape, None if context is None else context.shape)
        mask = merge_masks(keras_mask(inputs), mask, pairs=attention_mask)
        context_mask = merge_masks(keras_mask(context), context_mask)
        with recording():
            return self._run(inputs, mask, self._remember(inputs, context), context_mask, False)[1]

    def project_context(self, context: Tensor) -> KeyValues:
        """The context's keys and values, computed once for all calls of `step`."""
        self._check_context(context)
        memory: KeyValues = self.context_attention.project(context)
        return memory

    def empty_cache(self, batch_size: int | Tensor, capacity: int | None = None) -> KeyValues:
        """A cache for `step`: one that grows, or one of fixed shape for `capacity` tokens."""
        cache: KeyValues = self.self_attention.empty_cache(batch_size, capacity)
        return cache

    def step(
        self,
        inputs: Tensor,
        cache: KeyValues,
        position: int | Tensor,
        memory: KeyValues | None = None,
        *,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, KeyValues]:
        """Run one or more new tokens after the `position` tokens that `cache` holds.

        `memory` comes from `project_context`, and each of its rows may serve several neighbouring
        rows of `inputs`. Returns the tokens' outputs and the updated cache.
        """
        self._check_context(memory)
        mask, context_mask = merge_masks(pairs=attention_mask), merge_masks(context_mask)
        outputs, _, updated = self._run(inputs, mask, memory, context_mask, False, cache, position)
        return outputs, updated

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        memory: KeyValues | None,
        context_mask: Tensor | None,
        training: bool | None,
        cache: KeyValues | None = None,
        position: int | Tensor = 0,
    ) -> tuple[Tensor, dict[str, Tensor], KeyValues]:
        weights = {}
        x, weights["self"], updated = self._attend_to_self(x, mask, training, cache, position)
        if memory is not None:
            norm = self.context_attention_norm
            update, weights["cross"] = self.context_attention.run(
                self._enter(norm, x), memory, context_mask, training
            )
            x = self._leave(norm, x, update, training)
        return self._feed_forward(x, training), weights, updated

    def _remember(self, inputs: Tensor, context: Tensor | None) -> KeyValues | None:
        self._check_context(context)
        if context is None:
            return None
        rows, context_rows = inputs.shape[0], context.shape[0]
        if isinstance(rows, int) and isinstance(context_rows, int) and rows != context_rows:
            raise ValueError(f"`inputs` has {rows} rows, but `context` has {context_rows}.")
        return self.project_context(context)

    def _check_context(self, context: object) -> None:
        if self.cross_attention and context is None:
            raise ValueError(
                f"'{self.name}' needs a context: call it as `block(inputs, context)`, or create "
                "it with `cross_attention=False`."
            )
        if not self.cross_attention and context is not None:
            raise ValueError(f"'{self.name}' has `cross_attention=False`, but got a context.")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "cross_attention": self.cross_attention}
