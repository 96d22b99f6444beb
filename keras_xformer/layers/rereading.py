"""Steps of a decoder block whose `call` a subclass has changed.

That `call` may do anything with earlier tokens. So the cache holds the block's inputs, and each
step calls the block on all of them.
"""

from typing import Any

from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.private import with_mask
from keras_xformer.layers.attention import KeyValues, merge_masks, owners_of, write
from keras_xformer.layers.base import call_takes, given


def held(x: Tensor) -> KeyValues:
    """`(batch, length, width)` in the form of a cache with one head."""
    return KeyValues(ops.expand_dims(x, 1), ops.expand_dims(x, 1))


def for_inputs(cache: KeyValues, attention: Any) -> KeyValues:
    """An empty cache like this one of the attention's, but for whole inputs."""
    rows, _, capacity, _ = ops.shape(cache.keys)
    zeros = ops.zeros((rows, 1, capacity, attention.output_dense.units), attention.compute_dtype)
    return type(cache)(zeros, zeros)


def step(
    block: Any,
    inputs: Tensor,
    cache: KeyValues,
    position: int | Tensor,
    memory: KeyValues | None,
    context_mask: Tensor | None,
    attention_mask: Tensor | None,
) -> tuple[Tensor, KeyValues]:
    """`DecoderBlock.step`."""
    block.self_attention.check_causal()
    by_key = merge_masks(pairs=attention_mask)
    if by_key is not None and by_key.shape[2] != 1:
        raise ValueError(
            f"`{type(block).__name__}` changes `call`, so its step reads earlier tokens again, for "
            "which `attention_mask` has no rows. Give one row for all, or override `step` too."
        )
    rows, length, _ = ops.shape(inputs)
    cache = write(cache, held(ops.cast(inputs, block.compute_dtype)), position)
    arguments, masks = [cache.keys[:, 0]], given(attention_mask=by_key)
    if memory is not None:
        owners = owners_of(rows, memory.keys)
        if context_mask is not None:
            context_mask = ops.take(context_mask, owners, axis=0)
        arguments.append(with_mask(ops.take(memory.keys[:, 0], owners, axis=0), context_mask))
        if call_takes(block, "kwargs"):  # Keras fills in only the masks that `call` names.
            masks |= given(context_mask=context_mask)
    outputs = block(*arguments, **masks, training=False)
    return ops.take(outputs, ops.arange(length, dtype="int32") + position, axis=1), cache
