"""NumPy, imported on first use. `--help` reads the task registry, and must not wait for it."""

import importlib
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
    Ids: TypeAlias = NDArray[np.int32]
    Sequences: TypeAlias = NDArray[np.int64]
    Floats: TypeAlias = NDArray[np.float32]
else:

    class _NumPy:
        def __getattr__(self, name: str) -> Any:
            value = getattr(importlib.import_module("numpy"), name)
            setattr(self, name, value)  # So that a loop does not come here again.
            return value

    np = _NumPy()
    Array = Ids = Sequences = Floats = Any

__all__ = ["Array", "Floats", "Ids", "Sequences", "np"]
