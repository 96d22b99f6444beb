"""A Keras language model under the host's loop, for streams and constraints."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor, fill_padding
from keras_xformer.data.batching import PADDING, is_token, power_of_two
from keras_xformer.decoding.searches import has_cache, read_in_pieces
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

    shares_steps = False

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
            text, known = cache.tokens[row] + new, len(cache.tokens[row])
            room = min(padded_length(len(text)), self.context) if FIXED_SHAPES else len(text)
            filled = np.array([text + [PADDING] * (room - len(text))], "int32")
            if self.keeps_keys:
                stack = self._empty if cache.values[row] is None else cache.values[row]
                if FIXED_SHAPES and stack.shape[2] != room:
                    stack = np.asarray(stack)[:, :, :known]
                    stack = np.pad(stack, [(0, 0), (0, 0), (0, room - known), (0, 0)])
                read = self._compiled(self._read)
                found, cache.values[row] = read(filled, None, stack, np.array(known, "int32"))
                cache.tokens[row] = text
            else:
                found = self._compiled(self._read_whole)(filled, None)
            logits.append(ops.convert_to_numpy(found))
        return np.stack(logits)

    def _read(self, ids: Tensor, _: None, stack: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """The logits after a text whose first tokens are in the stack, and the new stack."""
        network = self._network
        like = network.fixed_cache(1, ids.shape[1]) if FIXED_SHAPES else network.start_decoding(1)
        stack = stack if FIXED_SHAPES else stack[:, :, :known]
        stack = ops.cast(stack, keras.tree.flatten(like)[0].dtype)
        cache = keras.tree.pack_sequence_as(like, list(ops.split(stack, stack.shape[0])))
        if FIXED_SHAPES:
            last = ops.sum(ops.cast(is_token(ids), "int32")) - 1
            filled = fill_padding(ids, self.tokenizer.filler_id)
            logits, cache = read_in_pieces(network, filled, known, last, cache)
        else:
            logits, cache = network.decode_step(ids[:, known:], known, cache)
        stack = ops.concatenate(keras.tree.flatten(cache))
        return ops.cast(logits, "float32"), ops.cast(stack, "float32")

    def _read_whole(self, ids: Tensor, _: None) -> Tensor:
        logits = self._network(fill_padding(ids, self.tokenizer.filler_id), training=False)
        last = ops.sum(ops.cast(is_token(ids), "int32")) - 1
        return ops.cast(ops.take(logits, last, axis=1), "float32")
