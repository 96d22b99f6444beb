"""Multi-head attention layers: the projections around `attend`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Shape, Tensor, kernels, register
from keras_xformer.backend.devices import has_flash_attention
from keras_xformer.backend.private import mask_of
from keras_xformer.layers.attention import (
    KeyValues,
    PreallocatedKeyValues,
    attend,
    causal_mask,
    flash_attend,
    merge_masks,
    window_mask,
    write,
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
    steps_skip_call,
    width_of,
)
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.mask_checks import check_masks, checked_bias
from keras_xformer.layers.norm_and_dropout import Dropout, copy_of
from keras_xformer.layers.projection import Projection, flatten_tokens, unflatten_tokens
from keras_xformer.layers.recording import is_recording, record, recording
from keras_xformer.layers.relative_positions import RelativePositions
from keras_xformer.layers.weights_output import AttentionWeights, is_symbolic


class _MultiHead(SequenceLayer):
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
        # tf2onnx miscompiles this reshape if its sizes are read from the output of a `Dense`.
        shape = (batch, -1, tokens.shape[-1] // self._head_dim, self._head_dim)
        return ops.transpose(ops.reshape(tokens, shape), (0, 2, 1, 3))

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
    ) -> tuple[Tensor, Tensor]:
        """The outputs, with a row for each token, and the weights."""
        dropout = functools.partial(self.weights_dropout, training=training)
        heads, weights = attend(queries, *memory, mask, dropout, bias, training)
        record(self, weights)
        return self._join_heads(heads), weights

    def _join_heads(self, heads: Tensor) -> Tensor:
        tokens = ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (-1, self.query_dense.units))
        return self.output_dense(tokens)

    def _can_flash(
        self, queries: Tensor, memory: KeyValues, mask: Tensor | None, training: bool | None
    ) -> bool:
        """`flash_attend` has no weights to show or to drop, and masks only whole keys."""
        if is_recording() or (training and self.dropout):
            return False
        by_key = mask is None or tuple(mask.shape[1:3]) == (1, 1)
        pays = kernels.flash_pays(queries.shape[2], memory.keys.shape[2])
        return by_key and pays and has_flash_attention(self.compute_dtype)


@register
class MultiHeadSelfAttention(_MultiHead):
    """Lets each token attend to the others, with several scaled dot-product heads.

    Inputs and outputs have shape `(batch, length, width)`. Padding is ignored when the inputs
    carry a Keras mask, as they do after `Embedding(mask_zero=True)`.

    Args:
        num_heads: The number of query heads.
        head_dim: The size of a head. By default `width / num_heads`, which must be whole.
        num_key_value_heads: Fewer key and value heads, each shared by a group of query heads.
        use_causal_mask: Whether a token is kept from attending to later ones.
        dropout: The share of attention weights dropped in training.
        use_bias: Whether the four projections have biases.
        use_output_bias: Overrides `use_bias` for the output projection.
        positions: A `RotaryPositions` or a `RelativePositionBias`.
        sliding_window: A token attends only to tokens that are fewer than so many places away.
        query_key_norm: A layer such as `RMSNorm()`. One copy normalises each head's queries, and
            another its keys, before `positions` act.
        kernel_initializer: As for `keras.layers.Dense`, like the next three. Each projection
            draws its own values, unless the initializer has a seed.
        bias_initializer: For the projections' biases.
        kernel_regularizer: For the projections' kernels.
        bias_regularizer: For the projections' biases.
    """

    def build(self, input_shape: Shape) -> None:
        width = width_of(input_shape)
        self._build(width, width)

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
        """Attend.

        Args:
            inputs: `(batch, length, width)`.
            mask: `(batch, length)`, false at padding. Keras fills it when it passes one tensor.
            inputs_mask: The same, filled when it passes several.
            attention_mask: `(length, length)`, `(batch, length, length)` or
                `(batch, heads, length, length)`, true where a row's token may attend to a column's.
            attention_bias: Added to the scores. It broadcasts to `(batch, heads, length, length)`.
            training: Whether dropout is on.
        """
        inputs = check_masks(inputs, mask, inputs_mask, pairs=attention_mask)
        mask = merge_masks(mask, inputs_mask, pairs=attention_mask)
        bias = checked_bias(attention_bias)
        return interceptor().self_attention(self, inputs, mask, bias, training)

    def attention_weights(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor:
        """The weights, `(batch, heads, length, length)`. Each row sums to 1."""
        if is_symbolic(inputs):
            more = given(mask=mask, attention_mask=attention_mask, attention_bias=attention_bias)
            return AttentionWeights(self)(inputs, **more)
        build_once(self, inputs.shape)
        check_masks(inputs, mask, pairs=attention_mask)
        mask = merge_masks(mask_of(inputs), mask, pairs=attention_mask)
        with recording():
            return self.run(inputs, mask, bias=checked_bias(attention_bias))[1]

    def empty_cache(self, batch_size: int | Tensor, capacity: int | None = None) -> KeyValues:
        """A cache for `step`: one that grows, or one of fixed shape for `capacity` tokens."""
        if not self.built:
            raise ValueError(f"Call or build '{self.name}' before asking for its cache.")
        shape = (batch_size, self._key_heads, capacity or 0, self._head_dim)
        zeros = ops.zeros(shape, self.compute_dtype)
        return (PreallocatedKeyValues if capacity else KeyValues)(zeros, zeros)

    def check_causal(self) -> None:
        """Refuse to step an attention that sees later tokens."""
        if not self.use_causal_mask:
            raise ValueError(
                "A cache needs `use_causal_mask=True`: without it, each new token would change "
                "the outputs of earlier ones."
            )

    def step(
        self,
        inputs: Tensor,
        cache: KeyValues,
        position: int | Tensor,
        *,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, KeyValues]:
        """Run one or more new tokens after the `position` tokens that `cache` holds.

        Returns their outputs and the updated cache. The last axis of `attention_mask` covers the
        whole updated cache.
        """
        self.check_causal()
        if steps_skip_call(self, MultiHeadSelfAttention):
            raise TypeError(
                f"`{type(self).__name__}` changes `call` but not `step`, so a step would give "
                "other results. Change `position_mask` or a projection instead, which both use."
            )
        inputs = check_masks(inputs, pairs=attention_mask)
        outputs, _, updated = self.run(inputs, merge_masks(pairs=attention_mask), cache, position)
        return outputs, updated

    def run(
        self,
        inputs: Tensor,
        mask: Tensor | None,
        cache: KeyValues | None = None,
        position: int | Tensor = 0,
        training: bool | None = False,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, KeyValues]:
        """The forward pass behind `call` and `step`: outputs, weights and cache.

        With a cache it is always causal. The weights may be None unless a `recording` is open. ONNX
        files have forms of their own, in `exporting/direct`.
        """
        memory = self.project(inputs)
        queries, memory = self._rotated(self.project_queries(inputs, memory), memory, position)
        if cache is not None:
            memory = write(cache, memory, position)
        # Unlike the size of each layer's own cache, this sum lets an export share masks.
        length = ops.shape(inputs)[1]
        is_fixed = isinstance(cache, PreallocatedKeyValues)
        sizes = (length, memory.keys.shape[2] if is_fixed else position + length, position)
        mask, bias = self._by_position(mask, bias, *sizes)
        if cache is None and bias is None and self._can_flash(queries, memory, mask, training):
            heads = flash_attend(queries, *memory, mask, self.use_causal_mask)
            return unflatten_tokens(self._join_heads(heads), inputs), None, memory
        # One new token sees all of a cache that has no room to spare.
        sees_all = type(cache) is KeyValues and inputs.shape[1] == 1
        if (self.use_causal_mask or cache is not None) and not sees_all:
            mask = merge_masks(mask, causal_mask(*sizes))
        outputs, weights = self._attend(queries, memory, mask, training, bias)
        return unflatten_tokens(outputs, inputs), weights, memory


@register
class MultiHeadCrossAttention(_MultiHead):
    """Lets each token attend to a context. Call it as `layer(inputs, context)`.

    The outputs have the shape of the inputs. The context may have a length and a width of its own,
    and its padding is ignored when it carries a Keras mask.

    It takes the arguments of `MultiHeadSelfAttention`. For `use_causal_mask`, `positions` and
    `sliding_window`, the inputs and the context both begin at position 0.
    """

    def build(self, inputs_shape: Shape, context_shape: Shape) -> None:
        self._build(width_of(inputs_shape), width_of(context_shape, "context"))

    def call(
        self,
        inputs: Tensor,
        context: Tensor,
        *,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Attend.

        Args:
            inputs: `(batch, length, width)`.
            context: `(batch, context_length, context_width)`.
            context_mask: `(batch, context_length)`, false at the context's padding.
            attention_mask: `(length, context_length)`, with or without a batch axis, or batch and
                heads axes, first. It is true where a row's token may attend to a column's.
            attention_bias: Added to the scores. It broadcasts to
                `(batch, heads, length, context_length)`.
            training: Whether dropout is on.
        """
        rows, context_rows = inputs.shape[0], context.shape[0]
        if isinstance(rows, int) and isinstance(context_rows, int) and rows != context_rows:
            raise ValueError(f"`inputs` has {rows} rows, but `context` has {context_rows}.")
        has_pairs = attention_mask is not None or attention_bias is not None
        memory, context_mask = interceptor().memory(self, context, context_mask, has_pairs)
        return self.attend_to(
            memory, context_mask, inputs, training, attention_mask, attention_bias
        )

    def attention_weights(
        self,
        inputs: Tensor,
        context: Tensor,
        *,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor:
        """The weights, `(batch, heads, length, context_length)`. Each row sums to 1."""
        pairs = given(attention_mask=attention_mask, attention_bias=attention_bias)
        if is_symbolic(inputs, context):
            masks = given(context_mask=context_mask) | pairs
            return AttentionWeights(self)(inputs, context, **masks)
        build_once(self, inputs.shape, context.shape)
        check_masks(inputs, context_mask, pairs=None)
        context_mask = merge_masks(mask_of(context), context_mask)
        with recording() as records:
            self.attend_to(self.project(context), context_mask, inputs, False, **pairs)
        return records[0][1]

    def attend_to(
        self,
        memory: KeyValues,
        context_mask: Tensor | None,
        inputs: Tensor,
        training: bool | None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Tensor:
        """`call`, for a context whose keys and values have come from `project`."""
        inputs = check_masks(inputs, context_mask, pairs=attention_mask)
        queries, memory = self._rotated(self.project_queries(inputs, memory), memory, 0)
        sizes = (ops.shape(inputs)[1], ops.shape(memory.keys)[2], 0)
        mask = merge_masks(context_mask, pairs=attention_mask)
        mask, bias = self._by_position(mask, checked_bias(attention_bias), *sizes)
        if self.use_causal_mask:
            mask = merge_masks(mask, causal_mask(*sizes))
        # Widening the memory for the kernel would cost a step on one token more than it saves.
        if (
            inputs.shape[1] != 1
            and bias is None
            and self._can_flash(queries, memory, mask, training)
        ):
            outputs = self._join_heads(flash_attend(queries, *memory, mask, False))
        else:
            outputs, _ = self._attend(queries, memory, mask, training, bias)
        return unflatten_tokens(outputs, inputs)
