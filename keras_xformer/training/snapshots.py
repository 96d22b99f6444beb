"""Variables and a run's progress in one file, which is replaced whole and holds no code."""

import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.data.output import staged
from keras_xformer.runtime.manifest import FORMAT_VERSION, check_version


class Snapshot(NamedTuple):
    """The values of some variables, in their order, and anything that JSON holds."""

    arrays: list[NDArray[Any]]
    notes: dict[str, Any]

    @classmethod
    def of(cls, variables: Sequence[keras.Variable], **notes: Any) -> "Snapshot":
        """As they are now. NumPy cannot store bfloat16, so that is widened."""
        values = (ops.cast(x.value, "float32") if x.dtype == "bfloat16" else x for x in variables)
        return cls([*map(ops.convert_to_numpy, values)], notes)

    @classmethod
    def mean(cls, snapshots: Iterable["Snapshot"]) -> "Snapshot":
        """Of the same variables. Whole numbers, such as counters, are those of the last."""
        sums: dict[int, NDArray[np.float64]] = {}
        count, arrays = 0, []
        for snapshot in snapshots:
            count, arrays = count + 1, list(snapshot.arrays)
            for index, array in enumerate(arrays):
                if array.dtype.kind == "f":
                    sums[index] = array.astype(np.float64) + sums.get(index, 0.0)
        for index, total in sums.items():
            arrays[index] = (total / count).astype(arrays[index].dtype)
        return cls(arrays, {})

    def assign_to(self, variables: Sequence[keras.Variable]) -> None:
        """Give the variables their values back."""
        for variable, array in zip(variables, self.arrays, strict=True):
            variable.assign(array)

    def write(self, path: Path) -> None:
        """As an `.npz` file."""
        notes = json.dumps({"format_version": FORMAT_VERSION, **self.notes}).encode()
        with staged(path) as temporary:
            np.savez(temporary, *self.arrays, notes=np.frombuffer(notes, np.uint8))

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Snapshot":
        """From the bytes of the file at `path`."""
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                notes = json.loads(file["notes"].tobytes())
                arrays = [file[f"arr_{i}"] for i in range(len(file) - 1)]
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged. Delete it to start the run over.") from error
        check_version(notes.pop("format_version"))
        return cls(arrays, notes)
