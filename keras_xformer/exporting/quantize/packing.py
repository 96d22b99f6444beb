"""The layout in which onnxruntime's `MatMulNBits` and `GatherBlockQuantized` take their weights."""

import numpy as np

from keras_xformer.exporting.quantize.rounding import Array

_INT8_INPUTS = 4  # The `accuracy_level` at which the inputs too are rounded, a block at a time.


def packed_blocks(levels: Array, scales: Array, bits: int, block: int) -> tuple[Array, Array]:
    """From what `block_levels` gives: `(outputs, blocks, bytes)`, and `(outputs, blocks)` scales.

    The levels become unsigned, and the last block is filled up with zeros.
    """
    inputs, outputs = levels.shape
    packed = np.zeros((outputs, len(scales) * block), np.uint8)
    packed[:, :inputs] = levels.T.view(np.uint8)
    packed += np.uint8(2 ** (bits - 1))  # It wraps around, as the negative levels need.
    if bits == 4:
        packed = packed[:, ::2] | packed[:, 1::2] << 4
    return packed.reshape(outputs, len(scales), -1), np.ascontiguousarray(scales.T)


def matmul_attributes(inputs: int, outputs: int, bits: int, block: int) -> dict[str, int]:
    """Those of a `MatMulNBits` that multiplies integers."""
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    return sizes | {"accuracy_level": _INT8_INPUTS}
