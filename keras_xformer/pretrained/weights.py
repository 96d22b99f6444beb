"""Moving a checkpoint's tensors into a model, by a table that must account for all of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
import safetensors
from numpy.typing import NDArray

Array = NDArray[Any]

# By the name of our variable: the last part of PyTorch's name, and whether it is transposed.
_VARIABLES = {
    "kernel": ("weight", True),
    "embeddings": ("weight", False),
    "table": ("weight", False),
    "gamma": ("weight", False),
    "beta": ("bias", False),
    "bias": ("bias", False),
}
_FLOATS = ("F64", "F32", "F16", "BF16")


class Changed(NamedTuple):
    """A source whose tensors go through `change`, after any transposition."""

    name: str
    change: Callable[[Array], Array]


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


class Tensors:
    """The tensors of safetensors files, named without `prefix`. Each is read when it is needed."""

    def __init__(self, paths: Iterable[Path], prefix: str) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "np") as file:
                    keys = file.keys()
            except safetensors.SafetensorError as error:
                raise ValueError(f"Its {path.name} is damaged: {error}.") from error
            for key in keys:
                name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
                self._places[name.removeprefix(f"{prefix}.")] = (path, key)
        self._unused = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Array:
        """One tensor, in float32."""
        path, key = self._places[name]
        # An open file is mapped whole, and would count against memory until it is closed.
        with safetensors.safe_open(path, "np") as file:
            if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
                raise ValueError(f"Its weight {key} is {dtype}. Quantised weights are not read.")
            return np.asarray(file.get_tensor(key), np.float32)

    def unify(self, name: str, *copies: str) -> None:
        """Tied tensors are saved under any or all of their names. Keep one, as `name`."""
        for copy in filter(self.__contains__, copies):
            if name not in self:
                self._places[name] = self._places[copy]
                self._unused.add(name)
            elif not np.array_equal(self.read(name), self.read(copy)):
                continue
            del self._places[copy]
            self._unused.remove(copy)

    def discard(self, pattern: str) -> list[str]:
        """Give up the unused tensors whose whole names match. Returns the file's names for them."""
        names = sorted(name for name in self._unused if re.fullmatch(pattern, name))
        self._unused.difference_update(names)
        return [self._places[name][1] for name in names]

    def fill(self, model: keras.Layer, table: Table) -> set[int]:
        """Assign what the table lists. Returns the `id` of each variable that was filled."""
        filled, missing = set(), []
        for variable, source, transposed in _entries(model, table):
            if isinstance(source, np.ndarray):
                value = source
            elif source.name not in self:
                missing.append(source.name)
                continue
            else:
                value = self.read(source.name)
                value = source.change(value.T if transposed else value)
                self._unused.discard(source.name)
                if value.shape != tuple(variable.shape):
                    raise ValueError(
                        f"Its weight {source.name} gives the shape {value.shape}, but its config "
                        f"calls for {tuple(variable.shape)}."
                    )
            variable.assign(np.ascontiguousarray(value))
            filled.add(id(variable))
        if missing:
            raise ValueError(f"These weights are missing: {listed(missing)}.")
        return filled

    def check_all_used(self) -> None:
        """Raise if a tensor has neither been assigned nor given up."""
        if unused := self.discard(".*"):
            raise ValueError(f"These weights have no place in the model: {listed(unused)}.")


def _entries(model: keras.Layer, table: Table) -> Iterator[tuple[Any, Changed | Array, bool]]:
    for path, given in table.items():
        count = len(_find(model, path.partition(".{i}")[0])) if "{i}" in path else 1
        for i in range(count):
            target = _find(model, path.format(i=i))
            if isinstance(given, np.ndarray):
                yield target, given, False
                continue
            source = Changed(given, np.asarray) if isinstance(given, str) else given
            name = source.name.format(i=i)
            if isinstance(target, keras.Variable):
                yield target, source._replace(name=name), False
                continue
            for variable in target.weights:
                suffix, transposed = _VARIABLES[variable.name]
                yield variable, source._replace(name=f"{name}.{suffix}"), transposed


def _find(root: Any, path: str) -> Any:
    for step in path.split("."):
        root = root[int(step)] if step.isdigit() else getattr(root, step)
    return root


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
