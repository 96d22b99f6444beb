"""A step file's output matmul, and the shortlist that spares most of it."""

import onnx_ir as ir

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
from keras_xformer.lazy_numpy import Floats

_SHORTLIST = 48  # The tokens of each row that get their exact logits.


class StepHead(Head):
    """Writes the logits of `(batch, length, width)` hidden vectors."""

    @property
    def is_large(self) -> bool:
        """Whether a shortlist would save time."""
        size, width = self._shape
        return bool(size >= MIN_TOKENS and size * width >= MIN_NUMBERS)

    def logits(self, x: Symbol) -> Symbol:
        return self._layers.g.FusedMatMul(x, self._table(), transB=1, domain=ONNXRUNTIME)

    def logits_by_shortlist(self, x: Symbol, is_short: Symbol, samples: Floats) -> Symbol:
        """If `is_short`, they come from an eight-bit table, and only each row's best are exact."""
        g = self._layers.g

        def rescored() -> list[Symbol]:
            rough = self._rough_logits(x, samples)
            _, best = g.several("TopK", 2, rough, [_SHORTLIST], sorted=0)
            exact = g.MatMul(g.Gather(self._table(), best), g.Unsqueeze(x, [3]))
            return [g.ScatterElements(rough, best, g.Squeeze(exact, [3]), axis=2)]

        return g.choose(is_short > 0, rescored, lambda: [self.logits(x)])[0]

    def _rough_logits(self, x: Symbol, samples: Floats) -> Symbol:
        g, (size, _) = self._layers.g, self._shape
        table = rough_table(self._read_table(), samples)
        table = table._replace(levels=table.levels[:, :size].copy(), scales=table.scales[:size])
        mixing, covariance, levels, scales, common = (
            g.weight(f"shortlist/{name}", array.shape, array.view, ir.tensor(array).dtype)
            for name, array in zip(table._fields, table, strict=True)
        )
        rounded, scale = rounded_rows(g, g.MatMul(x, mixing), covariance)
        rough = g.MatMulIntegerToFloat(rounded, levels, 1.0, scales, MIDDLE, domain=ONNXRUNTIME)
        return rough * scale + g.ReduceSum(x * common, [-1])
