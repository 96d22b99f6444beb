"""Changing the precision in which a built model computes."""

import contextlib
from collections.abc import Iterator

import keras

from keras_xformer.backend import layers_of

HALF = ("float16", "bfloat16")


@contextlib.contextmanager
def computing_in_float32(model: keras.Model) -> Iterator[None]:
    """For saving and exporting: half precision is slow on most processors, or missing."""
    policies = {x: x.dtype_policy for x in layers_of(model) if x.compute_dtype in HALF}
    try:
        for layer in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy
