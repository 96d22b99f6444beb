"""Where an opened export's files are: on the disk, or in the pickle that brought them."""

import mmap
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_xformer.runtime.files import export_files


class OnDisk:
    """The files that an export was loaded from, for as long as they stay as they were."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve() if path.is_dir() else _with_its_data(path)
        self.name = self.path.name
        self._states = {file: _state(file) for file in export_files(self.path)}

    def check_unchanged(self) -> None:
        """Before they are read again."""
        if any(_state(file) != state for file, state in self._states.items()):
            raise ValueError(f"{self.path} has changed since it was loaded. Load it again.")

    def contents(self) -> dict[str, bytes]:
        """By their names, from the folder that holds the export."""
        self.check_unchanged()
        parent = self.path.parent
        files = {x.relative_to(parent).as_posix(): x.read_bytes() for x in self._states}
        self.check_unchanged()
        return files

    def __reduce__(self) -> tuple[Any, ...]:
        return Carried, (self.name, self.contents())


def _with_its_data(path: Path) -> Path:
    """A link's data file lies beside the link, as in a cache of downloads, or beside its target."""
    return path.absolute() if all(map(Path.exists, export_files(path))) else path.resolve()


def _state(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None


class Carried:
    """The files of an unpickled export.

    They wait in a temporary file that has no name, because a pool ends its workers by a signal,
    and nothing that has a name would be removed.
    """

    def __init__(self, name: str, contents: Mapping[str, bytes]) -> None:
        self.name = name
        self._places: dict[str, slice] = {}
        self._contents: dict[str, bytes] | None = None
        try:
            self._keep(contents)
        except OSError:  # A pool whose worker cannot unpickle a job waits for ever.
            self._contents = dict(contents)

    def _keep(self, contents: Mapping[str, bytes]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for name, data in contents.items():
            self._places[name] = slice(self._file.tell(), self._file.tell() + len(data))
            self._file.write(data)
        self._file.flush()

    def contents(self) -> dict[str, bytes]:
        """As `OnDisk.contents` gave them."""
        if self._contents:
            return dict(self._contents)
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return {name: data[place] for name, place in self._places.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Carried, (self.name, self.contents())


Source = OnDisk | Carried
