"""The layers for multi-head attention to the inputs themselves, and to a context."""

from keras import ops

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.backend.private import mask_of
from keras_xformer.layers.attention import (
    KeyValues,
    PreallocatedKeyValues,
    causal_mask,
    flash_attend,
    merge_masks,
    write,
)
from keras_xformer.layers.base import (
    build_once,
    given,
    steps_skip_call,
    width_of,
)
from keras_xformer.layers.interception import interceptor
from keras_xformer.layers.mask_checks import check_masks, checked_bias
from keras_xformer.layers.multi_head_base import MultiHeadBase
from keras_xformer.layers.projection import unflatten_tokens
from keras_xformer.layers.recording import recording
from keras_xformer.layers.weights_output import AttentionWeights, is_symbolic


@register
class MultiHeadSelfAttention(MultiHeadBase):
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
        length = interceptor().length(inputs)
        is_fixed = isinstance(cache, PreallocatedKeyValues)
        sizes = (length, memory.keys.shape[2] if is_fixed else position + length, position)
        mask, bias = self._by_position(mask, bias, *sizes)
        if cache is None and bias is None and self._can_flash(queries, memory, mask, training):
            heads = flash_attend(queries, *memory, mask, self.use_causal_mask)
            return unflatten_tokens(self._join_heads(heads), inputs), None, memory
        is_step = inputs.shape[1] == 1
        # One new token sees all of a cache that has no room to spare.
        sees_all = type(cache) is KeyValues and is_step
        if (self.use_causal_mask or cache is not None) and not sees_all:
            mask = merge_masks(mask, causal_mask(*sizes))
        outputs, weights = self._attend(queries, memory, mask, training, bias, is_step)
        return unflatten_tokens(outputs, inputs), weights, memory


@register
class MultiHeadCrossAttention(MultiHeadBase):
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
        is_step = inputs.shape[1] == 1
        # Widening the memory for the kernel would cost a step on one token more than it saves.
        if not is_step and bias is None and self._can_flash(queries, memory, mask, training):
            outputs = self._join_heads(flash_attend(queries, *memory, mask, False))
        else:
            outputs, _ = self._attend(queries, memory, mask, training, bias, is_step)
        return unflatten_tokens(outputs, inputs)
