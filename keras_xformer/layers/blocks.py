"""The encoder and decoder blocks of "Attention Is All You Need"."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.backend.private import mask_of
from keras_xformer.layers import rereading
from keras_xformer.layers.attention import KeyValues, merge_masks
from keras_xformer.layers.base import (
    Initializer,
    Regularizer,
    SequenceLayer,
    build_once,
    call_takes,
    check_parts,
    check_rates,
    given,
    steps_skip_call,
)
from keras_xformer.layers.feed_forward import Activation, FeedForward
from keras_xformer.layers.mask_checks import check_masks, checked_bias
from keras_xformer.layers.multi_head import MultiHeadCrossAttention, MultiHeadSelfAttention
from keras_xformer.layers.norm_and_dropout import Dropout, LayerNorm, SandwichNorm, copy_of
from keras_xformer.layers.projection import dense_arguments
from keras_xformer.layers.recording import recording
from keras_xformer.layers.relative_positions import RelativePositions
from keras_xformer.layers.weights_output import AttentionWeights, is_symbolic


def _takes_mask(layer: Any) -> bool:
    """A Sequential or functional model always does, but only to hand it on to its layers."""
    if isinstance(layer, keras.Sequential | keras.Function):
        return any(map(_takes_mask, layer.layers))
    return call_takes(layer, "mask")


class _Block(SequenceLayer):
    """The sublayers that both blocks have, and the residual connection around each."""

    _is_causal = False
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
        super().__init__(**kwargs)
        if (intermediate_dim is None) == (feed_forward is None):
            raise ValueError("Give a block either `intermediate_dim` or a `feed_forward` layer.")
        check_parts(norm=norm, attention_norm=attention_norm, feed_forward=feed_forward)
        if isinstance(norm, SandwichNorm) and not normalize_first:
            raise ValueError("A `SandwichNorm` needs `normalize_first=True`.")
        check_rates(dropout=dropout, attention_dropout=attention_dropout, drop_path=drop_path)
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.activation = keras.activations.get(activation)
        self.normalize_first = normalize_first
        self.head_dim = head_dim
        self.num_key_value_heads = num_key_value_heads
        self.attention_dropout = attention_dropout
        self.drop_path = drop_path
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
        self._feed_forward_takes_mask = _takes_mask(feed_forward)
        if feed_forward is not None and self._feed_forward_takes_mask:
            feed_forward.supports_masking = True  # Or Keras would warn that it is lost.
        self.feed_forward_norm = self.new_norm("feed_forward_norm")
        self.residual_dropout: keras.Layer = Dropout(dropout, dtype=self.dtype_policy)
        if drop_path:  # One draw for each example.
            self.path_dropout = keras.layers.Dropout(
                drop_path, (None, 1, 1), dtype=self.dtype_policy
            )

    def _residual(
        self, x: Tensor, sublayer: Callable[..., Tensor], norm: keras.Layer, training: bool | None
    ) -> Tensor:
        dropout = partial(self._dropped, training=training)
        x = ops.cast(x, self.compute_dtype)
        if isinstance(norm, SandwichNorm):
            return x + dropout(norm.after(sublayer(norm(x), training=training)))
        if self.normalize_first:
            return x + dropout(sublayer(norm(x), training=training))
        return norm(x + dropout(sublayer(x, training=training)))

    def _dropped(self, x: Tensor, training: bool | None) -> Tensor:
        x = self.residual_dropout(x, training=training)
        return self.path_dropout(x, training=training) if self.drop_path else x

    def _sublayers(
        self, *padding: Tensor | None, pairs: Tensor | None, bias: Tensor | None
    ) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
        """The self-attention and the feed-forward network, with what they take of the masks."""
        mask = merge_masks(*padding, pairs=pairs)
        self_attention = partial(self.self_attention, mask=mask, **given(attention_bias=bias))
        is_real = merge_masks(*padding) if self._feed_forward_takes_mask else None
        if is_real is None:
            return self_attention, self.feed_forward
        return self_attention, partial(self.feed_forward, mask=ops.any(is_real, axis=(1, 2)))

    def _attend_again(
        self, x: Tensor, mask: Tensor | None, pairs: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The first sublayer's outputs and weights. It must not enter a subclass's `call`."""
        check_masks(x, mask, pairs=pairs)
        mask = merge_masks(mask_of(x), mask, pairs=pairs)

        def attend(x: Tensor, training: bool) -> Tensor:
            return self.self_attention.run(x, mask, bias=checked_bias(bias))[0]

        with recording() as records:
            x = self._residual(x, attend, self.self_attention_norm, training=False)
        return x, records[0][1]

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

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | given(drop_path=self.drop_path or None)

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
class DecoderBlock(_Block):
    """Causal self-attention, attention to a context, then a feed-forward network.

    Call it as `block(x, context)`, or as `block(x)` with `cross_attention=False`. The context may
    have a length and a width of its own. The other arguments are those of `EncoderBlock`. A given
    `attention` is the self-attention, and needs the block's `use_causal_mask`.

    With `use_causal_mask=False` each token sees all others, as suits queries that have no order.
    Such a block has no cached steps.
    """

    _config_values = [*_Block._config_values, "cross_attention"]  # noqa: RUF012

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
