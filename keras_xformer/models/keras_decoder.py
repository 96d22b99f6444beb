"""A Keras language model under the host's loop, for streams and constraints."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor, fill_padding
from keras_xformer.data.batching import PADDING, is_token, power_of_two
from keras_xformer.decoding.searches import TOKENS_IN_PIECE, has_cache
from keras_xformer.generation.cache import ValueCache
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats

_LEAST_PADDED_LENGTH = 128


def padded_length(length: int) -> int:
    """Where each shape is compiled anew. A search reads no padding, so few lengths cost little."""
    return max(power_of_two(length), _LEAST_PADDED_LENGTH)


def empty_stack(network: Any) -> Any:
    """A cache as one array, `(2 * blocks, key_heads, 0, head_dim)`, if its parts are all alike."""
    if not has_cache(network) or (FIXED_SHAPES and not hasattr(network, "fixed_cache")):
        return None
    parts = keras.tree.flatten(network.start_decoding(1))
    shapes = {tuple(part.shape) for part in parts}
    if len(shapes) != 1 or len(parts) % 2 or len(shape := shapes.pop()) != 4:
        return None
    return np.zeros((len(parts), shape[1], 0, shape[3]), np.float32)


class KerasDecoder(Decoder):
    """It runs a row at a time, because each is at a position of its own.

    Args:
        network: In the form that a search steps through.
        compiled: Compiles one of this class's methods for the model.
    """

    def __init__(
        self,
        network: Any,
        compiled: Callable[[Any], Any],
        tokenizer: Tokenizer,
        context: int,
        rules: TokenRules,
    ) -> None:
        super().__init__(tokenizer, context, rules)
        self._network, self._compiled, self._empty = network, compiled, empty_stack(network)
        self.keeps_keys = self._empty is not None

    def new_cache(self, rows: int = 1) -> ValueCache:
        return ValueCache(rows)

    def forward(
        self,
        ids: list[list[int]],
        cache: ValueCache,
        first_row: int = 0,
        last: int = 1,
        exact: bool = True,
    ) -> Floats:
        logits = []
        for row, new in enumerate(ids, first_row):
            text = cache.tokens[row] + new
            if self.keeps_keys:
                stack = self._empty if cache.values[row] is None else cache.values[row]
                found, cache.values[row] = self._after(text, len(text) - len(new), stack)
                cache.tokens[row] = text
            else:
                filled = text + [PADDING] * (self._room_for(text) - len(text))
                found = self._compiled(self._read_whole)(np.array([filled], "int32"), None)
            logits.append(ops.convert_to_numpy(found))
        return np.stack(logits)

    def _room_for(self, text: list[int]) -> int:
        return min(padded_length(len(text)), self.context) if FIXED_SHAPES else len(text)

    def _after(self, text: list[int], known: int, stack: Any) -> tuple[Tensor, Tensor]:
        """The logits after a text whose first tokens are in the stack, and the new stack."""

        def read(ids: list[int], position: int, stack: Any) -> tuple[Tensor, Tensor]:
            given = np.array([ids], "int32"), None, stack, np.array(position, "int32")
            logits, stack = self._compiled(self._read)(*given)
            return logits, stack

        if not FIXED_SHAPES:
            return read(text[known:], known, stack)
        # All but the last token are read in pieces of one size. A piece may run past the text, and
        # what it leaves there is overwritten before it is seen.
        if (growth := self._room_for(text) - stack.shape[2]) > 0:
            stack = ops.pad(stack, [(0, 0), (0, 0), (0, growth), (0, 0)])
        size = min(TOKENS_IN_PIECE, stack.shape[2])
        filled = text + [self.tokenizer.filler_id] * size
        for start in range(known, len(text) - 1, size):
            place = min(start, stack.shape[2] - size)
            _, stack = read(filled[place : place + size], place, stack)
        return read(text[-1:], len(text) - 1, stack)

    def _read(self, ids: Tensor, _: None, stack: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        network = self._network
        if FIXED_SHAPES:
            like = network.fixed_cache(1, stack.shape[2])
        else:
            like, stack = network.start_decoding(1), stack[:, :, :position]
        stack = ops.cast(stack, keras.tree.flatten(like)[0].dtype)
        cache = keras.tree.pack_sequence_as(like, list(ops.split(stack, stack.shape[0])))
        logits, cache = network.decode_step(ids, position, cache)
        stack = ops.concatenate(keras.tree.flatten(cache))
        return ops.cast(logits, "float32"), ops.cast(stack, "float32")

    def _read_whole(self, ids: Tensor, _: None) -> Tensor:
        logits = self._network(fill_padding(ids, self.tokenizer.filler_id), training=False)
        last = ops.sum(ops.cast(is_token(ids), "int32")) - 1
        return ops.cast(ops.take(logits, last, axis=1), "float32")
