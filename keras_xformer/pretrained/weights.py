"""A checkpoint's tensors, and filling a model from them by a table that must account for all."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
import safetensors

from keras_xformer.pretrained.weight_tables import TRANSPOSED, Array, Table, entries

Shape = tuple[int, ...]

_FLOATS = ("F64", "F32", "F16", "BF16")


class Update(NamedTuple):
    """A LoRA adapter of a matrix, as PEFT lays it out. It adds `up @ down`."""

    up: Array
    down: Array


class Tensors:
    """The tensors of safetensors files, named without `prefix`. Each is read when it is needed.

    `stored_name` gives the usual name of a tensor that may come under another.

    Attributes:
        source: The files, as messages name them.
    """

    def __init__(
        self, paths: Sequence[Path], prefix: str, stored_name: Callable[[str], str] = str
    ) -> None:
        self.source = listed((path.name for path in paths), 1)
        self._prefix, self._stored_name = prefix, stored_name
        self._headers: dict[Path, dict[str, Shape]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, Shape] = {}  # As they are read, which may be resized.
        self._rows: dict[str, tuple[list[int], Array]] = {}
        self._updates: dict[str, Update] = {}
        self._unused: set[str] = set()
        for path in paths:
            self.put_all(path)

    def name_of(self, key: str) -> str:
        """Ours for one of transformers' names."""
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
        return self._stored_name(name.removeprefix(f"{self._prefix}."))

    def put_all(self, path: Path, before: str = "") -> None:
        """Add those of a file, with `before` in front of their names."""
        for key in self._header(path):
            self.put(before + key, path, key)

    def put(self, name: str, path: Path, key: str) -> None:
        """Add or replace a tensor. It lies in this file, under `key`."""
        name = self.name_of(name)
        self._places[name], self._shapes[name] = (path, key), self._header(path)[key]
        self._unused.add(name)

    def _header(self, path: Path) -> dict[str, Shape]:
        if path not in self._headers:
            self._headers[path] = shapes_in(path)
        return self._headers[path]

    def shape(self, name: str) -> Shape:
        """From its file's header."""
        return self._shapes[name]

    def file_of(self, name: str) -> str:
        """The name of the file that holds it."""
        return self._places[name][0].name

    def misfit(self, how: str) -> ValueError:
        """The error for a config that calls for other tensors."""
        return ValueError(f"Its config.json does not fit {self.source}. {how}")

    def resize(self, name: str, size: int) -> None:
        """Cut its last axis to this size, or fill it up with zeros."""
        self._shapes[name] = (*self.shape(name)[:-1], size)

    def replace_rows(self, name: str, indices: list[int], values: Array) -> None:
        """Those of a matrix. It grows by the new rows that follow its last."""
        if name not in self or self.shape(name)[1:] != values.shape[1:]:
            raise ValueError(f"Its adapter has rows for {name}, which fit no such weight.")
        (count, *rest), given = self.shape(name), set(indices)
        while count in given:
            count += 1
        self._shapes[name], self._rows[name] = (count, *rest), (indices, values)

    def adapt(self, name: str, update: Update) -> None:
        """Add an adapter to a matrix whenever that is read."""
        if name not in self:
            raise ValueError(f"Its adapter is for the weight {name}, which its checkpoint lacks.")
        (up, down), own = update, self.shape(name)
        shape = (*up.shape[:1], *down.shape[1:])
        if own not in (shape, shape[::-1]) or up.shape[1:] != down.shape[:1]:
            raise _other_checkpoint(name, shape, own)
        self._updates[name] = update

    def untie(self, name: str, copy: str) -> None:
        """Give a tensor a second name, unless that is taken, so that either can change alone."""
        if name in self and copy not in self:
            self.put(copy, *self._places[name])

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, inputs_first: bool = False) -> Array:
        """One tensor, in float32."""
        tensor, shape = read_tensor(*self._places[name]), self.shape(name)
        if tensor.shape != shape:
            kept = tensor[tuple(map(slice, shape))]
            tensor = np.pad(kept, [(0, size) for size in np.subtract(shape, kept.shape)])
        if name in self._rows:
            indices, values = self._rows[name]
            tensor[indices] = values
        if name not in self._updates:
            return tensor
        up, down = self._updates[name]
        change = (up @ down).T if inputs_first else up @ down
        if change.shape != shape:
            raise _other_checkpoint(name, change.shape, shape)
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
                value = source.ours(tensor, variable.name in TRANSPOSED)
                self._unused.discard(source.name)
                if value.shape != tuple(variable.shape):
                    raise ValueError(
                        f"The weight {source.name} in {self.file_of(source.name)} gives the shape "
                        f"{value.shape}, but its config.json calls for {tuple(variable.shape)}."
                    )
            variable.assign(np.ascontiguousarray(value))
            filled.add(id(variable))
        if missing and not may_lack:
            raise self.misfit(f"These weights are missing: {listed(missing)}.")
        return filled

    def matching(self, model: keras.Layer, table: Table) -> set[int]:
        """The `id` of each variable in the table that holds what `fill` would assign to it."""
        same = set()
        for variable, source in entries(model, table):
            if isinstance(source, np.ndarray):
                value = source
            elif source.name in self:
                tensor = self.read(source.name, source.inputs_first)
                value = source.ours(tensor, variable.name in TRANSPOSED)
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
            raise self.misfit(f"These weights have no place in the model: {listed(unused)}.")


def _other_checkpoint(name: str, shape: Shape, own: Shape) -> ValueError:
    return ValueError(
        f"Its adapter_model.safetensors has the shape {shape} for {name}, not {own}. It was "
        "trained on another checkpoint."
    )


def shapes_in(path: Path) -> dict[str, Shape]:
    """By name, from the header of a safetensors file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"Its {path.name} is damaged: {error}.") from error


def read_tensor(path: Path, key: str) -> Array:
    """In float32."""
    # An open file is mapped whole, and would count against memory until it is closed.
    with safetensors.safe_open(path, "np") as file:
        if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
            raise ValueError(f"In {path.name}, {key} is {dtype}. Quantised weights are not read.")
        return np.asarray(file.get_tensor(key), np.float32)


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
