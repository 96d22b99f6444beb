"""The encoder and decoder blocks of "Attention Is All You Need"."""

from functools import partial
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers import rereading
from keras_xformer.layers.attention import KeyValues
from keras_xformer.layers.base import (
    Initializer,
    Regularizer,
    build_once,
    call_takes,
    given,
    steps_skip_call,
)
from keras_xformer.layers.block_base import BlockBase
from keras_xformer.layers.feed_forward import Activation
from keras_xformer.layers.mask_checks import check_masks
from keras_xformer.layers.multi_head import MultiHeadCrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.relative_positions import RelativePositions
from keras_xformer.layers.weights_output import AttentionWeights, is_symbolic


@register
class EncoderBlock(BlockBase):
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
        drop_path: The chance that a whole example skips a sublayer in training.
        use_bias: Whether the projections and norms that the block makes have biases.
        layer_norm_epsilon: Added to the variance in each norm.
        attention: A `MultiHeadSelfAttention`, such as your own subclass, in place of the one that
            the block would make. It must agree with the arguments given to the block.
        positions: A `RotaryPositions` or a `RelativePositionBias`, for the self-attention.
        norm: A layer such as `RMSNorm()`, of which each norm is a copy.
        attention_norm: The self-attention's own norm, in place of such a copy.
            `keras.layers.Identity()` leaves that norm out.
        feed_forward: A layer such as `GatedFeedForward(2048)`, in place of `intermediate_dim`
            and `activation`. If its `call` takes `mask`, that is the padding mask.
        kernel_initializer: As for `keras.layers.Dense`, like the next three. Each projection
            draws its own values, unless the initializer has a seed. A part that is given to
            the block keeps its own.
        bias_initializer: For the projections' biases.
        kernel_regularizer: For the projections' kernels.
        bias_regularizer: For the projections' biases.
    """

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Run the block. The masks and the bias are those of `MultiHeadSelfAttention.call`."""
        inputs = check_masks(inputs, mask, inputs_mask, pairs=attention_mask)
        self_attention, feed_forward = self._sublayers(
            mask, inputs_mask, pairs=attention_mask, bias=attention_bias
        )

        x = self._residual(inputs, self_attention, self.self_attention_norm, training)
        return self._residual(x, feed_forward, self.feed_forward_norm, training)

    def attention_weights(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor:
        """The self-attention weights, `(batch, heads, length, length)`."""
        if is_symbolic(inputs):
            more = given(mask=mask, attention_mask=attention_mask, attention_bias=attention_bias)
            return AttentionWeights(self)(inputs, **more)
        build_once(self, inputs.shape)
        return self._attend_again(inputs, mask, attention_mask, attention_bias)[1]


@register
class DecoderBlock(BlockBase):
    """Causal self-attention, attention to a context, then a feed-forward network.

    Call it as `block(x, context)`, or as `block(x)` with `cross_attention=False`. The context may
    have a length and a width of its own. The other arguments are those of `EncoderBlock`. A given
    `attention` is the self-attention, and needs the block's `use_causal_mask`.

    With `use_causal_mask=False` each token sees all others, as suits queries that have no order.
    Such a block has no cached steps.
    """

    _config_values = [*BlockBase._config_values, "cross_attention"]  # noqa: RUF012

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int | None = None,
        *,
        cross_attention: bool = True,
        use_causal_mask: bool = True,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        normalize_first: bool = False,
        head_dim: int | None = None,
        num_key_value_heads: int | None = None,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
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
        self._is_causal = use_causal_mask
        super().__init__(
            num_heads,
            intermediate_dim,
            dropout=dropout,
            activation=activation,
            normalize_first=normalize_first,
            head_dim=head_dim,
            num_key_value_heads=num_key_value_heads,
            attention_dropout=attention_dropout,
            drop_path=drop_path,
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
        self.use_causal_mask = use_causal_mask
        if self.self_attention.use_causal_mask and not use_causal_mask:
            raise ValueError(
                "The block has `use_causal_mask=False`, but its `attention` is causal."
            )
        if cross_attention:
            arguments = self._attention_arguments("context_attention")
            self.context_attention = MultiHeadCrossAttention(**arguments)
            self.context_attention_norm = self.new_norm("context_attention_norm")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.use_causal_mask else {"use_causal_mask": False})

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        # Keras would find the shapes by the names in `call`, which a subclass may have changed.
        has_names = self.built or (call_takes(self, "inputs") and call_takes(self, "context"))
        if args and not has_names and type(self).build is DecoderBlock.build:
            context = args[1] if len(args) > 1 else kwargs.get("context")
            self.build(*(tuple(x.shape) for x in (args[0], context) if x is not None))
        return super().__call__(*args, **kwargs)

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
        attention_bias: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Run the block.

        `context_mask`, `(batch, context_length)`, is false at the context's padding, and
        `cross_attention_mask`, `(batch, length, context_length)`, where a token may not attend to
        one of the context's. The other masks and the bias are those of
        `MultiHeadSelfAttention.call`. They narrow the causal mask.
        """
        self._check_context(context, cross_attention_mask)
        inputs = check_masks(inputs, mask, inputs_mask, pairs=attention_mask)
        self_attention, feed_forward = self._sublayers(
            mask, inputs_mask, pairs=attention_mask, bias=attention_bias
        )

        x = self._residual(inputs, self_attention, self.self_attention_norm, training)
        if context is not None:
            masks = given(context_mask=context_mask, attention_mask=cross_attention_mask)
            cross_attention = partial(self.context_attention, context=context, **masks)
            x = self._residual(x, cross_attention, self.context_attention_norm, training)
        return self._residual(x, feed_forward, self.feed_forward_norm, training)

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
        if self.rereads:
            return rereading.step(
                self, inputs, cache, position, memory, context_mask, attention_mask
            )

        def self_attention(x: Tensor, training: bool) -> Tensor:
            nonlocal cache
            x, cache = self.self_attention.step(x, cache, position, attention_mask=attention_mask)
            return x

        x = self._residual(inputs, self_attention, self.self_attention_norm, training=False)
        if memory is not None:
            cross_attention = partial(self.context_attention.attend_to, memory, context_mask)
            x = self._residual(x, cross_attention, self.context_attention_norm, training=False)
        feed_forward = self.feed_forward
        if self._feed_forward_takes_mask:  # A step has no padding.
            feed_forward = partial(feed_forward, mask=ops.ones_like(x[..., 0], "bool"))
        return self._residual(x, feed_forward, self.feed_forward_norm, training=False), cache

    def attention_weights(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The weights, `(batch, heads, length, key_length)`, under `"self"` and `"cross"`."""
        self._check_context(context, cross_attention_mask)
        if is_symbolic(inputs, context):
            more = given(mask=mask, context_mask=context_mask, attention_mask=attention_mask)
            more |= given(attention_bias=attention_bias, cross_attention_mask=cross_attention_mask)
            found = AttentionWeights(self)(inputs, **given(context=context), **more)
            return {kind: found[kind] for kind in ("self", "cross") if kind in found}
        build_once(self, inputs.shape, None if context is None else context.shape)
        x, weights = self._attend_again(inputs, mask, attention_mask, attention_bias)
        if context is None:
            return {"self": weights}
        queries = self.context_attention_norm(x) if self.normalize_first else x
        cross = self.context_attention.attention_weights(
            queries, context, context_mask=context_mask, attention_mask=cross_attention_mask
        )
        return {"self": weights, "cross": cross}

    @property
    def rereads(self) -> bool:
        """Whether a subclass has changed a `call`, so that `step` must run that on all tokens."""
        return steps_skip_call(self, DecoderBlock) or (
            type(self).step is DecoderBlock.step
            and steps_skip_call(self.self_attention, MultiHeadSelfAttention)
        )

    def project_context(self, context: Tensor) -> KeyValues:
        """The context's keys and values, computed once for all calls of `step`."""
        self._check_context(context)
        return rereading.held(context) if self.rereads else self.context_attention.project(context)

    def empty_cache(self, batch_size: int | Tensor, capacity: int | None = None) -> KeyValues:
        """A cache for `step`: one that grows, or one of fixed shape for `capacity` tokens."""
        cache: KeyValues = self.self_attention.empty_cache(batch_size, capacity)
        return rereading.for_inputs(cache, self.self_attention) if self.rereads else cache

    def _check_context(self, context: object, mask: object = None) -> None:
        if self.cross_attention and context is None:
            raise ValueError(
                f"'{self.name}' needs a context: call it as `block(inputs, context)`, or create "
                "it with `cross_attention=False`."
            )
        if not self.cross_attention and (context is not None or mask is not None):
            got = "a `cross_attention_mask`" if context is None else "a context"
            raise ValueError(f"'{self.name}' has `cross_attention=False`, but got {got}.")
