"""The encoder and decoder blocks of "Attention Is All You Need"."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.attention import KeyValues, keras_mask, merge_masks
from keras_xformer.layers.base import (
    Initializer,
    Regularizer,
    SequenceLayer,
    build_once,
    check_parts,
    check_rates,
)
from keras_xformer.layers.feed_forward import Activation, FeedForward
from keras_xformer.layers.mask_checks import check_masks
from keras_xformer.layers.multi_head import CrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.norm_and_dropout import Dropout, LayerNorm, SandwichNorm, copy_of
from keras_xformer.layers.projection import dense_arguments
from keras_xformer.layers.recording import recording
from keras_xformer.layers.relative_positions import RelativePositions


class _Block(SequenceLayer):
    """The sublayers that both blocks have, and the residual connection around each."""

    _is_causal: ClassVar[bool]
    _config_layers = ("attention", "positions", "norm", "attention_norm", "feed_forward")
    _config_values = """
        num_heads intermediate_dim dropout activation normalize_first head_dim num_key_value_heads
        attention_dropout use_bias layer_norm_epsilon kernel_initializer bias_initializer
        kernel_regularizer bias_regularizer
    """.split()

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
        attention: MultiHeadSelfAttention | None = None,
        positions: RelativePositions | None = None,
        norm: keras.Layer | None = None,
        attention_norm: keras.Layer | None = None,
        feed_forward: keras.Layer | None = None,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (intermediate_dim is None) == (feed_forward is None):
            raise ValueError("Give a block either `intermediate_dim` or a `feed_forward` layer.")
        check_parts(norm=norm, attention_norm=attention_norm, feed_forward=feed_forward)
        if isinstance(norm, SandwichNorm) and not normalize_first:
            raise ValueError("A `SandwichNorm` needs `normalize_first=True`.")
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
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel_regularizer, self.bias_regularizer = kernel_regularizer, bias_regularizer
        # Out of Keras's sight, because only its copies have weights.
        self._norm_pattern: Callable[[], Any] = lambda: norm
        self._attention_was_given = attention is not None
        self._attention_norm_was_given = attention_norm is not None

        if attention is None:
            attention = MultiHeadSelfAttention(
                **self._attention_arguments("self_attention"),
                use_causal_mask=self._is_causal,
                positions=positions,
            )
        else:
            self._check_attention(attention, positions)
        self.self_attention: Any = attention
        if attention_norm is None:
            attention_norm = self.new_norm("self_attention_norm")
        self.self_attention_norm: keras.Layer = attention_norm
        if intermediate_dim is not None:
            options = {"dtype": self.dtype_policy, "name": "feed_forward", **dense_arguments(self)}
            feed_forward = FeedForward(intermediate_dim, self.activation, use_bias, **options)
        self.feed_forward: keras.Layer = feed_forward
        self.feed_forward_norm = self.new_norm("feed_forward_norm")
        self.residual_dropout: keras.Layer = Dropout(dropout, dtype=self.dtype_policy)

    def _residual(
        self, x: Tensor, sublayer: Callable[..., Tensor], norm: keras.Layer, training: bool | None
    ) -> Tensor:
        dropout = partial(self.residual_dropout, training=training)
        x = ops.cast(x, self.compute_dtype)
        if isinstance(norm, SandwichNorm):
            return x + dropout(norm.after(sublayer(norm(x), training=training)))
        if self.normalize_first:
            return x + dropout(sublayer(norm(x), training=training))
        return norm(x + dropout(sublayer(x, training=training)))

    def _attend_again(self, x: Tensor, mask: Tensor | None, pairs: Tensor | None) -> Tensor:
        """The first sublayer, for `attention_weights`, which must not enter a subclass's `call`."""
        check_masks(x, mask, pairs=pairs)
        mask = merge_masks(keras_mask(x), mask, pairs=pairs)

        def attend(x: Tensor, training: bool) -> Tensor:
            return self.self_attention.run(x, mask)[0]

        return self._residual(x, attend, self.self_attention_norm, training=False)

    def _attention_arguments(self, name: str) -> dict[str, Any]:
        return {
            "num_heads": self.num_heads,
            "head_dim": self.head_dim,
            "num_key_value_heads": self.num_key_value_heads,
            "dropout": self.attention_dropout,
            "use_bias": self.use_bias,
            "dtype": self.dtype_policy,
            "name": name,
            **dense_arguments(self),
        }

    def _check_attention(self, attention: Any, positions: RelativePositions | None) -> None:
        """The block's own arguments for an attention must not be ignored in silence."""
        check_parts(MultiHeadSelfAttention, attention=attention)
        if self._is_causal and not attention.use_causal_mask:
            raise ValueError("A decoder block's `attention` needs `use_causal_mask=True`.")
        asked = self._attention_arguments("") | {"positions": positions}
        for name in ("num_heads", "head_dim", "num_key_value_heads", "dropout", "positions"):
            if asked[name] and asked[name] != getattr(attention, name):
                raise ValueError(
                    f"The block asks for an attention whose `{name}` is {asked[name]}, but the "
                    f"`attention` that it was given has {getattr(attention, name)}."
                )

    def new_norm(self, name: str) -> keras.layers.Layer:
        """A normalisation layer like this block's own."""
        if (pattern := self._norm_pattern()) is not None:
            return copy_of(pattern, self, name)
        own = {"dtype": self.dtype_policy, "name": name}
        return LayerNorm(epsilon=self.layer_norm_epsilon, center=self.use_bias, **own)

    def build(self, input_shape: Shape) -> None:
        build_once(self.self_attention, input_shape)
        build_once(self.self_attention_norm, input_shape)
        build_once(self.feed_forward, input_shape)
        self.feed_forward_norm.build(input_shape)

    def _parts(self) -> dict[str, Any]:
        parts = {"norm": self._norm_pattern()}
        if self._attention_was_given:
            parts["attention"] = self.self_attention
        else:
            parts["positions"] = self.self_attention.positions
        if self._attention_norm_was_given:
            parts["attention_norm"] = self.self_attention_norm
        if self.intermediate_dim is None:
            parts["feed_forward"] = self.feed_forward
        return parts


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
        use_bias: Whether the projections and norms that the block makes have biases.
        layer_norm_epsilon: Added to the variance in each norm.
        attention: A `MultiHeadSelfAttention`, such as your own subclass, in place of the one that
            the block would make. It must agree with the arguments given to the block.
        positions: A `RotaryPositions` or a `RelativePositionBias`, for the self-attention.
        norm: A layer such as `RMSNorm()`, of which each norm is a copy.
        attention_norm: The self-attention's own norm, in place of such a copy.
            `keras.layers.Identity()` leaves that norm out.
        feed_forward: A layer such as `GatedFeedForward(2048)`, in place of `intermediate_dim`
            and `activation`.
        kernel_initializer: As for `keras.layers.Dense`, like the next three. Each projection
            draws its own values, unless the initializer has a seed. A part that is given to
            the block keeps its own.
        bias_initializer: For the projections' biases.
        kernel_regularizer: For the projections' kernels.
        bias_regularizer: For the projections' biases.
    """

    _is_causal = False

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
        inputs = check_masks(inputs, mask, inputs_mask, pairs=attention_mask)
        mask = merge_masks(mask, inputs_mask, pairs=attention_mask)
        self_attention = partial(self.self_attention, mask=mask)

        x = self._residual(inputs, self_attention, self.self_attention_norm, training)
        return self._residual(x, self.feed_forward, self.feed_forward_norm, training)

    def attention_weights(
        self, inputs: Tensor, *, mask: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Tensor:
        """The self-attention weights, `(batch, heads, length, length)`."""
        build_once(self, inputs.shape)
        with recording() as records:
            self._attend_again(inputs, mask, attention_mask)
        return records[0][1]


@register
class DecoderBlock(_Block):
    """Causal self-attention, attention to a context, then a feed-forward network.

    Call it as `block(x, context)`, or as `block(x)` with `cross_attention=False`. The context may
    have a length and a width of its own. The other arguments are those of `EncoderBlock`. A given
    `attention` is the self-attention, and needs `use_causal_mask=True`.
    """

    _is_causal = True
    _config_values = [*_Block._config_values, "cross_attention"]  # noqa: RUF012

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int | None = None,
        *,
        cross_attention: bool = True,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        normalize_first: bool = False,
        head_dim: int | None = None,
        num_key_value_heads: int | None = None,
        attention_dropout: float = 0.0,
        use_bias: bool = True,
        layer_norm_epsilon: float = 1e-5,
        attention: MultiHeadSelfAttention | None = None,
        positions: RelativePositions | None = None,
        norm: keras.Layer | None = None,
        attention_norm: keras.Layer | None = None,
        feed_forward: keras.Layer | None = None,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_heads,
            intermediate_dim,
            dropout=dropout,
            activation=activation,
            normalize_first=normalize_first,
            head_dim=head_dim,
            num_key_value_heads=num_key_value_heads,
            attention_dropout=attention_dropout,
            use_bias=use_bias,
            layer_norm_epsilon=layer_norm_epsilon,
            attention=attention,
            positions=positions,
            norm=norm,
            attention_norm=attention_norm,
            feed_forward=feed_forward,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            **kwargs,
        )
        self.cross_attention = cross_attention
        if cross_attention:
            arguments = self._attention_arguments("context_attention")
            self.context_attention = CrossAttention(**arguments)
            self.context_attention_norm = self.new_norm("context_attention_norm")

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        self._check_context(context_shape)
        super().build(inputs_shape)
        if context_shape is not None:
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
        self._check_context(context)
        inputs = check_masks(inputs, mask, inputs_mask, pairs=attention_mask)
        mask = merge_masks(mask, inputs_mask, pairs=attention_mask)
        self_attention = partial(self.self_attention, mask=mask)

        x = self._residual(inputs, self_attention, self.self_attention_norm, training)
        if context is not None:
            cross_attention = self._attending_to(context, context_mask, x)
            x = self._residual(x, cross_attention, self.context_attention_norm, training)
        return self._residual(x, self.feed_forward, self.feed_forward_norm, training)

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

        def self_attention(x: Tensor, training: bool) -> Tensor:
            nonlocal cache
            x, cache = self.self_attention.step(x, cache, position, attention_mask=attention_mask)
            return x

        x = self._residual(inputs, self_attention, self.self_attention_norm, training=False)
        if memory is not None:
            cross_attention = partial(self.context_attention.attend_to, memory, context_mask)
            x = self._residual(x, cross_attention, self.context_attention_norm, training=False)
        return self._residual(x, self.feed_forward, self.feed_forward_norm, training=False), cache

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
        build_once(self, inputs.shape, None if context is None else context.shape)
        self._check_context(context)
        with recording() as records:
            x = self._attend_again(inputs, mask, attention_mask)
            if context is not None:
                check_masks(x, context_mask, pairs=None)
                context_mask = merge_masks(keras_mask(context), context_mask)
                attend = self._attending_to(context, context_mask, x)
                self._residual(x, attend, self.context_attention_norm, training=False)
        return {
            name: weights for name, (_, weights) in zip(("self", "cross"), records, strict=False)
        }

    def project_context(self, context: Tensor) -> KeyValues:
        """The context's keys and values, computed once for all calls of `step`."""
        self._check_context(context)
        return self.context_attention.project(context)

    def empty_cache(self, batch_size: int | Tensor, capacity: int | None = None) -> KeyValues:
        """A cache for `step`: one that grows, or one of fixed shape for `capacity` tokens."""
        kind, stock = type(self.self_attention), MultiHeadSelfAttention
        if kind.call is not stock.call and kind.step is stock.step:
            raise TypeError(
                f"`{kind.__name__}` changes `call` but not `step`, so a cached step would give "
                "other results. Change `position_mask` or a projection instead, which both use."
            )
        cache: KeyValues = self.self_attention.empty_cache(batch_size, capacity)
        return cache

    def _check_context(self, context: object) -> None:
        if self.cross_attention and context is None:
            raise ValueError(
                f"'{self.name}' needs a context: call it as `block(inputs, context)`, or create "
                "it with `cross_attention=False`."
            )
        if not self.cross_attention and context is not None:
            raise ValueError(f"'{self.name}' has `cross_attention=False`, but got a context.")

    def _attending_to(self, context: Tensor, mask: Tensor | None, x: Tensor) -> Any:
        rows, context_rows = x.shape[0], context.shape[0]
        if isinstance(rows, int) and isinstance(context_rows, int) and rows != context_rows:
            raise ValueError(f"`inputs` has {rows} rows, but `context` has {context_rows}.")
        return partial(self.context_attention.attend_to, self.project_context(context), mask)
