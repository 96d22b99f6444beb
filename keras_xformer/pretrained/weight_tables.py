"""A family's table, which says where a checkpoint keeps each of a model's variables."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
from numpy.typing import NDArray

from keras_xformer.layers.projection import without_adapters

Array = NDArray[Any]
# By the name of our variable: the last part of PyTorch's name for it.
_SUFFIXES = {
    **dict.fromkeys(("kernel", "embeddings", "reverse_embeddings", "table", "gamma"), "weight"),
    **dict.fromkeys(("beta", "bias"), "bias"),
}
TRANSPOSED = ("kernel", "reverse_embeddings")


class Changed(NamedTuple):
    """A source whose tensors are not just ours. Each change can be undone.

    Attributes:
        name: That of the module or the tensor.
        inputs_first: Whether its matrix is laid out as Keras's, and not as PyTorch's `Linear`.
        part: Ours is the first number's, from 0, of so many equal parts of its outputs.
        skipped: How many rows at its start are never read.
        in_row: Whether it is a matrix of one row, where ours is a vector.
        offset: With `scale`, ours is `(theirs + offset) * scale`.
    """

    name: str
    inputs_first: bool = False
    part: tuple[int, int] = (0, 1)
    skipped: int = 0
    in_row: bool = False
    offset: float = 0.0
    scale: float = 1.0

    def ours(self, tensor: Array, is_matrix: bool) -> Array:
        """The value of our variable. `is_matrix` says that it multiplies its inputs."""
        x = tensor.T if is_matrix and not self.inputs_first else tensor
        x = np.array_split(x, self.part[1], axis=-1)[self.part[0]][self.skipped :]
        x = x.ravel() if self.in_row else x
        return x if (self.offset, self.scale) == (0, 1) else (x + self.offset) * self.scale

    def theirs(self, parts: list[Array], is_matrix: bool) -> Array:
        """The tensor, from the values of the variables that hold its parts."""
        x = np.concatenate(parts, axis=-1) / self.scale - self.offset
        x = np.concatenate([np.zeros((self.skipped, *x.shape[1:]), x.dtype), x])
        x = x[None] if self.in_row else x
        return np.ascontiguousarray(x.T if is_matrix and not self.inputs_first else x)


class _Inert(np.ndarray):
    """See `inert`."""


def inert(size: int) -> Array:
    """Zeros for a weight that changes no output, so that it can be left out whatever it holds."""
    return np.zeros(size, np.float32).view(_Inert)


# From the attribute path of one of our layers to the name of a PyTorch module. `{i}` counts blocks.
# A variable's path takes a tensor's whole name, or an array.
Table = Mapping[str, str | Changed | Array]


def within(ours: str, theirs: str, table: Mapping[str, str | Changed]) -> dict[str, Any]:
    """A table whose paths and names have these beginnings."""
    return {
        f"{ours}.{path}": (
            f"{theirs}.{source}"
            if isinstance(source, str)
            else source._replace(name=f"{theirs}.{source.name}")
        )
        for path, source in table.items()
    }


def tensors_of(model: keras.Layer, table: Table, values: dict[int, Array]) -> dict[str, Array]:
    """The table, run backwards. It uses up the `values`, which are by their variables' `id`."""
    parts: dict[str, dict[int, Array]] = {}
    tensors = {}
    for variable, source in entries(model, table):
        value = values.pop(id(variable))
        if isinstance(source, np.ndarray):
            # Half precision rounds it.
            if not (isinstance(source, _Inert) or np.allclose(value, source, atol=0.01)):
                raise ValueError(f"{variable.path} has been trained, but its family fixes it.")
            continue
        (place, count), found = source.part, parts.setdefault(source.name, {})
        found[place] = value
        if len(found) == count:
            ordered = [found.pop(index) for index in range(count)]
            tensors[source.name] = source.theirs(ordered, variable.name in TRANSPOSED)
    return tensors


def entries(model: keras.Layer, table: Table) -> Iterator[tuple[Any, Changed | Array]]:
    """Each variable that the table lists, with its tensor's whole name or its fixed value."""
    for path, given in table.items():
        count = len(_find(model, path.partition(".{i}")[0])) if "{i}" in path else 1
        for i in range(count):
            target = _find(model, path.format(i=i))
            if isinstance(given, np.ndarray):
                yield target, given
                continue
            source = Changed(given) if isinstance(given, str) else given
            name = source.name.format(i=i)
            if isinstance(target, keras.Variable):
                yield target, source._replace(name=name)
                continue
            for variable in without_adapters(target):
                yield variable, source._replace(name=f"{name}.{_SUFFIXES[variable.name]}")


def _find(root: Any, path: str) -> Any:
    for step in path.split("."):
        root = root[int(step)] if step.isdigit() else getattr(root, step)
    return root
