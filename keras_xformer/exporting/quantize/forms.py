"""The two ways to write weights in blocks: in standard operators, and in onnxruntime's own."""

from typing import ClassVar, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter
from keras_xformer.exporting.opsets import ONNXRUNTIME
from keras_xformer.exporting.quantize.rounding import Array

_INT8_INPUTS = 4  # The `accuracy_level` at which the inputs too are rounded, a block at a time.


class Stored(NamedTuple):
    """A matrix in the graph, with a row for each output or token, and blocks along those rows."""

    levels: ir.Value
    scales: ir.Value
    bits: int
    shape: tuple[int, int]  # (inputs, outputs)


class StandardForm:
    """A `DequantizeLinear` before each matmul. onnxruntime makes one integer matmul of the two."""

    blocks: ClassVar = {8: 128, 4: 32}  # By the bits of a weight: how many share a scale.

    def arrays(self, levels: Array, scales: Array, bits: int) -> tuple[Array, Array]:
        """What is stored of the result of `block_levels`."""
        levels = np.ascontiguousarray(levels.T)
        return levels.astype(ml_dtypes.int4) if bits == 4 else levels, np.ascontiguousarray(
            scales.T
        )

    def matmul(self, add: Inserter, x: ir.Value, stored: Stored) -> ir.Value:
        """`x @ matrix`."""
        # A runtime transposes them on loading. That also makes them constants of this loop or
        # branch, without which onnxruntime cannot fuse the matmul.
        levels, scales = add("Transpose", stored.levels), add("Transpose", stored.scales)
        block = self.blocks[stored.bits]
        return add("MatMul", x, add("DequantizeLinear", levels, scales, axis=0, block_size=block))

    def lookup(self, add: Inserter, ids: ir.Value, stored: Stored) -> ir.Value:
        """The vectors of these tokens."""
        levels = stored.levels
        if stored.bits == 4:  # No operator looks up such numbers.
            assert levels.graph is not None
            levels = Inserter(levels.graph[0], "quantized")("Cast", levels, to=ir.DataType.INT8)
        found = add("Gather", levels, ids), add("Gather", stored.scales, ids)
        return add("DequantizeLinear", *found, axis=-1, block_size=self.blocks[stored.bits])


class PackedForm(StandardForm):
    """`MatMulNBits` and `GatherBlockQuantized`, which open at once and share a tied table."""

    blocks: ClassVar = {8: 64, 4: 32}

    def arrays(self, levels: Array, scales: Array, bits: int) -> tuple[Array, Array]:
        """`(outputs, blocks, bytes)`, unsigned and in whole blocks, and `(outputs, blocks)`."""
        inputs, outputs = levels.shape
        packed: Array = np.zeros((outputs, len(scales) * self.blocks[bits]), np.uint8)
        packed[:, :inputs] = levels.T.view(np.uint8)
        packed += np.uint8(2 ** (bits - 1))  # It wraps around, as the negative levels need.
        if bits == 4:
            packed = packed[:, ::2] | packed[:, 1::2] << 4
        return packed.reshape(outputs, len(scales), -1), np.ascontiguousarray(scales.T)

    def attributes(self, shape: tuple[int, int], bits: int) -> dict[str, int]:
        """Those of a `MatMulNBits` for a matrix of this shape."""
        sizes = {"K": shape[0], "N": shape[1], "bits": bits, "block_size": self.blocks[bits]}
        return sizes | {"accuracy_level": _INT8_INPUTS}

    def matmul(self, add: Inserter, x: ir.Value, stored: Stored) -> ir.Value:
        attributes = self.attributes(stored.shape, stored.bits)
        return in_own_domain(add("MatMulNBits", x, stored.levels, stored.scales, **attributes))

    def lookup(self, add: Inserter, ids: ir.Value, stored: Stored) -> ir.Value:
        """`ids` has one axis."""
        block, (width, _) = self.blocks[stored.bits], stored.shape
        scales = add("Unsqueeze", stored.scales, np.array([2]))  # Each block counts as a row.
        settings = {"bits": stored.bits, "block_size": block, "quantize_axis": 2}
        found = add("GatherBlockQuantized", stored.levels, ids, scales, **settings)
        vectors = add("Flatten", in_own_domain(found))
        if width % block:
            return add("Slice", vectors, np.array([0]), np.array([width]), np.array([1]))
        return vectors


def in_own_domain(result: ir.Value) -> ir.Value:
    """Marks the operator that gives it as onnxruntime's own."""
    node = result.producer()
    assert node is not None
    node.domain = ONNXRUNTIME
    return result
