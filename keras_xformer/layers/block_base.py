"""What an encoder block and a decoder block share: sublayers, norms and residual connections."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor
from keras_xformer.backend.private import mask_of
from keras_xformer.layers.attention import merge_masks
from keras_xformer.layers.base import (
    Initializer,
    Regularizer,
    SequenceLayer,
    build_once,
    call_takes,
    check_parts,
    check_rates,
    given,
)
from keras_xformer.layers.feed_forward import Activation, FeedForward
from keras_xformer.layers.mask_checks import check_masks, checked_bias
from keras_xformer.layers.multi_head import MultiHeadSelfAttention
from keras_xformer.layers.norm_and_dropout import Dropout, LayerNorm, SandwichNorm, copy_of
from keras_xformer.layers.projection import dense_arguments
from keras_xformer.layers.recording import recording
from keras_xformer.layers.relative_positions import RelativePositions


def _takes_mask(layer: Any) -> bool:
    """A Sequential or functional model always does, but only to hand it on to its layers."""
    if isinstance(layer, keras.Sequential | keras.Function):
        return any(map(_takes_mask, layer.layers))
    return call_takes(layer, "mask")


class BlockBase(SequenceLayer):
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
