"""Taming the channels of a matmul's inputs that dwarf the others.

A runtime rounds the inputs to eight bits, a block or a row at a time, so one large channel costs
all others their precision. As `x @ w = (x / spread) @ (w * spread)`, the weights can take half of
that burden (Xiao et al., 2022, "SmoothQuant").
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter, inputs, is_weight
from keras_xformer.exporting.quantize.matmuls import MatMul
from keras_xformer.exporting.quantize.rounding import TINY, Array

_LEAST_SHARE = 0.3  # Of the usual channel's size. The sample may just have missed a channel's use.
_WORTH_AN_OPERATOR = 5  # A smaller spread is applied only where a norm can absorb it.

# The operators that can absorb it, and where the weights begin among their inputs.
_FIRST_WEIGHTS = {
    **dict.fromkeys(("Mul", "LayerNormalization", "SimplifiedLayerNormalization"), 1),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), 2),
}


def spread_of_peaks(rows: Array) -> Array:
    """What to divide each input channel by, if a whole row shares a scale.

    Its largest number then decides the error, so this does better there than `spread_for`. No
    channel is scaled up: the sample may just have missed its peaks.
    """
    peaks = np.abs(rows).max(axis=0)
    spread: Array = np.maximum(peaks / max(np.median(peaks), peaks.mean(), TINY), 1) ** 0.5
    return spread


def spread_for(matmuls: Sequence[MatMul], rows: Array) -> Array | None:
    """The same for blocks, for matmuls with one weight. None leaves their inputs as they are."""
    rows = rows.astype(np.float32)
    rows /= np.maximum(_size(rows, axis=1), TINY)[:, None]  # A text's first token can be huge.
    of_inputs, of_weights = _size(rows, axis=0), _size(matmuls[0].matrix, axis=1)
    spread: Array = np.sqrt(_relative(of_inputs) / _relative(of_weights))
    is_free = all(own_norm(matmul) for matmul in matmuls)
    return spread if is_free or spread.max() > _WORTH_AN_OPERATOR else None


def divide_inputs(matmul: MatMul, spread: Array) -> None:
    """Within the norm that gives them, if it can be."""
    node, norm = matmul.node, own_norm(matmul)
    if norm is None:
        node.replace_input_with(0, Inserter(node, "quantized")("Div", inputs(node)[0], spread))
        return
    first = _FIRST_WEIGHTS[norm.op_type]
    for index, weight in enumerate(inputs(norm)[first:], first):
        assert weight.const_value is not None
        divided = weight.const_value.numpy() / spread
        norm.replace_input_with(index, Inserter(norm, "quantized").constant(divided))


def own_norm(matmul: MatMul) -> ir.Node | None:
    """The node that scales and shifts each input channel, if nothing else reads its output."""
    x = inputs(matmul.node)[0]
    node = x.producer()
    if node is None or node.op_type not in _FIRST_WEIGHTS or x.index() != 0:
        return None
    is_own = len(x.uses()) == 1 and not x.is_graph_output()
    is_by_channel = all(
        is_weight(weight, 1) and weight.shape == (matmul.num_inputs,)
        for weight in inputs(node)[_FIRST_WEIGHTS[node.op_type] :]
    )
    return node if is_own and is_by_channel else None


def _size(array: Array, axis: int) -> Array:
    """The root of the mean square."""
    sizes: Array = np.linalg.norm(array, axis=axis) / array.shape[axis] ** 0.5
    return sizes


def _relative(sizes: Array) -> Array:
    usual = max(np.median(sizes), sizes.mean() / 2, TINY)  # After a ReLU, the median can be 0.
    shares: Array = np.maximum(sizes / usual, _LEAST_SHARE)
    return shares
