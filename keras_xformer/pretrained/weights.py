"""Moving tensors between a checkpoint and a model, by a table that must account for all."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
import safetensors
from numpy.typing import NDArray

from keras_xformer.layers.projection import without_adapters

Array = NDArray[Any]

# By the name of our variable: the last part of PyTorch's name for it.
_SUFFIXES = {
    **dict.fromkeys(("kernel", "embeddings", "reverse_embeddings", "table", "gamma"), "weight"),
    **dict.fromkeys(("beta", "bias"), "bias"),
}
_TRANSPOSED = ("kernel", "reverse_embeddings")
_FLOATS = ("F64", "F32", "F16", "BF16")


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


class Update(NamedTuple):
    """A LoRA adapter of a matrix, as PEFT lays it out. It adds `up @ down`."""

    up: Array
    down: Array


class Tensors:
    """The tensors of safetensors files, named without `prefix`. Each is read when it is needed."""

    def __init__(self, paths: Iterable[Path], prefix: str) -> None:
        self._prefix = prefix
        self._places: dict[str, tuple[Path, str]] = {}
        self._updates: dict[str, Update] = {}
        self._unused: set[str] = set()
        for path in paths:
            for key in keys_of(path):
                self.put(key, path, key)

    def name_of(self, key: str) -> str:
        """Ours for one of transformers' names."""
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
        return name.removeprefix(f"{self._prefix}.")

    def put(self, name: str, path: Path, key: str) -> None:
        """Add or replace a tensor. It lies in this file, under `key`."""
        self._places[self.name_of(name)] = (path, key)
        self._unused.add(self.name_of(name))

    def adapt(self, name: str, update: Update) -> None:
        """Add an adapter to a matrix whenever that is read."""
        if name not in self:
            raise ValueError(f"Its adapter is for the weight {name}, which its checkpoint lacks.")
        self._updates[name] = update

    def untie(self, name: str, copy: str) -> None:
        """Give a tensor a second name, unless that is taken, so that either can change alone."""
        if name in self and copy not in self:
            self.put(copy, *self._places[name])

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, inputs_first: bool = False) -> Array:
        """One tensor, in float32."""
        tensor = read_tensor(*self._places[name])
        if name not in self._updates:
            return tensor
        up, down = self._updates[name]
        change = (up @ down).T if inputs_first else up @ down
        if change.shape != tensor.shape:
            raise ValueError(
                f"Its adapter for {name} has the shape {change.shape}, not {tensor.shape}. It was "
                "trained on another checkpoint."
            )
        return np.asarray(tensor + change)

    def unify(self, name: str, *copies: str) -> None:
        """Tied tensors are saved under any or all of their names. Keep one, as `name`."""
        for copy in filter(self.__contains__, copies):
            if name not in self:
                self.put(name, *self._places[copy])
            elif not np.array_equal(self.read(name), self.read(copy)):
                continue
            del self._places[copy]
            self._unused.remove(copy)

    def discard(self, pattern: str) -> list[str]:
        """Give up the unused tensors whose whole names match. Returns the file's names for them."""
        names = sorted(name for name in self._unused if re.fullmatch(pattern, name))
        self._unused.difference_update(names)
        return [self._places[name][1] for name in names]

    def fill(self, model: keras.Layer, table: Table, may_lack: bool = False) -> set[int]:
        """Assign what the table lists. Returns the `id` of each variable that was filled."""
        filled, missing = set(), []
        for variable, source in entries(model, table):
            if isinstance(source, np.ndarray):
                value = source
            elif source.name not in self:
                missing.append(source.name)
                continue
            else:
                tensor = self.read(source.name, source.inputs_first)
                value = source.ours(tensor, variable.name in _TRANSPOSED)
                self._unused.discard(source.name)
                if value.shape != tuple(variable.shape):
                    raise ValueError(
                        f"Its weight {source.name} gives the shape {value.shape}, but its config "
                        f"calls for {tuple(variable.shape)}."
                    )
            variable.assign(np.ascontiguousarray(value))
            filled.add(id(variable))
        if missing and not may_lack:
            raise ValueError(f"These weights are missing: {listed(missing)}.")
        return filled

    def matching(self, model: keras.Layer, table: Table) -> set[int]:
        """The `id` of each variable in the table that holds what `fill` would assign to it."""
        same = set()
        for variable, source in entries(model, table):
            if isinstance(source, np.ndarray):
                value = source
            elif source.name in self:
                tensor = self.read(source.name, source.inputs_first)
                value = source.ours(tensor, variable.name in _TRANSPOSED)
            else:
                continue
            held = keras.ops.convert_to_numpy(keras.ops.cast(variable.value, "float32"))
            value = value.astype(variable.dtype).astype(np.float32, copy=False)
            # A checkpoint that `save_pretrained` wrote may have been scaled there and back.
            if value.shape == held.shape and np.allclose(value, held, rtol=5e-7, atol=2e-7):
                same.add(id(variable))
        return same

    def check_all_used(self) -> None:
        """Raise if a tensor has neither been assigned nor given up."""
        if unused := self.discard(".*"):
            raise ValueError(f"These weights have no place in the model: {listed(unused)}.")


def keys_of(path: Path) -> list[str]:
    """The names in a safetensors file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return list(file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(f"Its {path.name} is damaged: {error}.") from error


def read_tensor(path: Path, key: str) -> Array:
    """In float32."""
    # An open file is mapped whole, and would count against memory until it is closed.
    with safetensors.safe_open(path, "np") as file:
        if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
            raise ValueError(f"Its weight {key} is {dtype}. Quantised weights are not read.")
        return np.asarray(file.get_tensor(key), np.float32)


def tensors_of(model: keras.Layer, table: Table, values: dict[int, Array]) -> dict[str, Array]:
    """The table, run backwards. It uses up the `values`, which are by their variables' `id`."""
    parts: dict[str, dict[int, Array]] = {}
    tensors = {}
    for variable, source in entries(model, table):
        value = values.pop(id(variable))
        if isinstance(source, np.ndarray):
            if not np.allclose(value, source, atol=0.01):  # Half precision rounds it.
                raise ValueError(f"{variable.path} has been trained, but its family fixes it.")
            continue
        (place, count), found = source.part, parts.setdefault(source.name, {})
        found[place] = value
        if len(found) == count:
            ordered = [found.pop(index) for index in range(count)]
            tensors[source.name] = source.theirs(ordered, variable.name in _TRANSPOSED)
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


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
