"""What self-attention and cross-attention share: the projections around `attend`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, kernels
from keras_xformer.backend.devices import has_flash_attention
from keras_xformer.layers.attention import (
    KeyValues,
    attend,
    merge_masks,
    window_mask,
)
from keras_xformer.layers.base import (
    DENSE_ARGUMENTS,
    Initializer,
    Regularizer,
    SequenceLayer,
    build_once,
    check_parts,
    check_rates,
    check_sizes,
    given,
)
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.norm_and_dropout import Dropout, copy_of
from keras_xformer.layers.projection import Projection, flatten_tokens
from keras_xformer.layers.recording import is_recording, record
from keras_xformer.layers.relative_positions import RelativePositions


class MultiHeadBase(SequenceLayer):
    """What attention to the inputs themselves and attention to a context share."""

    _config_values = (
        *"num_heads head_dim num_key_value_heads use_causal_mask dropout use_bias".split(),
        *DENSE_ARGUMENTS,
    )
    _config_layers = ("positions", "query_key_norm")

    def __init__(
        self,
        num_heads: int,
        head_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        use_causal_mask: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        use_output_bias: bool | None = None,
        positions: RelativePositions | None = None,
        sliding_window: int | None = None,
        query_key_norm: keras.Layer | None = None,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_sizes(num_heads=num_heads, head_dim=head_dim, num_key_value_heads=num_key_value_heads)
        check_sizes(sliding_window=sliding_window)
        check_rates(dropout=dropout)
        check_parts(query_key_norm=query_key_norm)
        check_parts(RelativePositions, positions=positions)
        if num_key_value_heads and num_heads % num_key_value_heads:
            raise ValueError(
                f"`num_key_value_heads` ({num_key_value_heads}) must divide "
                f"`num_heads` ({num_heads})."
            )
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.num_key_value_heads = num_key_value_heads
        self.use_causal_mask = use_causal_mask
        self.dropout = dropout
        self.use_bias = use_bias
        self.use_output_bias = use_output_bias
        self.positions = positions
        self.sliding_window = sliding_window
        # Out of Keras's sight, because only its copies have weights.
        self._norm_pattern: Callable[[], Any] = lambda: query_key_norm
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel_regularizer, self.bias_regularizer = kernel_regularizer, bias_regularizer

    def _build(self, width: int, context_width: int) -> None:
        if self.head_dim is None and width % self.num_heads:
            raise ValueError(
                f"The width of the inputs ({width}) is not a multiple of `num_heads` "
                f"({self.num_heads}). Change one of them, or pass `head_dim`."
            )
        self._head_dim = self.head_dim or width // self.num_heads
        self._key_heads = self.num_key_value_heads or self.num_heads
        query_width, key_width = self.num_heads * self._head_dim, self._key_heads * self._head_dim
        self.query_dense = Projection.between(width, query_width, self, "query")
        self.key_dense = Projection.between(context_width, key_width, self, "key")
        self.value_dense = Projection.between(context_width, key_width, self, "value")
        self.output_dense = Projection.between(
            query_width, width, self, "output", self.use_output_bias
        )
        self.weights_dropout: Any = Dropout(self.dropout, dtype=self.dtype_policy)
        if self.has_query_key_norm:
            self.query_norm = self._new_head_norm("query_norm")
            self.key_norm = self._new_head_norm("key_norm")
        build_once(self.positions, (None, self.num_heads, None, self._head_dim))

    @property
    def has_query_key_norm(self) -> bool:
        """Whether it was given a `query_key_norm`, and so has a `query_norm` and a `key_norm`."""
        return self._norm_pattern() is not None

    def _new_head_norm(self, name: str) -> keras.Layer:
        norm = copy_of(self._norm_pattern(), self, name)
        norm.build((None, None, None, self._head_dim))
        return norm

    def _parts(self) -> dict[str, Any]:
        return {"positions": self.positions, "query_key_norm": self._norm_pattern()}

    def get_config(self) -> dict[str, Any]:
        more = given(use_output_bias=self.use_output_bias, sliding_window=self.sliding_window)
        return super().get_config() | more

    def project(self, inputs: Tensor) -> KeyValues:
        """The keys and values of `(batch, length, width)` inputs."""
        batch, tokens = ops.shape(inputs)[0], flatten_tokens(inputs)
        keys = self._split_heads(self.key_dense(tokens), batch)
        values = self._split_heads(self.value_dense(tokens), batch)
        return KeyValues(self.key_norm(keys) if self.has_query_key_norm else keys, values)

    def _split_heads(self, tokens: Tensor, batch: int | Tensor) -> Tensor:
        return interceptor().split_heads(tokens, batch, self._head_dim)

    def project_queries(self, inputs: Tensor, memory: KeyValues) -> Tensor:
        """The queries of `inputs`, `(batch, heads, length, head_dim)`, for the keys in `memory`.

        Neighbouring rows that share a row of `memory`, such as beams, become one longer row.
        """
        queries = self.query_dense(flatten_tokens(inputs))
        queries = self._split_heads(queries, ops.shape(memory.keys)[0])
        return self.query_norm(queries) if self.has_query_key_norm else queries

    def position_mask(
        self, length: int | Tensor, key_length: int | Tensor, position: int | Tensor
    ) -> Tensor | None:
        """Override it to hide keys by their position, as `sliding_window` does.

        Returns `(length, key_length)`, true where a query may attend to a key, or None to hide
        none. The first query is at `position`, and the first key at 0.
        """
        if self.sliding_window is None:
            return None
        return window_mask(length, key_length, position, self.sliding_window)

    def _rotated(
        self, queries: Tensor, memory: KeyValues, position: int | Tensor
    ) -> tuple[Tensor, KeyValues]:
        if self.positions is None:
            return queries, memory
        keys = self.positions.rotate(memory.keys, position)
        return self.positions.rotate(queries, position), memory._replace(keys=keys)

    def _by_position(
        self, mask: Tensor | None, bias: Tensor | None, *sizes: int | Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Both, with what `position_mask` hides and what `positions` add."""
        own = None if self.positions is None else self.positions.bias(*sizes)
        if own is not None:
            bias = own if bias is None else bias + ops.cast(own, "float32")
        return merge_masks(mask, pairs=self.position_mask(*sizes)), bias

    def _attend(
        self,
        queries: Tensor,
        memory: KeyValues,
        mask: Tensor | None,
        training: bool | None,
        bias: Tensor | None,
        is_step: bool,
    ) -> tuple[Tensor, Tensor]:
        """The outputs, with a row for each token, and the weights."""
        dropout = functools.partial(self.weights_dropout, training=training)
        heads, weights = attend(queries, *memory, mask, dropout, bias, training, is_step)
        record(self, weights)
        return self._join_heads(heads), weights

    def _join_heads(self, heads: Tensor) -> Tensor:
        return self.output_dense(interceptor().join_heads(heads, self.query_dense.units))

    def _can_flash(
        self, queries: Tensor, memory: KeyValues, mask: Tensor | None, training: bool | None
    ) -> bool:
        """`flash_attend` has no weights to show or to drop, and masks only whole keys."""
        if is_recording() or (training and self.dropout):
            return False
        by_key = mask is None or tuple(mask.shape[1:3]) == (1, 1)
        pays = kernels.flash_pays(queries.shape[2], memory.keys.shape[2])
        return by_key and pays and has_flash_attention(self.compute_dtype)
