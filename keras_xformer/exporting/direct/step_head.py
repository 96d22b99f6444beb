"""A step file's output matmul, and the shortlist that spares most of it."""

from typing import Any

import numpy as np
import onnx_ir as ir
from keras import ops
from numpy.typing import NDArray

from keras_xformer.exporting.direct.builder import Symbol
from keras_xformer.exporting.direct.head import (
    MIDDLE,
    MIN_NUMBERS,
    MIN_TOKENS,
    Head,
    rough_table,
    rounded_rows,
)
from keras_xformer.exporting.opsets import ONNXRUNTIME

_SHORTLIST = 48  # The tokens of each row that get their exact logits.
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
        g, (size, _) = self._layers.g, self._shape
        table = rough_table(self._read_table(), self._sample_hidden(max_length))
        table = table._replace(levels=table.levels[:, :size].copy(), scales=table.scales[:size])
        mixing, covariance, levels, scales, common = (
            g.weight(f"shortlist/{name}", array.shape, array.view, ir.tensor(array).dtype)
            for name, array in zip(table._fields, table, strict=True)
        )
        rounded, scale = rounded_rows(g, g.MatMul(x, mixing), covariance)
        rough = g.MatMulIntegerToFloat(rounded, levels, 1.0, scales, MIDDLE, domain=ONNXRUNTIME)
        return rough * scale + g.ReduceSum(x * common, [-1])

    def _sample_hidden(self, max_length: int) -> NDArray[Any]:
        """For some random tokens. The common ones have the low ids."""
        ids = np.random.default_rng(0).integers(self._shape[0] // 8, size=_SAMPLE_SHAPE)
        hidden = last_hidden(self._layers.network, ids[:, :max_length])
        return np.reshape(ops.convert_to_numpy(hidden), (-1, self._shape[1]))


def last_hidden(network: Any, ids: NDArray[Any]) -> Any:
    """What Keras gives the output matmul of an `AssembledDecoder`."""
    embedded = network.embedding(ops.convert_to_tensor(ids, "int32"))
    return network.decoder(network.entry.run(embedded, False), training=False)
