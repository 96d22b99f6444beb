"""Checks on the arguments and inputs of layers."""

from numbers import Integral

from keras_xformer.backend import Shape


def check_sizes(**sizes: int | None) -> None:
    """Each size that is given must be a positive integer."""
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, Integral) and int(size) > 0):
            raise ValueError(f"`{name}` must be a positive integer, but is {size!r}.")


def check_rates(**rates: float) -> None:
    """Each rate must lie in [0, 1)."""
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"`{name}` must be at least 0 and less than 1, but is {rate!r}.")


def width_of(shape: Shape, name: str = "inputs") -> int:
    """The last axis of a `(batch, length, width)` shape."""
    if len(shape) != 3 or not isinstance(shape[-1], int):
        raise ValueError(
            f"`{name}` must have shape (batch, length, width) with a known width, but has shape "
            f"{tuple(shape)}. Token ids go through an `Embedding` first."
        )
    return shape[-1]
