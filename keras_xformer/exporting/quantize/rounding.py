"""Weights as small integers and scales. Each matrix is `(inputs, outputs)`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TINY = np.float32(1e-20)

_DAMPING = 0.05  # Of the mean input's energy. It keeps the compensation from fitting noise.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8)


def column_levels(matrix: Array) -> tuple[Array, Array]:
    """Eight-bit integers, and a scale for each column.

    Processors without VNNI add neighbouring products in 16 bits. They cannot overflow if each pair
    of neighbouring weights adds up to 128 at most.
    """
    pairs = matrix[: len(matrix) // 2 * 2].reshape(-1, 2, matrix.shape[1]).sum(axis=1)
    largest = np.maximum(np.abs(matrix).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    scales = np.maximum(largest / 127, TINY).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


def product_by_columns(x: Array, matrix: Array, top: int = 127) -> Array:
    """`x @ matrix` with `column_levels`, and with each row of `x` rounded to levels up to `top`."""
    levels, scales = column_levels(matrix)
    step = np.maximum(np.abs(x).max(axis=1, keepdims=True) / top, TINY)
    product: Array = (np.rint(x / step) * step) @ (levels * scales)
    return product


def block_levels(matrix: Array, bits: int, block: int) -> tuple[Array, Array]:
    """Integers, and a scale for each `block` rows of each column."""
    levels, scales = np.empty(matrix.shape, np.int8), []
    for start in range(0, len(matrix), block):
        rows = matrix[start : start + block]
        scales.append(_block_scales(rows, bits))
        levels[start : start + block] = _rounded(rows, scales[-1], bits)
    return levels, np.stack(scales)


def compensated_levels(matrix: Array, inputs: Array, bits: int, block: int) -> tuple[Array, Array]:
    """The same, with each row's rounding error made up for in the rows that are yet to be rounded.

    That minimises the error of `inputs @ matrix`, and not that of the weights (Frantar et al.,
    2022, "GPTQ"). Rows go in the order of their inputs' energy, so the weakest absorb what is left.
    """
    energy = (inputs.T @ inputs).astype(np.float64)
    importance = np.diag(energy) + _DAMPING * max(np.diag(energy).mean(), TINY)
    np.fill_diagonal(energy, importance)
    starts = range(0, len(matrix), block)
    scales = np.stack(
        [_block_scales(matrix[i : i + block], bits, importance[i : i + block]) for i in starts]
    )
    order = np.argsort(-importance, kind="stable")
    # With energy = factor @ factor.T and `factor` upper triangular, the error of the outputs is the
    # sum over the rows j of |sum of factor[i, j] * error[i] over i <= j| squared.
    factor = np.linalg.cholesky(energy[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    pulls = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)
    errors, levels = np.zeros(matrix.shape, np.float32), np.empty(matrix.shape, np.int8)
    for start in starts:
        owed = pulls[start : start + block, :start] @ errors[:start]
        for j, row in enumerate(order[start : start + block], start):
            wanted = matrix[row] + owed[j - start] + pulls[j, start:j] @ errors[start:j]
            levels[row] = _rounded(wanted, scales[row // block], bits)
            errors[j] = matrix[row] - levels[row] * scales[row // block]
    return levels, scales


def _rounded(x: Array, scales: Array, bits: int) -> Array:
    levels: Array = np.clip(np.rint(x / scales), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return levels


def _block_scales(rows: Array, bits: int, importance: Any = None) -> Array:
    """With few levels, the largest weight takes the extra negative one, and may be clipped."""
    highest, lowest = rows.max(axis=0), rows.min(axis=0)
    if bits == 8:
        return np.asarray(np.maximum(np.maximum(highest, -lowest) / 127, TINY), np.float32)
    peak = np.where(highest > -lowest, highest, lowest)
    widest = np.where(peak == 0, 1, peak / -(2 ** (bits - 1))).astype(np.float32)
    tried = np.stack([widest * np.float32(share) for share in _CLIPPINGS])
    importance = (
        np.ones(len(rows), np.float32) if importance is None else importance.astype(np.float32)
    )
    losses = [importance @ np.square(rows - _rounded(rows, x, bits) * x) for x in tried]
    scales: Array = np.choose(np.argmin(losses, axis=0), tried)
    return scales
