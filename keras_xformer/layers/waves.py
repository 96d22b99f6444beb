"""Sines of positions, which sinusoidal and rotary encodings are made of."""

from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import Tensor


def waves(positions: Tensor, rates: NDArray[Any], cosine: NDArray[Any]) -> Tensor:
    """`sin(position * rate)`, or the cosine where that is true, as `(positions, rates)`.

    It is in float32, because half precision cannot tell large positions apart.
    """
    # A float32 product is 1e-4 off by position 2,000. So count in turns, and split the rate into
    # a coarse part, whose product is exact and sheds its whole turns, and a small remainder.
    turns = rates / (2 * np.pi)
    coarse = np.round(turns * 2**12) / 2**12
    positions = ops.expand_dims(ops.cast(positions, "float32"), 1)
    whole = positions * _constant(coarse)
    fraction = whole - ops.floor(whole) + positions * _constant(turns - coarse)
    return ops.sin((fraction + _constant(cosine / 4)) * (2 * np.pi))


def _constant(values: NDArray[Any]) -> Tensor:
    return ops.convert_to_tensor(values.astype("float32"))
