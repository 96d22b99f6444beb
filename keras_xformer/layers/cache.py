"""The keys and values of earlier tokens. A cache is a value: passed in, and returned."""

from typing import NamedTuple

from keras import ops

from keras_xformer.backend import Tensor


class KeyValues(NamedTuple):
    """Two tensors of shape `(batch, key_heads, length, head_dim)`. As a cache, it grows."""

    keys: Tensor
    values: Tensor


class PreallocatedKeyValues(KeyValues):
    """A cache with room for all of its tokens from the start, as XLA needs."""


def write(cache: KeyValues, new: KeyValues, position: int | Tensor) -> KeyValues:
    """Return `cache`, which holds `position` tokens, with `new` after them."""
    pairs = zip(cache, new, strict=True)
    if not isinstance(cache, PreallocatedKeyValues):
        return KeyValues(*(ops.concatenate(pair, axis=2) for pair in pairs))
    room, length = cache.keys.shape[2], new.keys.shape[2]
    if isinstance(position, int) and position + length > room:
        raise ValueError(f"The cache has room for {room} tokens, but {position + length} came.")
    return PreallocatedKeyValues(*(ops.slice_update(a, (0, 0, position, 0), b) for a, b in pairs))
