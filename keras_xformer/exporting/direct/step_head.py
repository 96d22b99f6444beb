"""A step file's output matmul, and the shortlist that spares most of it."""

from typing import Any

import numpy as np
import onnx_ir as ir
from keras import ops
from numpy.typing import NDArray

from keras_xformer.exporting.direct.builder import Symbol
from keras_xformer.exporting.direct.head import MIN_NUMBERS, MIN_TOKENS, Head
from keras_xformer.exporting.opsets import ONNXRUNTIME
from keras_xformer.exporting.quantize.packing import matmul_attributes, packed_blocks
from keras_xformer.exporting.quantize.rounding import block_levels
from keras_xformer.exporting.quantize.smoothing import spread_of

_SHORTLIST = 48  # The tokens of each row that get their exact logits.
_BITS, _BLOCK = 8, 64
_TOKENS_AT_ONCE, _SAMPLED_TOKENS = 4096, 8192
_SAMPLE_SHAPE = (4, 24)


class StepHead(Head):
    """Writes the logits of `(batch, length, width)` hidden vectors."""

    @property
    def is_large(self) -> bool:
        """Whether a shortlist would save time."""
        size, width = self._shape
        return bool(size >= MIN_TOKENS and size * width >= MIN_NUMBERS)

    def logits(self, x: Symbol) -> Symbol:
        return self._layers.g.FusedMatMul(x, self._table(), transB=1, domain=ONNXRUNTIME)

    def logits_by_shortlist(self, x: Symbol, is_short: Symbol, max_length: int) -> Symbol:
        """If `is_short`, they come from an eight-bit table, and only each row's best are exact."""
        g = self._layers.g

        def rescored() -> list[Symbol]:
            rough = self._rough_logits(x, max_length)
            _, best = g.several("TopK", 2, rough, [_SHORTLIST], sorted=0)
            exact = g.MatMul(g.Gather(self._table(), best), g.Unsqueeze(x, [3]))
            return [g.ScatterElements(rough, best, g.Squeeze(exact, [3]), axis=2)]

        return g.choose(is_short > 0, rescored, lambda: [self.logits(x)])[0]

    def _rough_logits(self, x: Symbol, max_length: int) -> Symbol:
        """What all tokens have in common can dwarf the rest, so that term stays in float32."""
        g, table, (size, width) = self._layers.g, self._read_table(), self._shape
        common = table.mean(axis=0)
        some = table[:: size // _SAMPLED_TOKENS or 1] - common
        spread = spread_of(self._sample_hidden(max_length), some.T)
        parts = [
            packed_blocks(*block_levels(((x - common) * spread).T, _BITS, _BLOCK), _BITS, _BLOCK)
            for x in np.array_split(table, -(-size // _TOKENS_AT_ONCE))
        ]

        def weight(name: str, array: NDArray[Any]) -> Symbol:
            return g.weight(f"shortlist/{name}", array.shape, array.view, ir.tensor(array).dtype)

        rough = g.MatMulNBits(
            x / weight("spread", spread),
            weight("levels", np.concatenate([levels for levels, _ in parts])),
            weight("scales", np.concatenate([scales for _, scales in parts])),
            **matmul_attributes(width, size, _BITS, _BLOCK),
            domain=ONNXRUNTIME,
        )
        return rough + g.MatMul(x, weight("common", common[:, None]))

    def _sample_hidden(self, max_length: int) -> NDArray[Any]:
        """For some random tokens. The common ones have the low ids."""
        ids = np.random.default_rng(0).integers(self._shape[0] // 8, size=_SAMPLE_SHAPE)
        hidden = last_hidden(self._layers.network, ids[:, :max_length])
        return np.reshape(ops.convert_to_numpy(hidden), (-1, self._shape[1]))


def last_hidden(network: Any, ids: NDArray[Any]) -> Any:
    """What Keras gives the output matmul of an `AssembledDecoder`."""
    embedded = network.embedding(ops.convert_to_tensor(ids, "int32"))
    return network.decoder(network.entry.run(embedded, False), training=False)
